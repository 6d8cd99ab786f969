#include "device/cpu/cpu.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/acceptance.h"
#include "device/cpu/attention.h"
#include "device/cpu/collective.h"
#include "device/cpu/copy_queue.h"
#include "device/cpu/encoder_kernels.h"
#include "device/cpu/packed_matrix.h"
#include "device/cpu/recurrence_kernel.h"
#include "device/cpu/sparse_attention.h"
#include "device/cpu/stored/experts.h"
#include "device/cpu/stored/matrix.h"
#include "device/cpu/stored/product.h"
#include "device/cpu/streams.h"
#include "device/host_memory.h"
#include "host/resources.h"

namespace stoker {
namespace cpu {
namespace {

class PassedFence final : public Fence {
 public:
  void place() override {}
  void wait() override {}
};

size_t sum_floats(const WorkLimits& limits) {
  return std::max(static_cast<size_t>(limits.tokens) * limits.outputs,
                  static_cast<size_t>(limits.logit_rows) * limits.vocab_size);
}

size_t scratch_floats(const WorkLimits& limits) {
  const int head_dim = largest_need(limits.heads, &HeadShape::head_dim);
  const size_t for_encoders = largest_need(limits.bidirectional_heads, [&](const HeadShape& shape) {
    return bidirectional_scratch_floats(shape.head_dim, std::min(limits.tokens, limits.context_length));
  });
  return std::max<size_t>(
      {static_cast<size_t>(round_up(std::max(limits.vocab_size, 2 * head_dim), kSampleChunk)),
       largest_need(limits.recurrence, delta_rule_scratch_floats), for_encoders});
}

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, InstructionSet level, CpuLayout layout)
      : level_(level), layout_(layout), kernels_(kernels_for(level)), pool_(threads) {}

  std::string description() const override {
    return fmt::format("CPU, {} thread{}, {}", pool_.threads(), pool_.threads() == 1 ? "" : "s",
                       display_name(level_));
  }
  bool is_asynchronous() const override { return false; }
  std::string arithmetic_version() const override {
    return fmt::format("CPU, {}, 1{}", display_name(level_), packs() ? "" : ", stored");
  }
  DType activation_type() const override { return DType::kF32; }

  size_t free_bytes() const override { return read_ram().available; }
  size_t matrix_bytes(MatrixParts parts) const override {
    return packs() ? PackedMatrix::bytes(parts, kernels_) : 0;
  }

  size_t workspace_bytes(const WorkLimits& limits) const override {
    return sizeof(float) * (sum_floats(limits) + pool_.threads() * scratch_floats(limits)) +
           tile_bytes(limits) + Attention::bytes(limits, pool_.threads()) + ExpertMixer::bytes(limits) +
           SparseAttention::bytes(limits, pool_.threads());
  }

  void reserve_workspace(const WorkLimits& limits) override {
    limits_ = limits;
    sums_ = map_memory(sizeof(float) * sum_floats(limits));
    scratch_floats_ = scratch_floats(limits);
    scratch_ = map_memory(sizeof(float) * pool_.threads() * scratch_floats_);
    tile_bytes_ = tile_bytes(limits);
    tiles_ = map_memory(tile_bytes_);
    attention_.emplace(limits, kernels_.attention, pool_);
    sparse_.emplace(limits, level_, pool_);
    experts_.emplace(limits, kernels_, pool_);
  }

  std::unique_ptr<Matrix> load_matrix(MatrixParts parts) override {
    if (!packs()) return std::make_unique<StoredMatrix>(parts, kernels_);
    auto matrix = std::make_unique<PackedMatrix>(parts, kernels_, pool_);
    if (layout_ == CpuLayout::kLocked) lock_memory(matrix->memory());
    return matrix;
  }
  Buffer allocate(size_t bytes) override { return map_memory(bytes); }
  Buffer allocate_staging(size_t bytes) override { return map_memory(bytes); }
  std::unique_ptr<Fence> make_fence() override { return std::make_unique<PassedFence>(); }
  std::unique_ptr<CopyQueue> make_copy_queue(std::span<const PageRegion> regions) override {
    return std::make_unique<ImmediateCopyQueue>(regions);
  }
  std::unique_ptr<Device> make_second_stream() const override {
    return std::make_unique<CpuDevice>(divide_up(pool_.threads(), 2), level_, layout_);
  }
  Collectives connect(std::span<Device* const> devices, const CollectiveLimits& limits) const override {
    return connect_in_memory(devices, limits);
  }
  Pin pin(std::span<std::byte> /*memory*/) const override { return nullptr; }

  std::unique_ptr<Mailbox> make_mailbox() override {
    abort_on_broken_invariant("is_asynchronous()", __FILE__, __LINE__);
  }

  std::unique_ptr<Graph> capture(const std::function<void()>& /*queue*/) override {
    abort_on_broken_invariant("is_asynchronous()", __FILE__, __LINE__);
  }

  void upload(void* device, const void* host, size_t bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { copy(host, device, bytes); }

  void embed(const EmbedArgs& args) override {
    for_rows(args.residual.rows, args.residual.columns, [&](int row, int /*thread*/) {
      const TokenId token = resolve_token(args.tokens[row], args.token_table) - args.first_token;
      const std::span<float> numbers(args.residual.row(row), args.residual.columns);
      if (token < 0 || token >= args.table->outputs()) {
        std::ranges::fill(numbers, 0.0F);
        return;
      }
      static_cast<const CpuMatrix*>(args.table)->unpack_row(token, numbers.data());
      for (float& number : numbers) number *= args.scale;
    });
  }

  void normalize(const NormalizeArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { kernels_.rows.normalize(args, row); });
  }

  void layer_norm(const LayerNormArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { encoder_kernels_.layer_norm(args, row); });
  }

  void add_bias(const AddBiasArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { encoder_kernels_.add_bias(args, row); });
  }

  void copy_rows(const CopyRowsArgs& args) override {
    for_rows(args.rows(), args.to.columns,
             [&](int index, int /*thread*/) { kernels_.rows.copy(args, index); });
  }

  PartialSums multiply(Activations input, const Matrix& weights) override {
    STOKER_CHECK(input.columns == weights.inputs() && input.columns <= limits_.inputs);
    STOKER_CHECK(input.rows <= std::max(limits_.tokens, limits_.logit_rows));
    STOKER_CHECK(static_cast<size_t>(input.rows) * weights.outputs() <= sum_floats(limits_));
    auto* sums = reinterpret_cast<float*>(sums_.get());
    static_cast<const CpuMatrix&>(weights).multiply(
        {static_cast<const float*>(input.data), input.rows, input.columns}, sums, {tiles_.get(), tile_bytes_},
        pool_);
    return {.data = sums, .rows = input.rows, .columns = weights.outputs()};
  }

  void gate(const GateArgs& args) override {
    const int slices = divide_up(args.out.columns, kSliceLength);
    for_rows(args.out.rows * slices, 2 * kSliceLength,
             [&](int index, int /*thread*/) { kernels_.rows.gate(args, index / slices, index % slices); });
  }

  size_t expert_bytes(const ExpertShape& /*shape*/) const override { return 0; }

  std::vector<ExpertWeights> load_experts(std::span<const ExpertLoad> loads) override {
    std::vector<ExpertWeights> experts;
    for (const ExpertLoad& load : loads) {
      const auto& [gate, up, down] = *load.stored;
      for (const StoredTensor* matrix : {&gate, &up, &down})
        check_stored_width(*matrix, {0, static_cast<int>(matrix->columns())});
      experts.push_back({gate.bytes.data(), up.bytes.data(), down.bytes.data(), load.stored});
    }
    return experts;
  }

  void route(const RouteArgs& args) override {
    for_rows(args.scores.rows, args.scores.columns,
             [&](int row, int /*thread*/) { kernels_.route(args, row); });
  }

  PartialSums mix_experts(const MixExpertsArgs& args) override {
    const View<float> sums = experts_.value().mix(args);
    if (const auto& shared = args.shared) {
      gate(shared->gate_args(args.input, multiply(args.input, *shared->gate_and_up)));
      copy_rows({.from = multiply(shared->hidden, *shared->down), .to = sums, .adds = true});
    }
    return {.data = sums.data, .rows = sums.rows, .columns = sums.columns};
  }

  void rotate_and_store(const RotateAndStoreArgs& args) override {
    STOKER_CHECK(size_t{2} * args.shape.head_dim <= scratch_floats_);
    for_rows(args.qkv.rows, args.qkv.columns,
             [&](int row, int thread) { kernels_.rows.rotate_and_store(args, row, scratch(thread)); });
  }

  void stash(const StashArgs& args) override {
    const size_t width = args.residual.columns;
    for_rows(args.residual.rows, args.residual.columns, [&](int row, int /*thread*/) {
      const auto [position, page, rope_offsets] = args.places[row];
      if (page < 0) return;
      float* from = args.residual.row(row);
      float* to = args.pages + (static_cast<size_t>(page) * kPageTokens + position % kPageTokens) * width;
      if (args.direction == StashArgs::kRestore) std::swap(from, to);
      std::copy_n(from, width, to);
    });
  }

  void attend(const AttendArgs& args) override { attention_.value().run(args); }

  void attend_bidirectional(const AttendBidirectionalArgs& args) override {
    STOKER_CHECK(bidirectional_scratch_floats(args.head_dim, args.most_rows) <= scratch_floats_);
    pool_.for_each_in_order(args.sequence_count * args.heads, [&](int task, int thread) {
      encoder_kernels_.attend(args, task / args.heads, task % args.heads, scratch(thread));
    });
  }

  void extract_patches(const ExtractPatchesArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { encoder_kernels_.extract_patch(args, row); });
  }

  void resample_positions(const ResamplePositionsArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { encoder_kernels_.resample_position(args, row); });
  }

  void rotate_patches(const RotatePatchesArgs& args) override {
    for_rows(args.out.rows, args.out.columns,
             [&](int row, int /*thread*/) { encoder_kernels_.rotate_patch(args, row); });
  }

  // Prompts come last in a step and take longest, so the sequences start from the back.
  void gated_delta_rule(const GatedDeltaRuleArgs& args) override {
    STOKER_CHECK(delta_rule_scratch_floats(args.shape) <= scratch_floats_);
    const DeltaRuleKernel kernel = delta_rule_kernel_for(level_);
    const int heads = args.shape.value_heads;
    pool_.for_each_in_order(args.sequence_count * heads, [&](int task, int thread) {
      kernel(args, args.sequence_count - 1 - task / heads, task % heads, scratch(thread));
    });
  }

  void inject(const InjectArgs& args) override { streams_.inject(args); }
  void mix_streams(const MixStreamsArgs& args) override { streams_.mix(args, *this); }
  void gate_ngrams(const GateNgramsArgs& args) override { streams_.gate_ngrams(args); }
  void convolve(const ConvolveArgs& args) override { streams_.convolve(args); }
  void index_tokens(const IndexTokensArgs& args) override { sparse_.value().index_tokens(args); }
  void select_groups(const SelectGroupsArgs& args) override { sparse_.value().select_groups(args); }
  void attend_sparse(const AttendSparseArgs& args) override { sparse_.value().attend(args); }

  void cap_logits(const CapLogitsArgs& args) override {
    const int slices = divide_up(args.logits.columns, kSliceLength);
    for_rows(args.logits.rows * slices, kSliceLength, [&](int index, int /*thread*/) {
      kernels_.rows.cap_logits(args, index / slices, index % slices);
    });
  }

  void sample(const SampleArgs& args) override {
    STOKER_CHECK(args.logits.columns <= limits_.vocab_size);
    pool_.for_each_in_order(args.logits.rows,
                            [&](int row, int thread) { kernels_.sample(args, row, scratch(thread)); });
  }

  void accept(const SampleArgs& args) override {
    for (int row = 0; row < args.logits.rows; ++row) accept_sequence(args, row);
  }

 private:
  static void copy(void* to, const void* from, size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  bool packs() const { return layout_ != CpuLayout::kStored; }

  size_t tile_bytes(const WorkLimits& limits) const {
    const int tokens = std::max(limits.tokens, limits.logit_rows);
    return packs() ? PackedMatrix::tile_bytes(tokens, limits.inputs, kernels_)
                   : StoredMatrix::scratch_bytes(tokens, limits.inputs);
  }

  float* scratch(int thread) const {
    return reinterpret_cast<float*>(scratch_.get()) + thread * scratch_floats_;
  }

  template <typename Body>
  void for_rows(int rows, int columns, const Body& body) {
    pool_.for_each(rows, divide_up(kNumbersPerClaim, columns), body);
  }

  InstructionSet level_;
  CpuLayout layout_;
  Kernels kernels_;
  EncoderKernels encoder_kernels_ = encoder_kernels_for(level_);
  ThreadPool pool_;
  WorkLimits limits_{};
  Buffer sums_;
  Buffer scratch_;
  size_t scratch_floats_ = 0;  // For each thread.
  Buffer tiles_;
  size_t tile_bytes_ = 0;
  std::optional<Attention> attention_;
  std::optional<SparseAttention> sparse_;
  StreamOperations streams_{level_, pool_};
  std::optional<ExpertMixer> experts_;
};

InstructionSet limit_from_environment() {
  const char* value = std::getenv("STOKER_CPU_ISA");
  const std::string_view name = value ? value : "";
  if (name.empty() || name == "avx512bf16") return InstructionSet::kAvx512Bf16;
  if (name == "avx512vnni") return InstructionSet::kAvx512Vnni;
  if (name == "avx512") return InstructionSet::kAvx512;
  if (name == "avx2") return InstructionSet::kAvx2;
  if (name == "portable") return InstructionSet::kPortable;
  fail("STOKER_CPU_ISA is '{}'. Set it to portable, avx2, avx512, avx512vnni or avx512bf16, or unset it.",
       name);
}

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> make_cpu_device(int threads, std::optional<InstructionSet> limit, CpuLayout layout) {
  const InstructionSet level =
      std::min(best_instruction_set(), limit ? *limit : cpu::limit_from_environment());
  return std::make_unique<cpu::CpuDevice>(threads > 0 ? threads : usable_threads(), level, layout);
}

}  // namespace stoker
