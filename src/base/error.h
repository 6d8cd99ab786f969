#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/core.h>

namespace stoker {

// A failure that the user can act on. Its message names the thing, the numbers and the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] void abort_on_broken_invariant(const char* condition, const char* file, int line);

}  // namespace stoker

// For what only a bug in Stoker can make false. Stays on in release builds.
#define STOKER_CHECK(condition) \
  ((condition) ? void() : ::stoker::abort_on_broken_invariant(#condition, __FILE__, __LINE__))
