// One program for all targets: `fuzz --target=NAME`, followed by libFuzzer's own arguments.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <random>
#include <span>

#include <unistd.h>

#include "base/log.h"
#include "fuzz.h"

namespace stoker::fuzz {
namespace {

namespace fs = std::filesystem;

using Target = void (*)(std::string_view input);

Target chosen_target = nullptr;

Target find_target(std::span<char*> arguments) {
  const std::map<std::string_view, Target> targets{
      {"gguf", gguf},
      {"safetensors", safetensors},
      {"tokenizer", tokenizer},
      {"pooling_files", pooling_files},
      {"image_file", image_file},
      {"data_url", data_url},
      {"jinja", jinja_template},
      {"schema", schema},
      {"tool_calls", tool_calls},
      {"token_formats", token_formats},
      {"config_ini", config_ini},
      {"overrides", overrides},
      {"event_stream", event_stream},
      {"cache_file", cache_file},
      {"request_json", request_json},
  };
  for (const auto& [name, target] : targets) {
    if (std::ranges::count(arguments, fmt::format("--target={}", name)) > 0) return target;
  }
  for (const auto& [name, target] : targets)
    fmt::print(stderr, "usage: fuzz --target={} FILE|FOLDER...\n", name);
  std::exit(2);
}

struct OwnFolder {
  ~OwnFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::temp_directory_path() / fmt::format("stoker-fuzz-{}", getpid());
};

}  // namespace

std::vector<std::string_view> split_parts(std::string_view input, size_t count) {
  std::vector<std::string_view> parts;
  while (parts.size() + 1 < count) {
    parts.push_back(input.substr(0, input.find(kPartSeparator)));
    input.remove_prefix(std::min(input.size(), parts.back().size() + kPartSeparator.size()));
  }
  parts.push_back(input);
  return parts;
}

std::vector<std::string_view> cut_up(std::string_view text) {
  std::minstd_rand random(text.size());
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    pieces.push_back(text.substr(0, 1 + random() % 8));
    text.remove_prefix(pieces.back().size());
  }
  return pieces;
}

const fs::path& empty_folder() {
  static const OwnFolder folder;
  fs::remove_all(folder.path);
  STOKER_CHECK(fs::create_directory(folder.path));
  return folder.path;
}

void write_file(const fs::path& path, std::string_view content) {
  STOKER_CHECK(std::ofstream(path, std::ios::binary) << content << std::flush);
}

}  // namespace stoker::fuzz

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  stoker::log::set_level(stoker::log::Level::kError);
  stoker::fuzz::chosen_target = stoker::fuzz::find_target({*argv, static_cast<size_t>(*argc)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stoker::fuzz::accepts([&] { stoker::fuzz::chosen_target({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
