#include "runner/vision_runner.h"

#include <utility>

#include "base/error.h"

namespace stoker {
namespace {

// To the blocks, a view is a step of one sequence with a row for each patch.
StepLimits limits_of_views(const ImageProcessor& processor) {
  const int patches = processor.most_tokens_per_view() * processor.merge * processor.merge;
  return {.tokens = patches, .sequences = 1, .sequence_length = patches, .is_encoder = true};
}

size_t most_pixel_bytes(const ImageProcessor& processor) {
  return size_t{RgbImage::kChannels} * processor.most_tokens_per_view() * processor.token_side() *
         processor.token_side();
}

}  // namespace

size_t VisionRunner::weight_bytes(const VisionSpec& vision, const DeviceSizes& device) {
  return ShardWeights::bytes(DeclaredShard(vision.tower, whole_model(vision.tower)), device);
}

size_t VisionRunner::working_bytes(const VisionSpec& vision, const ImageProcessor& processor,
                                   const DeviceSizes& device) {
  const DeclaredShard tower(vision.tower, whole_model(vision.tower));
  const StepLimits limits = limits_of_views(processor);
  return ShardMemory::working_bytes(tower, device, limits) +
         device.workspace_bytes(tower.work_limits(limits)) + most_pixel_bytes(processor);
}

VisionRunner::VisionRunner(const VisionSpec& vision, const ImageProcessor& processor,
                           std::unique_ptr<Device> device, const StartOptions& start)
    : device_(std::move(device)),
      processor_(processor),
      tower_(vision.tower, whole_model(vision.tower)),
      memory_(tower_, *device_, limits_of_views(processor), KvType::kHalf),
      weights_(tower_, /*experts=*/nullptr, /*collective=*/nullptr),
      pixels_(device_->allocate(most_pixel_bytes(processor))),
      sequence_(device_->allocate(sizeof(SequenceRows))),
      fence_(device_->make_fence()) {
  device_->reserve_workspace(tower_.work_limits(limits_of_views(processor)));
  for (const DeclaredShard::Part& part : tower_.parts()) {
    if (part.blocks.empty()) continue;
    start.await(part.tensors());
    weights_.load(part, *device_);
  }
}

bool VisionRunner::encode(const RgbImage& view, std::span<float> rows, const std::function<bool()>& goes_on) {
  STOKER_CHECK(view.bytes.size() <= most_pixel_bytes(processor_));
  const PatchGrid grid{view.size.height / processor_.patch_size, view.size.width / processor_.patch_size,
                       processor_.merge};
  const SequenceRows whole{.first_row = 0, .rows = grid.count(), .length = grid.count()};
  device_->upload(pixels_.get(), view.bytes.data(), view.bytes.size());
  device_->upload(sequence_.get(), &whole, sizeof whole);
  const Batch batch{.rows = grid.count(),
                    .sequences = 1,
                    .most_rows = grid.count(),
                    .full = {.sequences = reinterpret_cast<const SequenceRows*>(sequence_.get())},
                    .pixels = reinterpret_cast<const uint8_t*>(pixels_.get()),
                    .patches = grid};
  const auto finish = [&] {
    fence_->place();
    fence_->wait();
  };
  Streams streams(memory_.streams(), batch.rows);
  for (const DeclaredShard::Part& part : tower_.parts()) {
    run_layer(part.blocks, *device_, batch, streams);
    finish();
    if (!goes_on()) return false;
  }
  STOKER_CHECK(std::ssize(rows) == int64_t{streams.output.rows} * streams.output.columns);
  device_->download(rows.data(), streams.output.data, rows.size_bytes());
  finish();
  return true;
}

}  // namespace stoker
