// Qwen3.8-Flash-Next and Qwen4: Qwen3.5's hybrid with experts, over several residual streams.
// Hyper-connections take the place of its norms, its attention is sparse, and one layer starts with an
// embedding of n-grams.

#include <algorithm>

#include <fmt/core.h>

#include "blocks/draft_input.h"
#include "blocks/hyper_connection.h"
#include "blocks/sparse_attention.h"
#include "models/delta_net.h"
#include "models/families/families.h"
#include "models/families/qwen3_5.h"
#include "models/ngrams.h"

namespace stoker {
namespace {

constexpr int kMostStreamWidth = 8192;
constexpr int kMostIndexHeads = 32;

class Qwen4Reader {
 public:
  Qwen4Reader(ModelSource& source, std::string_view prefix)
      : source_(source),
        decoder_(source, read_qwen_hybrid_shape(source, prefix, /*rotated_share=*/1)),
        width_(decoder_.shape().width),
        streams_(at_most({"hc_count", "hyper_connection.count"}, 4, kMostStreams)),
        rank_(at_most({"hc_lowrank", "hyper_connection.low_rank"}, 320, kMostStreamWidth)),
        index_(read_index_shape()),
        experts_(read_qwen_hybrid_experts(decoder_, read_normalizes())) {
    at_most({"hidden_size", "embedding_length"}, width_, kMostStreamWidth);
    if (streams_ == 1) settings().reject(source.spell({"hc_count", "hyper_connection.count"}), "at least 2");
  }

  ModelSpec model() {
    const DeltaNetReader delta_net(decoder_);
    const bool has_sigmoid_gate = read_gate();
    const std::optional<int> ngram_layer = find_ngram_layer(decoder_);
    std::shared_ptr<const NgramTable> table;
    const auto read_layer = [&](int layer) {
      Layer blocks = layer_around(
          layer, delta_net.has(layer) ? Block(delta_net.read(layer, has_sigmoid_gate)) : attention(layer));
      if (layer != ngram_layer) return blocks;
      const NgramEmbedding ngrams = read_ngram_embedding(decoder_, layer, streams_);
      table = ngrams.rows.table;
      blocks.insert(blocks.begin(), ngrams);
      return blocks;
    };
    ModelSpec spec = decoder_.stack(read_layer, mixer({"model.hyper_connection_mixer", "output_hc"}));
    spec.residual_streams = streams_;
    spec.ngram_table = table;
    return spec;
  }

  // One more layer with attention, which starts from the model's streams.
  Layer draft_head() {
    const int layer = source_.is_gguf() ? decoder_.shape().layers : 0;
    const std::string prefix = source_.is_gguf() ? fmt::format("blk.{}.nextn.", layer) : "mtp.";
    const auto name_of = [&](Spelling name) { return fmt::format("{}{}.weight", prefix, stored(name)); };
    const auto read = [&](Spelling name, const std::vector<int64_t>& shape) {
      return whole(name_of(name), shape);
    };
    if (const std::string name = name_of({"fc_hidden", "eh_proj"}); !source_.peek({name, name})) return {};

    // GGUF has the two matrices side by side.
    const auto half = [&](std::string_view name, int first_column) -> MatrixWeight {
      if (!source_.is_gguf()) return matrix_of(read({name}, {width_, width_}));
      return {{WeightView::of(*read({.gguf = "eh_proj"}, {width_, 2 * width_}))
                   .cut_columns({first_column, width_})}};
    };
    source_.enter_layers("mtp.layers");
    Layer head = layer_around(layer, attention(layer));
    head.insert(
        head.begin(),
        StreamsDraftInput{
            {.embedding_norm = decoder_.norm_weight(read({"pre_fc_norm_embedding", "enorm"}, {width_})),
             .hidden_norm = decoder_.norm_weight(read({"pre_fc_norm_hidden", "hnorm"}, {streams_ * width_})),
             .from_embedding = half("fc_embedding", 0),
             .from_hidden = half("fc_hidden", width_),
             .epsilon = decoder_.epsilon()}});
    head.emplace_back(mixer({prefix + "hyper_connection_mixer", prefix + "hc_head"}));
    return head;
  }

 private:
  Layer layer_around(int layer, const Block& token_mixer) {
    return {
        connection(layer, {"attn_hyper_connection", "hc_attn"}),
        token_mixer,
        connection(layer, {"mlp_hyper_connection", "hc_ffn"}),
        experts_(layer),
    };
  }

  Settings& settings() { return source_.settings(); }
  std::string_view stored(Spelling name) const { return source_.is_gguf() ? name.gguf : name.hugging_face; }
  Weight whole(const std::string& name, const std::vector<int64_t>& shape) {
    return source_.weight({name, name}, shape);
  }

  int at_most(Spelling name, std::optional<int> if_absent, int most) {
    const int value = settings().count(source_.spell(name), if_absent);
    if (value > most) settings().reject(source_.spell(name), fmt::format("at most {}", most));
    return value;
  }

  bool read_normalizes() {
    return settings().find_flag(source_.spell({"norm_topk_prob", "expert_weights_norm"})).value_or(true);
  }

  // GGUF has no key for it, and llama.cpp always takes the sigmoid.
  bool read_gate() {
    return settings().find_text("output_gate_type").value_or(source_.is_gguf() ? "sigmoid" : "silu") ==
           "sigmoid";
  }

  // GGUF lists a size for each layer, with 0 for those of DeltaNet.
  int read_group_tokens(std::optional<int> if_absent) {
    const std::string_view key = source_.spell({"indexer_compress_ratio", "attention.compress_ratios"});
    std::vector<int> sizes = settings().find_integers(key);
    if (sizes.empty() && if_absent) sizes = {*if_absent};
    std::erase(sizes, 0);
    if (sizes.empty() || sizes.front() < 0 || kPageTokens % sizes.front() != 0 ||
        std::ranges::count(sizes, sizes.front()) != std::ssize(sizes)) {
      settings().reject(
          key,
          R"(1, 2, 4, 8 or 16 in all layers with attention, as with --hf-overrides '{"indexer_compress_ratio": 4}')");
    }
    return sizes.front();
  }

  IndexShape read_index_shape() {
    // Only Qwen4's configuration class has defaults for these.
    const auto usual = [&](int value) {
      return source_.family().starts_with("qwen4_moe") ? std::optional(value) : std::nullopt;
    };
    if (settings().count("indexer_kv_heads", 1) != 1) settings().refuse("indexer_kv_heads");
    const int group_tokens = read_group_tokens(usual(4));
    const std::string_view budget_key = source_.spell({"indexer_budget", "attention.indexer.top_k"});
    const int budget = settings().count(budget_key, usual(2048));
    if (budget % group_tokens != 0)
      settings().reject(budget_key, fmt::format("a multiple of the {} tokens of a group", group_tokens));
    return {.heads = at_most({"indexer_n_heads", "attention.indexer.head_count"}, usual(4), kMostIndexHeads),
            .head_dim =
                at_most({"indexer_head_dim", "attention.indexer.key_length"}, usual(256), kMostStreamWidth),
            .group_tokens = group_tokens,
            .budget_groups = budget / group_tokens};
  }

  Block attention(int layer) {
    const auto weight = [&](Spelling name, const std::vector<int64_t>& shape) {
      return source_.layer_weight(layer,
                                  {fmt::format("self_attn.indexer.{}.weight", name.hugging_face),
                                   fmt::format("indexer.{}.weight", name.gguf)},
                                  shape);
    };
    SparseAttention block{
        .dense = decoder_.attention(layer, {.has_head_norms = true, .is_gated = true}),
        .index_query_norm = decoder_.norm_weight(weight({"q_layernorm", "q_norm"}, {index_.head_dim})),
        .index_key_norm = decoder_.norm_weight(weight({"k_layernorm", "k_norm"}, {index_.head_dim}))};
    const std::vector<WeightView> projections =
        decoder_.fused_rows(layer, {.hugging_face = "self_attn.indexer.index_qk_proj.weight"},
                            {{{"self_attn.indexer.index_qk_proj.weight", "indexer.q_proj.weight"},
                              int64_t{index_.heads} * index_.head_dim},
                             {{.gguf = "indexer.k_proj.weight"}, index_.head_dim}});
    std::ranges::copy(projections, std::back_inserter(block.dense.qkv.parts));
    if (2 * std::ssize(block.dense.rope.spec.frequencies) > index_.head_dim)
      settings().reject(source_.spell({"indexer_head_dim", "attention.indexer.key_length"}),
                        "at least the dimensions that RoPE rotates");
    // A budget beyond the context would only waste memory.
    block.dense.kv.index = index_;
    block.dense.kv.index->budget_groups =
        std::min(index_.budget_groups, divide_up(decoder_.context_length(), index_.group_tokens));
    return block;
  }

  // `name` is what the names of its weights start with.
  HyperConnection mixer(Spelling name, bool injects = false) {
    const int numbers = streams_ * width_;
    const auto name_of = [&](Spelling part) {
      return fmt::format("{}{}.weight", stored(name), stored(part));
    };
    const auto view = [&](Spelling part, int rows, int columns) {
      return WeightView::of(*whole(name_of(part), {rows, columns}));
    };
    HyperConnection block{.norm = decoder_.norm_weight(whole(name_of({".hc_norm", "_norm"}), {numbers})),
                          .up = {{view({".input_mix_weight_up", "_up"}, numbers, rank_)}},
                          .epsilon = decoder_.epsilon()};
    constexpr Spelling kFused{.gguf = "_down_inject"};
    std::vector<WeightView>& down = block.down.parts;
    if (injects && source_.is_gguf() && source_.peek({.gguf = name_of(kFused)})) {
      down = {view(kFused, rank_ + streams_, numbers)};
    } else {
      down = {view({".input_mix_weight_down", "_down"}, rank_, numbers)};
      if (injects) down.push_back(view({".block_inject_weight", "_inject"}, streams_, numbers));
    }
    // cuBLASLt's fast kernels need a multiple of 8 rows. Nothing reads the results of these.
    if (injects && streams_ == 4 && rank_ % 8 == 0)
      down.push_back(down.back().cut_rows({down.back().rows.count - streams_, streams_}));
    return block;
  }

  HyperConnection connection(int layer, Spelling name) {
    const std::string prefix = source_.name_in_layer(layer, name);
    return mixer({prefix, prefix}, /*injects=*/true);
  }

  ModelSource& source_;
  Decoder decoder_;
  int width_;
  int streams_;
  int rank_;
  IndexShape index_;
  ReadFeedForward experts_;
};

}  // namespace

ModelSpec read_qwen4(ModelSource& source) { return Qwen4Reader(source, "model.language_model.").model(); }
Layer read_qwen4_head(ModelSource& source) { return Qwen4Reader(source, "model.").draft_head(); }

}  // namespace stoker
