#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/cpu/cpu.h"
#include "device/device.h"
#include "runner/batch_uploader.h"
#include "runner/declared_shard.h"
#include "runner/experts.h"
#include "runner/host_mlps.h"
#include "runner/ngram_gatherer.h"
#include "runner/shard_memory.h"
#include "runner/shard_weights.h"
#include "runner/start_options.h"

namespace stoker {

// That a stage on a card may capture. Each takes memory there.
int most_graphs(const StepLimits& limits);

struct RunnerOptions {
  KvType kv_type = KvType::kHalf;
  int host_threads = 0;  // For weights that stay in RAM; 0 for all that are usable.
  StartOptions start;
  CpuLayout host_layout = CpuLayout::kPacked;  // Of the MLPs among them.
};

// Blocks to run in this order, with the graphs that have been captured of them.
struct Program {
  struct Captured {
    std::unique_ptr<Graph> graph;
    std::optional<Streams> result;
  };

  void append(const Layer& layer) {
    for (const Block& block : layer) blocks.push_back(&block);
  }

  std::vector<const Block*> blocks;
  std::map<BatchShape, Captured> graphs;
  std::map<BatchShape, int> sightings;  // Of steps with guesses, until their shape has a graph.
  int graphs_with_guesses = 0;
};

// One device with its shard of the model loaded. A step without prompts, and a small one of an encoder,
// replays a graph where it can.
class PipelineStage {
 public:
  using ProgramChooser = std::function<Program&(const Step&)>;

  // What the constructor allocates on the device, other than weights and pools of state.
  static size_t working_bytes(const DeclaredShard& shard, const DeviceSizes& device,
                              const StepLimits& limits);

  // Loads all weights but those of the options' late layers. The spec's checkpoint must outlive this.
  PipelineStage(const ModelSpec& spec, std::unique_ptr<Device> device, const Shard& shard,
                const StepLimits& limits, const RunnerOptions& options,
                std::unique_ptr<Collective> collective = nullptr);

  Device& device() const { return *device_; }
  Collective* collective() const { return collective_.get(); }  // Null unless this is one rank of several.
  const DeclaredShard& shard() const { return shard_; }
  const ShardMemory& memory() const { return memory_; }
  NgramGatherer* ngrams() const { return ngrams_.get(); }  // Null unless a layer here has an n-gram table.

  // Whether `run` only queues work.
  bool is_asynchronous() const {
    return device_->is_asynchronous() && !host_mlps_ && !(experts_ && experts_->some_are_absent());
  }

  // The model's first shard starts from the step's tokens, and the others from what is in their residual
  // streams. The last leaves logits in the result's `output` and hidden states in its `input`. `token_table`
  // must be the same each time.
  Streams run(const Step& step, const TokenId* token_table);

  const Batch& batch() const { return batch_; }  // Of the step last run.

  // In the model's first shard: runs only the blocks that come before the layers.
  Streams embed(const TokenId* tokens, int count, const TokenId* token_table);

  // As ShardWeights::load, for a late layer.
  void load_layer(int index, Device& loader) { weights_.load(shard_.layer(index), loader); }

  // Steps run all blocks of the shard, unless a chooser is set. Only with no step in flight.
  Program& whole_program() { return whole_; }
  void set_program_chooser(ProgramChooser choose) { choose_program_ = std::move(choose); }

 private:
  void load(const StartOptions& start);
  std::optional<BatchShape> shape_to_replay(Program& program, const Step& step) const;
  void replay(Graph& graph);
  Streams run_blocks(std::span<const Block* const> blocks);

  std::unique_ptr<Device> device_;  // First, so that it outlives its memory.
  std::unique_ptr<Collective> collective_;
  int most_sequences_;
  DeclaredShard shard_;
  ShardMemory memory_;
  std::unique_ptr<Experts> experts_;     // Null for a dense model.
  std::unique_ptr<HostMlps> host_mlps_;  // Null unless MLPs stay in RAM.
  ShardWeights weights_;
  BatchUploader uploader_;
  std::unique_ptr<NgramGatherer> ngrams_;
  const Block* last_with_state_;  // Null unless rows that the step does not return may be dropped after it.
  Batch batch_{};
  Program whole_;
  ProgramChooser choose_program_;
};

}  // namespace stoker
