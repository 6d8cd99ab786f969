#include "models/fp8_rounding.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace stoker {
namespace {

// Below this a matrix holds gates or time steps, which would lose much and save nothing.
constexpr int kLeastRoundedRows = 128;

bool is_worth_rounding(const StoredTensor& tensor) {
  constexpr auto kRouters = std::to_array<std::string_view>({".gate.weight", "router", "ffn_gate_inp"});
  const auto is_in_name = [&](std::string_view part) { return tensor.name.find(part) != std::string::npos; };
  return tensor.shape.size() == 2 && tensor.rows() >= kLeastRoundedRows &&
         tensor.columns() % column_multiple(DType::kF8E4M3) == 0 &&
         std::ranges::none_of(kRouters, is_in_name);
}

bool is_quantized(const Layer& layer) {
  return !std::ranges::all_of(weights_of(layer), [](Weight weight) { return is_plain_float(weight->type); });
}

void round_matrix(MatrixWeight& matrix, std::deque<StoredTensor>& owned,
                  std::unordered_map<Weight, Weight>& rounded) {
  for (WeightView& part : matrix.parts) {
    const Weight tensor = part.tensors.front();
    const bool is_whole_blocks =
        (part.columns.first | part.columns.count) % column_multiple(DType::kF8E4M3) == 0;
    if (!is_worth_rounding(*tensor) || !is_whole_blocks) continue;
    if (!rounded.contains(tensor)) rounded[tensor] = &owned.emplace_back(tensor->rounded_to_fp8());
    part = {DType::kF8E4M3, {rounded[tensor]}, part.rows, part.columns};
  }
}

void round_experts(RoutedExperts& routed) {
  const auto experts = std::make_shared<std::vector<StoredExpert>>(*routed.stored);
  for (StoredExpert& expert : *experts) {
    for (StoredTensor* matrix : {&expert.gate, &expert.up, &expert.down}) {
      if (is_worth_rounding(*matrix)) *matrix = matrix->rounded_to_fp8();
    }
  }
  routed.stored = experts;
}

}  // namespace

void round_to_fp8(ModelSpec& spec) {
  if (std::ranges::any_of(spec.layers, is_quantized)) return;
  const auto owned = std::make_shared<std::deque<StoredTensor>>();
  std::unordered_map<Weight, Weight> rounded;
  for (Layer& blocks : spec.layers) {
    DeclaredLayer layer(std::move(blocks));
    for (const Declarations& block : layer.declared) {
      for (const auto& [matrix, use] : block.matrices) {
        if (use == Declarations::MatrixUse::kProduct) round_matrix(*matrix, *owned, rounded);
      }
    }
    if (RoutedExperts* routed = layer.experts()) round_experts(*routed);
    blocks = std::move(layer.blocks);
  }
  spec.rounded_tensors = owned;
}

}  // namespace stoker
