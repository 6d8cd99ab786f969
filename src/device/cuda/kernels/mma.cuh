#pragma once

#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "device/cuda/kernels/tile.cuh"

// Tensor-core products. With g = lane / 4 and t = lane % 4, a lane holds
//   of the left operand, 16 x 16:  x = (g, 2t..), y = (g + 8, 2t..), z = (g, 2t + 8..), w = (g + 8, 2t + 8..)
//   of each 16 x 8 sum:            [0], [1] = (g, 2t..); [2], [3] = (g + 8, 2t..)
namespace stoker::cuda {

using Fragment = uint4;
using SumFragment = float[4];

template <typename Pair>
__device__ uint32_t bits_of(Pair pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <typename Pair>
__device__ Pair pair_of(uint32_t bits) {
  return *reinterpret_cast<const Pair*>(&bits);
}

#define STOKER_MMA(type)                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                 \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                       \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high))

template <typename Number>
__device__ void multiply_add(SumFragment& sum, Fragment left, uint32_t right_low, uint32_t right_high) {
  if constexpr (std::is_same_v<Number, __half>) {
    STOKER_MMA("f16");
  } else {
    STOKER_MMA("bf16");
  }
}

#undef STOKER_MMA

// Hopper's asynchronous products, by four warps together. Their registers must be left alone from begin()
// until an await() that covers them. Elsewhere these compile to nothing and are never launched.
namespace warpgroup {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kColumns = 64;  // Of the sum in one instruction.
constexpr int kFragments = kColumns / 8;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define STOKER_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define STOKER_HOPPER_ASM(...) __trap()
#endif

// Between ordinary stores to shared memory and the products that read them. By all four warps.
__device__ inline void publish_stores() {
  STOKER_HOPPER_ASM("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + threadIdx.x / kThreads) : "memory");
}

__device__ inline void begin() { STOKER_HOPPER_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { STOKER_HOPPER_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ void await() {
  STOKER_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving work on these registers across a begin() or an await().
template <int Count>
__device__ void pin(SumFragment (&sums)[Count]) {
#pragma unroll
  for (auto& sum : sums) asm volatile("" : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])::"memory");
}

template <int Count>
__device__ void pin(Fragment (&fragments)[Count]) {
#pragma unroll
  for (auto& f : fragments) asm volatile("" : "+r"(f.x), "+r"(f.y), "+r"(f.z), "+r"(f.w)::"memory");
}

#define STOKER_SUM(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define STOKER_WGMMA(type)                                                                            \
  STOKER_HOPPER_ASM(                                                                                  \
      "{ .reg .pred keep; setp.ne.b32 keep, %37, 0;"                                                  \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                     \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, "      \
      "keep, 1, 1, %38; }"                                                                            \
      : STOKER_SUM(0), STOKER_SUM(1), STOKER_SUM(2), STOKER_SUM(3), STOKER_SUM(4), STOKER_SUM(5),     \
        STOKER_SUM(6), STOKER_SUM(7)                                                                  \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor), "r"(int{keep_sums}),     \
        "n"(int{InnerIsRows}))

// `right` is a Tile::operand(). The inner dimension runs along 16 of the
// tile's columns and the sum's columns along 64 of its rows, or the other way round if InnerIsRows.
template <typename Number, bool InnerIsRows = false>
__device__ void multiply_add(SumFragment* sums, Fragment left, uint32_t right, bool keep_sums = true) {
  constexpr uint64_t kEightRows = 1024 >> 4;
  constexpr uint64_t kSwizzle128 = 1;
  [[maybe_unused]] const uint64_t descriptor =
      right | kEightRows << 16 | kEightRows << 32 | kSwizzle128 << 62;
  if constexpr (std::is_same_v<Number, __half>) {
    STOKER_WGMMA("f16");
  } else {
    STOKER_WGMMA("bf16");
  }
}

#undef STOKER_WGMMA
#undef STOKER_SUM
#undef STOKER_HOPPER_ASM

}  // namespace warpgroup
}  // namespace stoker::cuda
