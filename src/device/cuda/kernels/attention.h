#pragma once

#include "device/cuda/runtime.h"

// Paged flash attention. Head sizes are multiples of 8, up to kMaxHeadDim.
namespace stoker::cuda {

constexpr int kMaxHeadDim = 512;

size_t attention_workspace_bytes(const Queue& queue, const HeadShape& shape, int tokens);

// The workspace was sized for at least `tokens` rows of this shape, and zeroed once.
void attend(const Queue& queue, const AttendArgs& args, std::byte* workspace, int tokens);

}  // namespace stoker::cuda
