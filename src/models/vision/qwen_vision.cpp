// The vision encoder of Qwen3.5 and later: a transformer over an image of any shape, with 2-D RoPE, whose
// output an MLP merges two by two.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/vision/tower_reader.h"

namespace stoker {
namespace {

// As the models are published. An mmproj file seldom states them.
constexpr int kUsualMinPixels = 256 * 256;
constexpr int kUsualMaxPixels = 4096 * 4096;
constexpr int kMostTokensOfAnyImage = 65536;

TowerShape read_qwen_config(Settings& config) {
  return {.layers = config.count("depth", 27),
          .width = config.count("hidden_size", 1152),
          .heads = config.count("num_heads", 16),
          .hidden = config.count("intermediate_size", 4304),
          .patch_size = config.count("patch_size", 16),
          .side = static_cast<int>(std::sqrt(config.count("num_position_embeddings", 2304))),
          .merge = config.count("spatial_merge_size", 2)};
}

void read_pixel_bounds(TowerReader& reader) {
  ModelSource& source = reader.source();
  Settings& holder = source.is_gguf() ? source.settings() : reader.processor();
  std::optional<Settings> size = holder.find_object("size");
  const auto bound = [&](Spelling name, std::string_view in_size, int usual) {
    return holder.count(source.spell(name), size ? size->count(in_size, usual) : usual);
  };
  const int least = bound({"min_pixels", "vision.image_min_pixels"}, "shortest_edge", kUsualMinPixels);
  const int most = bound({"max_pixels", "vision.image_max_pixels"}, "longest_edge", kUsualMaxPixels);
  ImageProcessor& processor = reader.vision().processor;
  const int64_t token_pixels = int64_t{processor.token_side()} * processor.token_side();
  processor.max_pixels = std::clamp<int64_t>(most, token_pixels, kMostTokensOfAnyImage * token_pixels);
  processor.min_pixels = std::min<int64_t>(least, processor.max_pixels);
}

// A still image is two equal frames. llama.cpp's converter gives each frame a kernel of its own.
std::vector<MatrixWeight> read_frame_kernels(TowerReader& reader, const TowerShape& shape) {
  const int size = shape.patch_size;
  if (reader.source().is_gguf()) {
    return {reader.kernel({.gguf = "v.patch_embd.weight"}, {shape.width, kColorChannels, size, size}),
            reader.kernel({.gguf = "v.patch_embd.weight.1"}, {shape.width, kColorChannels, size, size})};
  }
  const int frames = reader.settings().count("temporal_patch_size", 2);
  return {reader.kernel({"patch_embed.proj.weight"}, {shape.width, kColorChannels, frames, size, size})};
}

RopeSpec read_axial_rope(TowerReader& reader, int head_dim) {
  if (head_dim % 4 != 0)
    fail("the vision encoder has heads of {} dimensions, and 2-D RoPE needs a multiple of 4.", head_dim);
  double theta = 10000;
  if (std::optional<Settings> stated = reader.settings().find_object("rope_parameters")) {
    theta = stated->find_number("rope_theta").value_or(theta);
    stated->ignore("rope_type");  // transformers has only one for this encoder.
    stated->refuse_unread_if_on();
  }
  RopeSpec rope;
  for (int pair = 0; pair < head_dim / 4; ++pair)
    rope.frequencies.push_back(static_cast<float>(std::pow(theta, -4.0 * pair / head_dim)));
  return rope;
}

}  // namespace

bool read_qwen_vision(TowerReader& reader) {
  ModelSource& source = reader.source();
  if (!reader.enter("model.visual.", "pos_embed.weight")) return false;
  source.skip_all_but({source.spell({"model.visual.", ""})});
  // DeepStack would show in tensors that nothing reads.
  source.settings().ignore("vision.is_deepstack_layers");
  TowerShape shape = source.is_gguf() ? reader.read_mmproj_shape("vision.spatial_merge_size")
                                      : read_qwen_config(reader.settings());
  shape.epsilon = 1e-6F;  // The converter writes the language model's in its place.
  reader.read_processor(shape, ResizeFilter::kBicubic);
  read_pixel_bounds(reader);

  VisionSpec& vision = reader.vision();
  vision.has_grid_positions = true;
  vision.placeholder = "<|image_pad|>";
  std::vector<MatrixWeight> kernels = read_frame_kernels(reader, shape);
  const int joined = shape.joined_width();
  reader.stack(shape,
               {.layers = {"blocks", "v.blk"},
                .attention_norm = {"norm1", "ln1"},
                .qkv = {Spelling{"attn.qkv", "attn_qkv"}},
                .attention_output = {"attn.proj", "attn_out"},
                .mlp_norm = {"norm2", "ln2"},
                .up = {"mlp.linear_fc1", "ffn_up"},
                .down = {"mlp.linear_fc2", "ffn_down"},
                .final_norm = {"merger.norm", "v.post_ln"},
                .patches = {"patch_embed.proj", "v.patch_embd"},
                .positions = {"pos_embed", "v.position_embd"}},
               std::move(kernels), read_axial_rope(reader, shape.width / shape.heads),
               {reader.dense({"merger.linear_fc1", "mm.0"}, joined, joined, Nonlinearity::kGelu),
                reader.dense({"merger.linear_fc2", "mm.2"}, vision.embedding_width, joined)});
  return true;
}

}  // namespace stoker
