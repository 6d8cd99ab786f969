#include "runner/declared_shard.h"

#include <algorithm>

#include "base/error.h"
#include "blocks/mlp.h"
#include "device/sparse_operations.h"
#include "formats/assembly.h"

namespace stoker {
namespace {

template <typename Shape>
void add_once(std::vector<Shape>& shapes, const Shape& shape) {
  if (std::ranges::find(shapes, shape) == shapes.end()) shapes.push_back(shape);
}

// 0 unless the block is a plain MLP, whose weights can be streamed as they lie in the file.
size_t movable_bytes(const Block& block, const Declarations& declared) {
  const auto is_used = [](const VectorWeight* vector) { return !vector->parts.empty(); };
  if (!block.as<Mlp>() || std::ranges::any_of(declared.vectors, is_used)) return 0;
  size_t bytes = 0;
  for (const auto& [weight, use] : declared.matrices) {
    for (const WeightView& part : weight->parts) {
      // A GPU refuses other widths, which it should do while loading and not at the first long prompt.
      if (needs_assembly(part) || part.columns.count % 8 != 0) return 0;
      bytes += part.bytes();
    }
  }
  return bytes;
}

}  // namespace

size_t movable_mlp_bytes(const DeclaredLayer& layer) {
  size_t bytes = 0;
  for (size_t i = 0; i < layer.blocks.size(); ++i) bytes += movable_bytes(layer.blocks[i], layer.declared[i]);
  return bytes;
}

DeclaredShard::DeclaredShard(const ModelSpec& spec, const Shard& shard)
    : shard_(shard), width_(spec.width), residual_streams_(spec.residual_streams) {
  parts_.push_back({DeclaredLayer(shard.layers.first == 0 ? spec.input : Layer{})});
  for (int index = shard.layers.first; index < shard.layers.end(); ++index) {
    parts_.push_back(
        {DeclaredLayer(spec.layers[index]), shard.absent_experts.empty() ? 0 : shard.absent_experts[index]});
    if (!shard.ram_mlps.empty() && shard.ram_mlps[index]) leave_mlps_in_ram(parts_.back());
  }
  const bool is_last = shard.layers.end() == std::ssize(spec.layers);
  parts_.push_back({DeclaredLayer(is_last ? spec.output : Layer{})});
  parts_.push_back({DeclaredLayer(is_last ? spec.draft_head : Layer{})});
}

void DeclaredShard::leave_mlps_in_ram(Part& part) {
  for (size_t i = 0; i < part.blocks.size(); ++i) {
    const size_t bytes = movable_bytes(part.blocks[i], part.declared[i]);
    if (bytes == 0) continue;
    for (auto& [weight, use] : part.declared[i].matrices) use = Declarations::MatrixUse::kStreamed;
    streamed_mlp_bytes_ = std::max(streamed_mlp_bytes_, bytes);
  }
}

const MatrixWeight* DeclaredShard::find_matrix(Declarations::MatrixUse use) const {
  const MatrixWeight* found = nullptr;
  for_each_block([&](const Declarations& block) {
    for (const Declarations::UsedMatrix& matrix : block.matrices) {
      if (matrix.use == use) found = matrix.weight;
    }
  });
  return found;
}

bool DeclaredShard::is_tied() const {
  const MatrixWeight* embedding = find_matrix(Declarations::MatrixUse::kEmbedding);
  const MatrixWeight* logits = find_matrix(Declarations::MatrixUse::kLogits);
  return embedding && logits && embedding->parts == logits->parts;
}

StateSizes DeclaredShard::state_sizes(KvType type) const {
  StateSizes sizes;
  for_each_block([&](const Declarations& block) {
    if (block.recurrent) sizes.state_bytes += recurrent_state_bytes(block.recurrent->shape);
    if (block.convolution) sizes.state_bytes += block.convolution->bytes();
    if (!block.kv) return;
    (block.kv->window > 0 ? sizes.window_page_bytes : sizes.page_bytes) += page_bytes(*block.kv, type);
    sizes.window = std::max(sizes.window, block.kv->window);
  });
  return sizes;
}

ExpertLimits DeclaredShard::expert_limits() const {
  ExpertLimits most{};
  for (const Part& part : parts_) {
    const RoutedExperts* experts = part.experts();
    if (!experts) continue;
    const StoredExpert& expert = experts->stored->front();
    most = {.count = std::max(most.count, experts->count()),
            .used = std::max(most.used, experts->used),
            .width = width_,
            .hidden = std::max(most.hidden, shape_of(expert).hidden),
            .streamed_bytes = std::max(most.streamed_bytes, part.absent_experts * expert.bytes())};
  }
  return most;
}

WorkLimits DeclaredShard::work_limits(const StepLimits& limits) const {
  WorkLimits work{.tokens = limits.tokens,
                  .logit_rows = is_last() && !limits.is_encoder ? limits.samples : 0,
                  .inputs = width_,
                  .vocab_size = limits.vocab_size,
                  .context_length = limits.sequence_length,
                  .experts = expert_limits(),
                  .residual_streams = residual_streams_,
                  .is_batch_invariant = limits.is_batch_invariant};
  for_each_block([&](const Declarations& block) {
    if (block.kv) add_once(work.heads, block.kv->shape);
    if (block.kv && block.kv->index) add_once(work.indexers, *block.kv->index);
    if (block.bidirectional_heads) add_once(work.bidirectional_heads, *block.bidirectional_heads);
    if (block.recurrent) add_once(work.recurrence, block.recurrent->shape);
    for (const auto& [matrix, use] : block.matrices) {
      if (use == Declarations::MatrixUse::kLogits) work.own_logits = matrix->outputs();
      if (use != Declarations::MatrixUse::kProduct && use != Declarations::MatrixUse::kStreamed) continue;
      work.outputs = std::max(work.outputs, matrix->outputs());
      work.inputs = std::max(work.inputs, matrix->inputs());
      work.weights = std::max(work.weights, static_cast<size_t>(matrix->outputs()) * matrix->inputs());
    }
  });
  work.experts.streamed_bytes = std::max(work.experts.streamed_bytes, streamed_mlp_bytes_);
  return work;
}

size_t page_bytes(const KvState& kv, KvType type) {
  if (type != KvType::kHalf && kv.shape.head_dim % kKvGroup != 0) {
    fail(
        "--kv-cache-dtype q{} needs heads of a multiple of {} dimensions, and this model's have {}. Use "
        "auto.",
        kv_bits(type), kKvGroup, kv.shape.head_dim);
  }
  return kv_page_bytes(kv.shape.kv_heads, kv.shape.head_dim, type) +
         (kv.index ? IndexPages::page_bytes(*kv.index) : 0);
}

size_t page_bytes(const ModelSpec& spec, KvType type) {
  const StateSizes sizes = DeclaredShard(spec, whole_model(spec)).state_sizes(type);
  return sizes.page_bytes + sizes.window_page_bytes;
}

}  // namespace stoker
