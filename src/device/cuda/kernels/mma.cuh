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

template <typename Number>
__device__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<Number, __half>) {
    return bits_of(__floats2half2_rn(low, high));
  } else {
    return bits_of(__floats2bfloat162_rn(low, high));
  }
}

#define STOKER_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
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

constexpr int kThreads = 4 * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kAvailable = true;
#define STOKER_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kAvailable = false;
#define STOKER_HOPPER_ASM(...) __trap()
#endif

// Between ordinary stores to shared memory and the products that read them. By all four warps.
__device__ inline void publish_stores() {
  STOKER_HOPPER_ASM(
      "fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + threadIdx.x / kThreads) : "memory");
}

__device__ inline void begin() { STOKER_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ inline void commit() { STOKER_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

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

// The instruction names every register of the sum, so each width needs lists of its own.
#define STOKER_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define STOKER_SUMS_16(i) STOKER_SUMS_8(i), STOKER_SUMS_8(i + 1)
#define STOKER_SUMS_32(i) STOKER_SUMS_16(i), STOKER_SUMS_16(i + 2)
#define STOKER_SUMS_64(i) STOKER_SUMS_32(i), STOKER_SUMS_32(i + 4)
#define STOKER_SUMS_80(i) STOKER_SUMS_64(i), STOKER_SUMS_16(i + 8)
#define STOKER_SUMS_96(i) STOKER_SUMS_64(i), STOKER_SUMS_32(i + 8)
#define STOKER_SUMS_112(i) STOKER_SUMS_96(i), STOKER_SUMS_16(i + 12)
#define STOKER_SUMS_128(i) STOKER_SUMS_64(i), STOKER_SUMS_64(i + 8)
#define STOKER_SUMS_144(i) STOKER_SUMS_128(i), STOKER_SUMS_16(i + 16)
#define STOKER_SUMS_160(i) STOKER_SUMS_128(i), STOKER_SUMS_32(i + 16)
#define STOKER_SUMS_176(i) STOKER_SUMS_160(i), STOKER_SUMS_16(i + 20)
#define STOKER_SUMS_192(i) STOKER_SUMS_128(i), STOKER_SUMS_64(i + 16)
#define STOKER_SUMS_208(i) STOKER_SUMS_192(i), STOKER_SUMS_16(i + 24)
#define STOKER_SUMS_256(i) STOKER_SUMS_128(i), STOKER_SUMS_128(i + 16)
#define STOKER_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define STOKER_NAMES_32 STOKER_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STOKER_NAMES_64 \
  STOKER_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define STOKER_NAMES_80 STOKER_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define STOKER_NAMES_96 STOKER_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define STOKER_NAMES_112 STOKER_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define STOKER_NAMES_128 STOKER_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define STOKER_NAMES_144 STOKER_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define STOKER_NAMES_160 STOKER_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define STOKER_NAMES_176 STOKER_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define STOKER_NAMES_192 STOKER_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define STOKER_NAMES_208 STOKER_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define STOKER_NAMES_224 STOKER_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define STOKER_NAMES_256 \
  STOKER_NAMES_224       \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define STOKER_WGMMA(type, columns, operands, keep, transpose)                                         \
  if constexpr (Columns == columns)                                                                    \
  STOKER_HOPPER_ASM(                                                                                   \
      "{ .reg .pred keep; setp.ne.b32 keep, " keep                                                     \
      ", 0;"                                                                                           \
      "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type "{" STOKER_NAMES_##columns \
      "}, " operands ", keep, 1, 1, " transpose "; }" : STOKER_SUMS_##columns(0) : "r"(left.x),        \
      "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor), "r"(int{keep_sums}), "n"(int{SlabBytes > 0}))
#define STOKER_WGMMA_OF(type)                                                \
  STOKER_WGMMA(type, 16, "{%8, %9, %10, %11}, %12", "%13", "%14");           \
  STOKER_WGMMA(type, 32, "{%16, %17, %18, %19}, %20", "%21", "%22");         \
  STOKER_WGMMA(type, 64, "{%32, %33, %34, %35}, %36", "%37", "%38");         \
  STOKER_WGMMA(type, 80, "{%40, %41, %42, %43}, %44", "%45", "%46");         \
  STOKER_WGMMA(type, 96, "{%48, %49, %50, %51}, %52", "%53", "%54");         \
  STOKER_WGMMA(type, 112, "{%56, %57, %58, %59}, %60", "%61", "%62");        \
  STOKER_WGMMA(type, 128, "{%64, %65, %66, %67}, %68", "%69", "%70");        \
  STOKER_WGMMA(type, 144, "{%72, %73, %74, %75}, %76", "%77", "%78");        \
  STOKER_WGMMA(type, 160, "{%80, %81, %82, %83}, %84", "%85", "%86");        \
  STOKER_WGMMA(type, 176, "{%88, %89, %90, %91}, %92", "%93", "%94");        \
  STOKER_WGMMA(type, 192, "{%96, %97, %98, %99}, %100", "%101", "%102");     \
  STOKER_WGMMA(type, 208, "{%104, %105, %106, %107}, %108", "%109", "%110"); \
  STOKER_WGMMA(type, 256, "{%128, %129, %130, %131}, %132", "%133", "%134")

// `right` is a Tile::operand(). The inner dimension runs along 16 of the tile's columns and the sum's columns
// along its rows. If the size of the tile's slabs is given, it is the other way round.
template <typename Number, int Columns, int SlabBytes = 0>
__device__ void multiply_add(SumFragment* sums, Fragment left, uint32_t right, bool keep_sums = true) {
  static_assert(Columns == 16 || Columns == 32 || Columns == 256 ||
                (Columns % 16 == 0 && Columns >= 64 && Columns <= 208));
  constexpr uint64_t kNextSlab = SlabBytes / kChunkBytes;
  constexpr uint64_t kEightRows = 1024 / kChunkBytes;
  constexpr uint64_t kSwizzle128 = 1;
  [[maybe_unused]] const uint64_t descriptor = right | kNextSlab << 16 | kEightRows << 32 | kSwizzle128 << 62;
  if constexpr (std::is_same_v<Number, __half>) {
    STOKER_WGMMA_OF("f16");
  } else {
    STOKER_WGMMA_OF("bf16");
  }
}

}  // namespace warpgroup
}  // namespace stoker::cuda
