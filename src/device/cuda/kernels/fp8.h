#pragma once

#include "device/cuda/kernels/weights.h"

// Row-major FP8: weights, and the activations that cuBLASLt multiplies them by.
namespace stoker::cuda {

// From blocks of F8G32 or F8G64.
void pack_fp8_rows(const Queue& queue, const PackBatch& batch);

// To row-major BF16.
void widen_fp8_rows(const Queue& queue, const Weights& weights, std::byte* out);

// Scales each token, or each kPanelDepth of its inputs, to the range of FP8. `out` may have more rows than
// `input`, and those become zeros.
void quantize_to_fp8(const Queue& queue, const Activations& input, const Weights& out);

// Applies both operands' scales, one for each row, to BF16 sums of their codes.
void scale_sums(const Queue& queue, const Weights& input, const Weights& weights, std::byte* sums,
                int sum_columns);

}  // namespace stoker::cuda
