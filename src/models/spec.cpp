#include "models/spec.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/error.h"
#include "blocks/draft_input.h"
#include "formats/checkpoint.h"
#include "formats/model_file.h"
#include "models/families/families.h"
#include "models/source.h"
#include "models/unsupported_marks.h"
#include "models/vision/vision_spec.h"

namespace stoker {
namespace {

const Family& family_named(std::string_view name, const std::string& path) {
  std::vector<std::string_view> names;
  for (const Family& family : kFamilies) {
    if (family.name == name) return family;
    names.push_back(family.name);
  }
  fail("{} is a \"{}\" model, which Stoker does not run. Use a model of one of these families: {}.", path,
       excerpt(name), fmt::join(names, ", "));
}

}  // namespace

std::vector<RopeSpec> ropes_of(const ModelSpec& spec) {
  std::vector<RopeSpec> ropes;
  for (const Layer& layer : spec.layers) {
    const DeclaredLayer blocks(layer);
    for (const Declarations& block : blocks.declared) {
      if (block.rope && std::ranges::count(ropes, block.rope->spec) == 0) ropes.push_back(block.rope->spec);
    }
  }
  return ropes;
}

ModelSpec read_model_spec(const Checkpoint& checkpoint) {
  const std::string path = checkpoint.path();
  if (settings_of(checkpoint).find_text("general.type") == "adapter") {
    fail("{} is an adapter, not a model. Merge it into its base model first.", path);
  }
  // Another quantisation is no way out of these two, so they come before any look at the tensors.
  ModelSource source(checkpoint);
  const Family& family = family_named(source.family(), path);
  refuse_unsupported_marks(checkpoint);
  if (checkpoint.tensors().empty())
    fail("{} holds no weights, at most a vocabulary. Use the model's full file.", path);
  ModelSpec spec = family.read(source);
  source.refuse_unused_overrides();
  source.refuse_leftovers();
  try {
    ModelSource head_source(checkpoint);
    if (family.read_draft_head) spec.draft_head = family.read_draft_head(head_source);
  } catch (const Error& error) {
    spec.draft_head_fault = error.what();
  }
  try {
    if (!source.is_gguf()) spec.vision = read_vision_spec(checkpoint, spec);
  } catch (const Error& error) {
    spec.vision_fault = error.what();
  }
  return spec;
}

bool family_has_draft_heads(const ModelSpec& spec) {
  return family_named(spec.family, "The model").read_draft_head != nullptr;
}

Layer read_draft_head(const Checkpoint& checkpoint, const ModelSpec& model) {
  const std::string path = checkpoint.path();
  ModelSource source(checkpoint);
  const auto read = family_named(source.family(), path).read_draft_head;
  Layer head = read ? read(source) : Layer{};
  if (head.empty()) fail("{} holds no draft head. Such files are named mtp-*.gguf.", path);
  const auto* of_streams = head.front().as<StreamsDraftInput>();
  const int width = (of_streams ? &of_streams->join : head.front().as<DraftInput>())->from_hidden.inputs();
  if (read != family_named(model.family, path).read_draft_head || width != model.width) {
    fail("{} is the draft head of a {} model of width {}, but this is a {} model of width {}.", path,
         source.family(), width, model.family, model.width);
  }
  return head;
}

}  // namespace stoker
