#include "base/arithmetic.h"
#include "device/cuda/kernels/activation.cuh"
#include "device/cuda/kernels/few_rows.h"
#include "device/cuda/kernels/kv_layout.cuh"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/ranking.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/rowwise.h"
#include "device/cuda/kernels/run.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kCapThreads = 512;
constexpr int kMaxNormalizeThreads = 1024;

// By a whole block. Leaves a row of the addend in `kept`, with its bias and times the weight of its norm, and
// returns the factor that the norm still lacks.
__device__ float prepare_addend(const NormalizeArgs& args, int row, float* kept) {
  const Epilogue& epilogue = args.epilogue;
  const int width = args.out.columns;
  float squares = 0;
  for (int column = threadIdx.x * kRun; column < width; column += blockDim.x * kRun) {
    Run run = load(args.addend, row, column);
    if (epilogue.bias != nullptr) run = run + load(epilogue.bias + column);
    squares += run.squares();
    store(kept + column, epilogue.norm != nullptr ? run * load(epilogue.norm + column) : run);
  }
  return epilogue.norm != nullptr ? rsqrtf(reduce_block(squares, Add{}) / width + epilogue.epsilon) : 1;
}

// One block per row. Between its two passes the row waits in shared memory, already times its weight. An
// epilogue needs room for a second row there.
template <bool HasEpilogue>
__global__ __launch_bounds__(kMaxNormalizeThreads, 1) void normalize_rows(NormalizeArgs args) {
  auto* weighted = reinterpret_cast<float*>(shared_memory);
  const int width = args.out.columns;
  const bool has_out = !HasEpilogue || args.out.data != nullptr;
  admit_next_kernel();
  const int row = args.picked_rows != nullptr ? args.picked_rows[blockIdx.x] : blockIdx.x;
  for (int column = threadIdx.x * kRun; column < width; column += blockDim.x * kRun) {
    if (has_out) store(weighted + column, load(args.weight + column));
    if (HasEpilogue && args.epilogue.bias != nullptr) prefetch(args.epilogue.bias + column);
    if (HasEpilogue && args.epilogue.norm != nullptr) prefetch(args.epilogue.norm + column);
  }
  const float sum_scale = HasEpilogue && args.epilogue.scale != nullptr ? *args.epilogue.scale : 1;
  await_earlier_kernels();
  const float addend_scale = HasEpilogue ? prepare_addend(args, row, weighted + width) : 1;
  float squares = 0;
  for (int column = threadIdx.x * kRun; column < width; column += blockDim.x * kRun) {
    const bool has_residual = args.residual.data != nullptr;
    Run run = has_residual ? load(args.residual.row(row) + column) : Run{};
    if (args.addend.data != nullptr) {
      run = HasEpilogue ? (run + load(weighted + width + column) * addend_scale) * sum_scale
                        : run + load(args.addend, row, column);
      if (has_residual && args.picked_rows == nullptr) store(args.residual.row(row) + column, run);
    }
    squares += run.squares();
    if (has_out) store(weighted + column, run * load(weighted + column));
  }
  if (!has_out) return;
  const float scale = rsqrtf(reduce_block(squares, Add{}) / width + args.epsilon);
  for (int column = threadIdx.x * kRun; column < width; column += blockDim.x * kRun) {
    store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), load(weighted + column) * scale);
  }
}

// One block per row. Between the passes, each thread's numbers wait in shared memory.
__global__ __launch_bounds__(kThreads) void layer_norm_rows(LayerNormArgs args) {
  auto* kept = reinterpret_cast<float*>(shared_memory);
  const int width = args.out.columns;
  admit_next_kernel();
  await_earlier_kernels();
  const int row = args.picked_rows != nullptr ? args.picked_rows[blockIdx.x] : blockIdx.x;
  float* residual = args.residual.row(row);
  float sum = 0;
  for (int column = threadIdx.x * kRun; column < width; column += kThreads * kRun) {
    Run run = load(residual + column);
    if (args.addend.data != nullptr) run = run + load(args.addend, row, column);
    if (args.addend_bias != nullptr) run = run + load(args.addend_bias + column);
    store(kept + column, run);
    for (const float number : run.at) sum += number;
  }
  const float mean = reduce_block(sum, Add{}) / width;
  float squares = 0;
  for (int column = threadIdx.x * kRun; column < width; column += kThreads * kRun) {
    const Run run = load(kept + column);
    squares += Run::of([&](int i) { return run.at[i] - mean; }).squares();
  }
  const float scale = rsqrtf(reduce_block(squares, Add{}) / width + args.epsilon);
  for (int column = threadIdx.x * kRun; column < width; column += kThreads * kRun) {
    const Run run = load(kept + column);
    const Run result =
        Run::of([&](int i) { return (run.at[i] - mean) * scale; }) * load(args.weight + column) +
        load(args.bias + column);
    store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), result);
    if (args.picked_rows == nullptr) store(residual + column, args.is_pre_norm ? run : result);
  }
}

__global__ __launch_bounds__(kThreads) void add_bias_to_rows(AddBiasArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (column >= args.out.columns) return;
  Run run = load(args.sums, blockIdx.x, column);
  if (args.bias != nullptr) run = run + load(args.bias + column);
  if (args.nonlinearity == Nonlinearity::kGelu) {
    for (float& x : run.at) x *= 0.5F + 0.5F * erff(x * 0.70710678F);
  } else if (args.nonlinearity == Nonlinearity::kGeluTanh) {
    for (float& x : run.at) x = gated(Activation::kGeluTanh, x, 1);
  } else if (args.nonlinearity == Nonlinearity::kTanh) {
    for (float& x : run.at) x = tanhf(x);
  }
  store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), run);
}

// One number at a time, unless the width is a multiple of kRun. That of DeltaNet's projection need not be.
__global__ __launch_bounds__(kThreads) void move_rows(CopyRowsArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const RowMove move = args.move(blockIdx.x);
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  const int width = args.to.columns;
  if (column >= width || move.to < 0) return;
  float* to = args.to.row(move.to);
  if (width % kRun == 0) {
    const Run before = args.adds ? load(to + column) : Run{};
    const Run run = load</*InFlight=*/8>(args.from, move.from, column);
    store(to + column, args.adds ? before + run : run);
    return;
  }
  for (int i = column; i < min(column + kRun, width); ++i) {
    float sum = 0;
    for (int part = 0; part < args.from.parts; ++part) {
      const size_t at = (size_t{1} * part * args.from.rows + move.from) * width + i;
      sum += args.from.type == DType::kF32
                 ? static_cast<const float*>(args.from.data)[at]
                 : __bfloat162float(static_cast<const __nv_bfloat16*>(args.from.data)[at]);
    }
    to[i] = args.adds ? to[i] + sum : sum;
  }
}

// Every block of a row works out its scale.
__global__ __launch_bounds__(kThreads, 8) void gate_rows(GateArgs args) {
  admit_next_kernel();
  const int scale_columns = args.scale != nullptr ? args.input.columns : 0;
  for (int i = threadIdx.x * kRun; i < scale_columns; i += kThreads * kRun) prefetch(args.scale + i);
  await_earlier_kernels();
  float scale_sum = 0;
#pragma unroll 2
  for (int i = threadIdx.x * kRun; i < scale_columns; i += kThreads * kRun)
    scale_sum += load(args.scale + i).dot(load(place_in<__nv_bfloat16>(args.input, blockIdx.x, i)));
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  const bool is_active = column < args.out.columns;
  const Run gate = is_active ? load(args.gate_and_up, blockIdx.x, column) : Run{};
  const bool is_apart = args.up.data != nullptr;
  const PartialSums ups =
      is_apart ? PartialSums{.data = args.up.data, .columns = args.up.columns} : args.gate_and_up;
  const Run up = is_active ? load(ups, blockIdx.x, is_apart ? column : args.out.columns + column) : Run{};
  const float scale = args.scale != nullptr ? sigmoid(reduce_block(scale_sum, Add{})) : 1;
  if (!is_active) return;
  store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column),
        Run::of([&](int i) { return gated(args.activation, gate.at[i], up.at[i]) * scale; }));
}

// One number a thread, since a vocabulary may have any size.
__global__ __launch_bounds__(kCapThreads) void cap_rows(CapLogitsArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const int column = blockIdx.x * kCapThreads + threadIdx.x;
  if (column >= args.logits.columns) return;
  const float logit = sum_at(args.logits, blockIdx.y, column);
  const View<float> out{static_cast<float*>(const_cast<void*>(args.logits.data)), args.logits.rows,
                        args.logits.columns};
  out.row(blockIdx.y)[column] = args.cap * tanhf(logit * args.scale / args.cap);
}

// What a number of a head becomes: own * itself + other * the one at `partner`.
struct Rotation {
  float own;
  float other;
  int partner;
};

__device__ Rotation rotation_of(const RotateAndStoreArgs& args, int dim, const TokenPlace& place,
                                float scale) {
  const bool adjacent = args.pairing == RopePairing::kAdjacent;
  const bool second = adjacent ? dim % 2 == 1 : dim >= args.rotated_pairs;
  const int distance = adjacent ? 1 : args.rotated_pairs;
  const int pair = adjacent ? dim / 2 : second ? dim - distance : dim;
  const float position = place.position + place.rope_offsets.of_pair(pair, args.sections);
  // Loaded before the branch, so that the loads of a run overlap.
  const float2 turn =
      cosine_and_sine(__fmul_rn(position, args.frequencies[min(pair, args.rotated_pairs - 1)]));
  if (dim >= 2 * args.rotated_pairs) return {scale, 0, dim};
  scale *= args.magnitude;
  return {scale * turn.x, second ? scale * turn.y : -scale * turn.y,
          second ? dim - distance : dim + distance};
}

// By the four lanes that hold one group.
__device__ void store_bytes(std::byte* head, CodedHead<KvType::kQ8> layout, int row, int dim,
                            const Run& run) {
  static_assert(kKvGroup == 4 * kRun);
  constexpr float kTopLevel = 127;
  constexpr float kLargestScale = 512;  // Keeps the top level finite in half precision.
  float largest = 0;
  for (const float number : run.at) largest = fmaxf(largest, fabsf(number));
  const unsigned group = 0xfU << (threadIdx.x % kWarpSize / 4 * 4);
  for (int distance = 1; distance < 4; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(group, largest, distance));
  const bool has_nan = __any_sync(group, isnan(run.squares()));
  const __half scale = __float2half_ru(has_nan ? NAN : fminf(largest / kTopLevel, kLargestScale));
  const float inverse = largest > 0 ? 1 / __half2float(scale) : 0;
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int level = __float2int_rn(fminf(fmaxf(run.at[i] * inverse, -kTopLevel), kTopLevel));
    codes |= static_cast<uint64_t>(level + layout.kZero) << (8 * i);
  }
  *reinterpret_cast<uint64_t*>(head + layout.code_offset(row, dim)) = codes;
  if (dim % kKvGroup == 0) *reinterpret_cast<__half*>(head + layout.scale_offset(row, dim)) = scale;
}

__device__ void store_nibbles(std::byte* head, CodedHead<KvType::kQ4> layout, int row, int dim,
                              const Run& run) {
  constexpr float kLargestScale = 8188;  // Keeps the lowest level finite in half precision.
  // With the sign as the lowest bit, numbers are in the order of their magnitudes, and NaN is on top.
  uint32_t largest = 0;
  for (const float number : run.at)
    largest = max(largest, __funnelshift_l(bits_of(number), bits_of(number), 1));
  const unsigned group = 0xfU << (threadIdx.x % kWarpSize / 4 * 4);
  for (int distance = 1; distance < 4; distance *= 2)
    largest = max(largest, __shfl_xor_sync(group, largest, distance));
  const float step = __uint_as_float(__funnelshift_r(largest, largest, 1)) / -layout.kZero;
  const __half scale = __float2half(fabsf(step) > kLargestScale ? copysignf(kLargestScale, step) : step);
  const float inverse = __half2float(scale) != 0 ? 1 / __half2float(scale) : 0;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int code = __float2int_rn(fminf(fmaxf(run.at[i] * inverse + layout.kZero, 0), 15));
    codes |= static_cast<uint32_t>(code) << (i % 2 * 16 + i / 2 * 4);
  }
  *reinterpret_cast<uint32_t*>(head + layout.code_offset(row, dim)) = codes;
  if (dim % kKvGroup == 0) *reinterpret_cast<__half*>(head + layout.scale_offset(row, dim)) = scale;
}

// By the neighbouring lanes that hold `length` dimensions.
__device__ Run apply_hadamard(Run run, int length) {
#pragma unroll
  for (int distance = 1; distance < kRun; distance *= 2)
    run =
        Run::of([&](int i) { return run.at[i ^ distance] + ((i & distance) != 0 ? -run.at[i] : run.at[i]); });
  const int lanes = length / kRun;
  const unsigned group = kAllLanes >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize & -lanes);
  for (int distance = 1; distance < lanes; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
    run = Run::of([&](int i) { return __shfl_xor_sync(group, run.at[i], distance) + sign * run.at[i]; });
  }
  return run * rsqrtf(length);
}

// A block takes as many whole heads of one token as it has threads for.
__global__ __launch_bounds__(kThreads) void rotate_heads(RotateAndStoreArgs args) {
  __shared__ __align__(16) float numbers[kThreads * kRun];
  __shared__ float squares[kThreads];
  admit_next_kernel();
  const auto [heads, kv_heads, head_dim] = args.shape;
  const int threads_per_head = head_dim / kRun;
  const int heads_per_block = kThreads / threads_per_head;
  const int local_head = threadIdx.x / threads_per_head;
  const int head = blockIdx.y * heads_per_block + local_head;
  const int dim = threadIdx.x % threads_per_head * kRun;
  const bool active = local_head < heads_per_block && head < heads + 2 * kv_heads;
  const bool is_query = head < heads;
  const bool is_value = head >= heads + kv_heads;
  const TokenPlace place = args.places[blockIdx.x];
  const bool has_gates = args.gate.data != nullptr;
  const int column = args.column_of(head) + dim;
  Run run = active && args.bias != nullptr ? load(args.bias + column) : Run{};
  Rotation rotations[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    rotations[i] = rotation_of(args, dim + i, place, is_query ? query_scale(head_dim) : 1);
  if (active && args.query_norm != nullptr) prefetch((is_query ? args.query_norm : args.key_norm) + dim);
  await_earlier_kernels();
  if (active) run = run + load(args.qkv, blockIdx.x, column);
  if (active && is_query && has_gates) {
    const int gate_column = args.column_of_gate(head) + dim;
    Run gate = load(args.qkv, blockIdx.x, gate_column);
    if (args.bias != nullptr) gate = gate + load(args.bias + gate_column);
    store(place_in<__nv_bfloat16>(args.gate, blockIdx.x, head * head_dim + dim),
          Run::of([&](int i) { return sigmoid(gate.at[i]); }));
  }

  if (args.query_norm != nullptr) {
    squares[threadIdx.x] = run.squares();
    __syncthreads();
    if (active && (!is_value || args.normalizes_values)) {
      float sum = 0;
      for (int i = 0; i < threads_per_head; ++i) sum += squares[local_head * threads_per_head + i];
      run = run * rsqrtf(sum / head_dim + args.epsilon);
      if (!is_value) run = run * load((is_query ? args.query_norm : args.key_norm) + dim);
    }
  }
  store(numbers + threadIdx.x * kRun, run);
  __syncthreads();
  if (!active) return;
  if (!is_value) {
    const float* whole = numbers + local_head * head_dim;
    run = Run::of([&](int i) {
      return rotations[i].own * run.at[i] + rotations[i].other * whole[rotations[i].partner];
    });
    if (args.pages.type == KvType::kQ4) run = apply_hadamard(run, hadamard_length(head_dim));
  }
  if (is_query) {
    store(place_in<__half>(args.query, blockIdx.x, head * head_dim + dim), run);
  } else if (place.page >= 0) {
    std::byte* page = args.pages.data + place.page * args.pages.page_stride;
    const int kv_head = (head - heads) % kv_heads;
    const int row = (is_value ? kPageTokens : 0) + place.position % kPageTokens;
    if (args.pages.type == KvType::kQ8) {
      const CodedHead<KvType::kQ8> layout{head_dim};
      store_bytes(page + kv_head * layout.bytes(), layout, row, dim, run);
    } else if (args.pages.type == KvType::kQ4) {
      const CodedHead<KvType::kQ4> layout{head_dim};
      store_nibbles(page + kv_head * layout.bytes(), layout, row, dim, run);
    } else {
      store(reinterpret_cast<__half*>(page) + (first_row_of_head(kv_head) + row) * head_dim + dim, run);
    }
  }
}

}  // namespace

void normalize(const Queue& queue, const NormalizeArgs& args) {
  if (normalize_few_rows(queue, args)) return;
  const int width = args.out.columns;
  // Few rows want all of their loads under way at once; many rows want several blocks to a multiprocessor.
  const bool are_few = args.out.rows <= queue.multiprocessors && !queue.is_batch_invariant;
  const int most_threads = kMaxNormalizeThreads / (are_few ? 1 : 2);
  const int turns = divide_up(width / kRun, most_threads);
  const int threads = round_up(divide_up(width / kRun, turns), kWarpSize);
  const int row_bytes = width * int{sizeof(float)};
  if (args.epilogue.is_empty())
    return launch<normalize_rows<false>>(queue, {dim3(args.out.rows), threads, row_bytes}, args);
  launch<normalize_rows<true>>(queue, {dim3(args.out.rows), threads, 2 * row_bytes}, args);
}

void layer_norm(const Queue& queue, const LayerNormArgs& args) {
  launch<layer_norm_rows>(queue, {dim3(args.out.rows), kThreads, args.out.columns * int{sizeof(float)}},
                          args);
}

void add_bias(const Queue& queue, const AddBiasArgs& args) {
  launch<add_bias_to_rows>(
      queue, {dim3(args.out.rows, divide_up(args.out.columns, kThreads * kRun)), kThreads}, args);
}

void copy_rows(const Queue& queue, const CopyRowsArgs& args) {
  launch<move_rows>(queue, {dim3(args.rows(), divide_up(args.to.columns, kThreads * kRun)), kThreads}, args);
}

void gate(const Queue& queue, const GateArgs& args) {
  if (gate_few_rows(queue, args)) return;
  launch<gate_rows>(queue, {dim3(args.out.rows, divide_up(args.out.columns, kThreads * kRun)), kThreads},
                    args);
}

void cap_logits(const Queue& queue, const CapLogitsArgs& args) {
  launch<cap_rows>(queue, {dim3(divide_up(args.logits.columns, kCapThreads), args.logits.rows), kCapThreads},
                   args);
}

void rotate_and_store(const Queue& queue, const RotateAndStoreArgs& args) {
  const int heads_per_block = kThreads / (args.shape.head_dim / kRun);
  const int blocks = divide_up(args.shape.heads + 2 * args.shape.kv_heads, heads_per_block);
  launch<rotate_heads>(queue, {dim3(args.qkv.rows, blocks), kThreads}, args);
}

}  // namespace stoker::cuda
