#pragma once

#include <cstddef>

#include "device/cuda/runtime.h"
#include "formats/dtype.h"

// Weights in GPU memory. Rows are cut into panels of 64 rows by 128 inputs, padded with zeros and laid out as
// tensor cores want them (packed.cuh). Floats of any type become BF16, and may stay row-major for cuBLASLt.
namespace stoker::cuda {

constexpr int kPanelRows = 64;
constexpr int kPanelDepth = 128;

struct Weights {
  std::byte* data;
  DType type;  // kBF16 or a quantised type.
  int rows;
  int inputs;
  bool is_row_major = false;
};

inline DType type_on_gpu(DType stored) { return info(stored).block_length == 1 ? DType::kBF16 : stored; }

size_t weight_bytes(const Weights& weights);

// Matrices of one shape as a file stores them, one after the other in GPU memory.
struct PackBatch {
  static constexpr int kCapacity = 64;

  const std::byte* stored;
  DType stored_type;
  Weights shape;
  int count = 0;
  std::byte* out[kCapacity];
};

void pack(const Queue& queue, const PackBatch& batch);

// Quantised weights to row-major BF16.
void unpack(const Queue& queue, const Weights& weights, std::byte* out);

void embed(const Queue& queue, const Weights& table, const EmbedArgs& args);

}  // namespace stoker::cuda
