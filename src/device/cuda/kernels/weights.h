#pragma once

#include <cstddef>

#include "device/cuda/runtime.h"
#include "formats/dtype.h"

// Weights in GPU memory. Floats of any type become row-major BF16. Quantised rows are cut into panels of
// 64 rows by 128 inputs, padded with zeros and laid out as tensor cores want them (packed.cuh).
namespace stoker::cuda {

constexpr int kPanelRows = 64;
constexpr int kPanelDepth = 128;

struct Weights {
  std::byte* data;
  DType type;  // kBF16 or a quantised type.
  int rows;
  int inputs;
};

size_t weight_bytes(DType type, int rows, int inputs);

// From rows as a file stores them, already in GPU memory.
void pack(const Queue& queue, const std::byte* stored, DType stored_type, const Weights& out);

// Quantised weights to row-major BF16.
void unpack(const Queue& queue, const Weights& weights, std::byte* out);

void embed(const Queue& queue, const Weights& table, const EmbedArgs& args);

}  // namespace stoker::cuda
