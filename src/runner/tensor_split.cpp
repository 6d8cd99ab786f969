#include "runner/tensor_split.h"

#include <functional>

namespace stoker {
namespace {

// Each rank's part of the block, or none if it has nothing to split. Throws Error.
std::vector<Block> split_block(const Block& whole, std::span<const double> shares) {
  std::vector<Block> parts;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    Splitter splitter(rank, shares);
    Block& part = parts.emplace_back(whole);
    part.split(splitter);
    if (!splitter.has_cut()) return {};
    Declarations declared;
    part.declare(declared);
    splitter.require_mentioned(declared);
  }
  return parts;
}

// `layer_of` picks the same layer out of any rank's spec. Returns how many of its blocks were split.
int split_layer(SplitModel& model, std::span<const double> shares, auto layer_of) {
  int count = 0;
  for (size_t index = 0; index < layer_of(model.ranks.front()).size(); ++index) {
    std::vector<Block> parts;
    try {
      parts = split_block(layer_of(model.ranks.front())[index], shares);
    } catch (const UnsplittableModel&) {
      throw;
    } catch (const Error& error) {
      if (model.why_whole.empty()) model.why_whole = error.what();
    }
    for (size_t rank = 0; rank < parts.size(); ++rank)
      layer_of(model.ranks[rank])[index] = std::move(parts[rank]);
    count += parts.empty() ? 0 : 1;
  }
  return count;
}

}  // namespace

SplitModel split_model(const ModelSpec& spec, std::span<const double> shares) {
  SplitModel model{.ranks = std::vector(shares.size(), spec)};
  for (size_t index = 0; index < spec.layers.size(); ++index)
    model.exchanges +=
        split_layer(model, shares, [=](ModelSpec& rank) -> Layer& { return rank.layers[index]; });
  if (model.exchanges == 0)
    throw UnsplittableModel(model.why_whole.empty() ? "Stoker cannot split the layers of this kind of model"
                                                    : model.why_whole);
  model.exchanges += split_layer(model, shares, std::mem_fn(&ModelSpec::input));
  model.exchanges += split_layer(model, shares, std::mem_fn(&ModelSpec::output));
  split_layer(model, shares, std::mem_fn(&ModelSpec::draft_head));
  return model;
}

CollectiveLimits collective_limits(const ModelSpec& spec, const StepLimits& limits, int ranks) {
  return {.ranks = ranks,
          .tokens = limits.tokens,
          .width = spec.width,
          .logit_rows = limits.samples,
          .vocab_size = spec.vocab_size};
}

}  // namespace stoker
