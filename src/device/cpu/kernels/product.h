#pragma once

#include "device/cpu/kernels.h"
#include "device/cpu/kernels/simd.h"

// The frame that all matrix products share. Each lane of a vector belongs to one row of weights, and
// activations are broadcast. So no sum ever crosses lanes, and an output's additions come in the order of the
// inputs, whatever else is in the tile.
//
// A Format has:
//   kLength, kTileTokens
//   Weights                          one block of a panel
//   Input                            one block of one token
//   kStoredBytes                     of one block of one row
//   pack(stored, count, row, Weights&)  `count` is below kLength only in the last block of float weights
//   weight(Weights, row, i)
//   convert(numbers, count, Input&)
//   accumulate<Tokens>(Weights, Input[Tokens], sums[Tokens][kPanelVectors])
namespace stoker::cpu::STOKER_ISA {

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;

// Far enough to cover the latency of RAM at the speed of one core.
constexpr size_t kPrefetchBytes = 4096;

template <typename Part>
STOKER_INLINE void prefetch_ahead_of(const Part& part) {
  STOKER_UNROLL for (size_t offset = 0; offset < sizeof(Part); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(&part) + kPrefetchBytes + offset);
  }
}

// Calls body(token, vector), unrolled, so that arrays with these indices can live in registers.
template <int Tokens, typename Body>
STOKER_INLINE void for_outputs(const Body& body) {
  STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
    STOKER_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) body(token, vector);
  }
}

template <typename Format>
struct Product {
  using Weights = typename Format::Weights;
  using Input = typename Format::Input;
  using TileBlock = Input[Format::kTileTokens];
  static constexpr int kLength = Format::kLength;

  [[gnu::flatten]] static void pack_panel(const std::byte* const* rows, int row_count, int inputs,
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

  [[gnu::flatten]] static void pack_tile(View<const float> tokens, std::byte* tile) {
    for (int block = 0; block * kLength < tokens.columns; ++block) {
      TileBlock& inputs = reinterpret_cast<TileBlock*>(tile)[block];
      const int count = std::min(kLength, tokens.columns - block * kLength);
      for (int token = 0; token < tokens.rows; ++token) {
        Format::convert(tokens.row(token) + block * kLength, count, inputs[token]);
      }
      if (tokens.rows > 1 && tokens.rows % 2 == 1) inputs[tokens.rows] = {};
    }
  }

  // Kernels exist for one token and for even numbers of them.
  template <int Tokens = 1>
  static void multiply(const TileProduct& product) {
    if constexpr (Tokens < Format::kTileTokens) {
      if (product.tokens > Tokens) return multiply<Tokens / 2 * 2 + 2>(product);
    }
    multiply_exactly<Tokens>(product);
  }

  template <int Tokens>
  [[gnu::flatten, gnu::noinline]] static void multiply_exactly(const TileProduct& product) {
    const auto* weights = reinterpret_cast<const Weights*>(product.panel);
    const auto* inputs = reinterpret_cast<const TileBlock*>(product.tile);
    for (int token = 0; token < product.tokens; ++token) {
      for (int row = 0; row < kPanelRows; row += kLanes)
        __builtin_prefetch(product.out + token * product.out_stride + row, 1);
    }
    Floats sums[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) { sums[token][vector] = Floats{}; });
    for (int block = 0; block < product.blocks; ++block) {
      Format::template accumulate<Tokens>(weights[block], inputs[block], sums);
    }
    Floats results[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) { results[token][vector] = sums[token][vector]; });
    for (int token = 0; token < product.tokens; ++token) {
      float* out = product.out + token * product.out_stride;
      for_vectors(product.outputs,
                  [&](int row, int lanes) { store(out + row, results[token][row / kLanes], lanes); });
    }
  }

  static constexpr WeightFormat kFormat = {.panel_rows = kPanelRows,
                                           .tile_tokens = Format::kTileTokens,
                                           .block_length = kLength,
                                           .panel_block_bytes = sizeof(Weights),
                                           .tile_block_bytes = sizeof(TileBlock),
                                           .pack_panel = pack_panel,
                                           .unpack_row = unpack_row,
                                           .pack_tile = pack_tile,
                                           .multiply = multiply<>};
};

}  // namespace stoker::cpu::STOKER_ISA
