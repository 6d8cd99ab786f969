#include "blocks/splitter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stoker {
namespace {

// What every device's kernels take.
constexpr int kColumnMultiple = 8;

// Scales may be shared by this many rows. A vocabulary too small for that is cut anywhere.
constexpr int kVocabularyUnit = 128;

// Of parts that follow each other along `axis`.
std::vector<WeightView> select_along(IndexRange WeightView::* axis, std::span<const WeightView> parts,
                                     const Selection& selection) {
  int length = 0;
  for (const WeightView& part : parts) length += (part.*axis).count;
  if (length != selection.length)
    fail("tensor {} is laid out in a way that cannot be split", parts.front().tensors.front()->name);

  std::vector<WeightView> kept;
  for (IndexRange run : selection.runs) {
    for (const WeightView& part : parts) {
      const int first = std::max(run.first, 0);
      const IndexRange within{first, std::min(run.end(), (part.*axis).count) - first};
      if (within.count > 0)
        kept.push_back(axis == &WeightView::rows ? part.cut_rows(within) : part.cut_columns(within));
      run.first -= (part.*axis).count;
    }
  }
  return kept;
}

}  // namespace

Selection& Selection::then(int count, int size, IndexRange kept) {
  runs.push_back({length + kept.first * size, kept.count * size});
  length += count * size;
  return *this;
}

IndexRange Splitter::share_of(int rank, int count, int unit, std::string_view things) const {
  const int units = count / unit;
  if (units < ranks()) fail("{} {} are too few for {} devices", count, things, ranks());
  int first = 0;
  int end = 0;
  double share_so_far = 0;
  for (int other = 0; other <= rank; ++other) {
    share_so_far += shares_[other];
    first = end;
    end = std::clamp(static_cast<int>(std::lround(share_so_far * units)), first + 1,
                     units - (ranks() - 1 - other));
  }
  return {first * unit, (rank + 1 == ranks() ? count : end * unit) - first * unit};
}

int Splitter::column_unit(const MatrixWeight& weight, int size) {
  int columns = kColumnMultiple;
  for (const WeightView& part : weight.parts) columns = std::lcm(columns, column_multiple(part.encoding));
  return columns / std::gcd(columns, size);
}

void Splitter::cut_outputs(MatrixWeight& weight, const Selection& rows) {
  weight.parts = select_along(&WeightView::rows, weight.parts, rows);
  note_cut(&weight);
}

void Splitter::cut_inputs(MatrixWeight& weight, const Selection& columns) {
  for (WeightView& part : weight.parts) {
    const std::vector<WeightView> runs = select_along(&WeightView::columns, {&part, 1}, columns);
    if (runs.size() == 1) {
      part = runs.front();
      continue;
    }
    if (weight.parts.size() > 1)
      fail("the columns of tensor {} cannot be picked apart", part.tensors.front()->name);
    int count = 0;
    for (const WeightView& run : runs) {
      weight.split.column_runs.push_back(run.columns);
      count += run.columns.count;
    }
    part = part.cut_columns({0, count});
  }
  weight.split.kind = MatrixSplit::Kind::kInputs;
  note_cut(&weight);
}

IndexRange Splitter::cut_vocabulary(MatrixWeight& weight) {
  const int tokens = weight.outputs();
  const int unit = tokens >= kVocabularyUnit * ranks() ? kVocabularyUnit : 1;
  std::vector<IndexRange>& rows = weight.split.rows_of_ranks;
  for (int rank = 0; rank < ranks(); ++rank) rows.push_back(share_of(rank, tokens, unit, "tokens"));
  weight.split.kind = MatrixSplit::Kind::kVocabulary;
  cut_outputs(weight, Selection().then(tokens, 1, rows[rank_]));
  return rows[rank_];
}

void Splitter::cut(VectorWeight& weight, const Selection& numbers) {
  if (weight.parts.empty()) return;
  // A table, such as a convolution's, is selected by its rows.
  const bool is_table = weight.parts.front().rows.count > 1;
  weight.parts = select_along(is_table ? &WeightView::rows : &WeightView::columns, weight.parts, numbers);
  note_cut(&weight);
}

void Splitter::share_out(RoutedExperts& experts) {
  experts.own = share(experts.count(), 1, "experts");
  note_cut(&experts);
}

void Splitter::note_cut(const void* weight) {
  mentioned_.push_back(weight);
  has_cut_ = true;
}

void Splitter::require_mentioned(const Declarations& block) const {
  const auto require = [&](const auto* weight) {
    if (weight->parts.empty() || std::ranges::count(mentioned_, weight) > 0) return;
    fail("Stoker cannot yet split tensor {}", weight->parts.front().tensors.front()->name);
  };
  for (const auto& [weight, use] : block.matrices) require(weight);
  for (const VectorWeight* weight : block.vectors) require(weight);
}

}  // namespace stoker
