#pragma once

#include <cmath>
#include <deque>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "blocks/attention.h"
#include "blocks/draft_input.h"
#include "blocks/embedding.h"
#include "blocks/encoder.h"
#include "blocks/gated_delta_net.h"
#include "blocks/head.h"
#include "blocks/hyper_connection.h"
#include "blocks/moe.h"
#include "blocks/ngram_embedding.h"
#include "blocks/norms.h"
#include "blocks/sparse_attention.h"
#include "models/spec.h"

namespace stoker {

// A small model in memory. Its first layer has biases; the others have head norms and a window. Layers with
// experts come last. In a hybrid, the even layers are DeltaNet, attention has a gate, and experts
// have a shared one.
class RandomModel {
 public:
  static constexpr int kVocabSize = 250;
  static constexpr int kExperts = 8;
  static constexpr int kWindow = 40;

  explicit RandomModel(int expert_layers = 0, int dense_layers = 2, bool is_hybrid = false)
      : is_hybrid_(is_hybrid) {
    spec_ = {.width = kWidth, .vocab_size = kVocabSize, .context_length = 256};
    const MatrixWeight embedding{{matrix(kVocabSize, kWidth)}};
    spec_.input = {Embedding{embedding}};
    spec_.output = {FinalNorm{vector(kWidth), kEpsilon}, LanguageHead{embedding}};
    for (int i = 0; i < dense_layers; ++i) spec_.layers.push_back({norm(), next_mixer(), norm(), mlp()});
    for (int i = 0; i < expert_layers; ++i) {
      const Moe experts = moe(/*normalizes=*/i % 2 == 0);
      spec_.layers.push_back({norm(), next_mixer(), norm(), experts});
    }
  }

  void add_draft_head() {
    const WeightView join = matrix(kWidth, 2 * kWidth);
    Attention mixer = attention(/*is_first=*/false);
    mixer.kv.window = 0;
    spec_.draft_head = {DraftInput{vector(kWidth),
                                   vector(kWidth),
                                   {{join.cut_columns({0, kWidth})}},
                                   {{join.cut_columns({kWidth, kWidth})}},
                                   kEpsilon},
                        norm(),
                        mixer,
                        norm(),
                        mlp(),
                        FinalNorm{vector(kWidth), kEpsilon}};
  }

  // Another model of the same width, which lives as long as this one.
  ModelSpec encoder() {
    const auto layer_norm = [&] {
      return LayerNorm{vector(kWidth), vector(kWidth), vector(kWidth), kEpsilon};
    };
    ModelSpec spec{.width = kWidth, .vocab_size = kVocabSize, .context_length = 256, .is_encoder = true};
    spec.input = {Embedding{{{matrix(kVocabSize, kWidth)}}},
                  PositionEmbedding{{{matrix(spec.context_length, kWidth)}}, {{matrix(2, kWidth)}}}};
    spec.layers.push_back(
        {layer_norm(),
         BidirectionalAttention{
             {1, 1, kHeadDim}, {.matrix = {{matrix(3 * kHeadDim, kWidth)}}}, {{matrix(kWidth, kHeadDim)}}},
         layer_norm(),
         FeedForward{{{{matrix(kHidden, kWidth)}}, vector(kHidden), Nonlinearity::kGelu},
                     {{matrix(kWidth, kHidden)}}}});
    LayerNorm last = layer_norm();
    last.is_final = true;
    spec.output = {last};
    return spec;
  }

  // Makes a Qwen4 of a hybrid, and of its draft head. The second layer gets the n-gram embedding.
  void add_streams() {
    random_.seed(2);  // The model is the same with a head and without.
    spec_.residual_streams = kStreams;
    for (Layer& layer : spec_.layers) convert_to_streams(layer);
    convert_to_streams(spec_.output);
    spec_.layers[1].insert(spec_.layers[1].begin(), ngram_embedding());
    convert_to_streams(spec_.draft_head);
  }

  const ModelSpec& spec() const { return spec_; }

 private:
  static constexpr int kWidth = 64;
  static constexpr int kHidden = 96;
  static constexpr int kHeadDim = 64;
  static constexpr float kEpsilon = 1e-5F;

  static constexpr int kStreams = 4;
  static constexpr int kAllStreams = kStreams * kWidth;

  HyperConnection hyper_connection(int injections) {
    return {
        vector(kAllStreams), {{matrix(8 + injections, kAllStreams)}}, {{matrix(kAllStreams, 8)}}, kEpsilon};
  }

  void convert_to_streams(Layer& layer) {
    for (Block& block : layer) {
      if (block.as<PreNorm>() || block.as<FinalNorm>()) {
        block = hyper_connection(block.as<PreNorm>() ? kStreams : 0);
      } else if (const auto* input = block.as<DraftInput>()) {
        StreamsDraftInput wide{*input};
        wide.join.hidden_norm = vector(kAllStreams);
        block = wide;
      } else if (const auto* dense = block.as<Attention>()) {
        SparseAttention sparse{*dense, vector(kHeadDim), vector(kHeadDim)};
        sparse.dense.kv.window = 0;
        sparse.dense.kv.index = {.heads = 2, .head_dim = kHeadDim, .group_tokens = 4, .budget_groups = 3};
        sparse.dense.qkv.parts.push_back(matrix(3 * kHeadDim, kWidth));
        block = sparse;
      }
    }
  }

  NgramEmbedding ngram_embedding() {
    spec_.ngram_table = std::make_shared<NgramTable>(NgramTable::Shape{3, 1, 1}, matrix(200, 16).tensors, [] {
      return NgramTable::Constants{{1000003, 7777, 123457}, {0, 97}, {97, 103}};
    });
    return {.rows = {spec_.ngram_table},
            .keys_and_value = {{matrix(kAllStreams, 32), matrix(kWidth, 32)}},
            .key_norm = vector(kAllStreams),
            .query_norm = vector(kAllStreams),
            .convolution_norm = vector(kAllStreams),
            .convolution = {{matrix(kAllStreams, kConvolutionTaps)}},
            .epsilon = kEpsilon};
  }

  PreNorm norm() { return {vector(kWidth), kEpsilon}; }

  Block next_mixer() {
    if (is_hybrid_ && spec_.layers.size() % 2 == 0) return delta_net();
    return attention(spec_.layers.empty());
  }

  Mlp mlp() { return {{{matrix(kHidden, kWidth), matrix(kHidden, kWidth)}}, {{matrix(kWidth, kHidden)}}}; }

  Moe moe(bool normalizes) {
    const auto stored = std::make_shared<std::vector<StoredExpert>>();
    Moe block{.router = {{matrix(kExperts, kWidth)}}, .experts = {stored, 2}, .normalizes = normalizes};
    for (int expert = 0; expert < kExperts; ++expert) {
      stored->push_back({matrix(kHidden, kWidth).stored_rows(), matrix(kHidden, kWidth).stored_rows(),
                         matrix(kWidth, kHidden).stored_rows()});
    }
    if (is_hybrid_) {
      block.shared = mlp();
      block.shared->scale = {{matrix(1, kWidth)}};
    }
    return block;
  }

  // It forgets slowly, so that a wrong state shows long after.
  GatedDeltaNet delta_net() {
    const DeltaNetShape shape{.key_heads = 2, .value_heads = 4, .key_dim = 16, .value_dim = 16};
    return {.state = {shape},
            .input = {{matrix(shape.convolved_width(), kWidth), matrix(shape.value_width(), kWidth),
                       matrix(shape.value_heads, kWidth), matrix(shape.value_heads, kWidth)}},
            .output = {{matrix(kWidth, shape.value_width())}},
            .convolution = {{matrix(shape.convolved_width(), kConvolutionTaps)}},
            .dt_bias = {{tensor({shape.value_heads}, shape.value_heads, 1, -3)}},
            .decay_rates = {{tensor({shape.value_heads}, shape.value_heads, 1, -2)},
                            [](float logarithm) { return -std::exp(logarithm); }},
            .norm = vector(shape.value_dim),
            .epsilon = kEpsilon};
  }

  Attention attention(bool is_first) {
    Attention block{.kv = {.shape = {2, 1, kHeadDim}},
                    .qkv = {{matrix((is_hybrid_ ? 4 : 2) * kHeadDim, kWidth), matrix(kHeadDim, kWidth),
                             matrix(kHeadDim, kWidth)}},
                    .output = {{matrix(kWidth, 2 * kHeadDim)}},
                    .epsilon = kEpsilon,
                    .is_gated = is_hybrid_};
    for (int i = 0; i < kHeadDim / 2; ++i) {
      block.rope.spec.frequencies.push_back(std::pow(1e4F, -2.F * i / kHeadDim));
    }
    if (is_first) {
      block.bias = {{vector(2 * kHeadDim).parts[0], vector(kHeadDim).parts[0], vector(kHeadDim).parts[0]}};
    } else {
      block.kv.window = kWindow;
      block.query_norm = vector(kHeadDim);
      block.key_norm = vector(kHeadDim);
    }
    return block;
  }

  WeightView matrix(int rows, int columns) {
    return tensor({rows, columns}, rows * columns, 1 / std::sqrt(columns));
  }
  VectorWeight vector(int length) { return {{tensor({length}, length, 1)}}; }

  WeightView tensor(const std::vector<int64_t>& shape, int count, double deviation, float mean = 0) {
    std::normal_distribution<float> normal(mean, static_cast<float>(deviation));
    std::vector<float>& numbers = numbers_.emplace_back(count);
    for (float& number : numbers) number = normal(random_);
    return WeightView::of(
        tensors_.emplace_back(StoredTensor{.shape = shape, .bytes = std::as_bytes(std::span(numbers))}));
  }

  bool is_hybrid_;
  std::mt19937 random_{1};
  std::deque<std::vector<float>> numbers_;
  std::deque<StoredTensor> tensors_;
  ModelSpec spec_;
};

}  // namespace stoker
