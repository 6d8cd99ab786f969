#include <cmath>

#include "device/cpu/encoder_kernels.h"
#include "device/cpu/kernels/activations.h"
#include "device/cpu/kernels/sums.h"

// The operations that only encoders use.
namespace stoker::cpu::STOKER_ISA {
namespace {

[[gnu::flatten]] void layer_norm_row(const LayerNormArgs& args, int out_row) {
  const int width = args.out.columns;
  const int row = args.picked_rows ? args.picked_rows[out_row] : out_row;
  const SumsRow addend(args.addend, row);
  float* residual = args.residual.row(row);
  float* out = row_of(args.out, out_row);

  Floats sums{};
  for_vectors(width, [&](int i, int lanes) {
    Floats x = load(residual + i, lanes);
    if (args.addend.data) x += addend.at(i, lanes);
    if (args.addend_bias) x += load(args.addend_bias + i, lanes);
    store(out + i, x, lanes);
    if (args.is_pre_norm && !args.picked_rows) store(residual + i, x, lanes);
    sums += x;
  });
  const float mean = sum_of_lanes(sums) / width;
  for_vectors(width, [&](int i, int lanes) { store(out + i, load(out + i, lanes) - mean, lanes); });
  const float scale = 1 / std::sqrt(dot(out, out, width) / width + args.epsilon);
  for_vectors(width, [&](int i, int lanes) {
    const Floats x =
        fma(load(out + i, lanes) * scale, load(args.weight + i, lanes), load(args.bias + i, lanes));
    store(out + i, x, lanes);
    if (!args.is_pre_norm && !args.picked_rows) store(residual + i, x, lanes);
  });
}

// x times the normal distribution function, whose tail is formula 7.1.26 of Abramowitz and Stegun. That is
// within 2e-7.
STOKER_INLINE Floats exact_gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678F;
  const Floats t = 1 / fma(z, splat(0.3275911F), splat(1.0F));
  Floats series = splat(1.061405429F);
  STOKER_UNROLL for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) series =
      fma(series, t, splat(term));
  const Floats tail = 0.5F * t * series * exp(-z * z);
  return x * (x > 0 ? 1 - tail : tail);
}

[[gnu::flatten]] void add_bias_row(const AddBiasArgs& args, int row) {
  const SumsRow sums(args.sums, row);
  float* out = row_of(args.out, row);
  for_vectors(args.out.columns, [&](int i, int lanes) {
    Floats x = sums.at(i, lanes);
    if (args.bias) x += load(args.bias + i, lanes);
    if (args.nonlinearity == Nonlinearity::kGelu) x = exact_gelu(x);
    if (args.nonlinearity == Nonlinearity::kGeluTanh) x = activate(Activation::kGeluTanh, x);
    if (args.nonlinearity == Nonlinearity::kTanh) x = 2 * sigmoid(2 * x) - 1;
    store(out + i, x, lanes);
  });
}

// A matrix of [depth, columns] in panels of two vectors' width, so that a product reads it in one stream.
struct HeadPanels {
  static constexpr int kWidth = 2 * kLanes;

  float* numbers;
  int depth;
  int columns;  // Padded.

  STOKER_INLINE float* panel(int first_column) const { return numbers + ptrdiff_t{first_column} * depth; }
  STOKER_INLINE float& at(int row, int column) const {
    return panel(column - column % kWidth)[row * kWidth + column % kWidth];
  }
  STOKER_INLINE float* end() const { return panel(columns); }
};

// out[kEncoderQueries, right.columns] = left * right
void multiply_queries(const float* const* left, const HeadPanels& right, float* out) {
  for (int column = 0; column < right.columns; column += HeadPanels::kWidth) {
    Floats sums[kEncoderQueries][2] = {};
    const float* next = right.panel(column);
    for (int i = 0; i < right.depth; ++i, next += HeadPanels::kWidth) {
      const Floats low = load(next);
      const Floats high = load(next + kLanes);
      STOKER_UNROLL for (int query = 0; query < kEncoderQueries; ++query) {
        const Floats factor = splat(left[query][i]);
        sums[query][0] = fma(factor, low, sums[query][0]);
        sums[query][1] = fma(factor, high, sums[query][1]);
      }
    }
    STOKER_UNROLL for (int query = 0; query < kEncoderQueries; ++query) {
      store(out + query * right.columns + column, sums[query][0]);
      store(out + query * right.columns + column + kLanes, sums[query][1]);
    }
  }
}

// Turns the first `count` of a padded row of scores into a softmax's numerators, and returns their sum.
STOKER_INLINE float exponentiate_scores(float* scores, int count) {
  for (int i = count; i % kLanes != 0; ++i) scores[i] = -kInfinity;
  Floats largest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
  const float shift = largest_lane(largest);
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp(load(scores + i) - shift);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of_lanes(sums);
}

[[gnu::flatten]] void attend_encoder_head(const AttendBidirectionalArgs& args, int sequence, int head,
                                          float* scratch) {
  const SequenceRows own = args.sequences[sequence];
  const int dim = args.head_dim;
  const int width = args.heads * dim;
  const auto query_of = [&](int token) { return row_of(args.qkv, own.first_row + token) + head * dim; };

  const HeadPanels keys{scratch, dim, padded_columns(own.length)};
  const HeadPanels values{keys.end(), own.length, padded_columns(dim)};
  std::memset(scratch, 0, (values.end() - scratch) * sizeof(float));
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int token = 0; token < own.length; ++token) {
    const float* key = query_of(token) + width;
    float* column = &keys.at(0, token);
    for (int i = 0; i < dim; ++i) column[i * HeadPanels::kWidth] = key[i] * scale;
    for_vectors(dim, [&](int i, int lanes) { store(&values.at(token, i), load(key + width + i, lanes)); });
  }

  float* scores = values.end();
  float* mixed = scores + kEncoderQueries * keys.columns;
  for (int first = 0; first < own.rows; first += kEncoderQueries) {
    const float* rows[kEncoderQueries];
    float totals[kEncoderQueries];
    // The last group repeats its last query, so that one loop serves all groups.
    for (int i = 0; i < kEncoderQueries; ++i) rows[i] = query_of(std::min(first + i, own.rows - 1));
    multiply_queries(rows, keys, scores);
    for (int i = 0; i < kEncoderQueries; ++i) {
      totals[i] = exponentiate_scores(scores + i * keys.columns, own.length);
      rows[i] = scores + i * keys.columns;
    }
    multiply_queries(rows, values, mixed);
    for (int query = 0; query < kEncoderQueries && first + query < own.rows; ++query) {
      float* out = row_of(args.out, own.first_row + first + query) + head * dim;
      for_vectors(dim, [&](int i, int lanes) {
        store(out + i, load(mixed + query * values.columns + i) / totals[query], lanes);
      });
    }
  }
}

[[gnu::flatten]] void extract_patch(const ExtractPatchesArgs& args, int patch) {
  const PatchGrid::Place place = args.grid.place_of(patch);
  float* out = row_of(args.out, patch);
  for (int column = 0; column < args.out.columns; ++column) out[column] = args.value(place, column);
}

[[gnu::flatten]] void resample_position(const ResamplePositionsArgs& args, int patch) {
  const PatchGrid::Place place = args.grid.place_of(patch);
  const auto down = args.around(place.row, args.grid.rows);
  const auto across = args.around(place.column, args.grid.columns);
  for_vectors(args.out.columns, [&](int i, int lanes) {
    const auto in_row = [&](int row) {
      return load(args.entry(row, across.low) + i, lanes) * (1 - across.share) +
             load(args.entry(row, across.high) + i, lanes) * across.share;
    };
    store(args.out.row(patch) + i, in_row(down.low) * (1 - down.share) + in_row(down.high) * down.share,
          lanes);
  });
}

[[gnu::flatten]] void rotate_patch(const RotatePatchesArgs& args, int patch) {
  add_bias_row({args.qkv, args.bias, Nonlinearity::kNone, args.out}, patch);
  const PatchGrid::Place place = args.grid.place_of(patch);
  const int pairs = args.head_dim / 2;
  float* out = row_of(args.out, patch);
  for (int pair = 0; pair < pairs; ++pair) {
    const float cosine = std::cos(args.angle(place, pair));
    const float sine = std::sin(args.angle(place, pair));
    for (int i = pair; i < args.out.columns / 3 * 2; i += args.head_dim) {
      const float x = out[i];
      const float y = out[i + pairs];
      out[i] = x * cosine - y * sine;
      out[i + pairs] = x * sine + y * cosine;
    }
  }
}

}  // namespace

EncoderKernels encoder_kernels() {
  return {layer_norm_row, add_bias_row, attend_encoder_head, extract_patch, resample_position, rotate_patch};
}

}  // namespace stoker::cpu::STOKER_ISA
