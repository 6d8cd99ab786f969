#include "base/error.h"

#include <cstdio>
#include <cstdlib>

namespace stoker {

void abort_on_broken_invariant(const char* condition, const char* file, int line) {
  fmt::print(stderr, "internal error: {}:{}: `{}` does not hold. Please report this.\n", file, line,
             condition);
  std::abort();
}

}  // namespace stoker
