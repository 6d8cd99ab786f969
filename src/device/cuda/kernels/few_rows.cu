#include <cooperative_groups.h>

#include "base/arithmetic.h"
#include "device/cuda/kernels/activation.cuh"
#include "device/cuda/kernels/few_rows.h"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/ring.cuh"

namespace stoker::cuda {
namespace {

constexpr int kFewRows = 16;
constexpr int kMostParts = 11;  // Ten experts and a shared one.
constexpr int kOwnColumns = 4;  // Of a thread.
constexpr int kClusterBlocks = 8;
constexpr int kMostWarps = 8;  // Of a block in a cluster.
constexpr int kGateThreads = 256;
constexpr int kScaleTurns = 4;  // In which those threads read the input of a shared expert.

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

// Spelled out, so that every kernel rounds alike.
__device__ float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

__device__ float4 widen(float4 numbers) { return numbers; }

__device__ float4 widen(uint2 bits) {
  return {__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000), __uint_as_float(bits.y << 16),
          __uint_as_float(bits.y & 0xffff0000)};
}

// Zeros if there is no such vector.
__device__ float4 load_own(const float* numbers, int column, bool is_present = true) {
  return numbers != nullptr && is_present ? __ldcg(reinterpret_cast<const float4*>(numbers + column))
                                          : float4{};
}

// `Four` is float4 for sums in F32, and uint2 for BF16.
template <typename Four>
__device__ float4 add_parts(const PartialSums& sums, int row, int column, bool is_present) {
  const Four* first = static_cast<const Four*>(sums.data) + (row * sums.columns + column) / kOwnColumns;
  const int parts = is_present && sums.data != nullptr ? sums.parts : 0;
  Four loaded[kMostParts];
#pragma unroll
  for (int i = 0; i < kMostParts; ++i)
    loaded[i] = i < parts ? first[i * (sums.rows * sums.columns / kOwnColumns)] : Four{};
  float4 sum{};
#pragma unroll
  for (const Four& part : loaded) sum = sum + widen(part);
  return sum;
}

__device__ void store_own(const Activations& out, int row, int column, float4 numbers) {
  static_cast<uint2*>(out.data)[(row * out.columns + column) / kOwnColumns] = {
      bits_of(__floats2bfloat162_rn(numbers.x, numbers.y)),
      bits_of(__floats2bfloat162_rn(numbers.z, numbers.w))};
}

// By a whole warp, for up to twice as many numbers as it has lanes.
__device__ float add_warps(const float* of_warp, int warps) {
  const int lane = threadIdx.x % kWarpSize;
  const auto at = [&](int i) { return i < warps ? of_warp[i] : 0; };
  return reduce_lanes(at(lane) + at(lane + kWarpSize), Add{});
}

struct OwnPlace {
  int row;  // Of the output.
  int column;
};

__device__ void store_normalized(const NormalizeArgs& args, OwnPlace place, float* residual, float4 numbers,
                                 float4 weight, float squares) {
  store_own(args.out, place.row, place.column,
            numbers * weight * rsqrtf(squares / args.out.columns + args.epsilon));
  if (residual != nullptr && args.picked_rows == nullptr)
    *reinterpret_cast<float4*>(residual + place.column) = numbers;
}

#if __CUDA_ARCH__ >= 900
#define STOKER_CLUSTER __cluster_dims__(kClusterBlocks)

// A sum over all threads of a cluster, in shared memory. Each warp sends its part to every block, whose
// barrier counts the bytes as they arrive. The cluster's own barrier would take a microsecond longer.
struct ClusterSum {
  uint64_t barrier;
  float of_warp[kClusterBlocks * kMostWarps];

  // By one thread. The cluster must then synchronise.
  __device__ void prepare() {
    Barrier{shared_address(&barrier)}.init(1);
    const int bytes = kClusterBlocks * blockDim.x / kWarpSize * sizeof(float);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ float add(float own) {
    const int lane = threadIdx.x % kWarpSize;
    const int warps = blockDim.x / kWarpSize;
    own = reduce_lanes(own, Add{});
    if (lane < kClusterBlocks) {
      const auto in_block = [&](const void* place) {
        uint32_t address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(lane));
        return address;
      };
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                       in_block(of_warp + blockIdx.x * warps + threadIdx.x / kWarpSize)),
                   "f"(own), "r"(in_block(&barrier))
                   : "memory");
    }
    Barrier{shared_address(&barrier)}.await(0);
    return add_warps(of_warp, kClusterBlocks * warps);
  }
};
#else
#define STOKER_CLUSTER
#endif

// A cluster of blocks for each row.
template <typename Four>
__global__ __launch_bounds__(kMostWarps* kWarpSize, 1) STOKER_CLUSTER
    void normalize_in_cluster(NormalizeArgs args) {
#if __CUDA_ARCH__ >= 900
  __shared__ ClusterSum sums[2];
  admit_next_kernel();
  if (threadIdx.x < 2) sums[threadIdx.x].prepare();
  const Epilogue& epilogue = args.epilogue;
  const int width = args.out.columns;
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * kOwnColumns;
  const bool is_active = column < width;
  const int row = args.picked_rows != nullptr ? args.picked_rows[blockIdx.y] : blockIdx.y;
  const float4 weight = load_own(args.weight, column, is_active);
  const float4 bias = load_own(epilogue.bias, column, is_active);
  const float4 addend_weight = load_own(epilogue.norm, column, is_active);
  const float sum_scale = epilogue.scale != nullptr ? *epilogue.scale : 1;
  cooperative_groups::this_cluster().sync();
  await_earlier_kernels();

  float* residual = args.residual.data != nullptr ? args.residual.row(row) : nullptr;
  float4 numbers = load_own(residual, column, is_active);
  float4 addend = add_parts<Four>(args.addend, row, column, is_active) + bias;
  if (epilogue.norm != nullptr) {
    const float squares = sums[0].add(dot(addend, addend));
    addend = addend * addend_weight * rsqrtf(squares / width + epilogue.epsilon);
  }
  numbers = (numbers + addend) * sum_scale;
  const float squares = sums[1].add(dot(numbers, numbers));
  if (is_active)
    store_normalized(args, {static_cast<int>(blockIdx.y), column}, residual, numbers, weight, squares);
#endif
}

// The same bits for many rows, without an epilogue. One block takes a row, and each of its warps does in turn
// what `Turns` warps of a cluster would.
template <typename Four, int Turns>
__global__ __launch_bounds__(kClusterBlocks / Turns * kMostWarps *
                             kWarpSize) void normalize_like_cluster(NormalizeArgs args) {
  __shared__ float of_warp[kClusterBlocks * kMostWarps];
  admit_next_kernel();
  await_earlier_kernels();
  const int width = args.out.columns;
  const int row = args.picked_rows != nullptr ? args.picked_rows[blockIdx.x] : blockIdx.x;
  float* residual = args.residual.data != nullptr ? args.residual.row(row) : nullptr;
  const auto column_of = [](int turn) -> int { return (turn * blockDim.x + threadIdx.x) * kOwnColumns; };
  float4 numbers[Turns];
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    const int column = column_of(turn);
    numbers[turn] = load_own(residual, column, column < width) +
                    add_parts<Four>(args.addend, row, column, column < width);
  }
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn)
    of_warp[column_of(turn) / (kWarpSize * kOwnColumns)] =
        reduce_lanes(dot(numbers[turn], numbers[turn]), Add{});
  __syncthreads();
  const float squares = add_warps(of_warp, Turns * blockDim.x / kWarpSize);
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    const int column = column_of(turn);
    if (column < width)
      store_normalized(args, {static_cast<int>(blockIdx.x), column}, residual, numbers[turn],
                       load_own(args.weight, column), squares);
  }
}

// Of two neighbouring threads, one adds up the gate's parts and the other those of `up`. Every block of a row
// works out its scale.
__global__ __launch_bounds__(kGateThreads, 1) void gate_in_pairs(GateArgs args) {
  admit_next_kernel();
  const int row = blockIdx.y;
  const auto scale_column = [](int turn) { return (turn * kGateThreads + threadIdx.x) * kOwnColumns; };
  const int scale_columns = args.scale != nullptr ? args.input.columns : 0;
  float4 scales[kScaleTurns];
#pragma unroll
  for (int i = 0; i < kScaleTurns; ++i)
    scales[i] = load_own(args.scale, scale_column(i), scale_column(i) < scale_columns);
  await_earlier_kernels();

  uint2 inputs[kScaleTurns];
#pragma unroll
  for (int i = 0; i < kScaleTurns; ++i) {
    const auto* input = static_cast<const uint2*>(args.input.data) + row * scale_columns / kOwnColumns;
    inputs[i] = scale_column(i) < scale_columns ? input[scale_column(i) / kOwnColumns] : uint2{};
  }
  const int column = (blockIdx.x * kGateThreads + threadIdx.x) / 2 * kOwnColumns;
  const bool is_active = column < args.out.columns;
  const bool is_up = threadIdx.x % 2 == 1;
  const float4 gate =
      add_parts<float4>(args.gate_and_up, row, column + (is_up ? args.out.columns : 0), is_active);
  float scale_sum = 0;
#pragma unroll
  for (int i = 0; i < kScaleTurns; ++i) scale_sum += dot(scales[i], widen(inputs[i]));
  const float scale = args.scale != nullptr ? sigmoid(reduce_block(scale_sum, Add{})) : 1;
  const auto result = [&](float own) {
    return gated(args.activation, own, __shfl_xor_sync(kAllLanes, own, 1));
  };
  const float4 results{result(gate.x), result(gate.y), result(gate.z), result(gate.w)};
  if (is_active && !is_up) store_own(args.out, row, column, results * scale);
}

}  // namespace

bool normalize_few_rows(const Queue& queue, const NormalizeArgs& args) {
  const int rows = args.out.rows;
  const int warps = divide_up(args.out.columns, kClusterBlocks * kWarpSize * kOwnColumns);
  if (!queue.is_hopper || warps > kMostWarps || args.addend.parts > kMostParts || args.out.data == nullptr)
    return false;
  const bool is_faster =
      rows * kClusterBlocks <= queue.multiprocessors - kClusterBlocks && args.addend.data != nullptr;
  if (!is_faster && !queue.is_batch_invariant) return false;
  const auto run = [&]<typename Four>(Four /*type*/) {
    constexpr int kTurns = 2;
    if (rows > queue.multiprocessors && args.epilogue.is_empty()) {
      return launch<normalize_like_cluster<Four, kTurns>>(
          queue, {dim3(rows), kClusterBlocks / kTurns * warps * kWarpSize}, args);
    }
    launch<normalize_in_cluster<Four>>(queue, {dim3(kClusterBlocks, rows), warps * kWarpSize}, args);
  };
  args.addend.type == DType::kF32 ? run(float4{}) : run(uint2{});
  return true;
}

bool gate_few_rows(const Queue& queue, const GateArgs& args) {
  const PartialSums& sums = args.gate_and_up;
  const bool is_faster = args.out.rows <= kFewRows && sums.parts > 1;
  // The other kernel gives the same bits, except for the sum behind the scale.
  if (!is_faster && !(queue.is_batch_invariant && args.scale != nullptr)) return false;
  if (sums.parts > kMostParts || sums.type != DType::kF32 || args.up.data != nullptr ||
      (args.scale != nullptr && args.input.columns > kScaleTurns * kGateThreads * kOwnColumns))
    return false;
  const dim3 grid(divide_up(2 * args.out.columns, kGateThreads * kOwnColumns), args.out.rows);
  launch<gate_in_pairs>(queue, {grid, kGateThreads}, args);
  return true;
}

}  // namespace stoker::cuda
