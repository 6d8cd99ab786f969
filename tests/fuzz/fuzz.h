#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/error.h"

// A target may throw Error, which is how bad input is refused. Any other end is a finding.
namespace stoker::fuzz {

void gguf(std::string_view input);
void safetensors(std::string_view input);
void tokenizer(std::string_view input);
void pooling_files(std::string_view input);
void image_file(std::string_view input);
void data_url(std::string_view input);
void jinja_template(std::string_view input);
void schema(std::string_view input);
void tool_calls(std::string_view input);
void token_formats(std::string_view input);
void event_stream(std::string_view input);
void cache_file(std::string_view input);
void request_json(std::string_view input);
void config_ini(std::string_view input);
void overrides(std::string_view input);

// An input that stands for several texts has this between them. Those that it lacks are empty.
constexpr std::string_view kPartSeparator = "\n=====\n";
std::vector<std::string_view> split_parts(std::string_view input, size_t count);

// Cuts `text` into pieces of 1 to 8 bytes, always in the same way.
std::vector<std::string_view> cut_up(std::string_view text);

// The same folder each time, with nothing in it.
const std::filesystem::path& empty_folder();
void write_file(const std::filesystem::path& path, std::string_view content);

// Whether `work` ran to its end.
bool accepts(auto work) {
  try {
    work();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace stoker::fuzz
