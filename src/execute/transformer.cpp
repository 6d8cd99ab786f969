#include "execute/transformer.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {
namespace {

const AttentionSpec& attention_of(const LayerSpec& layer) { return std::get<AttentionSpec>(layer.mixer); }

std::span<const LayerSpec> layers_of(const ModelSpec& spec, LayerRange range) {
  return std::span(spec.layers).subspan(range.first, range.count);
}

// 0 for experts, which the device's workspace serves.
int hidden_width(const LayerSpec& layer) {
  const auto* dense = std::get_if<DenseFeedForwardSpec>(&layer.feed_forward);
  return dense ? static_cast<int>(dense->gate->rows()) : 0;
}

size_t layer_page_bytes(const LayerSpec& layer, KvType type) {
  const AttentionSpec& attention = attention_of(layer);
  if (type == KvType::kQ8 && attention.head_dim % kKvGroup != 0) {
    fail(
        "--kv-cache-dtype q8 needs heads of a multiple of {} dimensions, and this model's have {}. Use auto.",
        kKvGroup, attention.head_dim);
  }
  return kv_page_bytes(attention.kv_heads, attention.head_dim, type);
}

WorkLimits work_limits(const ModelSpec& spec, const Share& share, const StepLimits& limits) {
  const bool samples = share.layers.end() == std::ssize(spec.layers);
  WorkLimits work{.tokens = limits.tokens,
                  .logit_rows = samples ? limits.draws : 0,
                  .vocab_size = spec.vocab_size,
                  .context_length = limits.sequence_length,
                  .experts = Experts::limits(spec, share)};
  const auto include_matrix = [&](int outputs, int inputs) {
    work.outputs = std::max(work.outputs, outputs);
    work.inputs = std::max(work.inputs, inputs);
    work.weights = std::max(work.weights, static_cast<size_t>(outputs) * inputs);
  };
  include_matrix(work.experts.count, spec.width);
  for (const LayerSpec& layer : layers_of(spec, share.layers)) {
    const AttentionSpec& attention = attention_of(layer);
    include_matrix((attention.heads + 2 * attention.kv_heads) * attention.head_dim, spec.width);
    include_matrix(spec.width, attention.heads * attention.head_dim);
    include_matrix(2 * hidden_width(layer), spec.width);
    include_matrix(spec.width, hidden_width(layer));
    work.heads = {std::max(work.heads.heads, attention.heads),
                  std::max(work.heads.kv_heads, attention.kv_heads),
                  std::max(work.heads.head_dim, attention.head_dim)};
  }
  return work;
}

}  // namespace

Transformer::Scratch::Scratch(Arena& arena, const ModelSpec& spec, DType type, int rows) {
  int query_width = 0;
  int hidden = 0;
  for (const LayerSpec& layer : spec.layers) {
    query_width = std::max(query_width, attention_of(layer).heads * attention_of(layer).head_dim);
    hidden = std::max(hidden, hidden_width(layer));
  }
  const auto take_rows = [&](int width) { return arena.take<std::byte>(rows * stored_bytes(type, width)); };
  residual = arena.take<float>(static_cast<size_t>(rows) * spec.width);
  normalized = take_rows(spec.width);
  query = take_rows(query_width);
  block_output = take_rows(std::max(query_width, hidden));
}

size_t Transformer::page_bytes(const ModelSpec& spec, LayerRange layers, KvType type) {
  size_t bytes = 0;
  for (const LayerSpec& layer : layers_of(spec, layers)) bytes += layer_page_bytes(layer, type);
  return bytes;
}

size_t Transformer::working_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share,
                                  const StepLimits& limits) {
  return arena_bytes<Scratch>(spec, device.activation_type(), limits.tokens) +
         device.workspace_bytes(work_limits(spec, share, limits)) +
         Experts::working_bytes(spec, device, share, limits.tokens);
}

Transformer::Transformer(const ModelSpec& spec, Device& device, const Share& share, const StepLimits& limits,
                         const TransformerOptions& options)
    : device_(device),
      width_(spec.width),
      first_layer_(share.layers.first),
      weights_(load_weights(spec, device, share)),
      scratch_memory_(device.allocate(arena_bytes<Scratch>(spec, device.activation_type(), limits.tokens))),
      scratch_(lay_out<Scratch>(scratch_memory_.get(), spec, device.activation_type(), limits.tokens)),
      pool_memory_(device.allocate(limits.pages * page_bytes(spec, share.layers, options.kv_type))) {
  const WorkLimits work = work_limits(spec, share, limits);
  device.reserve_workspace(work);
  if (work.experts.count > 0) experts_.emplace(spec, device, share, limits.tokens, options.host_threads);
  std::byte* next = pool_memory_.get();
  for (const LayerSpec& layer : layers_of(spec, share.layers)) {
    layer_pages_.push_back(
        {.data = next, .page_stride = layer_page_bytes(layer, options.kv_type), .type = options.kv_type});
    next += limits.pages * layer_pages_.back().page_stride;
  }
}

std::vector<PageRegion> Transformer::page_regions() const {
  std::vector<PageRegion> regions;
  regions.reserve(layer_pages_.size());
  for (const KvPages& pages : layer_pages_) regions.push_back({pages.data, pages.page_stride});
  return regions;
}

Sums Transformer::run(const StepShape& shape, const StepArrays& input, const TokenId* last_tokens) {
  const RowRange all{0, shape.rows};
  if (experts_) experts_->adapt();
  if (weights_.embedding) {
    device_.embed({.table = weights_.embedding,
                   .tokens = input.tokens,
                   .last_tokens = last_tokens,
                   .residual = residual(all)});
  }
  Sums addend;
  for (int i = 0; i < std::ssize(weights_.layers); ++i) {
    const LayerWeights& layer = weights_.layers[i];
    const Activations x = add_and_normalize(all, addend, layer.mixer_norm);
    const Activations query = project_and_store(layer.attention, layer_pages_[i], x, input);

    // Once the last layer has stored its keys and values, only the rows with a draw still matter.
    const RowRange wanted = weights_.output && i + 1 == std::ssize(weights_.layers) ? shape.drawn_rows : all;
    if (wanted.count == 0) return {};
    addend = attend(layer.attention, layer_pages_[i], query, shape, input, wanted);
    addend = feed_forward(i, wanted, add_and_normalize(wanted, addend, layer.feed_forward_norm));
  }
  if (weights_.output) return logits(addend, shape, input);
  add(all, addend);
  return {};
}

Activations Transformer::activations(std::byte* buffer, RowRange rows, int columns) const {
  return {buffer + rows.first * stored_bytes(device_.activation_type(), columns), rows.count, columns};
}

View<float> Transformer::residual(RowRange rows) const {
  return {scratch_.residual + static_cast<size_t>(rows.first) * width_, rows.count, width_};
}

// Too rare to deserve an operation of its own.
void Transformer::add(RowRange rows, Sums addend) {
  add_and_normalize(rows, addend, weights_.layers.front().mixer_norm);
}

Activations Transformer::add_and_normalize(RowRange rows, Sums addend, const float* weight) {
  const Activations out = activations(scratch_.normalized, {0, rows.count}, width_);
  device_.normalize({.residual = residual(rows),
                     .addend = addend,
                     .weight = weight,
                     .epsilon = weights_.norm_epsilon,
                     .out = out});
  return out;
}

Activations Transformer::project_and_store(const AttentionWeights& attention, KvPages pages, Activations x,
                                           const StepArrays& input) {
  const Activations query =
      activations(scratch_.query, {0, x.rows}, attention.shape.heads * attention.shape.head_dim);
  device_.rotate_and_store({.qkv = device_.multiply(x, *attention.qkv),
                            .shape = attention.shape,
                            .bias = attention.bias,
                            .query_norm = attention.query_norm,
                            .key_norm = attention.key_norm,
                            .epsilon = weights_.norm_epsilon,
                            .frequencies = weights_.rope_frequencies,
                            .rotated_pairs = static_cast<int>(weights_.rope.frequencies.size()),
                            .magnitude = weights_.rope.magnitude,
                            .pairing = weights_.rope.pairing,
                            .places = input.places,
                            .pages = pages,
                            .query = query});
  return query;
}

Sums Transformer::attend(const AttentionWeights& attention, KvPages pages, Activations query,
                         const StepShape& shape, const StepArrays& input, RowRange wanted) {
  device_.attend({.query = query,
                  .shape = attention.shape,
                  .window = attention.window,
                  .pages = pages,
                  .page_table = input.page_table,
                  .sequences = input.sequences,
                  .sequence_count = shape.sequences,
                  .single_count = shape.singles,
                  .most_rows = shape.most_rows,
                  .out = activations(scratch_.block_output, {0, shape.rows}, query.columns)});
  return device_.multiply(activations(scratch_.block_output, wanted, query.columns), *attention.output);
}

Sums Transformer::feed_forward(int layer, RowRange rows, Activations x) {
  const FeedForwardWeights& block = weights_.layers[layer].feed_forward;
  if (const auto* routed = std::get_if<RouterWeights>(&block)) {
    return experts_->mix(first_layer_ + layer, x, *routed->router, [&](Sums part) { add(rows, part); });
  }
  const auto& weights = std::get<DenseWeights>(block);
  const Activations hidden = activations(scratch_.block_output, {0, x.rows}, weights.down->inputs());
  device_.gate({.gate_and_up = device_.multiply(x, *weights.gate_and_up), .out = hidden});
  return device_.multiply(hidden, *weights.down);
}

Sums Transformer::logits(Sums addend, const StepShape& shape, const StepArrays& input) {
  const Activations out = activations(scratch_.normalized, {0, shape.draws}, width_);
  device_.normalize({.residual = residual(shape.drawn_rows),
                     .addend = addend,
                     .weight = weights_.output_norm,
                     .epsilon = weights_.norm_epsilon,
                     .picked_rows = input.picked_rows,
                     .out = out});
  return device_.multiply(out, *weights_.output);
}

}  // namespace stoker
