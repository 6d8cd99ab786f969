#include "cli/cache_options.h"

#include <csignal>

#include "cli/command.h"
#include "engine/fingerprint.h"

namespace stoker::cli {
namespace {

constexpr uint64_t kDefaultDiskBytes = 16 * kGiB;

// Takes llama.cpp's and vLLM's names for these too.
std::string parse_kv_type(const std::string& text) {
  const std::string name = lower_case(text);
  if (name == "q8" || name == "q8_0" || name.starts_with("fp8")) return "q8";
  if (name == "q4" || name == "q4_0") return "q4";
  if (name == "auto" || name == "f16" || name == "bf16" || name == "float16" || name == "bfloat16")
    return "auto";
  fail("'{}' is not one of auto, q8, q4.", text);
}

std::string parse_cache_folder(const std::string& text) {
  if (text.empty()) fail("The folder's name is empty.");
  return text;
}

}  // namespace

void CacheOptions::declare(Options& options) {
  options.begin_topic("KV cache and prefix cache");
  options.add({"--kv-cache-dtype", "auto|q8|q4",
               "auto keeps keys and values in 16 bits; q8 holds 1.88 times as many, and q4 3.56",
               [this](const std::string& value) { kv_type = parse_kv_type(value); }, kv_type});
  options.optional(
      "--cache-ram", "SIZE", ram_bytes, parse_size,
      "RAM for prefixes that leave the KV pool; 0 for none [default: with a GPU, up to a quarter]");
  options.optional("--cache-dir", "DIR", folder, parse_cache_folder,
                   "Keep prefixes on disk too, over restarts. This stores users' conversations");
  options.optional(
      "--cache-disk", "SIZE", disk_bytes, parse_size,
      fmt::format("The most that --cache-dir may hold [default: {}]", format_size(kDefaultDiskBytes)));
}

PlanOptions CacheOptions::added_to(PlanOptions plan) const {
  if (disk_bytes > 0 && !folder) throw UsageError("--cache-disk needs a folder. Name one with --cache-dir.");
  plan.kv_type = kv_type == "q8" ? KvType::kQ8 : kv_type == "q4" ? KvType::kQ4 : KvType::kHalf;
  plan.cache_ram_bytes = ram_bytes;
  plan.cache_disk_bytes = folder ? disk_bytes.value_or(kDefaultDiskBytes) : 0;
  return plan;
}

std::optional<DiskOptions> CacheOptions::open_disk(const Checkpoint& checkpoint, const ModelSpec& spec,
                                                   const std::string& arithmetic_version) const {
  if (!folder || disk_bytes == 0) return std::nullopt;
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files is then a failed write like any other.
  const std::string format = fmt::format(
      "KV {}; {}{}", kv_type, spec.rounded_tensors ? "weights rounded to FP8; " : "", arithmetic_version);
  return DiskOptions{.folder = shared_folder ? *shared_folder : CacheFolder(*folder),
                     .label = name_in_cache(checkpoint) + format,
                     .fingerprint =
                         [&checkpoint, ropes = ropes_of(spec), format](const std::stop_token& stop) {
                           return hash_fingerprint(checkpoint, ropes, format, stop);
                         },
                     .neighbours = neighbours};
}

std::string name_in_cache(const Checkpoint& checkpoint) {
  const std::filesystem::path& path = checkpoint.path();
  return (path.has_filename() ? path : path.parent_path()).filename().string() + "; ";
}

}  // namespace stoker::cli
