#pragma once

#include "device/cuda/kernels/weights.h"

// Experts for few tokens, where the time goes into starting kernels. Nothing is sorted: each pair of a token
// and one of its choices has blocks of its own, which read the expert's weights straight into registers.
namespace stoker::cuda {

// Writes each pair's activation(gate) * up to `hidden`, [tokens, used, hidden], in BF16. Gate and up must be
// of one type on the GPU. With a shared expert, that one's last product must be the kernel before. The first
// weights are then asked for meanwhile.
void expand_pairs(const Queue& queue, const MixExpertsArgs& mix, void* hidden);

// Writes each pair's weighted output to `results`, [used, tokens, width], in BF16. The sums of a `shared`
// expert, if there are any, become one more part.
void contract_pairs(const Queue& queue, const MixExpertsArgs& mix, const PartialSums& shared, void* hidden,
                    void* results);

}  // namespace stoker::cuda
