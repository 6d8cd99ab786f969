#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "device/collective.h"
#include "device/copy_queue.h"
#include "device/mailbox.h"
#include "device/operations.h"
#include "device/patch_operations.h"
#include "formats/weight_view.h"

namespace stoker {

// From device/stream_operations.h and device/sparse_operations.h.
struct MixStreamsArgs;
struct GateNgramsArgs;
struct ConvolveArgs;
struct IndexTokensArgs;
struct SelectGroupsArgs;
struct AttendSparseArgs;

// Memory that is freed when the buffer dies, which must be before its device does. Aligned to 256 bytes.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

using Collectives = std::vector<std::unique_ptr<Collective>>;  // By rank.

// Matrices with the same inputs, whose rows follow each other. Each keeps its own encoding.
using MatrixParts = std::span<const WeightView>;

inline int total_rows(MatrixParts parts) {
  int rows = 0;
  for (const WeightView& part : parts) rows += part.rows.count;
  return rows;
}

inline ExpertShape shape_of(const StoredExpert& expert) {
  return {static_cast<int>(expert.gate.columns()), static_cast<int>(expert.gate.rows()), expert.gate.type,
          expert.up.type, expert.down.type};
}

struct ExpertLoad {
  const StoredExpert* stored;
  std::byte* place;  // Device memory of expert_bytes(), which may hold anything.
};

// All zero for a model without experts.
struct ExpertLimits {
  int count;  // In one layer.
  int used;
  int width;
  int hidden;
  size_t streamed_bytes;  // Of stored experts that `load_experts` should fetch while earlier work still runs.
};

// The largest arguments that operations will get.
struct WorkLimits {
  int tokens;      // Rows of a product inside a layer.
  int logit_rows;  // Rows of the product with a matrix of more than `outputs` outputs, and of `sample`.
  int inputs;      // Of any matrix.
  int outputs;     // Of any matrix inside a layer.
  size_t weights;  // Numbers in the largest matrix inside a layer.
  int vocab_size;
  int context_length;
  std::vector<HeadShape> heads;  // Each shape of attention that occurs.
  ExpertLimits experts;
  std::vector<DeltaNetShape> recurrence;       // Likewise of gated DeltaNet.
  std::vector<HeadShape> bidirectional_heads;  // And of an encoder's attention.
  std::vector<IndexShape> indexers;
  int residual_streams = 1;
  int own_logits = 0;  // Rows of the output matrix, if this device has only a part of it.
  // Each row's results must have the same bits whatever else is in the step, and wherever its sequence is cut
  // into steps. The CPU's always do.
  bool is_batch_invariant = false;
};

// The most that `need` gives for any of the shapes, or zero if there are none. No single shape is the largest
// in every respect: attention with fewer KV heads, for one, is cut into more pieces and needs more room for
// them.
template <typename Shape, typename Need>
auto largest_need(const std::vector<Shape>& shapes, Need need) {
  std::remove_cvref_t<std::invoke_result_t<Need, const Shape&>> most{};
  for (const Shape& shape : shapes) most = std::max(most, std::invoke(need, shape));
  return most;
}

// A point in a device's queue.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void place() = 0;  // After all that has been queued so far.
  virtual void wait() = 0;   // Throws Error if the device has failed.
};

// Operations that were queued once and can be queued again at little cost.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void replay() = 0;
};

// What a model takes on a device; all that a plan needs to know of it.
class DeviceSizes {
 public:
  virtual ~DeviceSizes() = default;

  virtual DType activation_type() const = 0;
  virtual size_t matrix_bytes(MatrixParts parts) const = 0;
  virtual size_t expert_bytes(const ExpertShape& shape) const = 0;  // Of one; a multiple of 256.
  virtual size_t workspace_bytes(const WorkLimits& limits) const = 0;
};

// A processor with its memory. Copies and operations take effect in the order of the calls; on an
// asynchronous device they only join a queue. They never allocate. Used by one thread at a time.
class Device : public DeviceSizes {
 public:
  virtual std::string description() const = 0;  // "CPU, 8 threads, AVX-512"
  virtual bool is_asynchronous() const = 0;

  // Stored pages are reused only where this is equal. It must change with their layout or the arithmetic.
  virtual std::string arithmetic_version() const = 0;

  // Set-up. These may wait, and throw Error when memory runs out or a shape is not supported.
  virtual size_t free_bytes() const = 0;
  virtual void reserve_workspace(const WorkLimits& limits) = 0;
  virtual std::unique_ptr<Matrix> load_matrix(MatrixParts parts) = 0;
  virtual Buffer allocate(size_t bytes) = 0;          // Zeroed. RAM is touched only as it is used.
  virtual Buffer allocate_staging(size_t bytes) = 0;  // Host memory that copies without waiting.
  virtual std::unique_ptr<Fence> make_fence() = 0;
  virtual std::unique_ptr<Mailbox> make_mailbox() = 0;  // Asynchronous devices only.
  virtual std::unique_ptr<CopyQueue> make_copy_queue(std::span<const PageRegion> regions) = 0;

  // Another device on the same processor, so that another thread can load beside this one's work. What it
  // loads or allocates serves this one once a fence has passed, and may outlive it. Safe from any thread.
  virtual std::unique_ptr<Device> make_second_stream() const = 0;

  // Joins devices of this one's kind in a group. Their order is that of the ranks.
  virtual Collectives connect(std::span<Device* const> devices, const CollectiveLimits& limits) const = 0;

  // For a zeroed mapping of its own. Slow on a GPU, and therefore safe from any thread.
  virtual Pin pin(std::span<std::byte> memory) const = 0;

  // For weights that will often be streamed to the device, which then need no staging copy. It is only an
  // aid: where the system refuses, they are staged as before.
  virtual Pin pin_weights(const std::vector<std::span<const std::byte>>& /*weights*/) const {
    return nullptr;
  }

  // Captures the operations that `queue` calls, without running them. Asynchronous devices only.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& queue) = 0;

  // Staging memory must stay as it is until a later fence has passed. Other host memory may be used too:
  // it is done with when the call returns, which may then wait.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const void* device, size_t bytes) = 0;

  // What is queued from now on waits until a fence of any device has passed the place that it now has.
  virtual void await(Fence& fence) { fence.wait(); }

  // Like `load_matrix`, but into memory of matrix_bytes() that may hold anything, and in order with the
  // operations. Returns once it has read the weights, and releases no pages. Staging memory will do for an
  // embedding.
  virtual std::unique_ptr<Matrix> stream_matrix(MatrixParts parts, std::byte* /*place*/) {
    return load_matrix(parts);
  }

  // Puts experts in their places, in order with the operations, and returns once it has read
  // them. It releases no pages. A device that computes from the stored layout only points to them.
  virtual std::vector<ExpertWeights> load_experts(std::span<const ExpertLoad> loads) = 0;

  virtual void embed(const EmbedArgs& args) = 0;
  virtual void normalize(const NormalizeArgs& args) = 0;
  virtual void layer_norm(const LayerNormArgs& args) = 0;
  virtual void add_bias(const AddBiasArgs& args) = 0;
  virtual void copy_rows(const CopyRowsArgs& args) = 0;
  virtual PartialSums multiply(Activations input, const Matrix& weights) = 0;
  virtual void linear(const LinearArgs& args) {  // A product, which a device may fuse with the rest.
    add_bias({multiply(args.input, *args.weights), args.bias, args.nonlinearity, args.out});
  }
  virtual void gate(const GateArgs& args) = 0;
  virtual void route(const RouteArgs& args) = 0;
  virtual PartialSums mix_experts(
      const MixExpertsArgs& args) = 0;  // A product. On the CPU, one part of floats.
  virtual void rotate_and_store(const RotateAndStoreArgs& args) = 0;
  virtual void stash(const StashArgs& args) = 0;
  virtual void attend(const AttendArgs& args) = 0;
  virtual void attend_bidirectional(const AttendBidirectionalArgs& args) = 0;
  virtual void extract_patches(const ExtractPatchesArgs& args) = 0;
  virtual void resample_positions(const ResamplePositionsArgs& args) = 0;
  virtual void rotate_patches(const RotatePatchesArgs& args) = 0;
  virtual void gated_delta_rule(const GatedDeltaRuleArgs& args) = 0;
  virtual void inject(const InjectArgs& args) = 0;
  virtual void mix_streams(const MixStreamsArgs& args) = 0;
  virtual void gate_ngrams(const GateNgramsArgs& args) = 0;
  virtual void convolve(const ConvolveArgs& args) = 0;
  virtual void index_tokens(const IndexTokensArgs& args) = 0;
  virtual void select_groups(const SelectGroupsArgs& args) = 0;
  virtual void attend_sparse(const AttendSparseArgs& args) = 0;
  virtual void cap_logits(const CapLogitsArgs& args) = 0;
  virtual void sample(const SampleArgs& args) = 0;
  virtual void accept(const SampleArgs& args) = 0;
};

}  // namespace stoker
