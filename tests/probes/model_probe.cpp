// Shows pytest what the loaders make of a model, without running it.
//
//   model_probe resolve MODEL   the local path
//   model_probe decode MODEL    all tensors in file order, as raw 32-bit floats
//   model_probe shapes MODEL    their names and shapes, as JSON
//   model_probe spec MODEL      the spec and the generation defaults, as JSON
//   model_probe head MODEL      the local path of its separate draft head, if it has one
//   model_probe plan-head MODEL the name and the count of tensors of that head, with nothing downloaded

#include <algorithm>
#include <cstdio>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "blocks/attention.h"
#include "formats/checkpoint.h"
#include "hub/resolve.h"
#include "models/generation_defaults.h"
#include "models/spec.h"

namespace stoker {
namespace {

void print_tensors(const Checkpoint& checkpoint) {
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    tensor.release_pages();  // Which must leave them readable.
    const std::vector<float> numbers = decode(tensor);
    std::fwrite(numbers.data(), sizeof(float), numbers.size(), stdout);
  }
}

void print_shapes(const Checkpoint& checkpoint) {
  nlohmann::json shapes = nlohmann::json::array();
  for (const StoredTensor& tensor : checkpoint.tensors())
    shapes.push_back(nlohmann::json::array({tensor.name, tensor.shape}));
  std::puts(shapes.dump().c_str());
}

void print_spec(const Checkpoint& checkpoint) {
  const ModelSpec spec = read_model_spec(checkpoint);
  const GenerationDefaults defaults = read_generation_defaults(checkpoint);
  const RopeSpec rope = ropes_of(spec).back();
  nlohmann::json out = {
      {"family", spec.family},
      {"context_length", spec.context_length},
      {"tied", std::ranges::count(weights_of(spec.output), weights_of(spec.input).front()) > 0},
      {"frequencies", rope.frequencies},
      {"magnitude", rope.magnitude},
      {"stop_tokens", defaults.stop_tokens}};
  for (const Layer& layer : spec.layers) {
    const auto* attention = layer[1].as<Attention>();
    out["windows"].push_back(attention ? nlohmann::json(attention->kv.window) : nlohmann::json());
  }
  if (defaults.temperature) out["temperature"] = *defaults.temperature;
  if (defaults.repetition_penalty) out["repetition_penalty"] = *defaults.repetition_penalty;
  if (defaults.top_k) out["top_k"] = *defaults.top_k;
  std::puts(out.dump().c_str());
}

void print_head(const std::string& model) {
  if (const auto head = resolve_draft_head(model)) std::puts(head->c_str());
}

void print_head_headers(const std::string& model) {
  if (const auto head = open_draft_head_headers(model))
    fmt::print("{} {}\n", head->path().filename().string(), head->tensors().size());
}

void run(std::string_view action, const std::string& model) {
  if (action == "plan-head") return print_head_headers(model);
  const std::filesystem::path path = resolve_model(model);
  if (action == "head") return print_head(model);
  if (action == "decode") return print_tensors(Checkpoint(path));
  if (action == "shapes") return print_shapes(Checkpoint(path));
  if (action == "spec") return print_spec(Checkpoint(path));
  std::puts(path.c_str());
}

}  // namespace
}  // namespace stoker

// NOLINTNEXTLINE(bugprone-exception-escape): anything but an Error is a fault, and should crash the probe.
int main(int argc, char** argv) {
  STOKER_CHECK(argc == 3);
  try {
    stoker::run(argv[1], argv[2]);
    return 0;
  } catch (const stoker::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
