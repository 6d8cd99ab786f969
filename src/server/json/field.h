#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "server/json/parser.h"

namespace stoker::api {

constexpr int kNoLimit = std::numeric_limits<int>::max();

// A place in a request's JSON, which may be empty: null counts as absent. Reading it as what it is not
// throws an ApiError that names the place. Borrows the JSON.
class Field {
 public:
  explicit Field(const Json& body) : value_(&body) {}

  explicit operator bool() const;
  bool is_text() const;
  bool is_list() const;
  bool is_object() const;
  bool is_set() const;  // Present, and none of false, 0, "", [] and {}.

  // These three take an absent field for an empty one.
  Field operator[](std::string_view key) const;
  std::vector<Field> items(size_t most = kNoLimit) const;
  std::vector<std::pair<std::string_view, Field>> members(size_t most) const;

  // These need the field to be present.
  const Field& required() const;
  const Json& json() const;
  const Json& object() const;
  const std::string& text() const;
  std::string_view one_of(std::initializer_list<std::string_view> choices) const;
  int integer(int lowest, int highest) const;
  uint64_t bits() const;  // Any integer, signed or not.
  float number(float lowest, float highest) const;
  std::vector<TokenId> tokens(int vocab_size) const;
  Field first() const;  // Of a list, which must have one.

  int integer_or(int fallback, int lowest, int highest) const {
    return *this ? integer(lowest, highest) : fallback;
  }
  bool boolean_or(bool fallback) const;
  std::string_view text_or(std::string_view fallback) const { return *this ? text() : fallback; }

  // `complaint` goes on from the field's name: "must be a list".
  [[noreturn]] void refuse(std::string_view complaint) const;

  const std::string& path() const { return path_; }

 private:
  Field(const Json* value, std::string path) : value_(value), path_(std::move(path)) {}

  Field item(size_t index) const;
  void expect(bool holds, std::string_view kind) const;

  const Json* value_;
  std::string path_;
};

}  // namespace stoker::api
