#include "models/decoder.h"

#include <algorithm>
#include <climits>
#include <utility>

#include <fmt/core.h>

#include "blocks/draft_input.h"
#include "blocks/embedding.h"
#include "blocks/head.h"
#include "models/rope.h"

namespace stoker {
namespace {

constexpr Spelling kEmbedding{"model.embed_tokens.weight", "token_embd.weight"};
constexpr Spelling kFeedForwardWidth{"intermediate_size", "feed_forward_length"};
constexpr Spelling kNormEpsilon{"rms_norm_eps", "attention.layer_norm_rms_epsilon"};
constexpr Spelling kWindowPattern{"sliding_window_pattern", "attention.sliding_window_pattern"};
constexpr Spelling kQueries{"self_attn.q_proj.weight", "attn_q.weight"};
constexpr Spelling kKeys{"self_attn.k_proj.weight", "attn_k.weight"};
constexpr Spelling kValues{"self_attn.v_proj.weight", "attn_v.weight"};
constexpr Spelling kKeyNorm{"self_attn.k_norm.weight", "attn_k_norm.weight"};
constexpr Spelling kOutput{"lm_head.weight", "output.weight"};

void refuse_other_mathematics(ModelSource& source, Activation activation) {
  Settings& settings = source.settings();
  const std::string_view causal = source.spell({"is_causal", "attention.causal"});
  if (!settings.find_flag(causal).value_or(true)) settings.refuse(causal);
  if (source.is_gguf()) return;
  require_activation(settings, "hidden_act", activation);
  require_activation(settings, "hidden_activation", activation);
  for (const char* key : {"mlp_bias", "dual_chunk_attention_config", "per_layer_config",
                          "attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping",
                          "clip_qkv", "scale_depth", "use_bidirectional_attention"}) {
    if (!settings.was_read(key)) settings.refuse_if_on(key);
  }
  // Derived models keep their parent's model_type, and leave these to their own code or to vLLM.
  for (const char* key :
       {"logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier", "scale_emb"}) {
    if (settings.find_number(key).value_or(1) != 1) settings.refuse(key);
  }
}

int64_t query_width(const HeadShape& shape) { return int64_t{shape.heads} * shape.head_dim; }
int64_t kv_width(const HeadShape& shape) { return int64_t{shape.kv_heads} * shape.head_dim; }

int read_vocab_size(ModelSource& source) {
  if (const auto stated = source.settings().find_count("vocab_size")) return *stated;
  const Weight embedding = source.peek(kEmbedding);
  return embedding == nullptr ? 1 : static_cast<int>(std::clamp<int64_t>(embedding->rows(), 1, INT_MAX));
}

// A stored output matrix wins over tie_word_embeddings, as it does in transformers.
bool is_tied(ModelSource& source, bool by_default) {
  const auto ties = [&](Settings settings) {
    return settings.find_flag("tie_word_embeddings").value_or(by_default);
  };
  return source.peek(kOutput) == nullptr &&
         (source.is_gguf() || ties(source.settings()) || ties(source.outer_settings()));
}

}  // namespace

DecoderShape read_decoder_shape(ModelSource& source, const DecoderDefaults& defaults) {
  refuse_other_mathematics(source, defaults.activation);
  Settings& settings = source.settings();
  const std::string_view kv_heads = source.spell({"num_key_value_heads", "attention.head_count_kv"});
  const std::string_view head_dim = source.spell({"head_dim", "attention.key_length"});
  DecoderShape shape{
      .layers = settings.count(source.spell({"num_hidden_layers", "block_count"})),
      .width = settings.count(source.spell({"hidden_size", "embedding_length"})),
      .heads = settings.count(source.spell({"num_attention_heads", "attention.head_count"}), defaults.heads),
      .defaults = defaults};
  settings.ignore(source.spell(kFeedForwardWidth));  // Only dense layers need it.
  shape.kv_heads = defaults.kv_heads.value_or(shape.heads);
  if (!settings.is_list(kv_heads) || !settings.was_read(kv_heads))
    shape.kv_heads = settings.count(kv_heads, shape.kv_heads);
  shape.head_dim = settings.count(head_dim, defaults.head_dim.value_or(shape.width / shape.heads));

  if (shape.heads % shape.kv_heads != 0)
    settings.reject(kv_heads, fmt::format("a divisor of the {} heads", shape.heads));
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0) settings.reject(head_dim, "an even number");
  if (settings.find_count("attention.value_length").value_or(shape.head_dim) != shape.head_dim) {
    settings.refuse("attention.value_length");
  }
  return shape;
}

int read_feed_forward_width(ModelSource& source) {
  return source.settings().count(source.spell(kFeedForwardWidth));
}

void require_activation(Settings& settings, std::string_view key, Activation activation) {
  const std::optional<std::string> name = settings.find_text(key);
  const bool is_same = activation == Activation::kSilu ? name == "silu" || name == "swish"
                                                       : name == "gelu_pytorch_tanh" || name == "gelu_new";
  if (name && !is_same) settings.refuse(key);
}

Windows::Windows(ModelSource& source, const DecoderShape& shape, int window, std::function<bool(int)> slides)
    : window_(window), slides_(std::move(slides)) {
  Settings& settings = source.settings();
  for (const std::string& type : settings.find_texts("layer_types")) {
    if (type != "full_attention" && type != "sliding_attention") settings.refuse("layer_types");
    listed_.push_back(type == "sliding_attention");
  }
  if (settings.is_list(kWindowPattern.gguf)) listed_ = settings.find_flags(kWindowPattern.gguf);
  if (!listed_.empty() && std::ssize(listed_) != shape.layers) {
    settings.reject(source.spell({"layer_types", kWindowPattern.gguf}),
                    fmt::format("a list of {}, one for each layer", shape.layers));
  }
}

Windows Windows::read_periodic(ModelSource& source, const DecoderShape& shape, int usual_period) {
  Settings& settings = source.settings();
  const std::string_view key = source.spell(kWindowPattern);
  const int period = settings.is_list(key) ? usual_period : settings.count(key, usual_period);
  return {source, shape, read_window(source, source.is_gguf() ? 0 : 4096),
          [period](int layer) { return (layer + 1) % period != 0; }};
}

Windows Windows::read_optional(ModelSource& source, const DecoderShape& shape) {
  Settings& settings = source.settings();
  const bool enabled = settings.find_flag("use_sliding_window").value_or(false);
  const int first = settings.find_integer("max_window_layers", 0).value_or(28);
  return {source, shape, enabled ? read_window(source, 4096) : 0,
          [first](int layer) { return layer >= first; }};
}

int Windows::of_layer(int layer) const {
  return (listed_.empty() ? slides_(layer) : listed_[layer]) ? window_ : 0;
}

int read_window(ModelSource& source, int if_unmentioned) {
  const std::string_view key = source.spell({"sliding_window", "attention.sliding_window"});
  return source.settings().mentions(key) ? source.settings().find_integer(key, 0).value_or(0)
                                         : if_unmentioned;
}

Decoder::Decoder(ModelSource& source, const DecoderShape& shape)
    : source_(source),
      shape_(shape),
      epsilon_(static_cast<float>(
          source.settings().find_number(source.spell(kNormEpsilon)).value_or(shape.defaults.norm_epsilon))) {}

PreNorm Decoder::pre_norm(int layer, Spelling name) {
  return {norm_weight(source_.layer_weight(layer, name, {shape_.width})), epsilon_};
}

PostNorm Decoder::post_norm(int layer, Spelling name) {
  return {norm_weight(source_.layer_weight(layer, name, {shape_.width})), epsilon_};
}

Attention Decoder::attention(int layer, const AttentionOptions& options) {
  const HeadShape heads = shape_.heads_with(options.window);
  const auto head_norm = [&](Spelling name, float scale = 1) {
    return options.has_head_norms ? norm_weight(source_.layer_weight(layer, name, {heads.head_dim}), scale)
                                  : VectorWeight{};
  };
  Attention block{
      .kv = {.shape = heads, .window = options.window},
      .qkv = {qkv_rows(layer, options)},
      .output = matrix_of(source_.layer_weight(layer, {"self_attn.o_proj.weight", "attn_output.weight"},
                                               {shape_.width, query_width(heads)})),
      .bias = options.has_bias ? qkv_bias(layer, heads) : VectorWeight{},
      .query_norm = head_norm({"self_attn.q_norm.weight", "attn_q_norm.weight"}, options.query_scale),
      .key_norm = options.shares_kv ? VectorWeight{} : head_norm(kKeyNorm),
      .epsilon = epsilon_,
      .is_gated = options.is_gated,
      .values_are_keys = options.values_are_keys,
      .shares_kv = options.shares_kv};
  // Last, because the weights have now vouched for head_dim, which sizes RoPE's table.
  block.rope.spec = rope(options.window);
  return block;
}

Mlp Decoder::mlp(int layer, int64_t hidden) {
  const auto view = [&](Spelling name, int64_t outputs, int64_t inputs) {
    return WeightView::of(*source_.layer_weight(layer, name, {outputs, inputs}));
  };
  return {.gate_and_up = {{view({"mlp.gate_proj.weight", "ffn_gate.weight"}, hidden, shape_.width),
                           view({"mlp.up_proj.weight", "ffn_up.weight"}, hidden, shape_.width)}},
          .down = {{view({"mlp.down_proj.weight", "ffn_down.weight"}, shape_.width, hidden)}},
          .activation = shape_.defaults.activation};
}

ModelSpec Decoder::stack_without_head(const std::function<Layer(int layer)>& read_layer,
                                      const std::optional<Block>& last) {
  ModelSpec spec{.family = source_.family(), .width = shape_.width, .vocab_size = read_vocab_size(source_)};
  const Weight embedding = source_.weight(kEmbedding, {spec.vocab_size, spec.width});
  spec.input = {Embedding{matrix_of(embedding), shape_.embedding_scale}};
  for (int layer = 0; layer < shape_.layers; ++layer) spec.layers.push_back(read_layer(layer));
  constexpr Spelling kNorm{"model.norm.weight", "output_norm.weight"};
  spec.output = {last ? *last : Block(FinalNorm{norm_weight(source_.weight(kNorm, {spec.width})), epsilon_})};
  spec.context_length = context_length();
  return spec;
}

ModelSpec Decoder::stack(const std::function<Layer(int layer)>& read_layer,
                         const std::optional<Block>& last) {
  ModelSpec spec = stack_without_head(read_layer, last);
  const Spelling output = is_tied(source_, shape_.defaults.ties_embeddings) ? kEmbedding : kOutput;
  spec.output.emplace_back(LanguageHead{matrix_of(source_.weight(output, {spec.vocab_size, spec.width})),
                                        shape_.logit_cap, shape_.logit_scale});
  return spec;
}

Layer Decoder::draft_head(const std::string& prefix, const std::function<Layer(int layer)>& read_layer) {
  const auto name_of = [&](Spelling name) {
    return source_.is_gguf() ? fmt::format("blk.{}.nextn.{}.weight", shape_.layers, name.gguf)
                             : fmt::format("{}{}.weight", prefix, name.hugging_face);
  };
  const auto read = [&](Spelling name, const std::vector<int64_t>& shape) {
    const std::string stored = name_of(name);
    return source_.weight({stored, stored}, shape);
  };
  constexpr Spelling kJoin{"fc", "eh_proj"};
  if (const std::string stored = name_of(kJoin); !source_.peek({stored, stored})) return {};

  const int width = shape_.width;
  const WeightView join = WeightView::of(*read(kJoin, {width, int64_t{2} * width}));
  source_.enter_layers(prefix + "layers");
  Layer head = read_layer(source_.is_gguf() ? shape_.layers : 0);
  head.insert(head.begin(),
              DraftInput{.embedding_norm = norm_weight(read({"pre_fc_norm_embedding", "enorm"}, {width})),
                         .hidden_norm = norm_weight(read({"pre_fc_norm_hidden", "hnorm"}, {width})),
                         .from_embedding = {{join.cut_columns({0, width})}},
                         .from_hidden = {{join.cut_columns({width, width})}},
                         .epsilon = epsilon_});
  head.emplace_back(FinalNorm{norm_weight(read({"norm", "shared_head_norm"}, {width})), epsilon_});
  return head;
}

std::vector<WeightView> Decoder::fused_rows(int layer, Spelling fused, std::initializer_list<Part> parts) {
  std::vector<WeightView> views;
  if (source_.peek(layer, fused) == nullptr) {
    for (const auto& [name, outputs] : parts) {
      views.push_back(WeightView::of(*source_.layer_weight(layer, name, {outputs, shape_.width})));
    }
    return views;
  }
  int64_t rows = 0;
  for (const Part& part : parts) rows += part.outputs;
  const WeightView whole = WeightView::of(*source_.layer_weight(layer, fused, {rows, shape_.width}));
  for (const Part& part : parts) {
    views.push_back(whole.cut_rows({total_rows(views), static_cast<int>(part.outputs)}));
  }
  return views;
}

VectorWeight Decoder::norm_weight(Weight weight, float scale) const {
  return {{WeightView::of(*weight)},
          [offset = shape_.norm_offset, scale](float stored) { return (stored + offset) * scale; }};
}

std::vector<WeightView> Decoder::qkv_rows(int layer, const AttentionOptions& options) {
  constexpr Spelling kFused{.gguf = "attn_qkv.weight"};
  const HeadShape heads = shape_.heads_with(options.window);
  const Part queries{kQueries, query_width(heads) * (options.is_gated ? 2 : 1)};
  const Part keys{kKeys, kv_width(heads)};
  const Part values{kValues, kv_width(heads)};
  if (!options.shares_kv) {
    return options.values_are_keys ? fused_rows(layer, kFused, {queries, keys})
                                   : fused_rows(layer, kFused, {queries, keys, values});
  }
  // The files may hold the weights that such a layer would need to make keys and values of its own.
  for (const Spelling unused : {kKeys, kValues, kKeyNorm}) source_.skip(layer, unused);
  const bool is_fused = source_.peek(layer, kFused) != nullptr;
  return {
      (is_fused ? fused_rows(layer, kFused, {queries, keys, values}) : fused_rows(layer, kFused, {queries}))
          .front()};
}

VectorWeight Decoder::qkv_bias(int layer, const HeadShape& heads) {
  const auto view = [&](Spelling name, int64_t length) {
    return WeightView::of(*source_.layer_weight(layer, name, {length}));
  };
  constexpr Spelling kFused{.gguf = "attn_qkv.bias"};
  if (source_.peek(layer, kFused)) return {{view(kFused, query_width(heads) + 2 * kv_width(heads))}};
  return {{view({"self_attn.q_proj.bias", "attn_q.bias"}, query_width(heads)),
           view({"self_attn.k_proj.bias", "attn_k.bias"}, kv_width(heads)),
           view({"self_attn.v_proj.bias", "attn_v.bias"}, kv_width(heads))}};
}

RopeSpec Decoder::rope(int window) {
  if (!positions_) positions_ = read_positions(source_, shape_);
  return window > 0 ? positions_->window_rope : positions_->rope;
}

}  // namespace stoker
