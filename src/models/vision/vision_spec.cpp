#include "models/vision/vision_spec.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "models/vision/tower_reader.h"

namespace stoker {
namespace {

struct VisionKind {
  std::string_view projector;  // clip.projector_type in an mmproj file.
  bool (*read)(TowerReader& reader);
};

constexpr VisionKind kQwenVision{"qwen3vl_merger", read_qwen_vision};
constexpr VisionKind kIdefics3Vision{"idefics3", read_idefics3_vision};

// By the family's name, as in kFamilies.
constexpr std::pair<std::string_view, const VisionKind*> kVisionOfFamily[] = {
    {"qwen3_5", &kQwenVision},   {"qwen35", &kQwenVision},       {"qwen3_5_moe", &kQwenVision},
    {"qwen35moe", &kQwenVision}, {"qwen4_exp", &kQwenVision},    {"qwen4_moe", &kQwenVision},
    {"qwen4exp", &kQwenVision},  {"idefics3", &kIdefics3Vision}, {"smolvlm", &kIdefics3Vision},
    {"llama", &kIdefics3Vision},
};

// Null if there is none.
const VisionKind* vision_kind_of(const ModelSpec& model) {
  for (const auto& [family, kind] : kVisionOfFamily) {
    if (family == model.family) return kind;
  }
  return nullptr;
}

void check_projector(ModelSource& source, const ModelSpec& model) {
  const std::string path = source.checkpoint().path();
  if (source.family() != "clip")
    fail("{} holds no vision encoder. Such files are named mmproj-*.gguf.", path);
  const VisionKind* kind = vision_kind_of(model);
  if (!kind) fail("Stoker has no vision encoder for {} models, so it cannot use {}.", model.family, path);
  const std::string projector = source.settings().text("projector_type");
  if (projector != kind->projector) {
    fail(R"({} is a "{}" projector, and Stoker runs only "{}" with a {} model.)", path, excerpt(projector),
         kind->projector, model.family);
  }
}

}  // namespace

bool family_reads_images(const ModelSpec& model) { return vision_kind_of(model) != nullptr && !model.pooler; }

std::shared_ptr<const VisionSpec> read_vision_spec(const Checkpoint& checkpoint, const ModelSpec& model) {
  ModelSource source(checkpoint);
  if (source.is_gguf()) check_projector(source, model);
  if (!family_reads_images(model)) return nullptr;
  const auto vision = std::make_shared<VisionSpec>();
  vision->embedding_width = model.width;
  if (source.is_gguf()) vision->own_file = &checkpoint;
  TowerReader reader(source, *vision);
  if (!vision_kind_of(model)->read(reader)) return nullptr;
  source.refuse_leftovers();
  return vision;
}

std::vector<Weight> weights_of(const VisionSpec& vision) {
  std::vector<Weight> weights = weights_of(vision.tower.input);
  for (const Layer& layer : vision.tower.layers)
    std::ranges::copy(weights_of(layer), std::back_inserter(weights));
  std::ranges::copy(weights_of(vision.tower.output), std::back_inserter(weights));
  return weights;
}

}  // namespace stoker
