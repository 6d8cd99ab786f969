// The vision encoder of SmolVLM and Idefics3: SigLIP over square tiles, whose output one matrix merges.

#include <utility>

#include "models/decoder.h"
#include "models/vision/tower_reader.h"

namespace stoker {
namespace {

constexpr Spelling kScaleFactor{"scale_factor", "vision.projector.scale_factor"};

TowerShape read_siglip_config(TowerReader& reader) {
  Settings& config = reader.settings();
  const int patch_size = config.count("patch_size", 32);
  return {.layers = config.count("num_hidden_layers", 12),
          .width = config.count("hidden_size", 1152),
          .heads = config.count("num_attention_heads", 16),
          .hidden = config.count("intermediate_size", 3072),
          .patch_size = patch_size,
          .side = config.count("image_size", 224) / patch_size,
          .merge = reader.source().settings().count(kScaleFactor.hugging_face, 2),
          .epsilon = static_cast<float>(config.find_number("layer_norm_eps").value_or(1e-6))};
}

ImageProcessor::Tiling read_tiling(TowerReader& reader, const TowerShape& shape) {
  Settings& model = reader.source().settings();
  const int tile_side = shape.side * shape.patch_size;
  if (shape.side % shape.merge != 0)
    model.reject(reader.source().spell(kScaleFactor), "a divisor of a tile's patches");
  if (reader.source().is_gguf()) return {tile_side, model.count("vision.preproc_image_size", tile_side)};

  Settings& processor = reader.processor();
  const auto longest_edge = [&](std::string_view key, int usual) {
    std::optional<Settings> size = processor.find_object(key);
    return size ? size->count("longest_edge") : usual;
  };
  if (longest_edge("max_image_size", tile_side) != tile_side) processor.refuse("max_image_size");
  return {tile_side, longest_edge("size", 4 * tile_side),
          processor.find_flag("do_image_splitting").value_or(true)};
}

}  // namespace

bool read_idefics3_vision(TowerReader& reader) {
  ModelSource& source = reader.source();
  if (!reader.enter("model.vision_model.", "post_layernorm.weight")) return false;
  source.skip_all_but({source.spell({"model.vision_model.", ""}), "model.connector."});
  const TowerShape shape =
      source.is_gguf() ? reader.read_mmproj_shape(kScaleFactor.gguf) : read_siglip_config(reader);
  reader.read_processor(shape, ResizeFilter::kLanczos);
  VisionSpec& vision = reader.vision();
  vision.processor.tiling = read_tiling(reader, shape);
  vision.placeholder = "<image>";

  TowerNames names{
      .layers = {"encoder.layers", "v.blk"},
      .attention_norm = {"layer_norm1", "ln1"},
      .qkv = {{"self_attn.q_proj", "attn_q"}, {"self_attn.k_proj", "attn_k"}, {"self_attn.v_proj", "attn_v"}},
      .attention_output = {"self_attn.out_proj", "attn_out"},
      .mlp_norm = {"layer_norm2", "ln2"},
      .up = {"mlp.fc1", "ffn_up"},
      .down = {"mlp.fc2", "ffn_down"},
      .final_norm = {"post_layernorm", "v.post_ln"},
      .patches = {"embeddings.patch_embedding", "v.patch_embd"},
      .positions = {"embeddings.position_embedding", "v.position_embd"}};
  // Early converters gave these two each other's names.
  const Weight up = source.peek({.gguf = "v.blk.0.ffn_up.weight"});
  if (up && !up->shape.empty() && up->rows() != shape.hidden) std::swap(names.up, names.down);

  const MatrixWeight kernel =
      reader.kernel({"embeddings.patch_embedding.weight", "v.patch_embd.weight"},
                    {shape.width, kColorChannels, shape.patch_size, shape.patch_size});
  const Weight projection =
      source.weight({"model.connector.modality_projection.proj.weight", "mm.model.fc.weight"},
                    {vision.embedding_width, shape.joined_width()});
  reader.stack(shape, names, {kernel}, /*rope=*/{}, {Dense{.matrix = matrix_of(projection)}});
  return true;
}

}  // namespace stoker
