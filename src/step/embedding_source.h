#pragma once

#include <memory>
#include <span>

#include "base/sha256.h"

namespace stoker {

// Embeddings that take long to make and much memory to keep, as an image's do. The scheduler claims them only
// for as long as it computes their tokens, and not at all if those are cached. Safe from any thread.
class EmbeddingSource {
 public:
  class Claim {
   public:
    virtual ~Claim() = default;
    virtual std::span<const float> rows() const = 0;  // [rows, the model's width]; empty until they are made.
  };

  virtual ~EmbeddingSource() = default;

  // Stands for all that the embeddings depend on.
  virtual const Digest& digest() const = 0;

  // Returns at once. Whoever makes the embeddings wakes the engine when they are there.
  virtual std::shared_ptr<const Claim> claim() const = 0;
};

}  // namespace stoker
