#include "plan/report.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/units.h"

namespace stoker {
namespace {

constexpr std::array kVerdictNames{"ok", "warn", "refuse"};
constexpr std::array kKindNames{"exact", "estimate", "ceiling", "mapped"};

const char* name_of(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }
const char* name_of(MemoryPart::Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

std::string table_row(std::string_view name, uint64_t bytes, uint64_t capacity, std::string_view remark) {
  constexpr int kBarCells = 30;
  const double share = static_cast<double>(bytes) / static_cast<double>(std::max<uint64_t>(capacity, 1));
  const int filled = static_cast<int>(std::lround(std::min(share, 1.0) * kBarCells));
  std::string bar;
  for (int cell = 0; cell < kBarCells; ++cell) bar += cell < filled ? "█" : "░";
  return fmt::format("  {:<22}{:>11}  {} {:>3.0f} %{}{}\n", name, format_size(bytes), bar, 100 * share,
                     remark.empty() ? "" : "  ", remark);
}

std::string memory_table(const MemoryUse& use) {
  if (use.parts.empty()) return "";
  std::string table = fmt::format("{}: {}\n", use.name, format_size(use.capacity_bytes));
  for (const MemoryPart& part : use.parts) {
    const bool is_exact = part.kind == MemoryPart::Kind::kExact;
    table += table_row(part.name, part.bytes, use.capacity_bytes, is_exact ? "" : name_of(part.kind));
  }
  // The verdict leaves mapped files out, so a total that includes them cannot stand alone.
  if (use.committed_bytes() == use.peak_bytes()) {
    return table + table_row("Total", use.peak_bytes(), use.capacity_bytes, "") + "\n";
  }
  return table + table_row("Total", use.peak_bytes(), use.capacity_bytes, "with mapped files") +
         table_row("Committed", use.committed_bytes(), use.capacity_bytes,
                   "decides the verdict; a model can run with its mapped pages on disk") +
         "\n";
}

int64_t full_conversations(const MemoryReport& report) {
  return report.max_model_len > 0 ? report.kv_tokens / report.max_model_len : 0;
}

std::optional<double> tokens_per_second(const DecodeCeiling::Reading& reading) {
  if (!reading.bytes_per_second) return std::nullopt;
  return *reading.bytes_per_second / static_cast<double>(reading.bytes_per_token);
}

// RAM, unless the GPUs are known to take longer.
const DecodeCeiling::Reading& bottleneck(const DecodeCeiling& decode) {
  if (decode.ram.bytes_per_token == 0) return decode.gpus;
  if (decode.gpus.bytes_per_token == 0 || !decode.gpus.bytes_per_second) return decode.ram;
  return tokens_per_second(decode.gpus) < tokens_per_second(decode.ram) ? decode.gpus : decode.ram;
}

std::string describe_ceiling(const DecodeCeiling& decode) {
  const DecodeCeiling::Reading& slowest = bottleneck(decode);
  const double bytes_per_second = slowest.bytes_per_second.value_or(100e9);
  return fmt::format("Decode ceiling for one user: {:.1f} tok/s {} {:.0f} GB/s of {} bandwidth\n",
                     *tokens_per_second({slowest.bytes_per_token, bytes_per_second}),
                     slowest.bytes_per_second ? "at" : "for each", bytes_per_second / 1e9,
                     &slowest == &decode.ram ? "RAM" : "GPU memory");
}

nlohmann::ordered_json parts_json(const MemoryUse& use) {
  auto parts = nlohmann::ordered_json::array();
  for (const MemoryPart& part : use.parts) {
    parts.push_back({{"name", part.name}, {"bytes", part.bytes}, {"kind", name_of(part.kind)}});
  }
  return parts;
}

}  // namespace

void MemoryUse::add(MemoryPart part) {
  if (part.bytes > 0) parts.push_back(std::move(part));
}

uint64_t MemoryUse::peak_bytes() const {
  uint64_t bytes = 0;
  for (const MemoryPart& part : parts) bytes += part.bytes;
  return bytes;
}

uint64_t MemoryUse::committed_bytes() const {
  uint64_t bytes = 0;
  for (const MemoryPart& part : parts) bytes += part.kind == MemoryPart::Kind::kMapped ? 0 : part.bytes;
  return bytes;
}

uint64_t MemoryUse::least_bytes() const {
  uint64_t bytes = 0;
  for (const MemoryPart& part : parts) bytes += part.certain_bytes();
  return bytes;
}

Verdict MemoryReport::verdict() const {
  return notes.empty() ? Verdict::kOk : std::ranges::max(notes, {}, &Note::verdict).verdict;
}

bool MemoryReport::fits_gpus() const {
  return std::ranges::all_of(gpus,
                             [](const MemoryUse& gpu) { return gpu.peak_bytes() <= gpu.capacity_bytes; });
}

std::string describe(const MemoryUse& use) {
  std::vector<std::string> parts;
  parts.reserve(use.parts.size());
  for (const MemoryPart& part : use.parts) parts.push_back(part.name + " " + format_size(part.bytes));
  return fmt::format("{}: {} of {} ({})", use.name, format_size(use.peak_bytes()),
                     format_size(use.capacity_bytes), fmt::join(parts, ", "));
}

std::string format_table(const MemoryReport& report) {
  std::string text;
  for (const MemoryUse& gpu : report.gpus) text += memory_table(gpu);
  text += memory_table(report.ram);
  if (report.kv_tokens > 0) {
    const int64_t conversations = full_conversations(report);
    text += fmt::format("KV cache: {} tokens, or {} full conversation{} of {} tokens\n",
                        format_count(report.kv_tokens), format_count(conversations),
                        conversations == 1 ? "" : "s", format_count(report.max_model_len));
  }
  if (report.max_kv_bytes.value_or(0) > 0) {
    text += fmt::format("Largest safe KV cache: {} (--kv-cache-memory-bytes {})\n",
                        format_size(*report.max_kv_bytes), *report.max_kv_bytes);
  }
  if (report.decode) text += describe_ceiling(*report.decode);
  if (!text.empty()) text += "\n";
  for (const Note& note : report.notes) {
    text += fmt::format("- {}{}\n", note.verdict == Verdict::kWarn ? "warning: " : "", note.text);
  }
  return text + fmt::format("Verdict: {}\n", name_of(report.verdict()));
}

std::string format_json(const MemoryReport& report) {
  using Json = nlohmann::ordered_json;
  Json json{{"verdict", name_of(report.verdict())},
            {"ram_bytes", report.ram.peak_bytes()},
            {"ram_least_bytes", report.ram.least_bytes()},
            {"ram_capacity_bytes", report.ram.capacity_bytes},
            {"ram_parts", parts_json(report.ram)},
            {"gpus", Json::array()},
            {"kv_tokens", report.kv_tokens},
            {"full_conversations", full_conversations(report)},
            {"max_model_len", report.max_model_len},
            {"max_num_seqs", report.max_num_seqs},
            {"max_num_batched_tokens", report.max_num_batched_tokens},
            {"states", report.states},
            {"state_bytes", report.state_bytes},
            {"max_kv_bytes", report.max_kv_bytes ? Json(*report.max_kv_bytes) : Json()},
            {"decode_bytes_per_token", nullptr},
            {"max_decode_tokens_per_second", nullptr},
            {"notes", Json::array()}};
  for (const MemoryUse& gpu : report.gpus) {
    json["gpus"].push_back({{"name", gpu.name},
                            {"bytes", gpu.peak_bytes()},
                            {"capacity_bytes", gpu.capacity_bytes},
                            {"parts", parts_json(gpu)}});
  }
  if (report.decode) {
    const DecodeCeiling::Reading& slowest = bottleneck(*report.decode);
    json["decode_bytes_per_token"] = slowest.bytes_per_token;
    if (slowest.bytes_per_second) json["max_decode_tokens_per_second"] = *tokens_per_second(slowest);
  }
  std::vector<Note> notes = report.notes;
  std::ranges::stable_sort(notes, {}, &Note::verdict);  // A script finds the reason for a refusal at the end.
  for (const Note& note : notes) json["notes"].push_back(note.text);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace stoker
