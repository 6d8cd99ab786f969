#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "schedule/request.h"

namespace stoker {

// Embeddings that are there once a claim has been asked for them `delay` times.
class GivenEmbeddings final : public EmbeddingSource {
 public:
  GivenEmbeddings(std::vector<float> given, int delay)
      : numbers(std::move(given)),
        digest_(Sha256().add(std::as_bytes(std::span(numbers))).finish()),
        delay_(delay) {}

  static const GivenEmbeddings& of(const InputEmbeddings& input) {
    return static_cast<const GivenEmbeddings&>(*input.source);
  }

  const Digest& digest() const override { return digest_; }

  std::shared_ptr<const Claim> claim() const override {
    auto made = std::make_shared<LateClaim>(numbers, delay_);
    claims.push_back(made);
    return made;
  }

  const std::vector<float> numbers;
  mutable std::vector<std::weak_ptr<const Claim>> claims;

 private:
  struct LateClaim final : Claim {
    LateClaim(std::span<const float> given, int delay) : numbers(given), refusals_left(delay) {}
    std::span<const float> rows() const override { return refusals_left-- > 0 ? numbers.first(0) : numbers; }

    std::span<const float> numbers;
    mutable int refusals_left;
  };

  Digest digest_;
  int delay_;
};

inline InputEmbeddings given_at(int position, std::vector<float> numbers, int width = 1, int delay = 0) {
  const int count = static_cast<int>(numbers.size()) / width;
  return {position, count, std::make_shared<GivenEmbeddings>(std::move(numbers), delay)};
}

}  // namespace stoker
