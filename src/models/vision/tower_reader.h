#pragma once

#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "models/source.h"
#include "models/vision/vision_spec.h"

// The parts that vision encoders are put together from. All throw Error.
namespace stoker {

struct TowerShape {
  int layers = 0;
  int width = 0;
  int heads = 0;
  int hidden = 0;
  int patch_size = 0;
  int side = 0;  // Of the grid of learnt positions.
  int merge = 0;
  float epsilon = 1e-6F;

  int joined_width() const { return width * merge * merge; }  // Of the patches that become one token.
};

// What the layers of a vision transformer are called, without ".weight" and ".bias".
struct TowerNames {
  Spelling layers;
  Spelling attention_norm;
  std::vector<Spelling> qkv;  // One for all, or one each.
  Spelling attention_output;
  Spelling mlp_norm;
  Spelling up;
  Spelling down;
  Spelling final_norm;  // This and the rest are not within a layer.
  Spelling patches;
  Spelling positions;
};

// Fills a VisionSpec from a model's folder or from an mmproj file.
class TowerReader {
 public:
  TowerReader(ModelSource& source, VisionSpec& vision);

  ModelSource& source() const { return source_; }
  VisionSpec& vision() const { return vision_; }

  // Says what the encoder's names start with in a folder. False if it has no tensor `first_name` there.
  bool enter(std::string prefix, std::string_view first_name);

  Settings& settings() { return settings_; }    // A folder's vision_config.
  Settings& processor() { return processor_; }  // The image processor's; empty for an mmproj file.

  TowerShape read_mmproj_shape(std::string_view merge_key);

  // All but the sizes of images.
  void read_processor(const TowerShape& shape, ResizeFilter usual_filter);

  // A convolution of this shape as a matrix. The name is complete.
  MatrixWeight kernel(Spelling name, const std::vector<int64_t>& shape);

  Dense dense(Spelling name, int outputs, int inputs, Nonlinearity nonlinearity = Nonlinearity::kNone);

  void stack(const TowerShape& shape, const TowerNames& names, std::vector<MatrixWeight> kernels,
             const RopeSpec& rope, std::vector<Dense> projections);

 private:
  std::string name_of(Spelling name) const;
  Weight tensor(const std::string& name, const std::vector<int64_t>& shape);
  Dense read_dense(const std::string& name, int outputs, int inputs,
                   Nonlinearity nonlinearity = Nonlinearity::kNone);
  LayerNorm read_norm(const std::string& name, const TowerShape& shape, VectorWeight output_bias);
  Layer read_layer(const std::string& prefix, const TowerShape& shape, const TowerNames& names,
                   const RopeSpec& rope, VectorWeight& output_bias);
  std::array<float, kColorChannels> read_channels(Spelling name, float lowest);

  ModelSource& source_;
  VisionSpec& vision_;
  std::string prefix_;
  nlohmann::json processor_json_;
  Settings settings_;
  Settings processor_;
};

// Each is false for a folder that has no vision encoder.
bool read_qwen_vision(TowerReader& reader);
bool read_idefics3_vision(TowerReader& reader);

}  // namespace stoker
