#include "runner/pipeline_stage.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"

namespace stoker {
namespace {

// Few enough sizes to keep a graph of each, and close enough that padding costs little.
int captured_rows(int rows) {
  if (rows <= 16) return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
  return round_up(rows, rows <= 256 ? 8 : 16);
}

// Capturing takes as long as several steps. And beyond a few sequences, a step lasts longer than its
// launches.
constexpr int kSightingsBeforeCapture = 3;
constexpr int kMostSequencesWithGuesses = 8;
constexpr int kMostGraphsWithGuesses = 16;  // Such steps have many shapes.

// A larger step of an encoder keeps a GPU busy for as long as the host needs to launch it.
constexpr int kMostCapturedTextRows = 256;
constexpr int kMostCapturedTexts = 16;

// Queries are padded to one of five shapes.
std::optional<BatchShape> captured_texts(const BatchShape& exact, const StepLimits& limits) {
  const int rows =
      std::min<int>(std::bit_ceil<unsigned>(std::max(exact.rows, kMostCapturedTexts)), limits.tokens);
  const int sequences = std::min(kMostCapturedTexts, limits.sequences);
  if (rows > kMostCapturedTextRows || exact.sequences > sequences) return std::nullopt;
  return BatchShape::of_texts(rows, sequences);
}

bool has_no_prompt(const Step& step) {
  return std::ranges::all_of(step.chunks, [](const Chunk& chunk) {
    return chunk.rows() == chunk.tentative + 1 && chunk.want == Want::kTokens && chunk.embeddings.empty();
  });
}

// A draft head needs the hidden states of all rows.
const Block* find_last_with_state(const DeclaredShard& shard) {
  if (!shard.is_last() || shard.has_draft_head()) return nullptr;
  const DeclaredLayer& layer = shard.layer(shard.shard().layers.end() - 1);
  const Block* last = nullptr;
  for (size_t i = 0; i < layer.blocks.size(); ++i) {
    if (layer.declared[i].has_state()) last = &layer.blocks[i];
  }
  return last;
}

}  // namespace

int most_graphs(const StepLimits& limits) {
  if (limits.is_encoder) return std::bit_width(unsigned{kMostCapturedTextRows / kMostCapturedTexts});
  int graphs = limits.tentative > 0 ? kMostGraphsWithGuesses : 0;
  for (int rows = 1; rows <= limits.sequences; rows = captured_rows(rows) + 1)
    graphs += rows <= BatchShape::kMostLongDecodes ? 2 : 1;
  return graphs;
}

size_t PipelineStage::working_bytes(const DeclaredShard& shard, const DeviceSizes& device,
                                    const StepLimits& limits) {
  return ShardMemory::working_bytes(shard, device, limits) +
         device.workspace_bytes(shard.work_limits(limits)) + Experts::working_bytes(shard, device) +
         HostMlps::working_bytes(shard, device) + BatchUploader::device_bytes(limits);
}

PipelineStage::PipelineStage(const ModelSpec& spec, std::unique_ptr<Device> device, const Shard& shard,
                             const StepLimits& limits, const RunnerOptions& options,
                             std::unique_ptr<Collective> collective)
    : device_(std::move(device)),
      collective_(std::move(collective)),
      most_sequences_(limits.sequences),
      shard_(spec, shard),
      memory_(shard_, *device_, limits, options.kv_type),
      experts_(shard_.expert_limits().count > 0
                   ? std::make_unique<Experts>(shard_, *device_, options.host_threads)
                   : nullptr),
      weights_(shard_, experts_.get(), collective_.get()),
      uploader_(*device_, limits),
      last_with_state_(find_last_with_state(shard_)) {
  device_->reserve_workspace(shard_.work_limits(limits));
  if (shard_.has_ram_mlps()) {
    host_mlps_ = std::make_unique<HostMlps>(
        shard_, *device_, make_cpu_device(options.host_threads, std::nullopt, options.host_layout));
  }
  for (const DeclaredLayer& part : shard_.parts()) {
    if (&part != &shard_.draft_head()) whole_.append(part.blocks);
  }
  shard_.for_each_block([&](const Declarations& block) {
    if (!block.ngrams) return;
    ngrams_ = std::make_unique<NgramGatherer>(*block.ngrams->table, *device_, limits);
    block.ngrams->fetch = std::bind_front(&NgramGatherer::fetch, ngrams_.get());
  });
  options.start.end_phase("buffers");
  load(options.start);
  options.start.end_phase("weights");
}

void PipelineStage::load(const StartOptions& start) {
  const auto load_part = [&](const DeclaredShard::Part& part) {
    start.await(part.tensors());
    weights_.load(part, *device_);
    if (host_mlps_) host_mlps_->load(part);
  };
  const LayerRange layers = shard_.shard().layers;
  const LayerRange late = start.late_layers.value_or(LayerRange{});
  load_part(shard_.input());
  for (int index = layers.first; index < layers.end(); ++index) {
    if (!late.contains(index)) load_part(shard_.layer(index));
  }
  load_part(shard_.output());
  if (shard_.has_draft_head()) load_part(shard_.draft_head());
}

Streams PipelineStage::run(const Step& step, const TokenId* token_table) {
  Program& program = choose_program_ ? choose_program_(step) : whole_;
  if (experts_) experts_->adapt();
  const std::optional<BatchShape> replayed = shape_to_replay(program, step);
  batch_ = uploader_.upload(step, replayed ? *replayed : BatchShape::of(step));
  batch_.token_table = token_table;
  batch_.is_captured = replayed.has_value();
  if (ngrams_) ngrams_->begin(step, batch_);
  if (!replayed) return run_blocks(program.blocks);

  Program::Captured& captured = program.graphs[*replayed];
  if (!captured.graph)
    captured.graph = device_->capture([&] { captured.result = run_blocks(program.blocks); });
  replay(*captured.graph);
  if (ngrams_) ngrams_->serve_replay();
  const int padding = batch_.sequences - static_cast<int>(step.chunks.size());
  if (experts_) experts_->serve_replay(batch_.rows - padding);
  if (host_mlps_) host_mlps_->serve_replay(batch_.rows - padding);
  return captured.result.value();
}

void PipelineStage::replay(Graph& graph) {
  if (collective_) collective_->meet();
  graph.replay();
  if (collective_) collective_->meet();
}

// Plain decodes are padded to one of a few shapes. Steps with guesses get a graph if their very shape is
// common.
std::optional<BatchShape> PipelineStage::shape_to_replay(Program& program, const Step& step) const {
  if (!device_->is_asynchronous()) return std::nullopt;
  if (uploader_.limits().is_encoder) return captured_texts(BatchShape::of(step), uploader_.limits());
  if (!has_no_prompt(step)) return std::nullopt;
  BatchShape shape = BatchShape::of(step);
  const bool is_plain = shape.folding_sequences == 0;
  if (is_plain)
    shape = BatchShape::of_decodes(std::min(captured_rows(shape.rows), most_sequences_),
                                   shape.decodes_long_contexts);
  if (experts_ && !experts_->can_capture(shape.rows)) return std::nullopt;
  if (host_mlps_ && !host_mlps_->can_capture(shape.rows)) return std::nullopt;
  if (is_plain || program.graphs.contains(shape)) return shape;

  const bool is_even = shape.rows == shape.sequences * shape.most_rows;
  if (!is_even || shape.sequences > kMostSequencesWithGuesses ||
      program.graphs_with_guesses == kMostGraphsWithGuesses ||
      ++program.sightings[shape] < kSightingsBeforeCapture) {
    return std::nullopt;
  }
  ++program.graphs_with_guesses;
  return shape;
}

Streams PipelineStage::run_blocks(std::span<const Block* const> blocks) {
  Streams streams(memory_.streams(), batch_.rows);
  for (const Block* block : blocks) {
    if (block == last_with_state_) streams.wanted = batch_.output_rows;
    if (shard_.has_draft_head() && block == &shard_.output().blocks.front()) streams.add_output(*device_);
    if (!host_mlps_ || !host_mlps_->run(*block, batch_, streams)) block->run(*device_, batch_, streams);
    if (streams.rows.count == 0) break;
  }
  if (!shard_.is_last()) streams.add_output(*device_);
  return streams;
}

Streams PipelineStage::embed(const TokenId* tokens, int count, const TokenId* token_table) {
  Streams streams(memory_.streams(), count);
  run_layer(shard_.input().blocks, *device_, {.rows = count, .tokens = tokens, .token_table = token_table},
            streams);
  return streams;
}

}  // namespace stoker
