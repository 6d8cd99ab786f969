#pragma once

#include <chrono>
#include <cstddef>

#include "base/error.h"

namespace stoker::grammar {

// What all schemas of one grammar may cost together. Both functions throw Error once it is used up.
class SchemaBudget {
 public:
  // Combinations are counted, so that too many are refused at once and on any machine.
  void spend(size_t work) {
    work_ += work;
    if (work_ > kMaxWork)
      fail("the schemas are too large, or their anyOf, oneOf and allOf combine in too many ways");
    check_time();
  }

  // For all else that a schema can have done over and over.
  void check_time() const {
    if (std::chrono::steady_clock::now() - start_ > kMaxTime)
      fail("the schemas take more than {} s to compile", kMaxTime.count());
  }

 private:
  static constexpr size_t kMaxWork = 2'000'000;
  static constexpr std::chrono::seconds kMaxTime{5};

  size_t work_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace stoker::grammar
