#pragma once

#include "device/cuda/kernels/kv_layout.cuh"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/table.h"

// The two products of attention, for each form in which keys and values can lie in shared memory. The left
// operand is always a warp's 16 queries, or their probabilities.
namespace stoker::cuda {

// Rows in FP16 or BF16. With Asynchronous, four warps multiply together, and the products with values are
// still under way on return.
template <int Dim, int Keys, bool Asynchronous, typename Half = __half>
struct HalfRows {
  using Number = Half;
  static constexpr int kDim = Dim;
  static constexpr int kKeys = Keys;
  static constexpr bool kAsynchronous = Asynchronous;

  Tile<Keys> tile;

  // A lane has Dim / 8 pairs of neighbouring dimensions of each of its two queries. This is where one starts.
  __device__ static int dim_of_pair(int pair) { return 8 * pair + threadIdx.x % 4 * 2; }

  __device__ static float2 output_pair(const SumFragment (&out)[Dim / 8], int pair, int query) {
    return {out[pair][2 * query], out[pair][2 * query + 1]};
  }

  __device__ void score(SumFragment (&scores)[Keys / 8], const Fragment (&queries)[Dim / 16]) const {
    if constexpr (Asynchronous) {
      warpgroup::begin();
#pragma unroll
      for (int step = 0; step < Dim / 16; ++step) {
        warpgroup::multiply_add<Number, Keys>(scores, queries[step], tile.operand(0, 2 * step), step > 0);
      }
      warpgroup::commit();
      warpgroup::await<0>();
      warpgroup::pin(scores);
    } else {
      const int lane = threadIdx.x % kWarpSize;
      const uint32_t first = tile.chunk(lane % 8, lane / 8);
#pragma unroll
      for (auto& sum : scores) sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll
      for (int step = 0; step < Dim / 16; step += 2) {
#pragma unroll
        for (int i = 0; i < Keys / 8; ++i) {
          const uint4 key = load_matrices(tile.moved(first, 8 * i, 2 * step));
          multiply_add<Number>(scores[i], queries[step], key.x, key.y);
          multiply_add<Number>(scores[i], queries[step + 1], key.z, key.w);
        }
      }
    }
  }

  __device__ void gather(SumFragment (&out)[Dim / 8], const Fragment (&probabilities)[Keys / 16]) const {
    if constexpr (Asynchronous) {
      warpgroup::pin(out);
      warpgroup::begin();
#pragma unroll
      for (int step = 0; step < Keys / 16; ++step) {
        warpgroup::multiply_add<Number, Dim, Tile<Keys>::kSlabBytes>(out, probabilities[step],
                                                                     tile.operand(16 * step, 0));
      }
      warpgroup::commit();
    } else {
      const int lane = threadIdx.x % kWarpSize;
      const uint32_t first = tile.chunk(lane % 16, lane / 16);
#pragma unroll
      for (int step = 0; step < Keys / 16; ++step) {
#pragma unroll
        for (int i = 0; i < Dim / 8; i += 2) {
          const uint4 value = load_matrices_transposed(tile.moved(first, 16 * step, i));
          multiply_add<Number>(out[i], probabilities[step], value.x, value.y);
          multiply_add<Number>(out[i + 1], probabilities[step], value.z, value.w);
        }
      }
    }
  }
};

// One page's rows of codes, with their scales.
struct CodedRows {
  using Number = __half;
  static constexpr int kKeys = kPageTokens;
  static constexpr bool kAsynchronous = false;

  Tile<kKeys> tile;
  const __half* scales;  // [kKeys, groups]
  int groups;
  int keys_present;
  int first_group;  // Of the head, where these dimensions start.

  // Zero where nothing has been stored, since a NaN there would survive its probability of zero.
  __device__ __half scale_of(int key, int group) const {
    group += first_group;
    return key < keys_present && group < groups ? scales[key * groups + group] : __half{};
  }
};

// Of 8-bit codes, widened in registers on their way to the tensor cores. ldmatrix moves
// 16-bit numbers, so it gives a lane four neighbouring dimensions of every 16, and queries and outputs follow
// suit.
template <int Dim>
struct ByteRows : CodedRows {
  static constexpr int kDim = Dim;

  __device__ static int dim_of_pair(int pair) { return 16 * (pair / 2) + threadIdx.x % 4 * 4 + pair % 2 * 2; }

  // Of each 16 dimensions, one sum has the even ones and the next the odd ones.
  __device__ static float2 output_pair(const SumFragment (&out)[Dim / 8], int pair, int query) {
    return {out[pair & ~1][2 * query + pair % 2], out[pair | 1][2 * query + pair % 2]};
  }

  __device__ void score(SumFragment (&scores)[2], const Fragment (&queries)[Dim / 16]) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (auto& sum : scores) sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll
    for (int first = 0; first < Dim / 16; first += 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 loaded = load_matrices(tile.chunk(8 * i + lane % 8, first + lane / 8));
        const uint32_t codes[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const __half2 scale = __half2half2(scale_of(8 * i + lane / 4, 16 * (first + j) / kKvGroup));
          multiply_add<__half>(scores[i], queries[first + j], widen_bytes(codes[j], 0x4140, scale),
                               widen_bytes(codes[j], 0x4342, scale));
        }
      }
    }
  }

  __device__ void gather(SumFragment (&out)[Dim / 8], const Fragment (&probabilities)[1]) const {
    static_assert(kKvGroup == 2 * kChunkBytes);
    const int lane = threadIdx.x % kWarpSize;
    const int key = lane % 4 * 2;
#pragma unroll
    for (int group = 0; group < Dim / kKvGroup; ++group) {
      const uint4 codes = load_matrices_transposed(tile.chunk(lane % 16, 2 * group + lane / 16));
      const __half2 early{scale_of(key, group), scale_of(key + 1, group)};
      const __half2 late{scale_of(key + 8, group), scale_of(key + 9, group)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int selector = i % 2 == 0 ? 0x4240 : 0x4341;
        multiply_add<__half>(out[4 * group + i], probabilities[0],
                             widen_bytes(i < 2 ? codes.x : codes.z, selector, early),
                             widen_bytes(i < 2 ? codes.y : codes.w, selector, late));
      }
    }
  }
};

// Likewise of 4-bit codes. A chunk is one group, of which a lane gets eight neighbouring dimensions.
template <int Dim>
struct NibbleRows : CodedRows {
  static constexpr int kDim = Dim;

  __device__ static int dim_of_pair(int pair) {
    return kKvGroup * (pair / 4) + threadIdx.x % 4 * 8 + pair % 4 * 2;
  }

  __device__ static float2 output_pair(const SumFragment (&out)[Dim / 8], int pair, int query) {
    return {out[pair][2 * query], out[pair][2 * query + 1]};
  }

  __device__ void score(SumFragment (&scores)[2], const Fragment (&queries)[Dim / 16]) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (auto& sum : scores) sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll
    for (int first = 0; first < Dim / kKvGroup; first += 2) {
      const uint4 loaded = load_matrices(tile.chunk(lane % 16, first + lane / 16));
      const uint32_t codes[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int group = first + i / 2;
        const uint4 key = widen_chunk(codes[i], __half2half2(scale_of(i % 2 * 8 + lane / 4, group)));
        multiply_add<__half>(scores[i % 2], queries[2 * group], key.x, key.y);
        multiply_add<__half>(scores[i % 2], queries[2 * group + 1], key.z, key.w);
      }
    }
  }

  __device__ void gather(SumFragment (&out)[Dim / 8], const Fragment (&probabilities)[1]) const {
    const int lane = threadIdx.x % kWarpSize;
    const int key = lane % 4 * 2;
#pragma unroll
    for (int first = 0; first < Dim / kKvGroup; first += 2) {
      const uint4 codes = load_matrices_transposed(tile.chunk(lane % 16, first + lane / 16));
#pragma unroll
      for (int group = first; group < first + 2; ++group) {
        const uint4 early =
            widen_chunk(group == first ? codes.x : codes.z, {scale_of(key, group), scale_of(key + 1, group)});
        const uint4 late = widen_chunk(group == first ? codes.y : codes.w,
                                       {scale_of(key + 8, group), scale_of(key + 9, group)});
        multiply_add<__half>(out[4 * group], probabilities[0], early.x, late.x);
        multiply_add<__half>(out[4 * group + 1], probabilities[0], early.y, late.y);
        multiply_add<__half>(out[4 * group + 2], probabilities[0], early.z, late.z);
        multiply_add<__half>(out[4 * group + 3], probabilities[0], early.w, late.w);
      }
    }
  }
};

}  // namespace stoker::cuda
