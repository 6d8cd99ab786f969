#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "device/device_test.h"

namespace stoker {
namespace {

// One sequence's share of a step. With no rows it is padding. Those of at most one row come first.
struct Piece {
  int sequence;
  int start;
  int rows;
  StateId from;
  StateId to;
  int snapshot_rows = 0;  // After this many, the state is also saved to `snapshot`.
  StateId snapshot = kNoState;
};

class RecurrenceTest : public DeviceTest {
 protected:
  static constexpr int kStates = 12;

  // Starts a device whose states are full of NaNs. The heads' memories range from a token to thousands.
  void prepare(DeltaNetShape shape, const std::vector<int>& lengths, SumsForm form = {}, int threads = 2) {
    random_ = {};
    form_ = form;
    start({.tokens = 1024,
           .logit_rows = 1,
           .inputs = shape.value_width(),
           .outputs = shape.projected_width(),
           .weights = 256 * 256,
           .vocab_size = 256,
           .context_length = 4096,
           .recurrence = {shape}},
          threads);
    convolution_ = random_.normal(shape.convolved_width(), kConvolutionTaps, 0.5F);
    step_bias_ = random_.normal(1, shape.value_heads);
    norm_ = random_.normal(1, shape.value_dim, 0.3F, 1);
    decay_rates_ = Table(1, shape.value_heads);
    for (int head = 0; head < shape.value_heads; ++head)
      decay_rates_.numbers[head] = -std::pow(20.F, static_cast<float>(head % 4)) * 1e-3F;

    const auto arguments = [&](auto locate) {
      return GatedDeltaRuleArgs{.shape = shape,
                                .convolution = locate(convolution_),
                                .dt_bias = locate(step_bias_),
                                .decay_rates = locate(decay_rates_),
                                .norm = locate(norm_),
                                .epsilon = 1e-4F,
                                .has_sigmoid_gate = shape.order == HeadOrder::kTiled};
    };
    on_device_ = arguments([&](const Table& table) { return put(table.numbers); });
    const size_t stride = recurrent_state_bytes(shape) + 256;
    on_device_.states = {poisoned(kStates * stride), stride};
    inputs_.clear();
    expected_.clear();
    for (const int length : lengths) {
      expected_.push_back(
          reference::gated_delta_rule(inputs_.emplace_back(random_.normal(length, shape.projected_width())),
                                      arguments([](const Table& table) { return table.numbers.data(); })));
    }
  }

  // Returns the output of each piece.
  std::vector<Table> step(const std::vector<Piece>& pieces) {
    GatedDeltaRuleArgs args = on_device_;
    Table projected(0, args.shape.projected_width());
    std::vector<SequenceTiles> sequences;
    std::vector<StateTile> tiles;
    for (const Piece& piece : pieces) {
      const int first_tile = static_cast<int>(tiles.size());
      int done = 0;
      do {
        const int stop = done < piece.snapshot_rows ? piece.snapshot_rows : piece.rows;
        const int end = std::min(stop, done + kTileRows);
        const StateId saved = end == piece.rows ? piece.to : end == stop ? piece.snapshot : kNoState;
        tiles.push_back({args.sequence_count, projected.rows + done, end - done, saved});
        done = end;
      } while (done < piece.rows);
      sequences.push_back({first_tile, static_cast<int>(tiles.size()) - first_tile, piece.from});
      const Table rows = inputs_[piece.sequence].slice(piece.start, std::max(piece.rows, 1));
      projected.numbers.insert(projected.numbers.end(), rows.numbers.begin(), rows.numbers.end());
      projected.rows += rows.rows;
      args.decode_rows += piece.rows <= 1 ? 1 : 0;
      args.most_rows = std::max(args.most_rows, piece.rows);
      ++args.sequence_count;
    }
    args.projected = put_sums(projected, form_);
    args.sequences = put(sequences);
    args.tiles = put(tiles);
    args.tile_count = static_cast<int>(tiles.size());
    args.out = poisoned(projected.rows, args.shape.value_width());
    device().gated_delta_rule(args);

    const Table out = get(args.out);
    std::vector<Table> outputs;
    outputs.reserve(pieces.size());
    for (size_t i = 0; i < pieces.size(); ++i)
      outputs.push_back(out.slice(tiles[sequences[i].first_tile].first_row, pieces[i].rows));
    return outputs;
  }

  void check(const std::vector<Piece>& pieces) {
    const std::vector<Table> outputs = step(pieces);
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Piece& piece = pieces[i];
      const DeltaNetShape& shape = on_device_.shape;
      EXPECT_TRUE(is_close(outputs[i], expected_[piece.sequence].slice(piece.start, piece.rows),
                           tolerance(2e-4, 1e-2)))
          << fmt::format("sequence {}: {} rows after {}; {} and {} heads of {} and {}; ", piece.sequence,
                         piece.rows, piece.start, shape.key_heads, shape.value_heads, shape.key_dim,
                         shape.value_dim)
          << form_;
    }
  }

 private:
  SumsForm form_;
  Table convolution_;
  Table step_bias_;
  Table decay_rates_;
  Table norm_;
  GatedDeltaRuleArgs on_device_{};
  std::vector<Table> inputs_;
  std::vector<Table> expected_;
};

STOKER_TEST_ON_ALL_DEVICES(RecurrenceTest);

constexpr DeltaNetShape kRecurrentShapes[] = {
    {2, 4, 128, 128}, {2, 6, 32, 16, HeadOrder::kTiled}, {1, 1, 24, 72}};

TEST_P(RecurrenceTest, Decodes) {
  for (const DeltaNetShape shape : kRecurrentShapes) {
    prepare(shape, {8, 8});
    for (int at = 0; at < 8; ++at) {
      check({{0, at, 1, at == 0 ? kNoState : 3, 3},
             {1, at, 1, at == 0 ? kNoState : 4 + at % 2, 5 - at % 2},
             {0, 0, 0, kNoState, kNoState}});
    }
  }
}

TEST_P(RecurrenceTest, MixesDecodeRowsWithChunks) {
  for (const DeltaNetShape shape : kRecurrentShapes) {
    prepare(shape, {140, 70, 8});
    check({{2, 0, 1, kNoState, 2}, {0, 0, 130, kNoState, 0}, {1, 0, 2, kNoState, 1}});
    check({{0, 130, 1, 0, 0}, {1, 2, 64, 1, 1}, {2, 1, 2, 2, 2}});
    check({{1, 66, 1, 1, 1}, {2, 3, 1, 2, 2}, {0, 131, 9, 0, 0}});
  }
}

TEST_P(RecurrenceTest, TakesAFewRowsOfEachSequence) {
  for (const DeltaNetShape shape : kRecurrentShapes) {
    for (const SumsForm form : kSumsForms) {
      prepare(shape, {70, 70}, form);
      check({{0, 0, 1, kNoState, 0}, {0, 0, 0, kNoState, kNoState}, {1, 0, 32, kNoState, 1, 16, 2}});
      check({{0, 1, 4, 0, kNoState}, {1, 32, 7, 1, 1}, {1, 16, 5, 2, 3}});
      check({{1, 39, 1, 1, 1}, {1, 21, 1, 3, 3}, {0, 1, 2, 0, 0}});
    }
  }
}

TEST_P(RecurrenceTest, RemembersOverManyTiles) {
  const int length = on_cpu() ? 300 : 1000;
  prepare({1, 2, 128, 128}, {length + 1});
  check({{0, 0, length, kNoState, 0}});
  check({{0, length, 1, 0, 0}});
}

TEST_P(RecurrenceTest, ResumesFromSnapshotsAndLeavesThemAsTheyAre) {
  for (const SumsForm form : kSumsForms) {
    prepare(kRecurrentShapes[1], {120}, form);
    check({{0, 0, 95, kNoState, 0, 80, 1}});
    check({{0, 95, 10, 0, 0, 1, 2}});
    check({{0, 80, 1, 1, 3}, {0, 80, 40, 1, 4}, {0, 96, 20, 2, 5}, {0, 105, 2, 0, 6}});
    check({{0, 80, 1, 1, 7}, {0, 81, 1, 3, 3}, {0, 96, 1, 2, 8}, {0, 107, 1, 6, 6}});
  }
}

TEST_P(RecurrenceTest, GivesEachTokenTheSameBitsInAnyChunking) {
  if (!is_batch_invariant()) GTEST_SKIP() << "not promised";
  for (const DeltaNetShape shape :
       {kRecurrentShapes[1], on_cpu() ? DeltaNetShape{1, 2, 21, 37} : kRecurrentShapes[0]}) {
    prepare(shape, {150}, {}, 1);
    const Table whole = step({{0, 0, 150, kNoState, 0}})[0];
    prepare(shape, {150}, {}, 3);
    int done = 0;
    for (const int rows : {1, 2, 70, 1, 1, 12, 1, 62}) {
      EXPECT_TRUE(step({{0, done, rows, done == 0 ? kNoState : 0, 0}})[0] == whole.slice(done, rows)) << done;
      done += rows;
    }
  }
}

}  // namespace
}  // namespace stoker
