#include "models/settings.h"

#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/model_file.h"

namespace stoker {
namespace {

bool is_number_in(const nlohmann::json& value, double lowest, double highest) {
  return value.is_number() && value.get<double>() >= lowest && value.get<double>() <= highest;
}

// 4096.0 counts: some tools write every number that way.
bool is_integer_from(const nlohmann::json& value, int lowest) {
  return is_number_in(value, lowest, INT_MAX) && std::trunc(value.get<double>()) == value.get<double>();
}

bool is_on(const nlohmann::json& value) { return !value.empty() && value != false && value != 0; }

std::string show_value(const nlohmann::json& value) {
  return excerpt(value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace

Settings::Settings(const nlohmann::json& object, std::string file, std::string prefix)
    : object_(&object), file_(std::move(file)), prefix_(std::move(prefix)) {}

bool Settings::mentions(std::string_view key) const { return object_->contains(prefix_ + std::string(key)); }

bool Settings::is_list(std::string_view key) const { return peek(key) != nullptr && peek(key)->is_array(); }

int Settings::count(std::string_view key, std::optional<int> if_absent) {
  if (const auto value = find_count(key)) return *value;
  if (if_absent) return *if_absent;
  reject(key, "a whole number");
}

double Settings::number(std::string_view key) {
  if (const auto value = find_number(key)) return *value;
  reject(key, "a number");
}

std::string Settings::text(std::string_view key) {
  if (const auto value = find_text(key)) return *value;
  reject(key, "a string");
}

std::optional<int> Settings::find_count(std::string_view key) { return find_integer(key, 1); }

std::optional<int> Settings::find_integer(std::string_view key, int lowest) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!is_integer_from(*value, lowest))
    reject(key, fmt::format("a whole number from {} to {}", lowest, INT_MAX));
  return value->get<int>();
}

std::optional<double> Settings::find_number(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!is_number_in(*value, FLT_MIN, FLT_MAX)) reject(key, "a number above 0");
  return value->get<double>();
}

std::optional<double> Settings::find_number(std::string_view key, double lowest, double highest) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!is_number_in(*value, lowest, highest))
    reject(key, fmt::format("a number from {} to {}", lowest, highest));
  return value->get<double>();
}

std::optional<bool> Settings::find_flag(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) reject(key, "true or false");
  return value->get<bool>();
}

std::optional<std::string> Settings::find_text(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) reject(key, "a string");
  return value->get<std::string>();
}

std::optional<Settings> Settings::find_object(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr || value->empty()) return std::nullopt;
  if (!value->is_object()) reject(key, "an object");
  Settings nested(*value, file_);
  nested.parents_ = label(key) + ".";
  return nested;
}

std::vector<std::string> Settings::find_texts(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &nlohmann::json::is_string))
    reject(key, "a list of strings");
  return {value->begin(), value->end()};
}

std::vector<bool> Settings::find_flags(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &nlohmann::json::is_boolean))
    reject(key, "a list of true and false");
  return value->get<std::vector<bool>>();
}

std::vector<float> Settings::find_numbers(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return {};
  if (!std::ranges::all_of(*value,
                           [](const nlohmann::json& item) { return is_number_in(item, -FLT_MAX, FLT_MAX); }))
    reject(key, "a number, or a list of them");
  return {value->begin(), value->end()};
}

std::vector<int> Settings::find_integers(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value == nullptr) return {};
  std::vector<int> integers;
  for (const nlohmann::json& item : *value) {  // A lone value is a range of one.
    if (!is_integer_from(item, INT_MIN)) reject(key, "a whole number, or a list of them");
    integers.push_back(item.get<int>());
  }
  return integers;
}

std::vector<int64_t> Settings::long_integers(std::string_view key, int count) {
  const nlohmann::json* const value = take(key);
  const auto suits = [](const nlohmann::json& item) {
    return item.is_number_integer() && item.get<int64_t>() >= 0;
  };
  if (value == nullptr || !value->is_array() || std::ssize(*value) != count ||
      !std::ranges::all_of(*value, suits))
    reject(key, fmt::format("a list of {} whole numbers", count));
  return value->get<std::vector<int64_t>>();
}

void Settings::ignore(std::string_view key) { read_.emplace(key); }

void Settings::refuse_if_on(std::string_view key) {
  const nlohmann::json* const value = take(key);
  if (value != nullptr && is_on(*value)) refuse(key);
}

void Settings::refuse_unread_if_on() const {
  for (const auto& [full_key, value] : object_->items()) {
    if (!full_key.starts_with(prefix_)) continue;
    const std::string_view key = std::string_view(full_key).substr(prefix_.size());
    if (!read_.contains(key) && is_on(value)) refuse(key);
  }
}

void Settings::refuse(std::string_view key) const {
  const nlohmann::json* const value = peek(key);
  STOKER_CHECK(value != nullptr);
  fail(
      "{} sets {} to {}, which changes what the model computes and which Stoker does not implement. Use a "
      "model without it.",
      file_, label(key), show_value(*value));
}

void Settings::reject(std::string_view key, std::string_view expected) const {
  const nlohmann::json* const value = peek(key);
  fail("{} in {} is {}, but must be {}. Correct it, or use another model.", label(key), file_,
       value == nullptr ? "missing" : show_value(*value), expected);
}

const nlohmann::json* Settings::peek(std::string_view key) const {
  const auto found = object_->find(prefix_ + std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const nlohmann::json* Settings::take(std::string_view key) {
  ignore(key);
  return peek(key);
}

std::string Settings::label(std::string_view key) const { return parents_ + prefix_ + excerpt(key); }

}  // namespace stoker
