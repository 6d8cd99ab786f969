#pragma once

#include "device/cuda/kernels/kv_layout.cuh"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/ring.cuh"

// Two ways from pages to tiles of keys and values in half precision. In each round, each warp brings one
// page. Past the end of a sequence a page may hold NaNs, which would survive their probability of zero, so
// the values there are cleared.
namespace stoker::cuda {

template <int Keys>
struct KvTiles {
  Tile<Keys> keys;
  Tile<Keys> values;
};

template <int Dim, int Keys>
__device__ KvTiles<Keys> kv_tiles_at(int index) {
  constexpr int kTileBytes = Keys * Dim * sizeof(__half);
  const uint32_t address = shared_address(shared_memory) + 2 * index * kTileBytes;
  return {{address}, {address + kTileBytes}};
}

// Keys of single rows are read once; other tiles of a chunk come for the same keys.
constexpr Reuse kv_reuse(int warps) { return warps == 1 ? Reuse::kOnce : Reuse::kAgain; }

// Pages go straight into the tiles.
template <int Dim, int Warps, bool Asynchronous>
struct HalfPages {
  static constexpr int kKeys = Warps * kPageTokens;
  static constexpr int kStages = Warps == 1 || Asynchronous ? 3 : 2;
  static constexpr int kBytes = kStages * 2 * kKeys * Dim * sizeof(__half);

  const Table& pages;
  int kv_head;
  int warp;

  __device__ void fetch(const Fill& fill, int stage, PageId page) const {
    const auto [keys, values] = kv_tiles_at<Dim, kKeys>(stage);
    const int row = first_row_of_head(kv_head);
    fill.rows<kPageTokens, Dim>(keys, warp * kPageTokens, pages, {row, 0, page}, kv_reuse(Warps));
    fill.rows<kPageTokens, Dim>(values, warp * kPageTokens, pages, {row + kPageTokens, 0, page},
                                kv_reuse(Warps));
  }

  __device__ KvTiles<kKeys> tiles(int stage, int /*round*/, int keys_present) const {
    const KvTiles<kKeys> tiles = kv_tiles_at<Dim, kKeys>(stage);
    if (keys_present < kKeys) {
      constexpr int kChunks = Dim / kChunkNumbers;
      constexpr int kThreads = Asynchronous ? warpgroup::kThreads : kWarpSize;
      for (int i = keys_present * kChunks + threadIdx.x % kThreads; i < kKeys * kChunks; i += kThreads) {
        store_chunk(tiles.values.chunk(i / kChunks, i % kChunks), {});
      }
      if constexpr (Asynchronous) warpgroup::publish_stores();
      __syncwarp();
    }
    return tiles;
  }
};

// Pages of bytes wait behind the tiles, and each warp widens the one that it brought.
template <int Dim, int Warps, bool Asynchronous>
struct BytePages {
  static constexpr int kKeys = Warps * kPageTokens;
  static constexpr int kStages = Warps == 1 ? 4 : 2;
  static constexpr int kTilePairs = Warps == 1 ? 1 : 2;  // Other warps may still read the round before.
  static constexpr int kTilesBytes = kTilePairs * 2 * kKeys * Dim * sizeof(__half);
  static constexpr int kBytes = kTilesBytes + kStages * Warps * ByteHead{Dim}.bytes();

  const Table& pages;
  int kv_head;
  int warp;

  __device__ void fetch(const Fill& fill, int stage, PageId page) const {
    const int bytes = ByteHead{pages.columns}.bytes();
    fill.bytes(shared_address(page_in(stage)),
               static_cast<const std::byte*>(pages.data) + page * pages.page_stride + kv_head * bytes, bytes,
               kv_reuse(Warps));
  }

  __device__ KvTiles<kKeys> tiles(int stage, int round, int keys_present) const {
    constexpr int kRunBytes = 16;
    constexpr int kRuns = Dim / kRunBytes;
    const ByteHead layout{pages.columns};
    const KvTiles<kKeys> tiles = kv_tiles_at<Dim, kKeys>(round % kTilePairs);
    const std::byte* page = page_in(stage);
    const int run = threadIdx.x % kRuns;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 2 * kPageTokens; first += kWarpSize / kRuns) {
      const int row = first + threadIdx.x % kWarpSize / kRuns;
      const int key = warp * kPageTokens + row % kPageTokens;
      uint4 codes{};
      __half scale{};
      if (key < keys_present && run * kRunBytes < layout.head_dim) {
        codes = *reinterpret_cast<const uint4*>(page + layout.code_offset(row, run * kRunBytes));
        scale = *reinterpret_cast<const __half*>(page + layout.scale_offset(row, run * kRunBytes));
      }
      const Tile<kKeys> tile = first < kPageTokens ? tiles.keys : tiles.values;
      store_chunk(tile.chunk(key, 2 * run), widen(codes.x, codes.y, scale));
      store_chunk(tile.chunk(key, 2 * run + 1), widen(codes.z, codes.w, scale));
    }
    if constexpr (Asynchronous) warpgroup::publish_stores();
    __syncthreads();
    return tiles;
  }

 private:
  __device__ std::byte* page_in(int stage) const {
    return shared_memory + kTilesBytes + (stage * Warps + warp) * ByteHead{Dim}.bytes();
  }

  // Under the byte 0x64, a byte c reads as 1024 + c.
  __device__ static uint4 widen(uint32_t first, uint32_t second, __half scale) {
    const auto pair = [&](uint32_t codes, int selector) {
      const __half2 levels =
          pair_of<__half2>(__byte_perm(codes, 0x64, selector)) - __float2half2_rn(1024 + ByteHead::kZero);
      return bits_of(levels * __half2half2(scale));
    };
    return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
  }
};

}  // namespace stoker::cuda
