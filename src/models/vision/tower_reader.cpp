#include "models/vision/tower_reader.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "models/decoder.h"

namespace stoker {
namespace {

// Far beyond any model's. They keep all products of sizes within an int.
constexpr int kLongestSide = 512;
constexpr int kWidestToken = 1 << 20;

// transformers 5 nests it in the processor's file, and earlier versions gave it a file of its own.
nlohmann::json read_processor_json(const Checkpoint& checkpoint) {
  const auto parse = [&](std::string_view name) {
    nlohmann::json file =
        nlohmann::json::parse(checkpoint.read_side_file(name).value_or("{}"), nullptr, false);
    if (!file.is_object())
      fail("{} in {} is not a JSON object. Download it again.", name, checkpoint.path().string());
    return file;
  };
  nlohmann::json whole = parse("processor_config.json");
  return whole["image_processor"].is_object() ? std::move(whole["image_processor"])
                                              : parse("preprocessor_config.json");
}

ResizeFilter read_filter(Settings& processor, ResizeFilter usual) {
  const std::optional<int> number = processor.find_integer("resample", 0);  // As Pillow counts them.
  if (!number) return usual;
  if (*number < 1 || *number > 3) processor.refuse("resample");
  return std::array{ResizeFilter::kLanczos, ResizeFilter::kBilinear, ResizeFilter::kBicubic}[*number - 1];
}

}  // namespace

TowerReader::TowerReader(ModelSource& source, VisionSpec& vision)
    : source_(source),
      vision_(vision),
      settings_(source.settings()),
      processor_(processor_json_, source.checkpoint().path() / "preprocessor_config.json") {}

bool TowerReader::enter(std::string prefix, std::string_view first_name) {
  if (source_.is_gguf()) return true;
  if (!source_.checkpoint().find(prefix + std::string(first_name))) return false;
  prefix_ = std::move(prefix);
  processor_json_ = read_processor_json(source_.checkpoint());
  vision_.placeholder_id = source_.settings().find_integer("image_token_id", 0);
  std::optional<Settings> own = source_.settings().find_object("vision_config");
  if (!own) source_.settings().reject("vision_config", "an object");
  settings_ = *std::move(own);
  require_activation(settings_, "hidden_act", Activation::kGeluTanh);
  return true;
}

TowerShape TowerReader::read_mmproj_shape(std::string_view merge_key) {
  Settings& keys = source_.settings();
  keys.ignore("has_vision_encoder");
  if (const int width = keys.count("vision.projection_dim", vision_.embedding_width);
      width != vision_.embedding_width) {
    fail("{} is for a model of width {}, but this one has width {}.", source_.checkpoint().path().string(),
         width, vision_.embedding_width);
  }
  if (!keys.find_flag("use_gelu").value_or(false)) keys.reject("use_gelu", "true");
  const int patch_size = keys.count("vision.patch_size");
  return {.layers = keys.count("vision.block_count"),
          .width = keys.count("vision.embedding_length"),
          .heads = keys.count("vision.attention.head_count"),
          .hidden = keys.count("vision.feed_forward_length"),
          .patch_size = patch_size,
          .side = keys.count("vision.image_size") / patch_size,
          .merge = keys.count(merge_key, 2),
          .epsilon = static_cast<float>(keys.number("vision.attention.layer_norm_epsilon"))};
}

void TowerReader::read_processor(const TowerShape& shape, ResizeFilter usual_filter) {
  const bool are_modest = int64_t{shape.patch_size} * shape.merge <= kLongestSide &&
                          shape.side <= kLongestSide &&
                          int64_t{shape.width} * shape.merge * shape.merge <= kWidestToken;
  if (!are_modest || shape.side == 0 || shape.width % shape.heads != 0) {
    fail("the sizes of the vision encoder in {} do not fit each other. Correct them, or use another model.",
         source_.checkpoint().path().string());
  }
  for (const char* key : {"do_resize", "do_rescale", "do_normalize"}) {
    if (!processor_.find_flag(key).value_or(true)) processor_.refuse(key);
  }
  if (std::abs(255 * processor_.find_number("rescale_factor").value_or(1.0 / 255) - 1) > 1e-6)
    processor_.refuse("rescale_factor");
  vision_.processor = {
      .patch_size = shape.patch_size, .merge = shape.merge, .filter = read_filter(processor_, usual_filter)};
  vision_.statistics = {read_channels({"image_mean", "vision.image_mean"}, 0),
                        read_channels({"image_std", "vision.image_std"}, 1e-6F)};
}

std::array<float, kColorChannels> TowerReader::read_channels(Spelling name, float lowest) {
  Settings& holder = source_.is_gguf() ? source_.settings() : processor_;
  std::vector<float> numbers = holder.find_numbers(source_.spell(name));
  if (numbers.empty()) numbers = {0.5F};
  if (numbers.size() == 1) numbers = {numbers[0], numbers[0], numbers[0]};
  if (numbers.size() != kColorChannels || std::ranges::min(numbers) < lowest)
    holder.reject(source_.spell(name), "a positive number for each colour");
  return {numbers[0], numbers[1], numbers[2]};
}

std::string TowerReader::name_of(Spelling name) const { return prefix_ + std::string(source_.spell(name)); }

Weight TowerReader::tensor(const std::string& name, const std::vector<int64_t>& shape) {
  return source_.weight({name, name}, shape);
}

MatrixWeight TowerReader::kernel(Spelling name, const std::vector<int64_t>& shape) {
  StoredTensor& flat = vision_.reshaped.emplace_back(*tensor(name_of(name), shape));
  flat.shape = {shape.front(),
                std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies{})};
  return matrix_of(&flat);
}

Dense TowerReader::dense(Spelling name, int outputs, int inputs, Nonlinearity nonlinearity) {
  return read_dense(name_of(name), outputs, inputs, nonlinearity);
}

Dense TowerReader::read_dense(const std::string& name, int outputs, int inputs, Nonlinearity nonlinearity) {
  return {.matrix = matrix_of(tensor(name + ".weight", {outputs, inputs})),
          .bias = vector_of(tensor(name + ".bias", {outputs})),
          .nonlinearity = nonlinearity};
}

LayerNorm TowerReader::read_norm(const std::string& name, const TowerShape& shape, VectorWeight output_bias) {
  return {.output_bias = std::move(output_bias),
          .weight = vector_of(tensor(name + ".weight", {shape.width})),
          .bias = vector_of(tensor(name + ".bias", {shape.width})),
          .epsilon = shape.epsilon,
          .is_pre_norm = true};
}

// `output_bias` is that of the product before the layer, and becomes that of its last.
Layer TowerReader::read_layer(const std::string& prefix, const TowerShape& shape, const TowerNames& names,
                              const RopeSpec& rope, VectorWeight& output_bias) {
  const auto in_layer = [&](Spelling name) { return prefix + std::string(source_.spell(name)); };
  const int width = shape.width;
  const LayerNorm first_norm = read_norm(in_layer(names.attention_norm), shape, output_bias);
  Dense qkv;
  for (const Spelling name : names.qkv) {
    const Dense part = read_dense(in_layer(name), names.qkv.size() == 1 ? 3 * width : width, width);
    qkv.matrix.parts.push_back(part.matrix.parts.front());
    qkv.bias.parts.push_back(part.bias.parts.front());
  }
  const Dense output = read_dense(in_layer(names.attention_output), width, width);
  const Dense down = read_dense(in_layer(names.down), width, shape.hidden);
  output_bias = down.bias;
  return {
      first_norm,
      BidirectionalAttention{.shape = {shape.heads, shape.heads, width / shape.heads},
                             .qkv = qkv,
                             .output = output.matrix,
                             .patch_rope = {rope}},
      read_norm(in_layer(names.mlp_norm), shape, output.bias),
      FeedForward{read_dense(in_layer(names.up), shape.hidden, width, Nonlinearity::kGeluTanh), down.matrix},
  };
}

void TowerReader::stack(const TowerShape& shape, const TowerNames& names, std::vector<MatrixWeight> kernels,
                        const RopeSpec& rope, std::vector<Dense> projections) {
  const Weight positions =
      tensor(name_of(names.positions) + ".weight", {int64_t{shape.side} * shape.side, shape.width});
  ModelSpec& tower = vision_.tower;
  tower.width = shape.width;
  tower.input = {PatchEmbedding{std::move(kernels), vector_of(positions), shape.side, shape.patch_size,
                                vision_.statistics}};
  VectorWeight output_bias = vector_of(tensor(name_of(names.patches) + ".bias", {shape.width}));
  for (int layer = 0; layer < shape.layers; ++layer) {
    const std::string prefix = fmt::format("{}.{}.", name_of(names.layers), layer);
    tower.layers.push_back(read_layer(prefix, shape, names, rope, output_bias));
  }
  tower.output = {read_norm(name_of(names.final_norm), shape, output_bias),
                  PatchMerger{shape.merge * shape.merge, std::move(projections)}};
}

}  // namespace stoker
