#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "device/device_test.h"
#include "device/stream_operations.h"

// Hyper-connections, and the gate and the convolution of n-gram embeddings.
namespace stoker {
namespace {

constexpr float kStreamEpsilon = 1e-6F;

Table map_numbers(Table table, auto function) {
  for (int row = 0; row < table.rows; ++row) {
    for (int column = 0; column < table.columns; ++column)
      table.row(row)[column] = static_cast<float>(function(row, column));
  }
  return table;
}

// The streams of a token lie side by side.
Table normalize_each_stream(const Table& joined, int width, const Table& weight) {
  Table single = joined;
  single.rows *= joined.columns / width;
  single.columns = width;
  single = reference::normalize(single, std::vector(width, 1.0F), kStreamEpsilon);
  return map_numbers(
      joined, [&](int row, int i) { return single.numbers[row * joined.columns + i] * weight.numbers[i]; });
}

class StreamsTest : public DeviceTest {
 protected:
  void start_for(int tokens, int numbers) {
    start({.tokens = tokens,
           .inputs = numbers,
           .outputs = numbers,
           .weights = static_cast<size_t>(numbers) * 512,
           .residual_streams = kMostStreams});
  }

  ResidualStreams put_streams(const Table& joined, int width) {
    const int count = joined.columns / width;
    const int stride = joined.rows + 1;
    const Table stacked = map_numbers(Table(count * stride, width), [&](int row, int i) {
      return row % stride < joined.rows ? joined.row(row % stride)[row / stride * width + i] : NAN;
    });
    return {put_floats(stacked).data, ptrdiff_t{stride} * width, count, joined.rows, width};
  }

  Table get_streams(const ResidualStreams& streams) {
    const std::vector<float> all = get(streams.data, streams.count * streams.stride);
    return map_numbers(Table(streams.rows, streams.count * streams.width), [&](int row, int i) {
      return all[i / streams.width * streams.stride + row * streams.width + i % streams.width];
    });
  }

  struct Mixer {
    int width, rank, streams, tokens;
    DType type, injection_type;
    SumsForm form;
    bool is_last = false;  // It has no addend and no injection, and picks its rows.
  };

  void check(const Mixer& mixer) {
    const auto [width, rank, streams, tokens, type, injection_type, form, is_last] = mixer;
    const int numbers = streams * width;
    start_for(tokens, numbers);
    std::vector<reference::Weights> down;
    down.push_back(random_.weights(type, rank, numbers));
    if (!is_last) down.push_back(random_.weights(injection_type, streams, numbers));
    const reference::Weights up = random_.weights(type, numbers, rank);
    const Table before = random_.normal(tokens, numbers, 3);
    const Table addend = random_.normal(tokens, width);
    const Table injection = random_.normal(tokens, streams, 0.5F, 1);
    // Small enough that the sigmoids do not saturate, whatever size the weights have.
    const auto size_of = [](const Table& table) { return std::ranges::max(table.numbers); };
    const float scale =
        16 / std::sqrt(static_cast<float>(numbers)) / size_of(reference::decode(down)) /
        std::max(1.0F, size_of(reference::decode({&up, 1})) * std::sqrt(static_cast<float>(rank)) / 4);
    const Table norm = random_.normal(1, numbers, 0.3F * scale, scale);
    const std::vector<int32_t> picked = random_.shuffled(tokens);

    const MixStreamsArgs args{
        .pending = {put_streams(before, width), is_last ? PartialSums{} : put_sums(addend, form),
                    put_floats(injection)},
        .norm = put(norm.numbers),
        .epsilon = kStreamEpsilon,
        .down = &put_matrix(down),
        .up = &put_matrix({&up, 1}),
        .picked_rows = is_last ? put(picked) : nullptr,
        .normalized = poisoned(tokens, numbers),
        .low_rank = poisoned(tokens, rank),
        .out = poisoned(tokens, width)};
    device().mix_streams(args);

    const Table after = map_numbers(before, [&, w = width, last = is_last](int row, int i) {
      return before.row(row)[i] + (last ? 0 : injection.row(row)[i / w] * addend.row(row)[i % w]);
    });
    const Table normalized = normalize_each_stream(is_last ? after.pick(picked) : after, width, norm);
    const Table low = reference::multiply(normalized, reference::decode(down));
    const auto scaled = [&](int row, int i) { return low.row(row)[i] / static_cast<float>(mixer.streams); };
    const Table gates = reference::multiply(
        map_numbers(Table(tokens, rank),
                    [&](int row, int i) { return scaled(row, i) * reference::sigmoid(scaled(row, i)); }),
        reference::decode({&up, 1}));
    const Table out = map_numbers(Table(tokens, width), [&](int row, int i) {
      double sum = 0;
      for (; i < numbers; i += mixer.width)
        sum += normalized.row(row)[i] * reference::sigmoid(gates.row(row)[i]);
      return sum / mixer.streams;
    });
    const Table next = map_numbers(injection, [&](int row, int i) {
      return mixer.is_last ? injection.row(row)[i] : 2 * reference::sigmoid(scaled(row, mixer.rank + i));
    });
    const double allowed = tolerance(type == DType::kF32 ? 1e-5 : 2e-2, 2e-2);
    EXPECT_TRUE(is_close(get_streams(args.pending.residual), after, 1e-6));
    EXPECT_TRUE(is_close(get(args.out), out, allowed));
    EXPECT_TRUE(is_close(get(args.pending.injection), next, allowed));
  }
};

TEST_P(StreamsTest, MixesLikeTheReference) {
  constexpr DType kQ8 = DType::kQ8_0;
  constexpr DType kF32 = DType::kF32;
  std::vector<Mixer> mixers{{72, 8, 4, 3, kF32, kF32, kSumsForms[3]},
                            {64, 32, 3, 40, kF32, kF32, kSumsForms[1]},
                            {64, 32, 2, 5, kQ8, kF32, {}, true},
                            {512, 32, 4, 8, kF32, kF32, kSumsForms[3]},
                            {512, 160, 4, 3, kQ8, kQ8, {kF32, 7}}};
  if (!on_cpu()) {
    mixers.insert(mixers.end(), {{2560, 320, 4, 1, kQ8, kF32, kSumsForms[2]},
                                 {2560, 320, 4, 7, DType::kBF16, DType::kBF16, {}},
                                 {2048, 320, 4, 2, kQ8, kQ8, {}, true},
                                 {2560, 320, 4, 16, kQ8, kF32, kSumsForms[2]}});
  }
  for (const Mixer& mixer : mixers) {
    SCOPED_TRACE(fmt::format("width {}, rank {}, {} tokens", mixer.width, mixer.rank, mixer.tokens));
    check(mixer);
  }
}

TEST_P(StreamsTest, InjectsIntoEachStream) {
  constexpr int kWidth = 520;
  start_for(5, kWidth);
  const Table before = random_.normal(5, 3 * kWidth);
  const Table addend = random_.normal(5, kWidth);
  const Table weights = random_.normal(5, 3);
  const InjectArgs args{put_streams(before, kWidth), put_sums(addend, kSumsForms[3]), put_floats(weights)};
  device().inject(args);
  const auto expected = [&](int row, int i) {
    return before.row(row)[i] + weights.row(row)[i / kWidth] * addend.row(row)[i % kWidth];
  };
  EXPECT_TRUE(is_close(get_streams(args.residual), map_numbers(before, expected), 1e-6));
}

TEST_P(StreamsTest, GatesNgramsLikeTheReference) {
  constexpr int kWidth = 328;
  constexpr int kNumbers = 4 * kWidth;
  start_for(6, kNumbers);
  const Table before = random_.normal(6, kNumbers, 2);
  const Table projected = random_.normal(6, kNumbers + kWidth);
  const Table norms = random_.normal(3, kNumbers, 0.3F, 1);
  const auto norm = [&](int index) { return put(norms.slice(index, 1).numbers); };
  const GateNgramsArgs args{put_sums(projected, kSumsForms[2]),
                            put_streams(before, kWidth),
                            norm(0),
                            norm(1),
                            norm(2),
                            kStreamEpsilon,
                            put_floats(Table(6, kNumbers))};
  device().gate_ngrams(args);

  const Table keys = normalize_each_stream(
      map_numbers(before, [&](int row, int i) { return projected.row(row)[i]; }), kWidth, norms.slice(0, 1));
  const Table queries = normalize_each_stream(before, kWidth, norms.slice(1, 1));
  const Table gates = map_numbers(Table(6, 4), [&](int row, int stream) {
    double score = 0;
    for (int i = stream * kWidth; i < (stream + 1) * kWidth; ++i)
      score += keys.row(row)[i] * queries.row(row)[i];
    return reference::sigmoid(std::copysign(std::sqrt(std::abs(score) / std::sqrt(kWidth)), score));
  });
  const Table values = map_numbers(before, [&](int row, int i) {
    return gates.row(row)[i / kWidth] * projected.row(row)[kNumbers + i % kWidth];
  });
  EXPECT_TRUE(is_close(get_streams(args.residual), reference::add(before, values), 1e-4));
  EXPECT_TRUE(is_close(get(args.out), normalize_each_stream(values, kWidth, norms.slice(2, 1)), 1e-4));
}

TEST_P(StreamsTest, ConvolutionGoesOnFromStatesAndSnapshots) {
  constexpr int kWidth = 136;
  constexpr int kDilation = 3;
  start_for(64, 2 * kWidth);
  const Table inputs = random_.normal(60, 2 * kWidth);
  const Table taps = random_.normal(2 * kWidth, kConvolutionTaps);
  const Table expected = map_numbers(inputs, [&](int row, int i) {
    double sum = 0;
    for (int age = 0; age < kConvolutionTaps && age * kDilation <= row; ++age)
      sum += taps.row(i)[kConvolutionTaps - 1 - age] * inputs.row(row - age * kDilation)[i];
    return sum * reference::sigmoid(sum);
  });
  const size_t state_bytes = sizeof(float) * 9 * inputs.columns;
  const RecurrentStates states{poisoned(3 * state_bytes), state_bytes};
  const auto run = [&](int first, StateId from, const std::vector<StateTile>& tiles, bool has_output = true) {
    const int rows = tiles.back().first_row + tiles.back().rows;
    const int count = static_cast<int>(tiles.size());
    const ResidualStreams out =
        has_output ? put_streams(Table(rows, inputs.columns), kWidth) : ResidualStreams{};
    device().convolve({put_floats(inputs.slice(first, rows)), put(taps.numbers), kDilation, states,
                       put(std::vector<SequenceTiles>{{0, count, from}}), put(tiles), 1, count, out});
    if (!has_output) return;
    EXPECT_TRUE(is_close(get_streams(out), expected.slice(first, rows), 1e-5)) << first;
  };
  run(0, kNoState, {{0, 0, 4, 0}});
  run(4, 0, {{0, 0, 1, 0}});
  run(5, 0, {{0, 0, 2, 0}}, /*has_output=*/false);
  run(7, 0, {{0, 0, 3, 2}, {0, 3, 20, kNoState}, {0, 23, 10, 0}});
  run(40, 0, {{0, 0, 20, kNoState}});
  run(10, 2, {{0, 0, 12, 1}});
}

STOKER_TEST_ON_ALL_DEVICES(StreamsTest);

}  // namespace
}  // namespace stoker
