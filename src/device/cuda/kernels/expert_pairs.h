#pragma once

#include "device/cuda/kernels/weights.h"

// Experts for few tokens, where the time goes into starting kernels. Nothing is sorted: each pair of a token
// and one of its choices has blocks of its own, which read the expert's weights straight into registers.
namespace stoker::cuda {

// Writes each pair's activation(gate) * up to `hidden`, [tokens, used, hidden], and its weighted output to
// `results`, [used, tokens, width], both in BF16. Gate and up must be of one type on the GPU.
void mix_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden, void* results);

}  // namespace stoker::cuda
