#pragma once

#include <cstddef>

#include "device/cuda/layout.h"
#include "device/cuda/runtime.h"

// From a file's blocks to the layout on the GPU, and from that to plain numbers.
namespace stoker::cuda {

// Matrices of one shape as a file stores them, one after the other in GPU memory.
struct PackBatch {
  static constexpr int kCapacity = 64;

  const std::byte* stored;
  DType stored_type;
  Weights shape;  // Row-major FP8 comes alone, and this says where its scales go.
  int count = 0;
  std::byte* out[kCapacity];
  float factors[kCapacity];
};

void pack(const Queue& queue, const PackBatch& batch);

// Quantised weights to row-major BF16.
void unpack(const Queue& queue, const Weights& weights, std::byte* out);

void embed(const Queue& queue, const Weights& table, const EmbedArgs& args);

}  // namespace stoker::cuda
