#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/ids.h"
#include "base/index_range.h"
#include "formats/stored_tensor.h"

namespace stoker {

// Embeddings of n-grams, found by hashing. The table has tens of gigabytes, of which a token reads a few
// kilobytes, so it is read where it lies in its mapped file.
class NgramTable {
 public:
  struct Shape {
    int tokens;  // Of the longest n-gram. The shortest has two.
    int heads_per_ngram;
    TokenId end_token;  // Stands for the tokens before a text's start, and for those before itself.

    int heads() const { return (tokens - 1) * heads_per_ngram; }
  };

  // With h = token[0] * multipliers[0] ^ token[-1] * multipliers[1] ^ ... over a head's n-gram, its row is
  // offsets[head] + h mod sizes[head].
  struct Constants {
    std::vector<int64_t> multipliers, offsets, sizes;
    float scale = 1;  // Of all the table's numbers.
  };

  // The shards are alike in type and width, and their rows follow each other. The constants may lie among
  // the weights, which a plan must not need, so only a Reader reads them.
  NgramTable(Shape shape, std::vector<const StoredTensor*> shards, std::function<Constants()> read_constants);

  const Shape& shape() const { return shape_; }
  int width() const { return shape_.heads() * static_cast<int>(shards_.front()->columns()); }
  uint64_t bytes() const;

  // Safe from any thread. `tokens` are those of a text, from its start or from enough before the position.
  class Reader {
   public:
    explicit Reader(const NgramTable& table);  // Throws Error if the constants do not suit the table.

    // The rows of all heads, joined, for the token at `position`.
    void read(std::span<const TokenId> tokens, int position, std::span<float> out) const;

    // Starts to read these tokens' rows from the disk, all at once and nothing beside them.
    void request(std::span<const TokenId> tokens, IndexRange positions) const;

    // Returns once they are in RAM.
    void prefetch(std::span<const TokenId> tokens, IndexRange positions) const;

   private:
    void for_each_row(std::span<const TokenId> tokens, IndexRange positions, auto visit) const;

    const NgramTable& table_;
    Constants constants_;
    std::vector<int64_t> shard_ends_;  // In rows.
    size_t row_bytes_;
  };

 private:
  Shape shape_;
  std::vector<const StoredTensor*> shards_;
  std::function<Constants()> read_constants_;
};

}  // namespace stoker
