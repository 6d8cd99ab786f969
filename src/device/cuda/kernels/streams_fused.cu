#include <algorithm>

#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/streams.h"
#include "device/cuda/matrix.h"
#include "device/cuda/workspace_sizes.h"

// A hyper-connection for a few tokens, in two kernels. A stream's norm is one factor, so it can wait until
// after the first product. That lets each block of the first kernel take a slice of a stream without knowing
// the rest. In both kernels each warp has one strip of weights, which it loads before it waits for its input.
namespace stoker::cuda {
namespace {

constexpr int kMostTokens = 8;  // The columns of one tensor-core product.
constexpr int kSliceStrips = 4;
constexpr int kSliceColumns = kSliceStrips * kPanelDepth;
constexpr int kMostSlicesPerStream = 8;
constexpr int kMostSlices = kMostStreams * kMostSlicesPerStream;
constexpr int kMostRank = 4 * kPanelDepth;
constexpr int kMostDownRows = kMostRank + kPanelRows;
constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kQuad = 4;  // Floats in one load.

// What the first kernel leaves for the second, by token.
struct Between {
  float residual[kMostTokens][kMostSlices * kSliceColumns];  // With the addend.
  float sums[kMostTokens][kMostSlices][kMostDownRows];
  float squares[kMostTokens][kMostSlices];
};
static_assert(sizeof(Between) <= kStreamsWorkspaceBytes);

struct FusedArgs {
  MixStreamsArgs mix;
  Weights down[2];  // The second has no rows unless those of the injection are of another type.
  Weights up;
  Between* between;
};

// Padded, so that the lanes of a warp read different banks.
using InputRows = __nv_bfloat16[kMostTokens][kSliceColumns + 8];
using WarpSums = float[kWarps][kMostTokens][kStripRows];

// 16 rows by 128 inputs, in registers. They are zero beyond the matrix.
class LoadedStrip {
 public:
  __device__ LoadedStrip(const Weights& weights, int strip_row, int depth_index) {
    const int lane = threadIdx.x % kWarpSize;
    if (!weights.is_row_major && strip_row * kStripRows < weights.rows) {
      const StripFor<BlockQ8_0> reader(strip_of<StripFor<BlockQ8_0>>(weights, strip_row, depth_index), lane);
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; step += 2) reader.read(step, steps_ + step);
      restore_ = StripFor<BlockQ8_0>::kRestore;
      return;
    }
    const auto pair = [&](int step, int row_offset, int column_offset) {
      const int row = strip_row * kStripRows + lane / 4 + row_offset;
      const int column = depth_index * kPanelDepth + 16 * step + lane % 4 * 2 + column_offset;
      const auto* pairs = reinterpret_cast<const uint32_t*>(weights.data);
      return row < weights.rows && column < weights.inputs ? pairs[(row * weights.inputs + column) / 2] : 0;
    };
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step)
      steps_[step] = {pair(step, 0, 0), pair(step, 8, 0), pair(step, 0, 8), pair(step, 8, 8)};
  }

  __device__ void multiply(const InputRows& input, int depth_index, WarpSums& out) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(&input[lane / 4][depth_index * kPanelDepth]) + lane % 4;
    SumFragment sums = {};
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step)
      multiply_add<__nv_bfloat16>(sums, steps_[step], pairs[8 * step], pairs[8 * step + 4]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[threadIdx.x / kWarpSize][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i] * restore_;
  }

 private:
  Fragment steps_[kStepsPerPanel];
  float restore_ = 1;
};

__device__ float4 load_quad(const float* numbers) { return *reinterpret_cast<const float4*>(numbers); }

__device__ float4 load_quad(const __nv_bfloat16* numbers) {
  const uint2 bits = *reinterpret_cast<const uint2*>(numbers);
  return {__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000), __uint_as_float(bits.y << 16),
          __uint_as_float(bits.y & 0xffff0000)};
}

__device__ void store_quad(__nv_bfloat16* out, float4 quad) {
  *reinterpret_cast<uint2*>(out) = {bits_of(__floats2bfloat162_rn(quad.x, quad.y)),
                                    bits_of(__floats2bfloat162_rn(quad.z, quad.w))};
}

__device__ float4 add_scaled(float4 sum, float scale, float4 quad) {
  return {sum.x + scale * quad.x, sum.y + scale * quad.y, sum.z + scale * quad.z, sum.w + scale * quad.w};
}

// The loads of `InFlight` parts overlap.
template <int InFlight, typename Number>
__device__ float4 add_quads(const Number* first, int count, int stride) {
  float4 sum{};
#pragma unroll 1
  for (int part = 0; part < count; part += InFlight) {
    float4 quads[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i)
      quads[i] = part + i < count ? load_quad(first + (part + i) * stride) : float4{};
#pragma unroll
    for (const float4& quad : quads) sum = add_scaled(sum, 1, quad);
  }
  return sum;
}

__device__ float4 updated_residual(const MixStreamsArgs& args, int token, int stream, int column) {
  const auto& [residual, addend, injection] = args.pending;
  const float4 before =
      load_quad(residual.row(stream, args.picked_rows != nullptr ? args.picked_rows[token] : token) + column);
  if (addend.data == nullptr) return before;
  const float weight = injection.row(token)[stream];
  const auto add_parts = [&](const auto* numbers) {
    return add_quads<4>(numbers + token * addend.columns + column, addend.parts,
                        addend.rows * addend.columns);
  };
  return add_scaled(before, weight,
                    addend.type == DType::kF32 ? add_parts(static_cast<const float*>(addend.data))
                                               : add_parts(static_cast<const __nv_bfloat16*>(addend.data)));
}

// The grid is [slices of all streams, panels of rows]. Several blocks read each slice, so none may write it.
__global__ __launch_bounds__(kThreads, 2) void project_streams_down(const __grid_constant__ FusedArgs args) {
  constexpr int kThreadsPerToken = kSliceColumns / kQuad;
  __shared__ __align__(16) InputRows input;
  __shared__ WarpSums of_warp;
  __shared__ float squares[kMostTokens][kThreadsPerToken / kWarpSize];
  admit_next_kernel();
  const MixStreamsArgs& mix = args.mix;
  const int warp = uniform_warp_index();
  const int strip_row = blockIdx.y * kStripsPerPanel + warp / kSliceStrips;
  const int later_strip = strip_row - divide_up(args.down[0].rows, kStripRows);
  const LoadedStrip strip(args.down[later_strip < 0 ? 0 : 1], later_strip < 0 ? strip_row : later_strip,
                          blockIdx.x * kSliceStrips + warp % kSliceStrips);
  const int own = threadIdx.x % kThreadsPerToken * kQuad;
  const int column = blockIdx.x * kSliceColumns + own;
  prefetch(mix.norm + column);
  await_earlier_kernels();

  for (int token = threadIdx.x / kThreadsPerToken; token < mix.out.rows;
       token += kThreads / kThreadsPerToken) {
    const float4 x = updated_residual(mix, token, column / mix.out.columns, column % mix.out.columns);
    const float4 weight = load_quad(mix.norm + column);
    if (blockIdx.y == 0) *reinterpret_cast<float4*>(&args.between->residual[token][column]) = x;
    store_quad(&input[token][own], {x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w});
    squares[token][warp % (kThreadsPerToken / kWarpSize)] =
        reduce_lanes(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w, Add{});
  }
  __syncthreads();
  strip.multiply(input, warp % kSliceStrips, of_warp);  // Columns without a token hold anything.
  __syncthreads();

  const int token = threadIdx.x / kPanelRows;
  const int row = threadIdx.x % kPanelRows;
  if (token >= mix.out.rows) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSliceStrips; ++i)
    sum += of_warp[row / kStripRows * kSliceStrips + i][token][row % kStripRows];
  args.between->sums[token][blockIdx.x][blockIdx.y * kPanelRows + row] = sum;
  if (blockIdx.y > 0 || row > 0) return;
  float total = 0;
  for (const float part : squares[token]) total += part;
  args.between->squares[token][blockIdx.x] = total;
}

// Adds up the first kernel's sums. Four neighbouring lanes take the same rows, each of its own stream.
__device__ void finish_low_rank(const FusedArgs& args, InputRows& low_rank, float (*scales)[kMostStreams]) {
  const MixStreamsArgs& mix = args.mix;
  const int slices = mix.out.columns / kSliceColumns;
  const int quads = min(args.down[0].rows + args.down[1].rows, mix.low_rank.columns + kMostStreams) / kQuad;
  const int items = mix.out.rows * quads * kMostStreams;
  for (int item = threadIdx.x; item < round_up(items, kWarpSize); item += blockDim.x) {
    const int stream = item % kMostStreams;
    const int row = item / kMostStreams % quads * kQuad;
    const int token = min(item / kMostStreams / quads, mix.out.rows - 1);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kMostSlicesPerStream; ++i)
      squares += i < slices ? args.between->squares[token][stream * slices + i] : 0;
    const float4 sum = add_quads<5>(&args.between->sums[token][stream * slices][row], slices, kMostDownRows);
    const float scale = rsqrtf(squares / mix.out.columns + mix.epsilon);
    const auto mean = [&](float own) {
      return reduce_lanes<kMostStreams>(own * scale, Add{}) / kMostStreams;
    };
    const float4 means{mean(sum.x), mean(sum.y), mean(sum.z), mean(sum.w)};
    const float x = stream == 0 ? means.x : stream == 1 ? means.y : stream == 2 ? means.z : means.w;
    if (item >= items) continue;
    if (row == 0) scales[token][stream] = scale;
    if (row < mix.low_rank.columns) {
      low_rank[token][row + stream] = __float2bfloat16(x * sigmoid(x));
    } else if (blockIdx.x == 0) {
      mix.pending.injection.row(token)[stream] = 2 * sigmoid(x);
    }
  }
}

// A block has 16 columns of every stream, and a warp for each strip of those rows of the matrix.
__global__ __launch_bounds__(kThreads, 2) void project_streams_up(const __grid_constant__ FusedArgs args) {
  constexpr int kOwnColumns = kMostStreams * kStripRows;
  __shared__ __align__(16) InputRows low_rank;
  __shared__ WarpSums of_warp;
  __shared__ float weighted[kMostTokens][kOwnColumns];
  __shared__ float scales[kMostTokens][kMostStreams];
  admit_next_kernel();
  const MixStreamsArgs& mix = args.mix;
  const int warp = uniform_warp_index();
  const int depth = blockDim.x / kWarpSize / kMostStreams;
  const LoadedStrip strip(args.up, warp / depth * gridDim.x + blockIdx.x, warp % depth);
  for (int i = mix.low_rank.columns + threadIdx.x; i < depth * kPanelDepth; i += blockDim.x) {
    for (auto& row : low_rank) row[i] = __float2bfloat16(0);
  }
  // From the last thread down, since the first have the most to do below.
  const int first_item = blockDim.x - 1 - threadIdx.x;
  const int stream = first_item % kMostStreams;
  const int own = first_item % kOwnColumns / kMostStreams;
  const int column = blockIdx.x * kStripRows + own;
  const float weight = mix.norm[stream * mix.out.columns + column];
  await_earlier_kernels();

  for (int token = first_item / kOwnColumns; token < mix.out.rows; token += blockDim.x / kOwnColumns) {
    const float x = args.between->residual[token][stream * mix.out.columns + column];
    if (mix.pending.addend.data != nullptr) mix.pending.residual.row(stream, token)[column] = x;
    weighted[token][first_item % kOwnColumns] = x * weight;
  }
  finish_low_rank(args, low_rank, scales);
  __syncthreads();
  strip.multiply(low_rank, warp % depth, of_warp);
  __syncthreads();

  for (int token = first_item / kOwnColumns; token < mix.out.rows; token += blockDim.x / kOwnColumns) {
    float gate = 0;
    for (int i = 0; i < depth; ++i) gate += of_warp[stream * depth + i][token][own];
    const float share = weighted[token][first_item % kOwnColumns] * scales[token][stream] * sigmoid(gate);
    const float mean = reduce_lanes<kMostStreams>(share, Add{}) / kMostStreams;
    if (stream == 0)
      static_cast<__nv_bfloat16*>(mix.out.data)[token * mix.out.columns + column] = __float2bfloat16(mean);
  }
}

const std::vector<Weights>& segments_of(const Matrix* matrix) {
  return static_cast<const GpuMatrix*>(matrix)->segments;
}

// Published files keep these matrices in one of two types.
bool has_strips(const Weights& weights) { return weights.is_bf16_table() || weights.type == DType::kQ8_0; }

}  // namespace

bool can_fuse(const MixStreamsArgs& args) {
  const std::vector<Weights>& down = segments_of(args.down);
  const std::vector<Weights>& up = segments_of(args.up);
  const int rank = args.low_rank.columns;
  return args.out.rows <= kMostTokens && args.pending.residual.count == kMostStreams &&
         args.out.columns % kSliceColumns == 0 && args.out.columns <= kMostSlicesPerStream * kSliceColumns &&
         rank % kStripRows == 0 && rank <= kMostRank && up.size() == 1 && has_strips(up.front()) &&
         down.size() <= 2 && down.front().rows >= rank && std::ranges::all_of(down, has_strips);
}

void mix_streams_fused(const Queue& queue, const MixStreamsArgs& args, std::byte* workspace) {
  FusedArgs fused{
      .mix = args, .up = segments_of(args.up).front(), .between = reinterpret_cast<Between*>(workspace)};
  std::ranges::copy(segments_of(args.down), fused.down);
  const dim3 grid(args.normalized.columns / kSliceColumns, divide_up(args.down->outputs(), kPanelRows));
  launch<project_streams_down>(queue, {grid, kThreads}, fused);
  const int warps = kMostStreams * divide_up(args.low_rank.columns, kPanelDepth);
  launch<project_streams_up>(queue, {dim3(args.out.columns / kStripRows), warps * kWarpSize}, fused);
}

}  // namespace stoker::cuda
