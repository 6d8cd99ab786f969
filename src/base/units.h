#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace stoker {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;
constexpr uint64_t kGiB = 1024 * kMiB;

using Seconds = std::chrono::duration<double>;

// Bytes from "512MiB", "1.5 GB", "8G" or "4096". As in vLLM, a bare capital letter is binary and a bare
// small letter decimal; "GB" is decimal and "GiB" binary in any case. Throws Error.
uint64_t parse_size(std::string_view text);

// From "500ms", "1.5 s", "20m" or "2h"; a bare number is seconds. Throws Error.
Seconds parse_duration(std::string_view text);

std::string format_size(uint64_t bytes);   // "4.6 GiB"
std::string format_count(uint64_t count);  // "4,920,734,016"

}  // namespace stoker
