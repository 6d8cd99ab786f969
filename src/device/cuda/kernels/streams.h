#pragma once

#include "device/cuda/runtime.h"
#include "device/stream_operations.h"

// Hyper-connections. A stream's width is a multiple of 8, up to kMaxStreamWidth.
namespace stoker::cuda {

constexpr int kMaxStreamWidth = 8192;

void inject(const Queue& queue, const InjectArgs& args);

// Before, between and after the two products.
void normalize_streams(const Queue& queue, const MixStreamsArgs& args);
void activate_low_rank(const Queue& queue, const MixStreamsArgs& args, const PartialSums& down);
void blend_streams(const Queue& queue, const MixStreamsArgs& args, const PartialSums& up);

// For a few tokens, two kernels do the work of those five.
bool can_fuse(const MixStreamsArgs& args);
void mix_streams_fused(const Queue& queue, const MixStreamsArgs& args, std::byte* workspace);

}  // namespace stoker::cuda
