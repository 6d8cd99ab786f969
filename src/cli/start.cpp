#include "cli/start.h"

#include <filesystem>

#include "base/log.h"
#include "cli/command.h"
#include "hub/progress.h"
#include "progressive/late_layers.h"
#include "runner/weight_reader.h"

namespace stoker::cli {
namespace {

uint64_t parse_bandwidth(std::string_view text) {
  constexpr uint64_t kLeast = 100'000;  // Anything less is a size whose unit was forgotten.
  if (text.ends_with("/s")) text.remove_suffix(2);
  const uint64_t bytes = parse_size(text);
  if (bytes < kLeast) fail("{} bytes a second is too slow. Give a size such as 500MB.", bytes);
  return bytes;
}

uint64_t bytes_of(std::span<const Weight> weights) {
  uint64_t bytes = 0;
  for (const Weight weight : weights) bytes += weight->file_bytes();
  return bytes;
}

}  // namespace

void StartFlags::declare(Options& options) {
  options.begin_topic("Start-up");
  options.optional("--load-bandwidth", "SIZE", bandwidth, parse_bandwidth,
                   "The most of the weights to read in a second [default: no limit]");
  options.toggle("--progressive", progressive,
                 "Serve before a quarter of the layers have loaded. Early answers are weaker");
  options.toggle("--progressive-manual", is_manual, "The same, but each stage waits for POST /stages/next");
  options.optional(
      "--stage-file", "FILE", stage_file, [](const std::string& path) { return path; },
      "Which layers come late, from `stoker stages` [default: beside the model]");
}

std::optional<LayerRange> StartFlags::late_layers(const Checkpoint& checkpoint, const ModelSpec& spec) const {
  if (!is_progressive()) {
    if (stage_file) throw UsageError("--stage-file has no effect without --progressive.");
    return std::nullopt;
  }
  const std::string path = stage_file.value_or(default_stage_file(checkpoint));
  std::error_code ignored;
  // No run of layers is safe to leave out unmeasured: a guess can make the early answers nonsense.
  if (!stage_file && !std::filesystem::exists(path, ignored)) {
    log::warning(
        "There is no stage file {}, so this start loads the whole model first. To start progressively, run "
        "`stoker stages` on the model once.",
        path);
    return std::nullopt;
  }
  const LayerRange late = read_stage_file(path, spec);
  log::info("Stage 1 lacks layers {} to {}, as {} says.", late.first, late.end() - 1, path);
  return late;
}

Start::Start() = default;

Start::~Start() {
  if (reader_) reader_->watch({});
}

StartOptions Start::begin_reading(const ModelFiles& files, const ModelSpec& spec,
                                  std::optional<LayerRange> late, std::optional<uint64_t> bandwidth) {
  const LayerRange left_out = late.value_or(LayerRange{});
  const std::vector<Weight> order = loading_order(spec, left_out);
  total_bytes_ = bytes_of(order);
  for (int i = left_out.first; i < left_out.end(); ++i) total_bytes_ -= bytes_of(weights_of(spec.layers[i]));
  reader_ = std::make_shared<WeightReader>(files, order, bandwidth.value_or(0));
  reader_->watch([this](uint64_t bytes) { show(bytes); });
  return {.source = reader_,
          .file_watch = std::make_shared<FileWatch>(files),
          .late_layers = late,
          .on_phase_end = [this](std::string_view name) { end_phase(name); }};
}

void Start::show(uint64_t loaded_bytes) {
  if (!progress_) progress_ = std::make_unique<Progress>("Loading weights", total_bytes_, 0);
  progress_->update(std::min(loaded_bytes, total_bytes_));
}

void Start::end_phase(std::string_view name) {
  progress_.reset();
  const Clock::time_point now = Clock::now();
  phases_ +=
      fmt::format("{}{} {:.2f}", phases_.empty() ? "" : ", ", name, Seconds(now - phase_start_).count());
  phase_start_ = now;
}

void Start::finish() {
  log::info("The start took {:.2f} s: {}. Of {} of weights, {:.2f} s were spent waiting for storage.",
            Seconds(Clock::now() - launch_).count(), phases_, format_size(total_bytes_),
            reader_->waiting_time().count());
  reader_->watch({});
  reader_.reset();
}

}  // namespace stoker::cli
