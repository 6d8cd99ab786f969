#include "cli/vision_flags.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/command.h"
#include "hub/resolve.h"
#include "models/vision/vision_spec.h"

namespace stoker::cli {
namespace {

constexpr int kMostImagesPerRequest = 4096;
constexpr int kMostTokensPerImage = 65536;

// vLLM takes {"image": 4} and {"image": {"count": 4}}, and once took image=4,video=0. Stoker reads no other
// kinds, so their limits are kept whatever they are.
int parse_image_limit(const std::string& text, int unchanged) {
  const auto parse_count = [](const std::string& count) {
    return static_cast<int>(integer_between(0, kMostImagesPerRequest)(count));
  };
  if (text.find('=') != std::string::npos) {
    constexpr std::string_view kKey = "image=";
    const size_t at = text.find(kKey);
    if (at == std::string::npos) return unchanged;
    const std::string rest = text.substr(at + kKey.size());
    return parse_count(rest.substr(0, rest.find(',')));
  }
  if (text.find('{') == std::string::npos) return parse_count(text);
  const nlohmann::json limits = nlohmann::json::parse(text, nullptr, false);
  if (!limits.is_object()) fail(R"('{}' is neither a number nor JSON such as '{{"image": 4}}'.)", text);
  nlohmann::json count = limits.value("image", nlohmann::json());
  if (count.is_object()) count = count.value("count", nlohmann::json());
  return count.is_null() ? unchanged : parse_count(count.dump());
}

VisionOptions::Place parse_vision_place(const std::string& text) {
  if (text == "gpu") return VisionOptions::Place::kGpu;
  if (text == "cpu") return VisionOptions::Place::kCpu;
  if (text != "auto") fail("'{}' is not one of auto, gpu, cpu.", text);
  return VisionOptions::Place::kAuto;
}

// llama-server leaves the bound to the model with -1.
std::optional<int> parse_image_tokens(const std::string& text) {
  if (text == "-1") return std::nullopt;
  return static_cast<int>(integer_between(1, kMostTokensPerImage)(text));
}

std::unique_ptr<const Checkpoint> adopt_encoder(Checkpoint file, ModelSpec& spec) {
  auto kept = std::make_unique<const Checkpoint>(std::move(file));
  if (kept->format() != Checkpoint::Format::kGguf)
    fail("--mmproj takes a GGUF file, and {} is none.", kept->path().string());
  spec.vision = read_vision_spec(*kept, spec);
  spec.vision_fault.clear();
  return kept;
}

}  // namespace

void VisionFlags::declare(Options& all) {
  all.begin_topic("Images");
  all.optional(
      "--mmproj", "FILE", mmproj, [](const std::string& path) { return path; },
      "The vision encoder of a GGUF model [default: the model's mmproj-*.gguf]");
  all.add({"--limit-mm-per-prompt", "N",
           R"(Images in one request, also as {"image": N}; 0 leaves the vision encoder unloaded)",
           [this](const std::string& value) {
             options.most_images = parse_image_limit(value, options.most_images);
           },
           std::to_string(options.most_images)});
  all.add({"--image-min-tokens", "N", "Smaller images are enlarged to this [default: the model's]",
           [this](const std::string& value) { options.least_tokens = parse_image_tokens(value); }});
  all.add({"--image-max-tokens", "N",
           "Larger images are shrunk to this [default: the model's, or less on a CPU or a full card]",
           [this](const std::string& value) { options.most_tokens = parse_image_tokens(value); }});
  all.add({"--vision-device", "auto|gpu|cpu",
           "Where the vision encoder runs; auto takes the GPU if text is served as well then",
           [this](const std::string& value) { options.place = parse_vision_place(value); }, "auto"});
}

VisionOptions VisionFlags::checked() const {
  if (options.most_tokens && options.least_tokens > options.most_tokens)
    throw UsageError("--image-min-tokens is more than --image-max-tokens.");
  VisionOptions whole = options;
  whole.is_required = mmproj.has_value();
  return whole;
}

std::unique_ptr<const Checkpoint> VisionFlags::settle_encoder(const std::string& model, bool needs_weights,
                                                              ModelSpec& spec) const {
  if (options.most_images == 0) {
    spec.vision.reset();
    spec.vision_fault.clear();
    return nullptr;
  }
  if (mmproj) return adopt_encoder(Checkpoint(*mmproj), spec);
  if (spec.vision || !family_reads_images(spec)) return nullptr;

  // Only its name says that such a file belongs to the model, so a misfit is no reason to refuse the model.
  try {
    const auto check = [&](const Checkpoint& headers) { read_vision_spec(headers, spec); };
    if (!needs_weights) {
      if (auto headers = open_projector_headers(model)) return adopt_encoder(std::move(*headers), spec);
    } else if (const auto path = resolve_projector(model, check)) {
      return adopt_encoder(Checkpoint(*path), spec);
    }
    // Few Llama models have an encoder, whereas all of these Qwen families are published with one.
    if (spec.family.starts_with("qwen") && spec.vision_fault.empty())
      spec.vision_fault = "No mmproj-*.gguf was found for this model. Name one with --mmproj.";
  } catch (const Error& error) {
    spec.vision_fault = error.what();
  }
  return nullptr;
}

}  // namespace stoker::cli
