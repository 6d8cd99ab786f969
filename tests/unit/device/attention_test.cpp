#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/device_test.h"

// rotate_and_store and attend, together, since only the device knows what lies between them.
namespace stoker {
namespace {

struct Layer {
  HeadShape shape;
  int window = 0;
  RopePairing pairing = RopePairing::kHalves;
  int unrotated = 0;  // Dimensions.
  float magnitude = 1;
  bool bias = false;
  bool head_norms = false;
  SumsForm form;
  KvType kv_type = KvType::kHalf;
  bool is_gated = false;
  bool gates_come_last = false;
  bool values_are_keys = false;
  bool normalizes_values = false;
  bool sinks = false;
  bool decodes_long_contexts = false;
  bool shares_kv = false;  // The step's queries come from a second call, which has no keys or values.
  RopeSections sections = {};
  RopeOffsets (*rope_offsets)(int position) = nullptr;
};

// One sequence's share of a step. With no rows it is padding, and takes up a row among the single ones.
struct Chunk {
  int cached;
  int rows;

  int length() const { return cached + rows; }
};

class AttentionTest : public DeviceTest {
 protected:
  static constexpr int kMostTokens = 512;

  // Starts a device, and invents the sequences with their pages: scattered, and full of NaNs.
  void prepare(const Layer& layer, const std::vector<Chunk>& chunks, int threads = 2) {
    random_ = {};
    layer_ = layer;
    const auto [heads, kv_heads, dim] = layer.shape;
    const int columns = ((layer.is_gated ? 2 : 1) * heads + (layer.values_are_keys ? 1 : 2) * kv_heads) * dim;
    start({.tokens = kMostTokens,
           .logit_rows = 256,
           .inputs = heads * dim,
           .outputs = columns,
           .weights = static_cast<size_t>(columns) * heads * dim,
           .vocab_size = 256,
           .context_length = 16384,
           .heads = {layer.shape}},
          threads);

    int pages = 0;
    sequences_.clear();
    for (const Chunk& chunk : chunks) {
      sequences_.push_back({random_.normal(chunk.length(), columns, 1.25F), pages});
      pages += divide_up(chunk.length(), kPageTokens);
    }
    page_table_ = random_.shuffled(pages + 3);
    const size_t stride = kv_page_bytes(kv_heads, dim, layer.kv_type) + 512;

    frequencies_.resize((dim - layer.unrotated) / 2);
    for (size_t i = 0; i < frequencies_.size(); ++i)
      frequencies_[i] = std::pow(1e4, -1.0 * i / frequencies_.size());
    bias_ = layer.bias ? random_.normal(1, columns, 0.5F) : Table();
    query_norm_ = layer.head_norms ? random_.normal(1, dim, 0.3F, 1.2F) : Table();
    key_norm_ = layer.head_norms ? random_.normal(1, dim, 0.3F, 1.2F) : Table();
    sinks_ = layer.sinks ? random_.normal(1, heads, 4, 3) : Table();
    on_host_ = rotation(
        [](const std::vector<float>& numbers) { return numbers.empty() ? nullptr : numbers.data(); });
    on_device_ = rotation([&](const std::vector<float>& numbers) { return put(numbers); });
    on_device_.pages = {poisoned(page_table_.size() * stride), stride, layer.kv_type};
  }

  Table& projected(int sequence) { return sequences_[sequence].qkv; }

  void store_cached(const std::vector<Chunk>& chunks) {
    for (size_t index = 0; index < chunks.size(); ++index) {
      for (int first = 0; first < chunks[index].cached; first += kMostTokens) {
        Rows rows;
        append(sequences_[index], {first, std::min(kMostTokens, chunks[index].cached - first)}, rows);
        rotate(rows, {});
      }
    }
  }

  // Returns the output of each chunk.
  std::vector<Table> step(const std::vector<Chunk>& chunks) {
    Rows rows;
    std::vector<SequenceRows> sequences;
    AttendArgs args = {.shape = layer_.shape,
                       .window = layer_.window,
                       .pages = on_device_.pages,
                       .page_table = put(page_table_),
                       .sinks = put(sinks_.numbers),
                       .decodes_long_contexts = layer_.decodes_long_contexts};
    for (const Chunk& chunk : chunks) {
      const Sequence& sequence = sequences_[args.sequence_count];
      sequences.push_back({rows.qkv.rows, chunk.rows, chunk.length(), sequence.first_page});
      append(sequence, chunk, rows);
      if (chunk.rows <= 1 && args.decode_rows == args.sequence_count) ++args.decode_rows;
      ++args.sequence_count;
      args.most_rows = std::max(args.most_rows, chunk.rows);
    }
    args.sequences = put(sequences);
    const RotateAndStoreArgs rotated = rotate(rows, layer_.form);
    args.query = layer_.shares_kv ? rotate_queries(rows.qkv, rotated) : rotated.query;
    args.gate = rotated.gate;
    args.out = poisoned(args.query.rows, args.query.columns);
    device().attend(args);

    const Table out = get(args.out);
    std::vector<Table> outputs;
    outputs.reserve(sequences.size());
    for (const SequenceRows& sequence : sequences)
      outputs.push_back(out.slice(sequence.first_row, sequence.rows));
    return outputs;
  }

  // Sixteen levels leave an error of a tenth in each key and value. A wrong place or scale gives more than 1.
  double tolerance_for(KvType type) const {
    return type == KvType::kQ4 ? 0.4 : type == KvType::kQ8 ? 2.5e-2 : tolerance(2e-3, 2e-2);
  }

  void check(const Layer& layer, const std::vector<Chunk>& chunks) {
    prepare(layer, chunks);
    check_prepared(layer, chunks);
  }

  void check_prepared(const Layer& layer, const std::vector<Chunk>& chunks) {
    store_cached(chunks);
    const std::vector<Table> outputs = step(chunks);
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Table expected = expected_output(sequences_[i].qkv, chunks[i].rows);
      EXPECT_TRUE(is_close(outputs[i], expected, tolerance_for(layer.kv_type)))
          << fmt::format(
                 "sequence {} of {}: {} rows after {}; {} heads, {} KV heads of {}; window {}; adjacent "
                 "pairs {}, "
                 "unrotated {}, bias {}, norms {}; ",
                 i, chunks.size(), chunks[i].rows, chunks[i].cached, layer.shape.heads, layer.shape.kv_heads,
                 layer.shape.head_dim, layer.window, layer.pairing == RopePairing::kAdjacent, layer.unrotated,
                 layer.bias, layer.head_norms)
          << layer.form;
    }
  }

 private:
  struct Sequence {
    Table qkv;
    int first_page;
  };

  struct Rows {
    Table qkv;
    std::vector<TokenPlace> places;
  };

  template <typename Locate>
  RotateAndStoreArgs rotation(const Locate& locate) {
    return {.shape = layer_.shape,
            .bias = locate(bias_.numbers),
            .query_norm = locate(query_norm_.numbers),
            .key_norm = locate(key_norm_.numbers),
            .epsilon = 0.1F,
            .frequencies = locate(frequencies_),
            .rotated_pairs = static_cast<int>(frequencies_.size()),
            .magnitude = layer_.magnitude,
            .pairing = layer_.pairing,
            .gates_come_last = layer_.gates_come_last,
            .values_are_keys = layer_.values_are_keys,
            .normalizes_values = layer_.normalizes_values,
            .sections = layer_.sections};
  }

  void append(const Sequence& sequence, Chunk chunk, Rows& rows) {
    const Table added = chunk.rows > 0 ? sequence.qkv.slice(chunk.cached, chunk.rows)
                                       : random_.normal(1, sequence.qkv.columns);
    rows.qkv.numbers.insert(rows.qkv.numbers.end(), added.numbers.begin(), added.numbers.end());
    rows.qkv.rows += added.rows;
    rows.qkv.columns = added.columns;
    if (chunk.rows == 0) rows.places.push_back({0, -1});
    for (int position = chunk.cached; position < chunk.length(); ++position) {
      rows.places.push_back({position, page_table_[sequence.first_page + position / kPageTokens]});
      if (layer_.rope_offsets) rows.places.back().rope_offsets = layer_.rope_offsets(position);
    }
  }

  RotateAndStoreArgs rotate(const Rows& rows, SumsForm form) {
    RotateAndStoreArgs args = on_device_;
    args.qkv = put_sums(rows.qkv, form);
    args.places = put(rows.places);
    args.query = poisoned(rows.qkv.rows, layer_.shape.heads * layer_.shape.head_dim);
    if (layer_.is_gated) args.gate = poisoned(args.query.rows, args.query.columns);
    device().rotate_and_store(args);
    return args;
  }

  Activations rotate_queries(const Table& qkv, RotateAndStoreArgs args) {
    args.shape.kv_heads = 0;
    args.qkv = put_sums(cut_columns(qkv, 0, args.query.columns));
    args.query = poisoned(args.query.rows, args.query.columns);
    device().rotate_and_store(args);
    return args.query;
  }

  // Columns past the end go back by `wrap`.
  static Table cut_columns(const Table& table, int first, int count, int wrap = 0) {
    Table cut(table.rows, count);
    for (int row = 0; row < cut.rows; ++row) {
      for (int i = first; i < first + count; ++i)
        cut.row(row)[i - first] = table.row(row)[i < table.columns ? i : i - wrap];
    }
    return cut;
  }

  Table expected_output(const Table& projected, int rows) const {
    const int query_width = layer_.shape.heads * layer_.shape.head_dim;
    const int kv_width = layer_.shape.kv_heads * layer_.shape.head_dim;
    const int width = query_width + 2 * kv_width;
    const auto attend = [&](const Table& qkv) {
      return reference::attend(reference::rotate(qkv, on_host_, layer_.rope_offsets), rows, layer_.shape,
                               layer_.window, sinks_.numbers);
    };
    if (layer_.values_are_keys) return attend(cut_columns(projected, 0, width, kv_width));
    if (!layer_.is_gated) return attend(projected);
    const auto [qkv, gates] = layer_.gates_come_last ? std::pair(cut_columns(projected, 0, width),
                                                                 cut_columns(projected, width, query_width))
                                                     : reference::split_gates(projected, layer_.shape);
    Table out = attend(qkv);
    const Table last_gates = gates.slice(gates.rows - rows, rows);
    for (size_t i = 0; i < out.numbers.size(); ++i)
      out.numbers[i] *= reference::sigmoid(last_gates.numbers[i]);
    return out;
  }

  Layer layer_{};
  std::vector<Sequence> sequences_;
  std::vector<PageId> page_table_;
  std::vector<float> frequencies_;
  Table bias_;
  Table query_norm_;
  Table key_norm_;
  Table sinks_;
  RotateAndStoreArgs on_host_{};
  RotateAndStoreArgs on_device_{};
};

STOKER_TEST_ON_ALL_DEVICES(AttentionTest);

constexpr HeadShape kHeadShapes[] = {{2, 2, 64},  {9, 3, 64}, {8, 2, 128},
                                     {7, 1, 128}, {8, 1, 64}, {4, 1, 256}};

TEST_P(AttentionTest, Decodes) {
  for (const HeadShape shape : kHeadShapes) {
    check({shape}, {{0, 1}});
    check({shape}, {{15, 1}, {16, 1}, {300, 1}, {0, 1}, {63, 1}, {0, 0}, {0, 0}, {0, 0}});
  }
}

TEST_P(AttentionTest, DecodesManySequences) {
  std::vector<Chunk> chunks;
  for (const int cached : random_.shuffled(on_cpu() ? 40 : 130)) chunks.push_back({cached, 1});
  check({{8, 2, 128}}, chunks);
}

TEST_P(AttentionTest, Prefills) {
  for (const HeadShape shape : kHeadShapes) check({shape}, {{0, 150}});
  check({{4, 1, 128}}, {{0, kMostTokens}});
}

TEST_P(AttentionTest, MixesDecodeRowsWithChunks) {
  for (const HeadShape shape : kHeadShapes)
    check({shape}, {{40, 1}, {257, 1}, {0, 2}, {250, 19}, {7, 1}, {32, 65}});
}

TEST_P(AttentionTest, ReadsLongContexts) {
  check({{4, 1, 128}}, {{5000, 1}});
  check({{2, 2, 64}}, {{3, 1}, {2047, 1}, {3000, 21}});
  if (on_cpu()) return;
  check({{32, 8, 128}}, {{9000, 1}, {100, 1}});
  for (const KvType type : {KvType::kHalf, KvType::kQ8, KvType::kQ4}) {
    check({.shape = {16, 8, 64}, .kv_type = type, .decodes_long_contexts = true},
          {{3, 1}, {6000, 1}, {900, 1}});
    check({.shape = {4, 1, 128}, .kv_type = type}, {{4000, 100}});
    check({.shape = {6, 1, 256}, .kv_type = type, .is_gated = true}, {{3001, 1}, {2500, 50}, {9, 3}});
  }
}

TEST_P(AttentionTest, KeepsToTheWindow) {
  for (const int window : {1, 20, 64, 300}) {
    check({.shape = {4, 1, 64}, .window = window}, {{700, 1}, {10, 1}, {0, 90}, {500, 70}});
    check({.shape = {2, 2, 128}, .window = window}, {{1000, 1}});
  }
}

TEST_P(AttentionTest, AppliesEachSetting) {
  const std::vector<Chunk> chunks = {{50, 1}, {5, 20}};
  for (const HeadShape shape : {HeadShape{6, 2, 64}, {4, 1, 128}, {2, 1, 256}}) {
    for (const RopePairing pairing : {RopePairing::kHalves, RopePairing::kAdjacent}) {
      check({.shape = shape, .pairing = pairing, .magnitude = 1.15F}, chunks);
      check({.shape = shape, .pairing = pairing, .unrotated = shape.head_dim * 3 / 4, .magnitude = 1.15F},
            chunks);
      check({.shape = shape, .pairing = pairing, .bias = true}, chunks);
      check({.shape = shape, .pairing = pairing, .head_norms = true}, chunks);
    }
    for (const SumsForm form : kSumsForms)
      check({.shape = shape, .bias = true, .head_norms = true, .form = form}, chunks);
  }
}

TEST_P(AttentionTest, TurnsEachPairByItsOwnAxis) {
  const auto offsets = [](int position) {
    return RopeOffsets{-position / 2, position / 5 - position, -(position % 7)};
  };
  check({.shape = {4, 1, 256}, .unrotated = 192, .sections = {11, 10}, .rope_offsets = offsets},
        {{40, 1}, {9, 50}});
  check({.shape = {2, 2, 64}, .sections = {2, 5}, .rope_offsets = offsets}, {{0, 30}});
}

TEST_P(AttentionTest, AppliesOutputGates) {
  for (const HeadShape shape : {HeadShape{3, 1, 64}, {12, 2, 256}}) {
    check({.shape = shape, .unrotated = shape.head_dim * 3 / 4, .head_norms = true, .is_gated = true},
          {{300, 1}, {0, 0}, {5, 20}});
  }
  check({.shape = {16, 1, 128}, .is_gated = true, .gates_come_last = true}, {{30, 1}, {5, 20}});
}

TEST_P(AttentionTest, GivesSinksTheirShare) {
  for (const int window : {0, 20})
    check({.shape = {8, 1, 64}, .window = window, .sinks = true}, {{0, 1}, {700, 1}, {0, 40}});
  check({.shape = {2, 1, 64}, .sinks = true}, {{3000, 3}});
}

TEST_P(AttentionTest, TakesKeysAsValuesAndNormalizesThem) {
  for (const bool values_are_keys : {false, true}) {
    check({.shape = {4, 2, 64},
           .head_norms = true,
           .values_are_keys = values_are_keys,
           .normalizes_values = true},
          {{50, 1}, {5, 20}});
  }
}

TEST_P(AttentionTest, RotatesQueriesAlone) {
  check({.shape = {3, 1, 64}, .head_norms = true, .shares_kv = true}, {{50, 1}, {5, 20}});
}

TEST_P(AttentionTest, TakesHeadsOf512) {
  for (const KvType type : {KvType::kHalf, KvType::kQ8, KvType::kQ4}) {
    check({.shape = {4, 2, 512}, .kv_type = type}, {{0, 1}, {100, 1}, {0, 0}, {0, 2}, {30, 41}});
    if (on_cpu()) continue;
    check({.shape = {8, 1, 512}, .kv_type = type}, {{1500, 1}, {1200, 30}});
    check({.shape = {2, 1, 512}, .window = 70, .kv_type = type}, {{200, 1}, {0, 200}});
    check({.shape = {2, 1, 320}, .kv_type = type}, {{100, 1}, {30, 50}});
  }
}

TEST_P(AttentionTest, RefusesWideQuantisedHeadsWhoseScalesItCannotCopy) {
  if (on_cpu()) GTEST_SKIP() << "The CPU reads scales where they are.";
  check({.shape = {2, 1, 288}}, {{30, 50}});
  EXPECT_THROW(check({.shape = {2, 1, 288}, .kv_type = KvType::kQ8}, {{30, 50}}), Error);
}

TEST_P(AttentionTest, KeepsKeysAndValuesInEightOrFourBits) {
  for (const KvType type : {KvType::kQ8, KvType::kQ4}) {
    for (const HeadShape shape : kHeadShapes) {
      check({.shape = shape, .kv_type = type}, {{0, 1}, {300, 1}, {63, 1}, {0, 0}});
      check({.shape = shape, .kv_type = type}, {{40, 1}, {250, 19}, {0, 70}});
    }
    check({.shape = {4, 1, 128}, .kv_type = type}, {{3000, 1}});
    check(
        {.shape = {4, 2, 64}, .window = 40, .pairing = RopePairing::kAdjacent, .bias = true, .kv_type = type},
        {{100, 1}, {30, 50}});
    for (const int dim : {32, 96, 160}) check({.shape = {2, 2, dim}, .kv_type = type}, {{100, 1}, {30, 50}});
  }
}

// Its weight beside that of the keys before it is more than a float can hold.
TEST_P(AttentionTest, TakesALateKeyThatTowersOverTheOthers) {
  constexpr int kDim = 64;
  const Layer layer{.shape = {1, 1, kDim}, .unrotated = kDim - 2};
  std::vector<Chunk> chunks(200, {8, 1});  // A crowd, so that one block has all keys of a sequence.
  chunks.back() = {1200, 300};
  prepare(layer, chunks);
  Table& qkv = projected(static_cast<int>(chunks.size()) - 1);
  for (int row = 1200; row < qkv.rows; ++row) qkv.row(row)[kDim - 1] = row % 3 == 0 ? 0 : 4;
  qkv.row(700)[2 * kDim - 1] = 256;
  check_prepared(layer, chunks);
}

// Or broken weights would give wrong text, and no error.
TEST_P(AttentionTest, PassesOnNansInKeysAndValues) {
  if (on_cpu()) GTEST_SKIP() << "promised on CUDA only";
  const std::vector<Chunk> chunks = {{20, 1}, {20, 5}};
  for (const KvType type : {KvType::kHalf, KvType::kQ8, KvType::kQ4}) {
    for (const int column : {64 + 3, 128 + 3}) {
      prepare({.shape = {1, 1, 64}, .kv_type = type}, chunks);
      for (const int sequence : {0, 1}) projected(sequence).row(7)[column] = NAN;
      store_cached(chunks);
      for (const Table& out : step(chunks)) EXPECT_TRUE(std::isnan(out.row(0)[3])) << column;
    }
  }
}

TEST_P(AttentionTest, TakesAnyEvenHeadSize) {
  if (!on_cpu()) GTEST_SKIP() << "promised on the CPU only";
  for (const int dim : {6, 16, 42, 80, 100})
    check({.shape = {4, 2, dim}, .head_norms = true}, {{300, 1}, {3, 29}});
  check({{64, 1, 16}}, {{20, 1}, {3, 5}});
}

TEST_P(AttentionTest, GivesEachTokenTheSameBitsInAnyChunking) {
  if (!is_batch_invariant()) GTEST_SKIP() << "not promised";
  for (const Layer& layer : {Layer{.shape = {3, 1, 80}}, Layer{.shape = {3, 1, 80}, .window = 270},
                             Layer{.shape = {3, 1, 96}, .kv_type = KvType::kQ8},
                             Layer{.shape = {3, 1, 96}, .kv_type = KvType::kQ4}}) {
    const Chunk all = {400, 200};
    prepare(layer, {all}, 1);
    store_cached({all});
    const Table whole = step({all})[0];

    prepare(layer, {all}, 3);
    store_cached({all});
    int done = 0;
    for (const int rows : {1, 2, 70, 37, 1, 1, 1, 12, 1, 74}) {
      EXPECT_TRUE(step({{all.cached + done, rows}})[0] == whole.slice(done, rows))
          << rows << " rows after " << done;
      done += rows;
    }
  }
}

// Alone, a long context is cut between many blocks. In a crowd, or with many rows, one block has it all.
TEST_P(AttentionTest, GivesALongContextTheSameBitsAloneAndInACrowd) {
  if (!GetParam().is_batch_invariant)
    GTEST_SKIP() << "only a GPU divides the work differently at these sizes";
  for (const Layer& layer : {Layer{.shape = {12, 2, 256}, .is_gated = true}, Layer{.shape = {2, 1, 512}},
                             Layer{.shape = {8, 1, 64}, .window = 1500, .sinks = true},
                             Layer{.shape = {4, 1, 128}, .kv_type = KvType::kQ8}}) {
    const Chunk all = {layer.shape.head_dim < 256 ? 18300 : 2500, 300};
    std::vector<Chunk> crowd(200, {40, 1});
    crowd.front() = all;
    prepare(layer, crowd);
    store_cached(crowd);
    const Table whole = step(crowd)[0];
    int done = 0;
    for (const int rows : {1, 4, 50, 1, 244}) {
      EXPECT_TRUE(step({{all.cached + done, rows}})[0] == whole.slice(done, rows))
          << rows << " rows after " << done << ", heads of " << layer.shape.head_dim;
      done += rows;
    }
  }
}

}  // namespace
}  // namespace stoker
