#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "blocks/declarations.h"

namespace stoker {

// Of the rows of a matrix, its columns, or the numbers of a vector: those that one rank keeps.
struct Selection {
  // What comes next is `count` things, such as heads, of `size` each.
  Selection& then(int count, int size, IndexRange kept);

  std::vector<IndexRange> runs;
  int length = 0;  // Of all that has been described.
};

// What a block throws if it would be wrong even to run it whole beside blocks that are split.
class UnsplittableModel : public Error {
 public:
  using Error::Error;
};

// Cuts a block down to one rank's part, for tensor parallelism.
//
// A block's `split` narrows its shapes, and tells this what becomes of each of its weights. Its output must
// stay whole, so its last product goes through MatrixWeight::multiply. If it throws Error, as these methods
// do for a cut that cannot be made, or leaves a weight unmentioned, every rank runs the block as it was. So a
// weight that is added to a block later costs speed until `split` knows it, and never gives a wrong result.
class Splitter {
 public:
  // The shares, one for each rank, add up to 1.
  Splitter(int rank, std::span<const double> shares) : rank_(rank), shares_(shares) {}

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(shares_.size()); }

  // This rank's part of `count` things, in multiples of `unit`. The last rank also takes what is left over.
  IndexRange share(int count, int unit, std::string_view things) const {
    return share_of(rank_, count, unit, things);
  }

  // The fewest things, each of `size` columns, after which the matrix can be cut.
  static int column_unit(const MatrixWeight& weight, int size);

  void cut_outputs(MatrixWeight& weight, const Selection& rows);
  void cut_inputs(MatrixWeight& weight, const Selection& columns);
  IndexRange cut_vocabulary(MatrixWeight& weight);           // Returns the rows that are left.
  void cut(VectorWeight& weight, const Selection& numbers);  // An empty one stays so.
  void share_out(RoutedExperts& experts);                    // Each rank takes whole experts.

  // Every rank needs all of these.
  void keep(const auto&... weights) { (mentioned_.push_back(&weights), ...); }

  bool has_cut() const { return has_cut_; }

  // Throws Error if the block, which this has split, has a weight that was not mentioned.
  void require_mentioned(const Declarations& block) const;

 private:
  IndexRange share_of(int rank, int count, int unit, std::string_view things) const;
  void note_cut(const void* weight);

  int rank_;
  std::span<const double> shares_;
  std::vector<const void*> mentioned_;
  bool has_cut_ = false;
};

}  // namespace stoker
