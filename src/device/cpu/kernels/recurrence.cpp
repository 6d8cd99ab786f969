#include <cmath>

#include "device/cpu/kernels/activations.h"
#include "device/cpu/kernels/sums.h"
#include "device/cpu/recurrence_kernel.h"

// A head's matrix is [key_dim, value_dim], and its columns never meet. So it is stored in stripes of a few
// columns, each of which stays in the nearest cache while all tokens of a tile pass over it.
namespace stoker::cpu::STOKER_ISA {
namespace {

constexpr int kHistoryRows = kConvolutionTaps - 1;
constexpr float kLengthEpsilon = 1e-6F;

// With two sums for each vector, this hides the latency of the additions.
constexpr int kStripeVectors = 2;

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

// One value head. Its channels are a query, a key and a value, one after the other.
class DeltaHead {
 public:
  DeltaHead(const GatedDeltaRuleArgs& args, int head, float* scratch)
      : args_(args),
        head_(head),
        key_dim_(args.shape.key_dim),
        value_dim_(args.shape.value_dim),
        channels_(2 * key_dim_ + value_dim_),
        taps_(scratch),
        rows_(scratch + kConvolutionTaps * channels_) {
    for_parts([&](int channel, int column, int count) {
      const float* stored = args.convolution + ptrdiff_t{column} * kConvolutionTaps;
      for (int i = 0; i < count; ++i) {
        STOKER_UNROLL for (int tap = 0; tap < kConvolutionTaps; ++tap) {
          taps_[tap * channels_ + channel + i] = stored[i * kConvolutionTaps + tap];
        }
      }
    });
  }

  void advance(const StateTile& tile, float* state) {
    float* history = state + key_dim_ * value_dim_;
    const size_t history_bytes = sizeof(float) * kHistoryRows * channels_;
    std::memcpy(rows_, history, history_bytes);
    for (int token = 0; token < tile.rows; ++token) prepare(token, {args_.projected, tile.first_row + token});
    std::memcpy(history, row(tile.rows), history_bytes);

    int first = 0;
    for (; first + kStripeVectors * kLanes <= value_dim_; first += kStripeVectors * kLanes) {
      run_stripe<kStripeVectors>(tile, state, first, kLanes);
    }
    for (; first < value_dim_; first += kLanes) {
      run_stripe<1>(tile, state, first, std::min(kLanes, value_dim_ - first));
    }
    if (!args_.out.data) return;
    for (int token = 0; token < tile.rows; ++token) normalize_and_gate(tile.first_row + token);
  }

 private:
  float* row(int index) const { return rows_ + index * channels_; }
  float* out(int step_row) const { return row_of(args_.out, step_row) + head_ * value_dim_; }

  // Calls body(first channel, its column of the projection, count) for the query, the key and the value.
  template <typename Body>
  void for_parts(const Body& body) const {
    const DeltaNetShape& shape = args_.shape;
    const int query = shape.key_head_of(head_) * key_dim_;
    const int parts[][3] = {{0, query, key_dim_},
                            {key_dim_, shape.key_width() + query, key_dim_},
                            {2 * key_dim_, 2 * shape.key_width() + head_ * value_dim_, value_dim_}};
    for (const auto& [channel, column, count] : parts) body(channel, column, count);
  }

  // The convolved channels replace the oldest row that they were made from, which no later token needs.
  void prepare(int token, const SumsRow& projected) {
    float* oldest = row(token);
    float* latest = row(token + kHistoryRows);
    for_parts([&](int channel, int column, int count) {
      for_vectors(count, [&](int i, int lanes) {
        store(latest + channel + i, projected.at(column + i, lanes), lanes);
      });
    });
    for_vectors(channels_, [&](int i, int lanes) {
      Floats sum{};
      STOKER_UNROLL for (int tap = 0; tap < kConvolutionTaps; ++tap) {
        sum = fma(load(oldest + tap * channels_ + i, lanes), load(taps_ + tap * channels_ + i, lanes), sum);
      }
      store(oldest + i, silu(sum), lanes);
    });
    scale_to_length(oldest, 1 / std::sqrt(static_cast<float>(key_dim_)));
    scale_to_length(oldest + key_dim_, 1);

    const DeltaNetShape& shape = args_.shape;
    const int beta = shape.convolved_width() + shape.value_width() + head_;
    const float dt = projected.at(beta + shape.value_heads, 1)[0] + args_.dt_bias[head_];
    betas_[token] = sigmoid(projected.at(beta, 1))[0];
    decays_[token] = exp(splat(args_.decay_rates[head_] * softplus(dt)))[0];
  }

  void scale_to_length(float* numbers, float length) const {
    const float scale = length / std::sqrt(dot(numbers, numbers, key_dim_) + kLengthEpsilon);
    for_vectors(key_dim_,
                [&](int i, int lanes) { store(numbers + i, load(numbers + i, lanes) * scale, lanes); });
  }

  // One pass for each token: it updates the stripe, and reads it with this query and with the next key.
  template <int Vectors>
  STOKER_INLINE void run_stripe(const StateTile& tile, float* state, int first_column, int lanes) const {
    const int length = key_dim_;
    float* stripe = state + first_column * length;
    const auto place = [&](ptrdiff_t i, int v) { return stripe + (i * Vectors + v) * lanes; };

    Floats recalled[Vectors] = {};
    const float* first_key = row(0) + length;
    for (int i = 0; i < length; ++i) {
      STOKER_UNROLL for (int v = 0; v < Vectors; ++v) {
        __builtin_prefetch(place(i + length, v), 1, 2);
        recalled[v] = fma(load(place(i, v), lanes), splat(first_key[i]), recalled[v]);
      }
    }

    for (int token = 0; token < tile.rows; ++token) {
      const float* query = row(token);
      const float* key = query + length;
      const float* value = key + length + first_column;
      const float* next_key = key + channels_;  // After the last token it is history, and the sums go unused.
      const Floats decay = splat(decays_[token]);
      Floats change[Vectors];
      Floats answer[Vectors];
      STOKER_UNROLL for (int v = 0; v < Vectors; ++v) {
        change[v] = (load(value + v * kLanes, lanes) - recalled[v] * decay) * betas_[token];
        answer[v] = recalled[v] = Floats{};
      }
      for (int i = 0; i < length; ++i) {
        const Floats writes = splat(key[i]);
        const Floats asks = splat(query[i]);
        const Floats asks_next = splat(next_key[i]);
        STOKER_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Floats updated = fma(change[v], writes, load(place(i, v), lanes) * decay);
          store(place(i, v), updated, lanes);
          answer[v] = fma(updated, asks, answer[v]);
          recalled[v] = fma(updated, asks_next, recalled[v]);
        }
      }
      if (!args_.out.data) continue;
      float* answers = out(tile.first_row + token) + first_column;
      STOKER_UNROLL for (int v = 0; v < Vectors; ++v) store(answers + v * kLanes, answer[v], lanes);
    }
  }

  void normalize_and_gate(int step_row) const {
    const SumsRow projected(args_.projected, step_row);
    const int gate = args_.shape.convolved_width() + head_ * value_dim_;
    float* answer = out(step_row);
    rms_normalize(answer, value_dim_, args_.norm, args_.epsilon, answer);
    for_vectors(value_dim_, [&](int i, int lanes) {
      const Floats x = projected.at(gate + i, lanes);
      store(answer + i, load(answer + i, lanes) * (args_.has_sigmoid_gate ? sigmoid(x) : silu(x)), lanes);
    });
  }

  const GatedDeltaRuleArgs& args_;
  int head_;
  int key_dim_;
  int value_dim_;
  int channels_;
  float* taps_;  // [kConvolutionTaps, channels]
  float* rows_;  // [kHistoryRows + kTileRows, channels]
  float betas_[kTileRows];
  float decays_[kTileRows];
};

}  // namespace

// A tile works in the state that it is to save, or else in the scratch memory.
[[gnu::flatten]] void delta_rule_head(const GatedDeltaRuleArgs& args, int sequence, int head,
                                      float* scratch) {
  const size_t numbers = head_state_numbers(args.shape);
  const auto saved = [&](StateId id) {
    return reinterpret_cast<float*>(args.states.data + id * args.states.state_stride) + head * numbers;
  };
  const auto [first_tile, tiles, from] = args.sequences[sequence];
  DeltaHead delta_head(args, head, scratch + numbers);
  const float* before = from == kNoState ? nullptr : saved(from);
  for (int index = first_tile; index < first_tile + tiles; ++index) {
    const StateTile& tile = args.tiles[index];
    float* state = tile.save_to == kNoState ? scratch : saved(tile.save_to);
    if (before == nullptr) {
      std::memset(state, 0, numbers * sizeof(float));
    } else if (before != state) {
      std::memcpy(state, before, numbers * sizeof(float));
    }
    if (tile.rows > 0) delta_head.advance(tile, state);
    before = state;
  }
}

}  // namespace stoker::cpu::STOKER_ISA
