#include "models/ngrams.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/error.h"
#include "formats/weight_view.h"

namespace stoker {
namespace {

constexpr int kMostNgramTokens = 8;
constexpr int kMostNgramHeads = 256;

NgramTable::Shape read_table_shape(ModelSource& source) {
  Settings& settings = source.settings();
  const std::string_view tokens = source.spell({"ngram_size", "ple.ngram_size"});
  const std::string_view heads = source.spell({"heads_per_ngram", "ple.heads_per_ngram"});
  const std::string_view end = source.spell({"eos_token_id", "ple.eos_token_id"});
  const std::vector<int> end_tokens = settings.find_integers(end);
  if (end_tokens.empty() || end_tokens.front() < 0) settings.reject(end, "a token's id");
  const NgramTable::Shape shape{settings.count(tokens, 3), settings.count(heads, 8), end_tokens.front()};
  if (shape.tokens < 2 || shape.tokens > kMostNgramTokens)
    settings.reject(tokens, fmt::format("from 2 to {}", kMostNgramTokens));
  if (shape.heads_per_ngram > kMostNgramHeads)
    settings.reject(heads, fmt::format("at most {}", kMostNgramHeads));
  return shape;
}

// Checks the columns and the type of a tensor whose rows no setting gives.
Weight take_rows(ModelSource& source, Spelling name, int columns) {
  const Weight found = source.peek(name);
  return source.weight(
      name, {found && found->shape.size() == 2 ? std::max<int64_t>(found->rows(), 1) : 1, columns});
}

// The factor that the shards of an FP8 table share, or null.
Weight take_scale(ModelSource& source, Spelling name) {
  const Weight found = source.peek(name);
  if (!found) return nullptr;
  if (!is_plain_float(found->type) || found->bytes.size() != stored_bytes(found->type, 1))
    fail("tensor {} must be a single float. Use another quantisation of the model.", found->name);
  source.skip({found->name});
  return found;
}

float value_of_scale(Weight scale) { return scale ? BlockValues{scale->type, scale->bytes}.at(0) : 1; }

std::shared_ptr<const NgramTable> read_gguf_table(ModelSource& source, NgramTable::Shape shape) {
  Settings& settings = source.settings();
  NgramTable::Constants constants{settings.long_integers("ple.layer_multipliers", shape.tokens),
                                  settings.long_integers("ple.head_offsets", shape.heads()),
                                  settings.long_integers("ple.head_vocab_sizes", shape.heads())};
  settings.ignore("ple.image_token_id");  // A prompt has that id at an image's positions anyway.
  const Weight rows = take_rows(source, {.gguf = "per_layer_token_embd.weight"},
                                settings.count("embedding_length_per_layer_input"));
  return std::make_shared<NgramTable>(shape, std::vector{rows}, [=] { return constants; });
}

std::shared_ptr<const NgramTable> read_sharded_table(ModelSource& source, NgramTable::Shape shape, int layer,
                                                     int width) {
  Settings& settings = source.settings();
  const int joined = settings.count("ple_embed_dim", width);
  if (joined % shape.heads() != 0)
    settings.reject("ple_embed_dim", fmt::format("a multiple of the {} heads", shape.heads()));
  const auto named = [&](std::string_view name) {
    return fmt::format("model.layers.{}.ple.ple_embedding.{}", layer, name);
  };
  const auto shard_name = [&](size_t index) {
    return named(fmt::format("ngram_embedding.shard_{}.weight", index));
  };

  std::vector<Weight> shards;
  while (source.peek({shard_name(shards.size())})) {
    shards.push_back(take_rows(source, {shard_name(shards.size())}, joined / shape.heads()));
    if (shards.back()->type != shards.front()->type)
      fail("tensors {} and {} are parts of one table, but differ in type. Use the files of one upload.",
           shards.front()->name, shards.back()->name);
  }
  if (shards.empty())
    shards.push_back(take_rows(source, {named("ngram_embedding.weight")}, joined / shape.heads()));
  const Weight scale = take_scale(source, {named("ngram_embedding.weight_scale")});
  const Weight multipliers = source.integers({named("layer_multipliers")}, shape.tokens);
  const Weight offsets = source.integers({named("ngram_heads_offsets")}, shape.heads());
  const Weight sizes = source.integers({named("ngram_heads_vocab_sizes")}, shape.heads());
  return std::make_shared<NgramTable>(shape, std::move(shards), [=] {
    return NgramTable::Constants{read_integers(*multipliers), read_integers(*offsets), read_integers(*sizes),
                                 value_of_scale(scale)};
  });
}

}  // namespace

std::optional<int> find_ngram_layer(Decoder& decoder) {
  ModelSource& source = decoder.source();
  const std::string_view key = source.spell({"ple_layer_ids", "ple.layers"});
  const std::vector<int> listed = source.settings().find_integers(key);
  if (listed.empty()) return std::nullopt;
  if (listed.size() > 1) source.settings().refuse(key);
  const int first = key == "ple.layers" ? 0 : 1;
  if (listed.front() < first || listed.front() - first >= decoder.shape().layers)
    source.settings().reject(
        key, fmt::format("one of the {} layers, counted from {}", decoder.shape().layers, first));
  return listed.front() - first;
}

NgramEmbedding read_ngram_embedding(Decoder& decoder, int layer, int streams) {
  ModelSource& source = decoder.source();
  const std::string_view taps = source.spell({"ple_conv_kernel_size", "ple.conv_kernel"});
  if (source.settings().count(taps, kConvolutionTaps) != kConvolutionTaps) source.settings().refuse(taps);
  const int width = decoder.shape().width;
  const int channels = streams * width;
  const NgramTable::Shape shape = read_table_shape(source);
  const auto table =
      source.is_gguf() ? read_gguf_table(source, shape) : read_sharded_table(source, shape, layer, width);

  const auto weight = [&](Spelling name, const std::vector<int64_t>& dimensions) {
    return source.layer_weight(
        layer, {fmt::format("ple.{}.weight", name.hugging_face), fmt::format("ple_{}.weight", name.gguf)},
        dimensions);
  };
  const auto norm = [&](std::string_view name) {
    return decoder.norm_weight(weight({name, name}, {channels}));
  };
  std::vector<int64_t> convolution{channels, kConvolutionTaps};
  if (!source.is_gguf()) convolution.insert(convolution.begin() + 1, 1);
  return {.rows = {table},
          .keys_and_value = {{WeightView::of(*weight({"key_proj", "key"}, {channels, table->width()})),
                              WeightView::of(*weight({"value_proj", "value"}, {width, table->width()}))}},
          .key_norm = norm("norm_key"),
          .query_norm = norm("norm_query"),
          .convolution_norm = norm("norm_conv"),
          .convolution = vector_of(weight({"conv1d", "conv1d"}, convolution)),
          .epsilon = decoder.epsilon()};
}

}  // namespace stoker
