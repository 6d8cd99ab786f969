#pragma once

#include <cstdint>
#include <span>

#include "base/ids.h"

namespace stoker {

// Limits which tokens a request may generate, as a grammar does. Called on the engine's thread, so an
// implementation does its work on another: `accept` starts on the next mask, and `allowed` is called as late
// as possible. An Error thrown by either fails this request alone.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Waits for the next token's mask: bit t % 32 of word t / 32 allows token t, and tokens past its end are
  // forbidden. An empty span allows all. Valid until `accept`.
  virtual std::span<const uint32_t> allowed() = 0;

  // Gets each generated token but the last.
  virtual void accept(TokenId token) = 0;
};

}  // namespace stoker
