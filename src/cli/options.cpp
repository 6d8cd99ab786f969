#include "cli/options.h"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>

#include "base/error.h"

namespace stoker::cli {
namespace {

template <typename T>
T parse_in_range(const std::string& text, T lowest, T highest, std::string_view kind) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  const bool in_range = value >= lowest && value <= highest;
  if (error != std::errc() || rest != end || !in_range) {
    fail("'{}' is not {} from {} to {}.", text, kind, lowest, highest);
  }
  return value;
}

}  // namespace

std::function<int64_t(const std::string&)> integer_between(int64_t lowest, int64_t highest) {
  return [=](const std::string& text) { return parse_in_range(text, lowest, highest, "a whole number"); };
}

std::function<double(const std::string&)> number_between(double lowest, double highest) {
  return [=](const std::string& text) { return parse_in_range(text, lowest, highest, "a number"); };
}

Option& Options::toggle(std::string names, bool& target, std::string help) {
  const auto set = [&target](const std::string& value) {
    if (value != "true" && value != "false") fail("'{}' is neither true nor false.", value);
    target = value == "true";
  };
  return add({std::move(names), "", std::move(help), set});
}

Option& Options::text(std::string names, std::string value_name, std::string& target, std::string help) {
  const auto set = [&target](const std::string& value) { target = value; };
  return add({std::move(names), std::move(value_name), std::move(help), set, target});
}

Option& Options::choice(std::string names, std::vector<std::string> choices, std::string& target,
                        std::string help) {
  std::string value_name = fmt::format("{}", fmt::join(choices, "|"));
  const auto set = [&target, choices = std::move(choices)](const std::string& value) {
    if (std::ranges::find(choices, value) == choices.end()) {
      fail("'{}' is not one of {}.", value, fmt::join(choices, ", "));
    }
    target = value;
  };
  return add({std::move(names), std::move(value_name), std::move(help), set, target});
}

Option& Options::integer(std::string names, int& target, int lowest, int highest, std::string help) {
  const auto set = [&target, parse = integer_between(lowest, highest)](const std::string& value) {
    target = static_cast<int>(parse(value));
  };
  // A default outside the range stands for "not given".
  const bool has_default = target >= lowest && target <= highest;
  return add({std::move(names), "N", std::move(help), set, has_default ? std::to_string(target) : ""});
}

Option& Options::number(std::string names, double& target, double lowest, double highest, std::string help) {
  const auto set = [&target, parse = number_between(lowest, highest)](const std::string& value) {
    target = parse(value);
  };
  const bool has_default = target >= lowest && target <= highest;
  return add({std::move(names), "X", std::move(help), set, has_default ? fmt::to_string(target) : ""});
}

Option& Options::size(std::string names, uint64_t& bytes, std::string help) {
  const auto set = [&bytes](const std::string& value) { bytes = parse_size(value); };
  return add({std::move(names), "SIZE", std::move(help), set, bytes > 0 ? format_size(bytes) : ""});
}

Option& Options::duration(std::string names, Seconds& target, std::string help) {
  const auto set = [&target](const std::string& value) { target = parse_duration(value); };
  return add({std::move(names), "TIME", std::move(help), set, fmt::format("{}s", target.count())});
}

}  // namespace stoker::cli
