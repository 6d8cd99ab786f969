#include "progressive/late_layers.h"

#include <algorithm>
#include <iterator>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/model_file.h"
#include "models/vision/vision_spec.h"
#include "step/stage.h"

namespace stoker {
namespace {

constexpr const char* kOnlyLanguageModels = "A model that embeds or reranks cannot start progressively.";
constexpr int kStageFileVersion = 1;
constexpr int kLeastLateLayers = 2;  // One for each later stage.
constexpr size_t kMostStageFileBytes = 1 << 16;

}  // namespace

LayerRange default_late_layers(const ModelSpec& spec, std::optional<int> count) {
  const int layers = static_cast<int>(spec.layers.size());
  if (spec.pooler) fail("{}", kOnlyLanguageModels);
  if (layers < kLeastLateLayers + 2) {
    fail("A progressive start needs {} layers or more, and this model has {}.", kLeastLateLayers + 2, layers);
  }
  if (count && (*count < kLeastLateLayers || *count > layers - 2)) {
    fail("--late-layers is {}, but with {} layers it must be from {} to {}.", *count, layers,
         kLeastLateLayers, layers - 2);
  }
  const int late = count.value_or(std::max(layers / 4, kLeastLateLayers));
  return {layers - 1 - late, late};
}

std::optional<LayerRange> missing_layers(LayerRange late, int stage) {
  if (stage == kWholeStage) return std::nullopt;
  return stage == 1 ? late : added_layers(late, kWholeStage);
}

LayerRange added_layers(LayerRange late, int stage) {
  const int earlier = divide_up(late.count, 2);
  return stage == kWholeStage ? LayerRange{late.first + earlier, late.count - earlier}
                              : LayerRange{late.first, earlier};
}

std::vector<Weight> loading_order(const ModelSpec& spec, LayerRange late) {
  std::vector<Weight> order = weights_of(spec.input);
  const auto add_layers = [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i)
      std::ranges::copy(weights_of(spec.layers[i]), std::back_inserter(order));
  };
  add_layers(0, late.first);
  add_layers(late.end(), spec.layers.size());
  for (const Weight weight : weights_of(spec.output)) {
    if (std::ranges::find(order, weight) == order.end()) order.push_back(weight);  // It may be the embedding.
  }
  std::ranges::copy(weights_of(spec.draft_head), std::back_inserter(order));
  if (spec.vision) std::ranges::copy(weights_of(*spec.vision), std::back_inserter(order));
  add_layers(late.first, late.end());
  return order;
}

std::filesystem::path default_stage_file(const Checkpoint& checkpoint) {
  if (checkpoint.format() == Checkpoint::Format::kHuggingFace)
    return checkpoint.path() / "stoker.stages.json";
  return std::filesystem::path(checkpoint.path()) += ".stages.json";
}

LayerRange read_stage_file(const std::filesystem::path& path, const ModelSpec& spec) {
  if (spec.pooler) fail("{}", kOnlyLanguageModels);
  const ModelFile file(path);
  const auto refuse = [&](const std::string& why) {
    fail("The stage file {} {}. Write it again with `stoker stages`.", file.name(), why);
  };
  if (file.content().size() > kMostStageFileBytes) refuse("is far too long");
  const auto json = nlohmann::json::parse(file.content(), nullptr, false);
  if (!json.is_object()) refuse("is not a JSON object in UTF-8");
  const auto number = [&](const char* key) {
    if (!json.contains(key) || !json[key].is_number_unsigned() || json[key] > kMostStageFileBytes) {
      refuse(fmt::format("needs a small whole number as \"{}\"", key));
    }
    return json[key].get<int>();
  };

  if (number("version") != kStageFileVersion) {
    refuse(fmt::format("has version {}, and this Stoker reads {}", number("version"), kStageFileVersion));
  }
  const int layers = static_cast<int>(spec.layers.size());
  if (number("layers") != layers) {
    refuse(fmt::format("is for a model of {} layers, and this one has {}", number("layers"), layers));
  }
  const LayerRange late{number("first_late_layer"), number("late_layers")};
  if (late.first < 1 || late.end() >= layers || late.count < kLeastLateLayers) {
    refuse(fmt::format("must leave out {} or more of the layers 1 to {}", kLeastLateLayers, layers - 2));
  }
  return late;
}

OutputFile stage_file_at(const std::filesystem::path& path) {
  const auto is_stage_file = [](std::string_view content) {
    return content.starts_with(R"({"version": )") && content.size() <= kMostStageFileBytes &&
           content.find(R"("first_late_layer": )") != std::string_view::npos;
  };
  return {path, "a stage file of `stoker stages`", is_stage_file};
}

void write_stage_file(const std::filesystem::path& path, const ModelSpec& spec, LayerRange late) {
  stage_file_at(path).write(
      fmt::format(R"({{"version": {}, "layers": {}, "first_late_layer": {}, "late_layers": {}}})"
                  "\n",
                  kStageFileVersion, spec.layers.size(), late.first, late.count));
}

}  // namespace stoker
