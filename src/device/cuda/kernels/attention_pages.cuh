#pragma once

#include <algorithm>

#include "device/cuda/kernels/attention_slices.cuh"
#include "device/cuda/kernels/attention_tiles.cuh"
#include "device/cuda/kernels/ring.cuh"

// Three ways from pages to shared memory. A block calls start() once. Then, in each round, it calls keys(),
// values(), look_ahead() while it multiplies the values, and release() when it has done so.
//
// Past the end of a sequence a page may hold NaNs, which would survive their probability of zero, so the
// values there count as zeros.
namespace stoker::cuda {

// The keys and values that one block goes through.
struct KvRange {
  const Table& table;
  const PageId* pages;  // Of the sequence.
  int length;           // Likewise, in tokens.
  int head_dim;
  int kv_head;
  int begin;  // In rounds.
  int end;
};

// A round's rows are its keys and then its values. Each warp brings an equal share, in runs within one page.
template <int Keys, int Warps, int WarpsInSlice>
class WarpShare {
 public:
  static constexpr int kRows = 2 * Keys / Warps;
  static constexpr int kRunRows = std::min(kRows, kPageTokens);
  static constexpr int kRuns = kRows / kRunRows;
  // A lone warp is the only reader of its keys; other tiles of a chunk come for the same ones.
  static constexpr Reuse kReuse = WarpsInSlice == 1 ? Reuse::kOnce : Reuse::kAgain;

  struct Run {
    bool is_values;
    int first_key;  // Within the round.

    __device__ int row_in_head() const { return (is_values ? kPageTokens : 0) + first_key % kPageTokens; }
  };

  __device__ explicit WarpShare(const KvRange& range) : warp_(Warps == 1 ? 0 : uniform_warp_index()) {
    look_up(range, range.begin);
  }

  __device__ int warp() const { return warp_; }

  __device__ Run run(int index) const {
    const int row = warp_ * kRows + index * kRunRows;
    return {row >= Keys, row % Keys};
  }

  __device__ PageId page(int index) const { return uniform(pages_[index]); }

  // Called a round before the pages are needed.
  __device__ void look_up(const KvRange& range, int round) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      pages_[i] = range.pages[min(round * Keys + run(i).first_key, range.length - 1) / kPageTokens];
  }

 private:
  int warp_;
  PageId pages_[kRuns];
};

// Shared memory starts with a tile of keys and a tile of values for each stage.
template <int Columns, int Keys>
struct KvTiles {
  static constexpr int kStageBytes = 2 * Keys * Columns * sizeof(uint16_t);

  __device__ static Tile<Keys> in(int stage, bool is_values) {
    return {shared_address(shared_memory) + stage * kStageBytes + (is_values ? kStageBytes / 2 : 0)};
  }
};

// Pages in half precision go straight into the tiles.
template <int Dim, int Keys, int Warps, bool Asynchronous>
class HalfPages {
 public:
  using Slices = HeadSlices<Dim, Keys, Warps>;

 private:
  using Tiles = KvTiles<Dim, Keys>;
  using Share = WarpShare<Keys, Warps, Slices::kWarpsEach>;
  // Three stages of sliced heads fit only into a block that has one of Hopper's multiprocessors to itself.
  static constexpr int kStages = Slices::kCount > 1 && !Asynchronous ? 2 : 3;
  static constexpr int kTilesBytes = kStages * Tiles::kStageBytes;
  static constexpr bool kFetchesEarly = Warps == 1 || kStages == 2;

 public:
  using Rows = HalfRows<Slices::kDim, Keys, Asynchronous>;
  static constexpr int kWarps = Warps;
  static constexpr int kSharedBytes = kTilesBytes + kStages * Ring::kBytesPerStage;

  static Table table_of(const Queue& queue, const KvPages& pages, const HeadShape& shape) {
    return make_table(queue, pages.data, first_row_of_head(shape.kv_heads), shape.head_dim, Share::kRunRows,
                      pages.page_stride);
  }

  __device__ explicit HalfPages(const KvRange& range)
      : range_(range),
        share_(range),
        ring_(shared_address(shared_memory) + kTilesBytes, kStages, Warps, Warps) {
    prepare(range.table);
  }

  __device__ void start() {
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) fetch(range_.begin + i);
  }

  __device__ Rows keys(int round) {
    if constexpr (kFetchesEarly) fetch(round + kStages - 1);
    ring_.await(place_);
    return {Slices::cut(Tiles::in(place_.stage, false), Slices::own())};
  }

  __device__ Rows values(int round) const {
    const Tile<Keys> tile = Slices::cut(Tiles::in(place_.stage, true), Slices::own());
    if (const int present = range_.length - round * Keys; present < Keys) {
      constexpr int kChunks = Slices::kDim / kChunkNumbers;
      constexpr int kThreads = Asynchronous ? warpgroup::kThreads : kWarpSize;
#pragma unroll 1
      for (int i = present * kChunks + threadIdx.x % kThreads; i < Keys * kChunks; i += kThreads)
        store_chunk(tile.chunk(i / kChunks, i % kChunks), {});
      if constexpr (Asynchronous) warpgroup::publish_stores();
      __syncwarp();
    }
    return {tile};
  }

  // Fetching this late lets half of the warps run ahead, and multiply during the softmax of the others.
  __device__ void look_ahead(int round) {
    if constexpr (!kFetchesEarly) fetch(round + kStages - 1);
  }

  __device__ void release() {
    if constexpr (Asynchronous) {
      ring_.release(place_.stage);
    } else {
      ring_.release_after_loads(place_.stage);
    }
    place_ = ring_.next(place_);
  }

 private:
  __device__ void fetch(int round) {
    if (round >= range_.end) return;
    const Fill fill = ring_.fill(fill_place_);
#pragma unroll
    for (int i = 0; i < Share::kRuns; ++i) {
      const auto run = share_.run(i);
      const int row = first_row_of_head(range_.kv_head) + run.row_in_head();
      const PageId page = share_.page(i);
#pragma unroll
      for (int slice = 0; slice < Slices::kCount; ++slice) {
        fill.rows<Slices::kDim>(Slices::cut(Tiles::in(fill_place_.stage, run.is_values), slice),
                                run.first_key, Share::kRunRows, range_.table,
                                {row, slice * Slices::kDim, page}, Share::kReuse);
      }
    }
    fill.close();
    fill_place_ = ring_.next(fill_place_);
    share_.look_up(range_, round + 1);
  }

  KvRange range_;
  Share share_;
  Ring ring_;
  RingPlace place_;
  RingPlace fill_place_;
};

// Where a head starts in a page of codes.
template <typename Head>
__device__ const std::byte* coded_head_in(const KvRange& range, PageId page, Head layout) {
  return static_cast<const std::byte*>(range.table.data) + page * range.table.page_stride +
         range.kv_head * layout.bytes();
}

// For a lone warp in each slice, pages of codes go into tiles as they are, with several codes to a column.
template <int Dim, KvType Type>
class CodedPages {
 public:
  static constexpr int kWarps = slices_of(Dim);
  using Slices = HeadSlices<Dim, kPageTokens, kWarps>;

 private:
  using Head = CodedHead<Type>;
  static constexpr int kCodesPerColumn = 16 / Head::kBits;
  static constexpr int kColumns = std::max(Dim / kCodesPerColumn, kSlabColumns);
  using Tiles = KvTiles<kColumns, kPageTokens>;
  using Share = WarpShare<kPageTokens, kWarps, 1>;
  static constexpr int kStages = 3;
  static constexpr int kHeadRows =
      Head{Dim}.bytes() / Head{Dim}.code_offset(1, 0);  // The scales fill the last.
  static constexpr int kTilesBytes = kStages * Tiles::kStageBytes;
  static constexpr int kRingOffset = kTilesBytes + kStages * Head{Dim}.scale_bytes(2 * kPageTokens);

 public:
  using Rows = std::conditional_t<Type == KvType::kQ8, ByteRows<Slices::kDim>, NibbleRows<Slices::kDim>>;
  static constexpr int kSharedBytes = kRingOffset + kStages * Ring::kBytesPerStage;

  static Table table_of(const Queue& queue, const KvPages& pages, const HeadShape& shape) {
    return make_table(queue, pages.data, shape.kv_heads * kHeadRows, shape.head_dim / kCodesPerColumn,
                      kPageTokens, pages.page_stride);
  }

  __device__ explicit CodedPages(const KvRange& range)
      : range_(range),
        share_(range),
        ring_(shared_address(shared_memory) + kRingOffset, kStages, kWarps, kWarps) {
    prepare(range.table);
  }

  __device__ void start() {
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) fetch(range_.begin + i);
  }

  __device__ Rows keys(int round) {
    fetch(round + kStages - 1);
    ring_.await(place_);
    return rows(round, false);
  }

  __device__ Rows values(int round) const { return rows(round, true); }
  __device__ void look_ahead(int /*round*/) {}

  __device__ void release() {
    ring_.release_after_loads(place_.stage);
    place_ = ring_.next(place_);
  }

 private:
  __device__ static __half* scales_in(int stage) {
    return reinterpret_cast<__half*>(shared_memory + kTilesBytes +
                                     stage * Head{Dim}.scale_bytes(2 * kPageTokens));
  }

  __device__ Rows rows(int round, bool is_values) const {
    const int groups = range_.head_dim / kKvGroup;
    return {{Slices::template cut<Slices::kDim / kCodesPerColumn>(Tiles::in(place_.stage, is_values),
                                                                  Slices::own()),
             scales_in(place_.stage) + (is_values ? kPageTokens * groups : 0), groups,
             range_.length - round * kPageTokens, Slices::first_dim() / kKvGroup}};
  }

  __device__ void fetch(int round) {
    if (round >= range_.end) return;
    const Head layout{range_.head_dim};
    const PageId page = share_.page(0);
    const Fill fill = ring_.fill(fill_place_);
#pragma unroll
    for (int i = 0; i < Share::kRuns; ++i) {
      const auto run = share_.run(i);
      fill.rows<kColumns>(Tiles::in(fill_place_.stage, run.is_values), 0, kPageTokens, range_.table,
                          {range_.kv_head * kHeadRows + run.row_in_head(), 0, page}, Share::kReuse);
    }
    if (share_.warp() == 0) {
      fill.bytes(shared_address(scales_in(fill_place_.stage)),
                 coded_head_in(range_, page, layout) + layout.scale_offset(0, 0),
                 layout.scale_bytes(2 * kPageTokens), Share::kReuse);
    }
    fill.close();
    fill_place_ = ring_.next(fill_place_);
    share_.look_up(range_, round + 1);
  }

  KvRange range_;
  Share share_;
  Ring ring_;
  RingPlace place_;
  RingPlace fill_place_;
};

// Where many warps read the same pages of codes, each widens a share of the next round for all. Half of the
// warps have keys and half values, with a ring for each, so the first half can stay half a round ahead.
template <int Dim, int Keys, int Warps, bool Asynchronous, KvType Type>
class WidenedPages {
 public:
  using Slices = HeadSlices<Dim, Keys, Warps>;

 private:
  using Tiles = KvTiles<Dim, Keys>;
  using Share = WarpShare<Keys, Warps, Slices::kWarpsEach>;
  static constexpr int kStages = 2;
  static constexpr int kTilesBytes = kStages * Tiles::kStageBytes;
  using Head = CodedHead<Type>;
  static constexpr int kCodeBytes = Head{Dim}.code_offset(Share::kRows, 0);
  static constexpr int kStagingBytes = kCodeBytes + Head{Dim}.scale_bytes(Share::kRows);  // Of a warp.
  static constexpr int kRingOffset = kTilesBytes + Warps * kStagingBytes;

 public:
  using Rows = HalfRows<Slices::kDim, Keys, Asynchronous>;
  static constexpr int kWarps = Warps;
  static constexpr int kSharedBytes = kRingOffset + (2 * kStages + Warps) * Ring::kBytesPerStage;

  static Table table_of(const Queue& /*queue*/, const KvPages& pages, const HeadShape& /*shape*/) {
    return {.data = pages.data, .page_stride = pages.page_stride};
  }

  __device__ explicit WidenedPages(const KvRange& range)
      : range_(range),
        share_(range),
        keys_(barriers(0), kStages, Warps / 2, Warps),
        values_(barriers(kStages), kStages, Warps / 2, Warps),
        staging_(barriers(2 * kStages), Warps, 1, 1) {}

  __device__ void start() {
    fetch(range_.begin);
    widen(range_.begin);
  }

  __device__ Rows keys(int round) {
    place_ = place_of(round);
    keys_.await(place_);
    return {Slices::cut(Tiles::in(place_.stage, false), Slices::own())};
  }

  __device__ Rows values(int /*round*/) const {
    keys_.release(place_.stage);
    values_.await(place_);
    return {Slices::cut(Tiles::in(place_.stage, true), Slices::own())};
  }

  __device__ void look_ahead(int round) { widen(round + 1); }
  __device__ void release() const { values_.release(place_.stage); }

 private:
  __device__ static uint32_t barriers(int first_stage) {
    return shared_address(shared_memory) + kRingOffset + first_stage * Ring::kBytesPerStage;
  }

  __device__ RingPlace place_of(int round) const {
    const unsigned index = round - range_.begin;
    return {static_cast<int>(index % kStages), static_cast<int>(index / kStages % 2)};
  }

  // Each warp has one stage of this ring to itself.
  __device__ RingPlace staging_place(int round) const { return {share_.warp(), (round - range_.begin) & 1}; }
  __device__ std::byte* staged() const { return shared_memory + kTilesBytes + share_.warp() * kStagingBytes; }

  __device__ void fetch(int round) {
    if (round >= range_.end) return;
    const Head layout{range_.head_dim};
    const int code_bytes = layout.code_offset(Share::kRunRows, 0);
    const int scale_bytes = layout.scale_bytes(Share::kRunRows);
    const Fill fill = staging_.fill(staging_place(round));
#pragma unroll
    for (int i = 0; i < Share::kRuns; ++i) {
      const std::byte* head = coded_head_in(range_, share_.page(i), layout);
      const int row = share_.run(i).row_in_head();
      fill.bytes(shared_address(staged()) + i * code_bytes, head + layout.code_offset(row, 0), code_bytes,
                 Share::kReuse);
      fill.bytes(shared_address(staged()) + kCodeBytes + i * scale_bytes, head + layout.scale_offset(row, 0),
                 scale_bytes, Share::kReuse);
    }
    fill.close();
    share_.look_up(range_, round + 1);
  }

  __device__ void widen(int round) {
    if (round >= range_.end) return;
    const auto [is_values, first_key] = share_.run(0);
    const RingPlace place = place_of(round);
    staging_.await(staging_place(round));
    const Fill fill = (is_values ? values_ : keys_).fill(place);
#pragma unroll
    for (int slice = 0; slice < Slices::kCount; ++slice)
      widen_rows(Tiles::in(place.stage, is_values), slice, first_key,
                 range_.length - round * Keys - first_key);
    fill.close_after_stores();
    staging_.release(share_.warp());  // The stores, and their fence, came after the loads.
    fetch(round + 1);
  }

  // A lane takes a group at a time, which needs only one scale. As soon as a chunk is widened, its registers
  // are loaded from the next group: there are too few to hold two groups.
  __device__ void widen_rows(Tile<Keys> tile, int slice, int first_key, int rows_present) const {
    constexpr int kGroups = Slices::kDim / kKvGroup;
    constexpr int kChunks = kKvGroup / kChunkNumbers;
    constexpr int kRowsAtOnce = kWarpSize / kGroups;
    static_assert(Share::kRows % kRowsAtOnce == 0);
    using Chunk = typename Head::Chunk;
    // Read anew in each round, or the compiler would work out all addresses once, and spill them.
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    const int own_row = lane / kGroups;
    const int own_group = slice * kGroups + lane % kGroups;
    const int groups = range_.head_dim / kKvGroup;
    if (own_group >= groups) rows_present = 0;
    // Lanes start at different chunks of their groups, so that neither loads nor stores meet in a bank.
    const int first_chunk = (lane / 2 ^ own_row) % kChunks;
    const auto codes_of = [&](int row, int turn) {
      const int first = ((row * groups + own_group) * kChunks + first_chunk) * sizeof(Chunk);
      return *reinterpret_cast<const Chunk*>(staged() + (first ^ turn * int{sizeof(Chunk)}));
    };
    const auto scale_of = [&](int row) {
      const auto* scales = reinterpret_cast<const __half*>(staged() + kCodeBytes);
      return row < rows_present ? scales[row * groups + own_group] : __half{};
    };
    const uint32_t first_place = tile.chunk(first_key + own_row, own_group * kChunks + first_chunk);
    __half next_scale = scale_of(own_row);
    Chunk codes[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) codes[i] = codes_of(own_row, i);
#pragma unroll
    for (int rows = 0; rows < Share::kRows; rows += kRowsAtOnce) {
      const bool has_next = rows + kRowsAtOnce < Share::kRows;
      const int next_row = own_row + rows + kRowsAtOnce;
      const __half2 scale = __half2half2(next_scale);
      if (has_next) next_scale = scale_of(next_row);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const uint4 chunk = widen_chunk(codes[i], scale);
        if (has_next) codes[i] = codes_of(next_row, i);
        store_chunk(tile.moved(first_place, rows, i), chunk);
      }
    }
  }

  KvRange range_;
  Share share_;
  Ring keys_;
  Ring values_;
  Ring staging_;
  RingPlace place_;
};

}  // namespace stoker::cuda
