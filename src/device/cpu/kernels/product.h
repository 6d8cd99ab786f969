#pragma once

#include "base/arithmetic.h"
#include "device/cpu/kernels.h"
#include "device/cpu/kernels/simd.h"

// The frame that all matrix products share. Each lane of a vector belongs to one row of weights, and
// activations are broadcast. So no sum ever crosses lanes, and an output's additions come in one
// order, whatever else is in the tile.
//
// A Format has:
//   kLength, kTileTokens
//   Weights                          one block of a panel
//   Input                            one block of one token
//   kStoredBytes                     of one block of one row
//   pack(stored, count, row, Weights&)  `count` is below kLength only in the last block of float weights
//   weight(Weights, row, i)
//   convert(numbers, count, Input&)
//   accumulate<Tokens>(Weights, Input[Tokens], sums[Tokens][kPanelVectors], Prefetcher&)
namespace stoker::cpu::STOKER_ISA {

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;

// Spreads a Lookahead over the arithmetic.
class Prefetcher {
 public:
  explicit Prefetcher(Lookahead lookahead) : next_(lookahead.start), step_(lookahead.step) {}

  // To be called once for each part of the weights that is read.
  template <typename Part>
  STOKER_INLINE void keep_up_with(const Part& /*part*/) {
    keep_up_with<sizeof(Part)>();
  }

  template <size_t Bytes>
  STOKER_INLINE void keep_up_with() {
    STOKER_UNROLL for (size_t offset = 0; offset < Bytes; offset += kCacheLine) {
      __builtin_prefetch(next_);
      next_ += step_ / divide_up(kCacheLine, Bytes);
      asm("" : "+r"(next_));  // Or the compiler keeps all multiples of the step, on the stack.
    }
  }

 private:
  const std::byte* next_;
  size_t step_;
};

// Calls body(token, vector), unrolled, so that arrays with these indices can live in registers.
template <int Tokens, typename Body>
STOKER_INLINE void for_outputs(const Body& body) {
  STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
    STOKER_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) body(token, vector);
  }
}

template <typename Format>
struct Panels {
  using Weights = typename Format::Weights;
  static constexpr int kLength = Format::kLength;

  [[gnu::flatten]] static void pack(const std::byte* const* rows, int row_count, int inputs,
                                    std::byte* panel) {
    for (int block = 0; block * kLength < inputs; ++block) {
      for (int row = 0; row < row_count; ++row) {
        const std::byte* stored = rows[row] + block * Format::kStoredBytes;
        __builtin_prefetch(stored + Format::kStoredBytes + 2 * kCacheLine);
        Format::pack(stored, std::min(kLength, inputs - block * kLength), row,
                     reinterpret_cast<Weights*>(panel)[block]);
      }
    }
  }

  [[gnu::flatten]] static void unpack_row(const std::byte* panel, int row, int inputs, float* out) {
    const auto* blocks = reinterpret_cast<const Weights*>(panel);
    for (int i = 0; i < inputs; ++i) out[i] = Format::weight(blocks[i / kLength], row, i % kLength);
  }
};

template <typename Format>
struct Product {
  using Weights = typename Format::Weights;
  using Input = typename Format::Input;
  static constexpr int kLength = Format::kLength;

  [[gnu::flatten]] static void pack_tile(View<const float> tokens, int slice, std::byte* tile_slice) {
    const int length = std::min(kSliceLength, tokens.columns - slice * kSliceLength);
    for (int token = 0; token < tokens.rows; ++token) {
      const float* numbers = tokens.row(token) + slice * kSliceLength;
      for (int first = 0; first < length; first += kLength) {
        Format::convert(numbers + first, std::min(kLength, length - first),
                        reinterpret_cast<Input*>(tile_slice)[first / kLength * tokens.rows + token]);
      }
    }
  }

  template <int Tokens = 1>
  static void multiply(const TileProduct& product) {
    if constexpr (Tokens < Format::kTileTokens) {
      if (product.tokens > Tokens) return multiply<Tokens + 1>(product);
    }
    multiply_exactly<Tokens>(product);
  }

  template <int Tokens>
  [[gnu::flatten, gnu::noinline]] static void multiply_exactly(const TileProduct& product) {
    const auto* weights = reinterpret_cast<const Weights*>(product.panel);
    const auto* inputs = reinterpret_cast<const Input*>(product.tile);
    const auto out = [&](int token, int vector) {
      return product.out + token * product.out_stride + vector * kLanes;
    };
    Floats sums[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) {
      __builtin_prefetch(out(token, vector), 1);
      sums[token][vector] = Floats{};
    });
    Prefetcher prefetcher(product.lookahead);
    for (int block = 0; block < product.blocks; ++block) {
      Format::template accumulate<Tokens>(weights[block], inputs + block * Tokens, sums, prefetcher);
    }
    if (product.outputs == kPanelRows) {
      return for_outputs<Tokens>([&](int token, int vector) {
        store(out(token, vector),
              product.adds ? load(out(token, vector)) + sums[token][vector] : sums[token][vector]);
      });
    }
    float results[Tokens][kPanelRows];
    for_outputs<Tokens>(
        [&](int token, int vector) { store(&results[token][vector * kLanes], sums[token][vector]); });
    for (int token = 0; token < Tokens; ++token) {
      for (int row = 0; row < product.outputs; ++row) {
        out(token, 0)[row] = product.adds ? out(token, 0)[row] + results[token][row] : results[token][row];
      }
    }
  }

  static constexpr WeightFormat kFormat = {.panel_rows = kPanelRows,
                                           .tile_tokens = Format::kTileTokens,
                                           .block_length = kLength,
                                           .panel_block_bytes = sizeof(Weights),
                                           .tile_block_bytes = sizeof(Input) * Format::kTileTokens,
                                           .pack_panel = Panels<Format>::pack,
                                           .unpack_row = Panels<Format>::unpack_row,
                                           .pack_tile = pack_tile,
                                           .multiply = multiply<>};
};

}  // namespace stoker::cpu::STOKER_ISA
