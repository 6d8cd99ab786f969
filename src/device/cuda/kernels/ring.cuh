#pragma once

#include "device/cuda/kernels/table.h"
#include "device/cuda/kernels/tile.cuh"

// A ring of stages in shared memory, filled from global memory while earlier ones are read. On Hopper one
// lane hands whole blocks to the copy engine; elsewhere the lanes of a warp copy 16 bytes each.
namespace stoker::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define STOKER_COPY_ENGINE 1
#else
#define STOKER_COPY_ENGINE 0
#endif

// True for one lane of a warp. The compiler knows that of `elect`, and spares the copy engine a loop over
// lanes.
__device__ inline bool is_elected() {
#if STOKER_COPY_ENGINE
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % kWarpSize == 0;
#endif
}

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  __device__ void await(int parity) const {
    asm volatile(
        "{ .reg .pred done; again:"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
#endif
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  __device__ bool has_passed(int parity) const {
    uint32_t has;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
        : "=r"(has)
        : "r"(address), "r"(parity)
        : "memory");
    return has != 0;
  }
};

// The stage whose barriers this thread sets up. The lanes of a warp would do so one after the other.
__device__ inline int own_stage() {
  return threadIdx.x % kWarpSize * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

// What is read once should not push out of L2 what is read again.
enum class Reuse : uint64_t { kOnce = 0x12f0000000000000, kAgain = 0x1000000000000000 };

// One warp's copies into one stage.
class Fill {
 public:
  __device__ explicit Fill(Barrier full) : full_(full) {}

  __device__ void bytes(uint32_t destination, const std::byte* source, int count,
                        [[maybe_unused]] Reuse reuse) const {
#if STOKER_COPY_ENGINE
    if (!is_elected()) return;
    expect(count);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], %4;" ::"r"(destination),
        "l"(source), "r"(count), "r"(full_.address), "l"(static_cast<uint64_t>(reuse))
        : "memory");
#else
    for (int offset = threadIdx.x % kWarpSize * kChunkBytes; offset < count;
         offset += kWarpSize * kChunkBytes) {
      start_chunk_copy(destination + offset, source + offset, true);
    }
#endif
  }

  struct Corner {
    int row;
    int column;
    int page = 0;
  };

  // `count` x Columns of a table into a tile, from `first_row` on. Past the table's edges come zeros.
  template <int Columns, int TileRows>
  __device__ void rows(Tile<TileRows> tile, int first_row, int count, const Table& table, Corner from,
                       [[maybe_unused]] Reuse reuse) const {
#if STOKER_COPY_ENGINE
    if (!is_elected()) return;
    expect(count * Columns * sizeof(uint16_t));
#pragma unroll
    for (int column = 0; column < Columns; column += kSlabColumns) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(tile.chunk(0, column / kChunkNumbers) +
                                                       first_row * tile.kRowBytes),
          "l"(&table.map), "r"(from.column + column), "r"(from.row), "r"(from.page), "r"(full_.address),
          "l"(static_cast<uint64_t>(reuse))
          : "memory");
    }
#else
    constexpr int kChunks = Columns / kChunkNumbers;
    const int lane = threadIdx.x % kWarpSize;
    const int column = from.column + lane % kChunks * kChunkNumbers;
    const int rows_present = column < table.columns ? table.rows - from.row : 0;
    const auto* page = static_cast<const std::byte*>(table.data) + from.page * table.page_stride;
    const auto* first =
        reinterpret_cast<const uint16_t*>(page) + size_t{1} * from.row * table.columns + column;
#pragma unroll 8
    for (int row = lane / kChunks; row < count; row += kWarpSize / kChunks) {
      start_chunk_copy(tile.chunk(first_row + row, lane % kChunks), first + row * table.columns,
                       row < rows_present);
    }
#endif
  }

  // The stage is full once all that this warp has asked for is there.
  __device__ void close() const {
#if STOKER_COPY_ENGINE
    if (is_elected()) full_.arrive();
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full_.address) : "memory");
#endif
  }

  // The same for a warp that has filled the stage with ordinary stores.
  __device__ void close_after_stores() const {
#if STOKER_COPY_ENGINE
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (!is_elected()) return;
#endif
    full_.arrive();
  }

  static constexpr int kArrivals = STOKER_COPY_ENGINE ? 1 : kWarpSize;

 private:
#if STOKER_COPY_ENGINE
  __device__ void expect(int count) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(full_.address), "r"(count) : "memory");
  }
#endif

  Barrier full_;
};

__device__ inline void prepare([[maybe_unused]] const Table& table) {
#if STOKER_COPY_ENGINE
  if (is_elected()) asm volatile("prefetch.tensormap [%0];" ::"l"(&table.map) : "memory");
#endif
}

// Each filling or reading warp keeps a place of its own, and takes every stage in turn.
struct RingPlace {
  int stage = 0;
  int lap = 0;  // Its parity.
};

class Ring {
 public:
  static constexpr int kBytesPerStage = 2 * sizeof(uint64_t);

  // By the whole block.
  __device__ Ring(uint32_t barriers, int stages, int filling_warps, int reading_warps)
      : barriers_(barriers), stages_(stages) {
    if (const int stage = own_stage(); stage < stages) {
      full(stage).init(filling_warps * Fill::kArrivals);
      empty(stage).init(reading_warps);
#if STOKER_COPY_ENGINE
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  __device__ RingPlace next(RingPlace place) const {
    return place.stage + 1 < stages_ ? RingPlace{place.stage + 1, place.lap} : RingPlace{0, place.lap ^ 1};
  }

  // Waits until all have released the stage from the lap before.
  __device__ Fill fill(RingPlace place) const {
    empty(place.stage).await(place.lap ^ 1);
    return Fill(full(place.stage));
  }

  __device__ void await(RingPlace place) const { full(place.stage).await(place.lap); }

  __device__ bool is_released(RingPlace place) const { return empty(place.stage).has_passed(place.lap); }

  // For a filling warp that has seen its copies arrive at a barrier of its own.
  __device__ void close(int stage) const { Fill(full(stage)).close(); }

  __device__ void release(int stage) const {
    __syncwarp();
    if (is_elected()) empty(stage).arrive();
  }

  // For a warp that has read the stage with ordinary loads. The release does not wait for those, and the copy
  // engine is not ordered after them: beside a kernel that keeps the load unit busy, it would overtake them.
  __device__ void release_after_loads(int stage) const {
#if STOKER_COPY_ENGINE
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    release(stage);
  }

 private:
  __device__ Barrier full(int stage) const { return {barriers_ + stage * kBytesPerStage}; }
  __device__ Barrier empty(int stage) const { return {full(stage).address + kBytesPerStage / 2}; }

  uint32_t barriers_;
  int stages_;
};

#undef STOKER_COPY_ENGINE

}  // namespace stoker::cuda
