#pragma once

#include <cstddef>

#include "device/cpu/kernels.h"
#include "device/patch_operations.h"

namespace stoker::cpu {

constexpr int kEncoderQueries = 6;  // That share one pass over a head's keys and values.

// A count of columns, rounded up to pairs of the widest vectors.
[[gnu::always_inline]] constexpr int padded_columns(int count) {
  return (count + kMostPanelRows - 1) / kMostPanelRows * kMostPanelRows;
}

// Keys, values, and for each query its scores and its output.
constexpr size_t bidirectional_scratch_floats(int head_dim, int tokens) {
  const size_t dims = padded_columns(head_dim);
  const size_t keys = padded_columns(tokens);
  return 2 * dims * keys + kEncoderQueries * (keys + dims);
}

struct EncoderKernels {
  void (*layer_norm)(const LayerNormArgs& args, int out_row);
  void (*add_bias)(const AddBiasArgs& args, int row);
  void (*attend)(const AttendBidirectionalArgs& args, int sequence, int head, float* scratch);
  void (*extract_patch)(const ExtractPatchesArgs& args, int patch);
  void (*resample_position)(const ResamplePositionsArgs& args, int patch);
  void (*rotate_patch)(const RotatePatchesArgs& args, int patch);
};

// The processor must have `level`.
EncoderKernels encoder_kernels_for(InstructionSet level);

}  // namespace stoker::cpu
