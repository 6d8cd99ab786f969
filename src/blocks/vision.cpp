#include "blocks/vision.h"

#include "base/arithmetic.h"

namespace stoker {

void PatchEmbedding::declare(Declarations& declarations) {
  for (MatrixWeight& kernel : kernels) declarations.add(kernel);
  declarations.add(positions);
  declarations.add(patches, kernels.front().inputs());
}

void PatchEmbedding::run(Device& device, const Batch& batch, Streams& streams) const {
  ExtractPatchesArgs extraction{.pixels = batch.pixels,
                                .grid = batch.patches,
                                .patch_size = patch_size,
                                .frames = patches.columns / (kColorChannels * patch_size * patch_size),
                                .out = patches.rows({0, batch.rows})};
  for (int channel = 0; channel < kColorChannels; ++channel) {
    extraction.scale[channel] = 1 / (255 * statistics.deviation[channel]);
    extraction.offset[channel] = -statistics.mean[channel] / statistics.deviation[channel];
  }
  device.extract_patches(extraction);
  device.resample_positions({positions.loaded, side, batch.patches, streams.residual()});
  for (const MatrixWeight& kernel : kernels) {
    streams.add_output(device);
    streams.output = device.multiply(extraction.out, *kernel);
  }
}

// Scratch has a row for each patch, so a token's row takes several of them.
void PatchMerger::declare(Declarations& declarations) {
  for (Dense& projection : projections) {
    declarations.add_all(projection.matrix, projection.bias);
    declarations.add(projection.result, divide_up(projection.matrix.outputs(), patches_per_token));
  }
  declarations.add(embeddings, divide_up(width(), patches_per_token), sizeof(float));
}

void PatchMerger::run(Device& device, const Batch& batch, Streams& streams) const {
  const int tokens = batch.rows / patches_per_token;
  Activations rows{streams.input.data, tokens, streams.input.columns * patches_per_token};
  for (const Dense& projection : projections) {
    const Activations out{projection.result.data, tokens, projection.matrix.outputs()};
    device.linear({rows, &*projection.matrix, projection.bias.loaded, projection.nonlinearity, out});
    rows = out;
  }
  const View<float> floats{reinterpret_cast<float*>(embeddings.data), tokens, width()};
  device.copy_rows({.from = sums_of(rows, device), .to = floats});
  streams.output = sums_of(floats);
}

}  // namespace stoker
