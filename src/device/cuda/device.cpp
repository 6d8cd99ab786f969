#include <optional>

#include "base/error.h"
#include "device/cuda/collective.h"
#include "device/cuda/copy_queue.h"
#include "device/cuda/cuda.h"
#include "device/cuda/experts.h"
#include "device/cuda/kernels/attention.h"
#include "device/cuda/kernels/bidirectional_attention.h"
#include "device/cuda/kernels/build.h"
#include "device/cuda/kernels/mailbox.h"
#include "device/cuda/kernels/ngrams.h"
#include "device/cuda/kernels/pages.h"
#include "device/cuda/kernels/patches.h"
#include "device/cuda/kernels/recurrence.h"
#include "device/cuda/kernels/routing.h"
#include "device/cuda/kernels/rowwise.h"
#include "device/cuda/kernels/sampling.h"
#include "device/cuda/kernels/sparse.h"
#include "device/cuda/kernels/streams.h"
#include "device/cuda/loader.h"
#include "device/cuda/multiplier.h"
#include "device/cuda/pinned_weights.h"
#include "device/cuda/rig.h"

namespace stoker {
namespace cuda {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(cudaStream_t stream, const std::function<void()>& queue) : stream_(stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph");
    queue();
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream, &captured), "capture a graph");
    const Owned<cudaGraph_t> graph(captured, cudaGraphDestroy);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, graph.get(), 0), "prepare a graph");
    instance_.reset(instance);
    // The first launch would do this too, but by then another card may be waiting for it.
    check(cudaGraphUpload(instance, stream), "prepare a graph");
  }

  void replay() override { check(cudaGraphLaunch(instance_.get(), stream_), "launch a graph"); }

 private:
  cudaStream_t stream_;
  Owned<cudaGraphExec_t> instance_{nullptr, cudaGraphExecDestroy};
};

size_t scores_bytes(const WorkLimits& limits) {
  return sizeof(float) * limits.logit_rows * limits.vocab_size;
}

size_t attention_bytes(Queue queue, const WorkLimits& limits) {
  queue.is_batch_invariant = limits.is_batch_invariant;
  return largest_need(limits.heads, [&](const HeadShape& shape) {
    return attention_workspace_bytes(queue, shape, limits.tokens);
  });
}

size_t workspace_bytes(const Queue& queue, const WorkLimits& limits) {
  return Multiplier::workspace_bytes(limits) + ExpertMixer::workspace_bytes(limits) +
         WeightLoader::widening_bytes(limits.experts.streamed_bytes) + scores_bytes(limits) +
         attention_bytes(queue, limits) + recurrence_workspace_bytes(limits) +
         sparse_workspace_bytes(limits) + streams_workspace_bytes(limits);
}

void require_head_size(int dimensions, int most) {
  if (dimensions % 8 == 0 && dimensions <= most) return;
  fail(
      "the model has heads of {} dimensions, and the CUDA kernels need a multiple of 8 up to {}. Use "
      "--device cpu.",
      dimensions, most);
}

// With the widest heads a warp copies as few as four rows, whose scales must fill whole chunks of 16 bytes.
void require_aligned_scales(int dimensions, KvType type) {
  if (type == KvType::kHalf || dimensions <= kMaxHeadDim / 2 || dimensions % (2 * kKvGroup) == 0) return;
  fail("on a GPU, --kv-cache-dtype q{} needs a multiple of {} dimensions in heads as wide as {}. Use auto.",
       kv_bits(type), 2 * kKvGroup, dimensions);
}

// Only attention's workspace depends on the card. An H100's is among the largest.
class AbsentCardSizes final : public DeviceSizes {
 public:
  DType activation_type() const override { return DType::kBF16; }
  size_t matrix_bytes(MatrixParts parts) const override { return cuda::matrix_bytes(parts); }
  size_t expert_bytes(const ExpertShape& shape) const override { return ExpertLayout(shape).bytes; }

  size_t workspace_bytes(const WorkLimits& limits) const override {
    return cuda::workspace_bytes({.multiprocessors = 132, .is_hopper = true}, limits);
  }
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal, std::shared_ptr<const RigGroup> rig_group = nullptr)
      : queue_{.ordinal = ordinal} {
    queue_.select();
    rig_group_ = rig_group ? std::move(rig_group) : RigGroup::take(ordinal);
    cudaDeviceProp card{};
    check(cudaGetDeviceProperties(&card, ordinal), "describe the GPU");
    name_ = card.name;
    const KernelSupport support = kernel_support();
    if (support.status != cudaSuccess) {
      fail(
          "this build has no kernels for the {} (sm_{}{}): {}. Install Stoker from source on this machine "
          "(in a clone, `make clean` first), or use --device cpu.",
          name_, card.major, card.minor, cudaGetErrorString(support.status));
    }
    stream_ = rig_group_ ? rig_group_->make_stream() : make_stream();
    queue_.stream = stream_.get();
    queue_.multiprocessors = rig_group_ ? rig_group_->multiprocessors() : card.multiProcessorCount;
    queue_.shared_bytes_per_block = static_cast<int>(card.sharedMemPerBlockOptin);
    // A later card runs Ampere's code only to stand in for the smallest cards of that kind.
    if (card.major >= 9 && !support.overlaps_launches) queue_.shared_bytes_per_block = kLeastSharedBytes;
    queue_.overlaps_launches = support.overlaps_launches;
    queue_.is_hopper = support.is_hopper;
    queue_.has_slow_float_sums = card.sharedMemPerBlockOptin <= kLeastSharedBytes;  // sm_86, sm_89, sm_120
    loader_.emplace(queue_);
  }

  std::string description() const override { return fmt::format("CUDA, {}", name_); }
  bool is_asynchronous() const override { return true; }
  // Kernels that only round differently keep this, or users would lose their disk caches.
  std::string arithmetic_version() const override { return description() + ", 1"; }
  DType activation_type() const override { return DType::kBF16; }

  size_t free_bytes() const override {
    queue_.select();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the free memory");
    return free;
  }

  size_t matrix_bytes(MatrixParts parts) const override { return cuda::matrix_bytes(parts); }
  size_t expert_bytes(const ExpertShape& shape) const override { return ExpertLayout(shape).bytes; }

  size_t workspace_bytes(const WorkLimits& limits) const override {
    return cuda::workspace_bytes(queue_, limits);
  }

  void reserve_workspace(const WorkLimits& limits) override {
    for (const HeadShape& shape : limits.heads) require_head_size(shape.head_dim, kMaxHeadDim);
    for (const DeltaNetShape& shape : limits.recurrence) {
      require_head_size(shape.key_dim, kMaxRecurrentDim);
      require_head_size(shape.value_dim, kMaxRecurrentDim);
    }
    for (const IndexShape& shape : limits.indexers) require_head_size(shape.head_dim, kMaxSparseDim);
    for (const HeadShape& shape : limits.bidirectional_heads)
      require_head_size(shape.head_dim, kCudaMostEncoderHeadDim);
    limits_ = limits;
    queue_.is_batch_invariant = limits.is_batch_invariant;
    multiplier_.emplace(queue(), limits);
    if (limits.experts.count > 0) mixer_.emplace(queue_, limits);
    loader_->widen(limits.experts.streamed_bytes);
    scores_ = allocate(scores_bytes(limits));
    attention_workspace_ = allocate(attention_bytes(queue_, limits));
    recurrence_workspace_ = allocate(recurrence_workspace_bytes(limits));
    sparse_workspace_ = allocate(sparse_workspace_bytes(limits));
    streams_workspace_ = allocate(streams_workspace_bytes(limits));
  }

  std::unique_ptr<Matrix> load_matrix(MatrixParts parts) override {
    queue_.select();
    return loader_->load(parts);
  }
  std::unique_ptr<Matrix> stream_matrix(MatrixParts parts, std::byte* place) override {
    queue_.select();
    return loader_->stream(parts, place);
  }
  std::vector<ExpertWeights> load_experts(std::span<const ExpertLoad> loads) override {
    queue_.select();
    return loader_->load(loads);
  }
  Buffer allocate(size_t bytes) override { return allocate_on_gpu(queue(), bytes); }
  Buffer allocate_staging(size_t bytes) override {
    queue_.select();
    return allocate_pinned(bytes);
  }
  std::unique_ptr<Fence> make_fence() override { return std::make_unique<Event>(queue().stream); }
  std::unique_ptr<Mailbox> make_mailbox() override { return cuda::make_mailbox(queue()); }
  std::unique_ptr<CopyQueue> make_copy_queue(std::span<const PageRegion> regions) override {
    return cuda::make_copy_queue(queue(), regions);
  }
  std::unique_ptr<Device> make_second_stream() const override {
    return std::make_unique<CudaDevice>(queue_.ordinal, rig_group_);
  }
  Collectives connect(std::span<Device* const> devices, const CollectiveLimits& limits) const override {
    std::vector<Queue> queues(devices.size());
    std::ranges::transform(devices, queues.begin(),
                           [](Device* one) { return dynamic_cast<CudaDevice&>(*one).queue_; });
    return connect_cards(queues, limits, /*may_use_peer_access=*/!rig_group_);
  }
  Pin pin(std::span<std::byte> memory) const override { return pin_host_memory(queue_, memory); }
  Pin pin_weights(const std::vector<std::span<const std::byte>>& weights) const override {
    return cuda::pin_weights(queue_, weights);
  }

  std::unique_ptr<Graph> capture(const std::function<void()>& calls) override {
    return std::make_unique<CudaGraph>(queue().stream, calls);
  }

  void upload(void* device, const void* host, size_t bytes) override {
    check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, queue().stream), "copy to the GPU");
  }

  void download(void* host, const void* device, size_t bytes) override {
    check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue().stream), "copy from the GPU");
  }

  void await(Fence& fence) override {
    const auto* event = dynamic_cast<const Event*>(&fence);
    event ? event->hold_back(queue().stream) : fence.wait();
  }

  void embed(const EmbedArgs& args) override {
    const auto& table = static_cast<const GpuMatrix&>(*args.table);
    STOKER_CHECK(table.segments.size() == 1);
    cuda::embed(queue(), table.segments.front(), args);
  }

  PartialSums multiply(Activations input, const Matrix& weights) override {
    queue_.select();
    return multiplier_->multiply(input, static_cast<const GpuMatrix&>(weights));
  }

  void linear(const LinearArgs& args) override {
    queue_.select();
    multiplier_->linear(args);
  }

  PartialSums mix_experts(const MixExpertsArgs& args) override {
    queue_.select();
    return mixer_->mix(args, *multiplier_);
  }

  void route(const RouteArgs& args) override { cuda::route(queue(), args); }
  void normalize(const NormalizeArgs& args) override { cuda::normalize(queue(), args); }
  void layer_norm(const LayerNormArgs& args) override { cuda::layer_norm(queue(), args); }
  void add_bias(const AddBiasArgs& args) override { cuda::add_bias(queue(), args); }
  void copy_rows(const CopyRowsArgs& args) override { cuda::copy_rows(queue(), args); }
  void gate(const GateArgs& args) override { cuda::gate(queue(), args); }
  void cap_logits(const CapLogitsArgs& args) override { cuda::cap_logits(queue(), args); }
  void rotate_and_store(const RotateAndStoreArgs& args) override { cuda::rotate_and_store(queue(), args); }
  void stash(const StashArgs& args) override { cuda::stash(queue(), args); }
  void attend(const AttendArgs& args) override {
    require_aligned_scales(args.shape.head_dim, args.pages.type);
    cuda::attend(queue(), args, attention_workspace_.get(), limits_.tokens);
  }

  void attend_bidirectional(const AttendBidirectionalArgs& args) override {
    cuda::attend_bidirectional(queue(), args);
  }

  void extract_patches(const ExtractPatchesArgs& args) override { cuda::extract_patches(queue(), args); }
  void resample_positions(const ResamplePositionsArgs& args) override {
    cuda::resample_positions(queue(), args);
  }
  void rotate_patches(const RotatePatchesArgs& args) override { cuda::rotate_patches(queue(), args); }

  void gated_delta_rule(const GatedDeltaRuleArgs& args) override {
    const bool are_few_rows = args.sequence_count > args.decode_rows && args.most_rows <= kMostVerifiedRows;
    if (are_few_rows) return delta_rule_by_rows(queue(), args);
    if (args.decode_rows > 0) delta_rule_decode(queue(), args);
    if (args.sequence_count == args.decode_rows) return;
    (queue_.is_batch_invariant ? delta_rule_scan : delta_rule_prefill)(queue(), args,
                                                                       recurrence_workspace_.get());
  }

  void mix_streams(const MixStreamsArgs& args) override {
    if (!queue_.is_batch_invariant && can_fuse(args))
      return mix_streams_fused(queue(), args, streams_workspace_.get());
    normalize_streams(queue(), args);
    activate_low_rank(queue(), args, multiply(args.normalized, *args.down));
    blend_streams(queue(), args, multiply(args.low_rank, *args.up));
  }

  void inject(const InjectArgs& args) override { cuda::inject(queue(), args); }
  void gate_ngrams(const GateNgramsArgs& args) override { cuda::gate_ngrams(queue(), args); }
  void convolve(const ConvolveArgs& args) override { cuda::convolve(queue(), args); }
  void index_tokens(const IndexTokensArgs& args) override { cuda::index_tokens(queue(), args); }

  void select_groups(const SelectGroupsArgs& args) override {
    cuda::select_groups(queue(), args, limits_, sparse_workspace_.get());
  }

  // The dense kernel reads each key once for many tokens, so it is faster wherever it gives the same.
  void attend_sparse(const AttendSparseArgs& args) override {
    const bool sees_all = args.longest > 0 && args.longest <= args.index.dense_length();
    if (sees_all && !queue_.is_batch_invariant) return attend(args.dense);
    cuda::attend_sparse(queue(), args, sparse_workspace_.get());
  }

  void sample(const SampleArgs& args) override {
    cuda::sample(queue(), args, reinterpret_cast<float*>(scores_.get()));
  }

  void accept(const SampleArgs& args) override { cuda::accept(queue(), args); }

 private:
  const Queue& queue() const {
    queue_.select();
    return queue_;
  }

  std::string name_;
  std::shared_ptr<const RigGroup> rig_group_;  // Null unless this stands in for a small card.
  Stream stream_{nullptr, cudaStreamDestroy};
  Queue queue_;
  WorkLimits limits_{};
  std::optional<WeightLoader> loader_;
  std::optional<Multiplier> multiplier_;
  std::optional<ExpertMixer> mixer_;
  Buffer scores_;
  Buffer attention_workspace_;
  Buffer recurrence_workspace_;
  Buffer sparse_workspace_;
  Buffer streams_workspace_;
};

}  // namespace
}  // namespace cuda

std::optional<std::string> why_no_cuda(int ordinal) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
    return cudaGetErrorString(status);
  if (ordinal >= count)
    return fmt::format("there is no cuda:{}; the last card is cuda:{}", ordinal, count - 1);
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  if (major < 8) return fmt::format("cuda:{} is older than Ampere (sm_80)", ordinal);
  return std::nullopt;
}

const DeviceSizes& cuda_sizes() {
  static const cuda::AbsentCardSizes sizes;
  return sizes;
}

std::unique_ptr<Device> make_cuda_device(int ordinal) {
  if (const auto reason = why_no_cuda(ordinal)) fail("cannot use a GPU: {}. Use --device cpu.", *reason);
  return std::make_unique<cuda::CudaDevice>(ordinal);
}

}  // namespace stoker
