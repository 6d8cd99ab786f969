#include "base/units.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/error.h"

namespace stoker {
namespace {

struct Quantity {
  double number;
  std::string unit;
};

std::optional<Quantity> split_quantity(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const char* end = text.data() + text.size();
  double number = 0;
  const auto [rest, error] = std::from_chars(std::to_address(text.begin()), end, number);
  if (error != std::errc() || !std::isfinite(number) || number < 0) return std::nullopt;
  std::string unit(rest, end);
  std::erase(unit, ' ');
  return Quantity{number, unit};
}

std::optional<double> bytes_per(std::string unit) {
  const bool bare_capital = unit.size() == 1 && std::isupper(static_cast<unsigned char>(unit[0])) != 0;
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  if (unit.empty() || unit == "b") return 1;
  const size_t index = std::string_view("kmgt").find(unit[0]);
  if (index == std::string_view::npos) return std::nullopt;
  const std::string suffix = unit.substr(1);
  if (bare_capital || suffix == "i" || suffix == "ib") return std::pow(1024, index + 1);
  if (suffix.empty() || suffix == "b") return std::pow(1000, index + 1);
  return std::nullopt;
}

}  // namespace

uint64_t parse_size(std::string_view text) {
  const auto quantity = split_quantity(text);
  const auto factor = quantity ? bytes_per(quantity->unit) : std::nullopt;
  if (!factor || quantity->number * *factor >= 0x1p63) {
    fail("'{}' is not a size. Write it as 512MiB, 1.5GB, 8G or plain bytes.", text);
  }
  return std::llround(quantity->number * *factor);
}

Seconds parse_duration(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 6> kUnits{
      {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}}};
  if (const auto quantity = split_quantity(text)) {
    for (const auto& [unit, seconds] : kUnits) {
      if (unit == quantity->unit) return Seconds(quantity->number * seconds);
    }
  }
  fail("'{}' is not a duration. Write it as 500ms, 30s, 20m or 2h.", text);
}

std::string format_size(uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

std::string format_count(uint64_t count) {
  std::string digits = std::to_string(count);
  for (int at = static_cast<int>(digits.size()) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

}  // namespace stoker
