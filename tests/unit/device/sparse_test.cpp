#include <algorithm>
#include <cmath>
#include <complex>
#include <functional>
#include <numeric>

#include <fmt/core.h>

#include "device/device_test.h"
#include "device/sparse_operations.h"

// The indexer and sparse attention together, since only the device knows what lies between them.
namespace stoker {
namespace {

struct SparseLayer {
  HeadShape shape;
  IndexShape index;
  KvType kv_type = KvType::kHalf;
  SumsForm form;
  int context = 8192;
};

// One sequence's share of a step. With no rows it is padding.
struct SparseChunk {
  int cached;
  int rows;
};

class SparseTest : public DeviceTest {
 protected:
  static constexpr int kMostTokens = 512;
  static constexpr float kEpsilon = 1e-6F;

  void check(const SparseLayer& layer, const std::vector<SparseChunk>& chunks) {
    prepare(layer, chunks);
    for (size_t i = 0; i < chunks.size(); ++i) {
      // Steps end inside groups, and their last rows are rolled back.
      for (int first = 0; first < chunks[i].cached;) {
        const int rows = std::min(kMostTokens - 9, chunks[i].cached - first);
        Table projected = sequences_[i].projected.slice(first, rows);
        const Table rejected = random_.normal(5, projected.columns);
        projected.numbers.insert(projected.numbers.end(), rejected.numbers.begin(), rejected.numbers.end());
        projected.rows += rejected.rows;
        store(projected, {{0, projected.rows, first + projected.rows, sequences_[i].first_page}});
        first += rows;
      }
    }
    Table projected(0, sequences_.front().projected.columns);
    std::vector<SequenceRows> listed;
    for (const auto [cached, rows] : chunks) {
      const Invented& sequence = sequences_[listed.size()];
      listed.push_back({projected.rows, rows, cached + rows, sequence.first_page});
      const Table own = rows > 0 ? sequence.projected.slice(cached, rows) : Table(1, projected.columns);
      projected.numbers.insert(projected.numbers.end(), own.numbers.begin(), own.numbers.end());
      projected.rows += own.rows;
    }
    const AttendSparseArgs args = select_and_attend(projected, listed);
    const std::vector<int32_t> selected = get(args.selected.data, projected.rows * layer.index.budget_groups);
    const Table out = get(args.dense.out);
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Table keys = group_keys(sequences_[i].projected);
      const Table rotated = rotate_heads(sequences_[i].projected);
      // Of a long chunk only some rows are checked, in every place of a group.
      for (int offset = chunks[i].rows - 1; offset >= 0; offset -= chunks[i].rows > 64 ? 37 : 1) {
        SCOPED_TRACE(fmt::format("sequence {}, row {}", i, offset));
        const int row = listed[i].first_row + offset;
        const int length = chunks[i].cached + offset + 1;
        const std::span groups(&selected[row * layer.index.budget_groups],
                               std::min(layer.index.budget_groups, length / layer.index.group_tokens));
        ASSERT_TRUE(are_best(groups, scores(sequences_[i].projected, keys, length)));
        ASSERT_TRUE(is_close(out.slice(row, 1), attend_to(rotated, groups, length),
                             layer.kv_type == KvType::kQ4   ? 0.4
                             : layer.kv_type == KvType::kQ8 ? 3e-2
                                                            : tolerance(2e-3, 1e-2)));
      }
    }
  }

  bool has_equal_keys_ = false;

 private:
  struct Invented {
    Table projected;  // Queries with gates, keys, values, and then the indexer's.
    int first_page;
  };

  static constexpr RopeSections kSections{1, 1};
  static RopeOffsets offsets_at(int position) { return {-position / 2, position % 7, position % 5 * 30}; }

  int index_column() const {
    return 2 * (layer_.shape.heads + layer_.shape.kv_heads) * layer_.shape.head_dim;
  }

  void prepare(const SparseLayer& layer, const std::vector<SparseChunk>& chunks) {
    layer_ = layer;
    const int columns = index_column() + (layer.index.heads + 1) * layer.index.head_dim;
    start({.tokens = kMostTokens,
           .inputs = 64,
           .outputs = columns,
           .context_length = layer.context,
           .heads = {layer.shape},
           .indexers = {layer.index}});
    int pages = 0;
    sequences_.clear();
    for (const auto [cached, rows] : chunks) {
      Table& projected =
          sequences_.emplace_back(Invented{random_.normal(cached + rows, columns), pages}).projected;
      for (int row = 0; has_equal_keys_ && row < projected.rows; ++row)
        std::ranges::fill(projected.row(row).last(layer.index.head_dim), 0);
      pages += divide_up(cached + rows, kPageTokens) + 1;
    }
    page_table_ = random_.shuffled(pages);
    const size_t kv_bytes = kv_page_bytes(layer.shape.kv_heads, layer.shape.head_dim, layer.kv_type);
    const size_t stride = kv_bytes + IndexPages::page_bytes(layer.index);
    pages_ = {poisoned(pages * stride), stride, layer.kv_type};
    index_pages_ = {pages_.data + kv_bytes, stride};
    norms_ = random_.normal(2, layer.index.head_dim, 0.3F, 1);
  }

  // Returns the arguments that point to attention's queries and to the indexer's.
  std::pair<RotateAndStoreArgs, IndexTokensArgs> store(const Table& projected,
                                                       const std::vector<SequenceRows>& listed) {
    std::vector<TokenPlace> places(projected.rows, {0, -1});
    for (const SequenceRows& sequence : listed) {
      for (int i = 0; i < sequence.rows; ++i) {
        const int position = sequence.length - sequence.rows + i;
        places[sequence.first_row + i] = {position,
                                          page_table_[sequence.first_page + position / kPageTokens]};
      }
    }
    const int width = layer_.shape.heads * layer_.shape.head_dim;
    RotateAndStoreArgs rotation = rotation_of(layer_.shape, put(frequencies_));
    rotation.qkv = put_sums(projected, layer_.form);
    rotation.places = put(places);
    rotation.pages = pages_;
    rotation.query = poisoned(projected.rows, width);
    rotation.gate = poisoned(projected.rows, width);
    device().rotate_and_store(rotation);
    // Only the indexer gets positions on three axes here.
    for (TokenPlace& place : places) place.rope_offsets = offsets_at(place.position);
    const IndexTokensArgs index{.projected = rotation.qkv,
                                .first_column = index_column(),
                                .shape = layer_.index,
                                .query_norm = put(norms_.slice(0, 1).numbers),
                                .key_norm = put(norms_.slice(1, 1).numbers),
                                .epsilon = kEpsilon,
                                .frequencies = rotation.frequencies,
                                .rotated_pairs = rotation.rotated_pairs,
                                .magnitude = rotation.magnitude,
                                .places = put(places),
                                .sequences = {put(listed), static_cast<int>(listed.size())},
                                .pages = index_pages_,
                                .query = poisoned(projected.rows, layer_.index.heads * layer_.index.head_dim),
                                .sections = kSections};
    device().index_tokens(index);
    return {rotation, index};
  }

  AttendSparseArgs select_and_attend(const Table& projected, const std::vector<SequenceRows>& listed) {
    const auto [rotation, index] = store(projected, listed);
    const int budget = layer_.index.budget_groups;
    const int most_rows = std::ranges::max(listed, {}, &SequenceRows::rows).rows;
    const View<int32_t> selected{put(std::vector(projected.rows * budget, -1)), projected.rows, budget};
    const PageId* page_table = put(page_table_);
    device().select_groups(
        {index.query, layer_.index, index_pages_, page_table, index.sequences, most_rows, 0, selected});
    const AttendSparseArgs args{.dense = {.query = rotation.query,
                                          .shape = layer_.shape,
                                          .pages = pages_,
                                          .page_table = page_table,
                                          .sequences = index.sequences.sequences,
                                          .sequence_count = index.sequences.count,
                                          .most_rows = most_rows,
                                          .out = poisoned(projected.rows, rotation.query.columns),
                                          .gate = rotation.gate},
                                .index = layer_.index,
                                .selected = {selected.data, selected.rows, budget}};
    device().attend_sparse(args);
    return args;
  }

  static RotateAndStoreArgs rotation_of(HeadShape shape, const float* frequencies) {
    return {.shape = shape,
            .frequencies = frequencies,
            .rotated_pairs = 4,
            .magnitude = 1.1F,
            .pairing = RopePairing::kHalves};
  }

  std::vector<float> normalize_and_rotate(std::span<const float> head, int norm, int position) const {
    Table table(1, layer_.index.head_dim);
    std::ranges::copy(head, table.numbers.begin());
    std::vector<float> out = reference::normalize(table, norms_.row(norm), kEpsilon).numbers;
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const auto turned =
          std::complex(out[i], out[i + 4]) *
          std::polar(1.1F, static_cast<float>(position +
                                              offsets_at(position).of_pair(static_cast<int>(i), kSections)) *
                               frequencies_[i]);
      out[i] = turned.real();
      out[i + 4] = turned.imag();
    }
    return out;
  }

  Table group_keys(const Table& projected) const {
    const int size = layer_.index.group_tokens;
    Table keys(projected.rows / size, layer_.index.head_dim);
    for (int token = 0; token < keys.rows * size; ++token) {
      const std::span<float> key = keys.row(token / size);
      for (int i = 0; i < keys.columns; ++i)
        key[i] += projected.row(token).last(keys.columns)[i] / static_cast<float>(size);
      if ((token + 1) % size == 0)
        std::ranges::copy(normalize_and_rotate(key, 1, token + 1 - size), key.begin());
    }
    return keys;
  }

  std::vector<double> scores(const Table& projected, const Table& keys, int length) const {
    std::vector<double> all(length / layer_.index.group_tokens);
    for (int head = 0; head < layer_.index.heads; ++head) {
      const std::vector<float> query = normalize_and_rotate(
          projected.row(length - 1).subspan(index_column() + head * keys.columns, keys.columns), 0,
          length - 1);
      for (int group = 0; group < std::ssize(all); ++group)
        all[group] +=
            std::max(0.0, std::inner_product(query.begin(), query.end(), keys.row(group).begin(), 0.0));
    }
    return all;
  }

  // Keys are rounded, so groups that nearly tie may swap.
  testing::AssertionResult are_best(std::span<const int32_t> groups, std::vector<double> all) const {
    if (groups.empty()) return testing::AssertionSuccess();
    if (std::ranges::adjacent_find(groups, std::greater_equal{}) != groups.end() || groups.front() < 0 ||
        groups.back() >= std::ssize(all) || (has_equal_keys_ && groups.back() >= std::ssize(groups))) {
      return testing::AssertionFailure() << testing::PrintToString(std::vector(groups.begin(), groups.end()));
    }
    double worst = INFINITY;
    for (const int32_t group : groups) worst = std::min(worst, std::exchange(all[group], 0));
    if (std::ranges::max(all) <= worst + 0.005 * std::sqrt(layer_.index.head_dim))
      return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "a score of " << worst << " was preferred to " << std::ranges::max(all);
  }

  // Each row has its queries, keys and values, and then its gates.
  Table rotate_heads(const Table& projected) const {
    Table own(projected.rows, index_column());
    for (int row = 0; row < own.rows; ++row)
      std::copy_n(projected.row(row).begin(), own.columns, own.row(row).begin());
    const auto [plain, gates] = reference::split_gates(own, layer_.shape);
    const Table rotated = reference::rotate(plain, rotation_of(layer_.shape, frequencies_.data()));
    for (int row = 0; row < own.rows; ++row)
      std::ranges::copy(gates.row(row), std::ranges::copy(rotated.row(row), own.row(row).begin()).out);
    return own;
  }

  Table attend_to(const Table& rotated, std::span<const int32_t> groups, int length) const {
    const int width = layer_.shape.heads * layer_.shape.head_dim;
    const int size = layer_.index.group_tokens;
    const std::span<const float> own = rotated.row(length - 1);
    Table seen(0, rotated.columns - width);
    for (int position = 0; position < length; ++position) {
      if (position / size < length / size && !std::ranges::binary_search(groups, position / size)) continue;
      seen.numbers.insert(seen.numbers.end(), own.begin(), own.begin() + width);
      seen.numbers.insert(seen.numbers.end(), rotated.row(position).begin() + width,
                          rotated.row(position).end() - width);
      ++seen.rows;
    }
    Table out = reference::attend(seen, 1, layer_.shape, 0);
    for (int i = 0; i < width; ++i)
      out.numbers[i] *= static_cast<float>(reference::sigmoid(own.last(width)[i]));
    return out;
  }

  SparseLayer layer_;
  std::vector<Invented> sequences_;
  std::vector<int32_t> page_table_;
  std::vector<float> frequencies_{1, 0.1F, 0.01F, 0.001F};
  Table norms_;
  KvPages pages_{};
  IndexPages index_pages_{};
};

TEST_P(SparseTest, DecodesAndPromptsAttendToTheirBestGroups) {
  check({{4, 2, 24}, {3, 16, 4, 4}, KvType::kHalf, kSumsForms[3]},
        {{0, 1}, {19, 1}, {82, 1}, {0, 0}, {0, 45}, {50, 7}});
  check({{18, 1, 32}, {6, 72, 2, 5}, KvType::kQ8, kSumsForms[2]}, {{43, 1}, {13, 20}});
  check({{2, 1, 128}, {2, 256, 8, 3}}, {{63, 1}, {61, 12}});
  check({{2, 2, 8}, {1, 8, 1, 7}}, {{30, 1}, {0, 0}});
}

TEST_P(SparseTest, BudgetsOfSeveralSegments) {
  check({{2, 1, 32}, {4, 16, 4, 70}}, {{602, 1}, {250, 150}});
  check({{2, 1, 32}, {4, 16, 4, 70}, KvType::kQ8}, {{517, 3}});
  check({{2, 1, 64}, {4, 16, 4, 70}, KvType::kQ4}, {{517, 3}});
}

TEST_P(SparseTest, TiesGoToEarlierGroups) {
  has_equal_keys_ = true;
  check({{2, 1, 16}, {2, 16, 4, 40}}, {{700, 1}, {200, 3}});
}

TEST_P(SparseTest, PublishedShapeAndLongContexts) {
  if (on_cpu()) GTEST_SKIP() << "Only a GPU divides the work differently at these sizes.";
  check({{24, 2, 256}, {4, 128, 4, 512}}, {{2300, 1}});
  check({{12, 1, 256}, {4, 128, 4, 512}, KvType::kQ8, kSumsForms[1]}, {{1900, 300}});
  check({{1, 1, 16}, {4, 16, 4, 512}, KvType::kHalf, {}, 262144}, {{40002, 1}, {9000, 400}});
}

STOKER_TEST_ON_ALL_DEVICES(SparseTest);

}  // namespace
}  // namespace stoker
