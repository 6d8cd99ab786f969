#include "server/json/field.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace stoker::api {
namespace {

// Some clients write every number with a decimal point.
bool is_whole_between(const Json& value, double lowest, double highest) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::floor(number) && number >= lowest && number <= highest;
}

}  // namespace

Field::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Field::is_text() const { return *this && value_->is_string(); }
bool Field::is_list() const { return *this && value_->is_array(); }
bool Field::is_object() const { return *this && value_->is_object(); }
bool Field::is_set() const { return *this && *value_ != Json(value_->type()); }

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (!*this) return {nullptr, std::move(path)};
  const auto member = object().find(key);
  return {member == value_->end() ? nullptr : &*member, std::move(path)};
}

std::vector<Field> Field::items(size_t most) const {
  if (!*this) return {};
  expect(is_list(), "a list");
  if (value_->size() > most) refuse(fmt::format("has {} items; the limit is {}", value_->size(), most));
  std::vector<Field> fields;
  fields.reserve(value_->size());
  for (size_t index = 0; index < value_->size(); ++index) fields.push_back(item(index));
  return fields;
}

std::vector<std::pair<std::string_view, Field>> Field::members(size_t most) const {
  if (!*this) return {};
  if (object().size() > most) refuse(fmt::format("has {} keys; the limit is {}", value_->size(), most));
  std::vector<std::pair<std::string_view, Field>> fields;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    fields.emplace_back(key, Field(&value, fmt::format("{}.{:.40}", path_, key)));
  }
  return fields;
}

const Field& Field::required() const {
  if (!*this) refuse("is required");
  return *this;
}

const Json& Field::json() const { return *required().value_; }

const Json& Field::object() const {
  expect(is_object(), "an object");
  return *value_;
}

const std::string& Field::text() const {
  expect(is_text(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string_view Field::one_of(std::initializer_list<std::string_view> choices) const {
  if (std::ranges::find(choices, text()) == choices.end()) {
    refuse(fmt::format("must be one of '{}', not '{:.40}'", fmt::join(choices, "', '"), text()));
  }
  return text();
}

int Field::integer(int lowest, int highest) const {
  if (highest == kNoLimit && is_whole_between(json(), kNoLimit, INFINITY)) return kNoLimit;
  if (!is_whole_between(json(), lowest, highest)) {
    refuse(highest == kNoLimit ? fmt::format("must be an integer of at least {}", lowest)
                               : fmt::format("must be an integer from {} to {}", lowest, highest));
  }
  return value_->get<int>();
}

uint64_t Field::bits() const {
  expect(json().is_number_integer(), "an integer of at most 64 bits");
  return value_->get<uint64_t>();
}

float Field::number(float lowest, float highest) const {
  if (!json().is_number() || value_->get<double>() < lowest || value_->get<double>() > highest) {
    refuse(fmt::format("must be a number from {} to {}", lowest, highest));
  }
  return value_->get<float>();
}

std::vector<TokenId> Field::tokens(int vocab_size) const {
  expect(is_list(), "a list of token ids");
  std::vector<TokenId> ids;
  ids.reserve(value_->size());
  for (const Json& id : *value_) {
    if (!is_whole_between(id, 0, vocab_size - 1)) {
      item(ids.size()).refuse(fmt::format("must be a token id from 0 to {}", vocab_size - 1));
    }
    ids.push_back(id.get<TokenId>());
  }
  return ids;
}

Field Field::first() const {
  expect(is_list(), "a list");
  if (value_->empty()) refuse("must not be empty");
  return item(0);
}

bool Field::boolean_or(bool fallback) const {
  if (!*this) return fallback;
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

void Field::refuse(std::string_view complaint) const {
  const std::string subject = path_.empty() ? "The body" : fmt::format("'{}'", path_);
  throw ApiError(400, fmt::format("{} {}.", subject, complaint), path_);
}

Field Field::item(size_t index) const { return {&(*value_)[index], fmt::format("{}[{}]", path_, index)}; }

void Field::expect(bool holds, std::string_view kind) const {
  required();
  if (!holds) refuse(fmt::format("must be {}", kind));
}

}  // namespace stoker::api
