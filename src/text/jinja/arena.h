#pragma once

#include <chrono>
#include <deque>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "text/jinja/limits.h"
#include "text/jinja/value.h"

namespace stoker::jinja {

// Owns every value of one rendering and frees them together, and counts its work and memory.
// Whatever passes a limit throws Error.
class Arena {
 public:
  explicit Arena(std::chrono::milliseconds time_limit = kMaxTime) : time_limit_(time_limit) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  void spend(uint64_t steps) {
    steps_ += steps;
    if (steps_ > kMaxSteps) refuse_work();
    if (++charges_ % kChargesPerClockReading == 0) check_time();
  }
  void spend_on_scan(size_t bytes) { spend(bytes / 16); }
  void count_memory(size_t count, size_t bytes_each = 1);

  template <typename T>
  T& keep(T object) {
    count_memory(sizeof(T));
    return std::get<std::deque<T>>(objects_).emplace_back(std::move(object));
  }

  Value make_list(std::vector<Value> items, List::Kind kind = List::Kind::kList);
  Value make_dict(Dict dict);
  Value make_dict(const std::vector<Value>& keys_and_values);  // Key, value, key, value, ...
  Text make_text(std::string own_bytes);

  // Both take amortised time in the size of `right` alone.
  Value join_strings(const Value& left, const Value& right);
  Value join_lists(const List& left, const List& right);

 private:
  static constexpr uint64_t kChargesPerClockReading = 64;

  [[noreturn]] static void refuse_work();
  void check_time() const;

  std::chrono::milliseconds time_limit_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  uint64_t charges_ = 0;
  uint64_t steps_ = 0;
  size_t bytes_ = 0;
  std::tuple<std::deque<MarkedText>, std::deque<Rope>, std::deque<std::vector<Value>>, std::deque<Dict>,
             std::deque<Namespace>, std::deque<Loop>, std::deque<Function>>
      objects_;
};

// Builds a string from pieces, each of which keeps its origin.
class Writer {
 public:
  explicit Writer(Arena& arena) : arena_(arena) {}

  Writer& add(Text text);
  Writer& add_string(const Value& string);
  Arena& arena() const { return arena_; }

  Text finish() { return Text(arena_.keep(std::move(out_))); }
  MarkedText release() { return std::move(out_); }

 private:
  Arena& arena_;
  MarkedText out_;
  std::vector<const Value*> pending_;  // Ropes are as deep as a conversation is long, so no recursion.
};

// Throws Error if a walk through lists and dicts has gone too deep.
void check_data_depth(int depth);

}  // namespace stoker::jinja
