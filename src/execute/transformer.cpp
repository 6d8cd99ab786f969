#include "execute/transformer.h"

#include <algorithm>
#include <array>
#include <utility>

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
    : spec_(spec),
      device_(device),
      share_(share),
      width_(spec.width),
      layers_(share.layers.count),
      skipped_(options.start.late_layers),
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
  if (skipped_) {
    const size_t bytes = limits.pages * saved_input_bytes(spec);
    saved_input_memory_ = device.allocate(bytes);
    saved_inputs_ = {reinterpret_cast<float*>(saved_input_memory_.get()), bytes / sizeof(float)};
  }
  options.start.end_phase("buffers");
  load(options.start);
  options.start.end_phase("weights");
}

void Transformer::load(const StartOptions& start) {
  if (share_.layers.first == 0) start.await({&spec_.embedding, 1});
  input_ = load_input(spec_, device_, share_);
  for (int index = share_.layers.first; index < share_.layers.end(); ++index) {
    if (skipped_ && index == skipped_->first) index = skipped_->end();
    start.await(weights_of(spec_.layers[index]));
    join(load_layer(index, device_));
  }
  if (share_.layers.end() < std::ssize(spec_.layers)) return;
  start.await(std::array{spec_.output_norm, spec_.output});
  output_ = load_output(spec_, device_, share_, input_);
}

LoadedLayer Transformer::load_layer(int index, Device& loader) {
  LoadedLayer layer{index, stoker::load_layer(spec_.layers[index], loader)};
  if (const auto* routed = std::get_if<ExpertsSpec>(&spec_.layers[index].feed_forward)) {
    layer.experts = experts_->load_layer(loader, *routed,
                                         share_.absent_experts.empty() ? 0 : share_.absent_experts[index]);
  }
  return layer;
}

void Transformer::join(LoadedLayer layer) {
  layers_[layer.index - share_.layers.first] = std::move(layer.weights);
  if (layer.experts) experts_->add(layer.index, std::move(*layer.experts));
}

void Transformer::free_saved_inputs() {
  saved_inputs_ = {};
  saved_input_memory_.reset();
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
  if (shape.first_layer > 0) {
    stash(StashArgs::kRestore, all, input);
  } else if (input_.embedding) {
    device_.embed({.table = input_.embedding,
                   .tokens = input.tokens,
                   .last_tokens = last_tokens,
                   .residual = residual(all)});
  }
  Sums addend;
  for (int i = shape.first_layer; i < std::ssize(layers_); ++i) {
    const bool is_gap = skipped_ && i == skipped_->first;
    if (is_gap) i = skipped_->end();
    const LayerWeights& layer = layers_[i];
    const Activations x = add_and_normalize(all, addend, layer.mixer_norm);
    if (is_gap) stash(StashArgs::kSave, all, input);
    const Activations query = project_and_store(layer.attention, layer_pages_[i], x, input);

    // Once the last layer has stored its keys and values, only the rows with a draw still matter.
    const RowRange wanted = output_.matrix && i + 1 == std::ssize(layers_) ? shape.drawn_rows : all;
    if (wanted.count == 0) return {};
    addend = attend(layer.attention, layer_pages_[i], query, shape, input, wanted);
    addend = feed_forward(i, wanted, add_and_normalize(wanted, addend, layer.feed_forward_norm));
  }
  if (output_.matrix) return logits(addend, shape, input);
  add(all, addend);
  return {};
}

void Transformer::stash(StashArgs::Direction direction, RowRange rows, const StepArrays& input) {
  device_.stash({.direction = direction,
                 .residual = residual(rows),
                 .places = input.places,
                 .pages = saved_inputs_.data()});
}

Activations Transformer::activations(std::byte* buffer, RowRange rows, int columns) const {
  return {buffer + rows.first * stored_bytes(device_.activation_type(), columns), rows.count, columns};
}

View<float> Transformer::residual(RowRange rows) const {
  return {scratch_.residual + static_cast<size_t>(rows.first) * width_, rows.count, width_};
}

// Too rare to deserve an operation of its own.
void Transformer::add(RowRange rows, Sums addend) {
  add_and_normalize(rows, addend, layers_.front().mixer_norm);
}

Activations Transformer::add_and_normalize(RowRange rows, Sums addend, const float* weight) {
  const Activations out = activations(scratch_.normalized, {0, rows.count}, width_);
  device_.normalize({.residual = residual(rows),
                     .addend = addend,
                     .weight = weight,
                     .epsilon = spec_.norm_epsilon,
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
                            .epsilon = spec_.norm_epsilon,
                            .frequencies = input_.rope_frequencies,
                            .rotated_pairs = static_cast<int>(spec_.rope.frequencies.size()),
                            .magnitude = spec_.rope.magnitude,
                            .pairing = spec_.rope.pairing,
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
  const FeedForwardWeights& block = layers_[layer].feed_forward;
  if (const auto* routed = std::get_if<RouterWeights>(&block)) {
    return experts_->mix(share_.layers.first + layer, x, *routed->router,
                         [&](Sums part) { add(rows, part); });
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
                     .weight = output_.norm,
                     .epsilon = spec_.norm_epsilon,
                     .picked_rows = input.picked_rows,
                     .out = out});
  return device_.multiply(out, *output_.matrix);
}

}  // namespace stoker
