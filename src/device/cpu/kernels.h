#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/stored/kernels.h"
#include "device/operations.h"
#include "host/instruction_set.h"

// The boundary between the CPU device, which divides work among threads, and the single-threaded kernels in
// kernels/, which are compiled once per instruction set.
namespace stoker::cpu {

constexpr size_t kCacheLine = 64;
constexpr int kMostLanes = 16;  // Floats in the widest vector.
constexpr int kMostPanelRows = 2 * kMostLanes;

// Long rows are worked on in slices of this many numbers, which are whole blocks of any type.
constexpr int kSliceLength = 1024;
constexpr size_t kMostExpandedBytes = kMostPanelRows * kSliceLength * 9 / 8;
// Fewer numbers than this are not worth handing to another thread.
constexpr int kNumbersPerClaim = 4096;

// Weights to fetch from RAM during a product.
struct Lookahead {
  const std::byte* start;
  size_t step;  // Bytes to advance for each cache line of weights that the product reads.
};

// out = input * transpose(weights), for one slice of one tile and one panel.
struct TileProduct {
  const std::byte* panel;
  const std::byte* tile;
  int blocks;
  int tokens;   // Up to tile_tokens.
  int outputs;  // Up to panel_rows.
  float* out;
  ptrdiff_t out_stride;  // In floats.
  bool adds;             // To `out`, which holds the sums of the slices before.
  Lookahead lookahead;
};

// How one type of weights is laid out and multiplied. A panel is a few rows of weights and a tile a few
// tokens' activations; both are cut along the inputs into blocks, which follow each other in memory.
struct WeightFormat {
  int panel_rows;
  int tile_tokens;
  int block_length;
  size_t panel_block_bytes;
  size_t tile_block_bytes;

  // `rows` point to stored rows. `panel` is zeroed memory.
  void (*pack_panel)(const std::byte* const* rows, int row_count, int inputs, std::byte* panel);
  void (*unpack_row)(const std::byte* panel, int row, int inputs, float* out);
  void (*pack_tile)(View<const float> tokens, int slice, std::byte* tile_slice);
  void (*multiply)(const TileProduct& product);

  // If set, this rewrites a slice of a panel for quicker products, in at most kMostExpandedBytes. That pays
  // for several tiles. Where `multiply` is null it is the only way, and it then fetches the next slice
  // itself.
  void (*expand)(const std::byte* panel_slice, int blocks, std::byte* expanded) = nullptr;
  void (*multiply_expanded)(const TileProduct& product) = nullptr;
};

// Attention is computed for each segment of positions alone, and the results are merged in order. Segments
// start at multiples of this length, so sums do not depend on how the work was divided.
constexpr int kSegmentTokens = 256;
constexpr int kMostQueries = 48;  // That share one pass over a segment.

// One head of one token.
struct Query {
  const float* numbers;  // [head_dim]
  float* out;            // [head_dim]
  int first_visible;
  int end_visible;
  const float* sink;  // Or null.
};

// Queries, in the order of their positions, that read the same keys and values.
struct QueryGroup {
  const Query* queries;
  int count;  // Up to kMostQueries.
  int head_dim;
  int kv_head;
  KvPages pages;
  const PageId* page_table;  // Of this sequence.
};

// Attention over some of the positions, in floats: the weighted sum of values, padded to whole vectors, then
// the largest score and the sum of weights relative to it.
constexpr int partial_floats(int head_dim) {
  return (head_dim + kMostLanes - 1) / kMostLanes * kMostLanes + kMostLanes;
}

struct AttentionKernels {
  // Writes one partial per query.
  void (*attend_segment)(const QueryGroup& group, int segment, float* partials);
  void (*merge)(const QueryGroup& group, const float* later_partials, float* partials);
  void (*finish)(const QueryGroup& group, const float* partials);
};

struct RowKernels {
  void (*normalize)(const NormalizeArgs& args, int out_row);
  void (*copy)(const CopyRowsArgs& args, int index);
  void (*gate)(const GateArgs& args, int row, int slice);
  void (*cap_logits)(const CapLogitsArgs& args, int row, int slice);
  // `scratch` has room for 2 * head_dim floats.
  void (*rotate_and_store)(const RotateAndStoreArgs& args, int row, float* scratch);
};

// `scratch` has room for the vocabulary, rounded up to kSampleChunk.
using SampleKernel = void (*)(const SampleArgs& args, int row, float* scratch);
constexpr int kSampleChunk = 256;

struct Kernels {
  WeightFormat (*float_format)(DType type);
  WeightFormat (*quantized_format)(DType type);
  AttentionKernels attention;
  RowKernels rows;
  SampleKernel sample;
  StoredFormat (*stored_format)(DType type);
  void (*route)(const RouteArgs& args, int row);
};

// The processor must have `level`.
Kernels kernels_for(InstructionSet level);

}  // namespace stoker::cpu
