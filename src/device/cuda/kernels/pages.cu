#include "device/cuda/kernels/launch.cuh"
#include "device/cuda/kernels/pages.h"

namespace stoker::cuda {
namespace {

// Small blocks without shared memory fit in beside the model's kernels.
constexpr int kMoveThreads = 128;

// One block for each part of each page.
template <bool Packs>
__global__ __launch_bounds__(kMoveThreads) void move_pages(const PagePacking packing,
                                                           const __grid_constant__ PageList list) {
  const PackedRegion part = packing.regions[blockIdx.y];
  auto* pool = reinterpret_cast<uint4*>(part.region.data + list.pages[blockIdx.x] * part.region.page_bytes);
  auto* packed = reinterpret_cast<uint4*>(packing.packed + blockIdx.x * packing.page_bytes + part.offset);
  const uint4* __restrict__ from = Packs ? pool : packed;
  uint4* __restrict__ to = Packs ? packed : pool;
  const int count = static_cast<int>(part.region.page_bytes / sizeof(uint4));
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kMoveThreads) to[i] = from[i];
}

// One block for each row.
__global__ __launch_bounds__(kMoveThreads) void stash_rows(const StashArgs args) {
  await_earlier_kernels();
  admit_next_kernel();
  const TokenPlace place = args.places[blockIdx.x];
  if (place.page < 0) return;
  const size_t token = size_t{1} * place.page * kPageTokens + place.position % kPageTokens;
  auto* row = reinterpret_cast<float4*>(args.residual.row(blockIdx.x));
  auto* kept = reinterpret_cast<float4*>(args.pages + token * args.residual.columns);
  const float4* from = args.direction == StashArgs::kSave ? row : kept;
  float4* to = args.direction == StashArgs::kSave ? kept : row;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.residual.columns / 4; i += kMoveThreads) to[i] = from[i];
}

template <bool Packs>
void launch_move(const Queue& queue, const PagePacking& packing, const PageList& list) {
  launch<move_pages<Packs>>(queue, {dim3(list.count, packing.region_count), kMoveThreads}, packing, list);
}

}  // namespace

void pack_pages(const Queue& queue, const PagePacking& packing, const PageList& list) {
  launch_move<true>(queue, packing, list);
}

void unpack_pages(const Queue& queue, const PagePacking& packing, const PageList& list) {
  launch_move<false>(queue, packing, list);
}

void stash(const Queue& queue, const StashArgs& args) {
  launch<stash_rows>(queue, {dim3(args.residual.rows), kMoveThreads}, args);
}

}  // namespace stoker::cuda
