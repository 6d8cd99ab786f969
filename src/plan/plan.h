#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/kv_type.h"
#include "plan/report.h"
#include "plan/vision_options.h"
#include "runner/shard.h"
#include "step/mover.h"
#include "step/speculation.h"

namespace stoker {

// How the weights that stay in RAM get there.
enum class LoadMode {
  kMmap,   // They stay pages of the file, which the kernel may drop.
  kRead,   // They are copied, dense ones into the layout that multiplies fastest.
  kMlock,  // The same, and the copies cannot be swapped out.
};

// How several cards share a model.
enum class SplitMode {
  kLayer,   // Each has some of the layers, and they take turns.
  kTensor,  // Each has a part of every layer, and they work at once.
};

// The settings that a user gave, named as their flags are. A plan never changes one.
struct PlanOptions {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  std::optional<int> state_snapshots;             // Recurrent states beyond one for each sequence.
  std::optional<uint64_t> kv_cache_memory_bytes;  // Over all devices.
  std::vector<uint64_t>
      gpu_memory;               // All that the process may hold on a card: one size for all, or one each.
  std::optional<uint64_t> ram;  // In place of the machine's.
  bool load_guard = true;
  KvType kv_type = KvType::kHalf;
  std::optional<uint64_t> cache_ram_bytes;  // 0 for none.
  uint64_t cache_disk_bytes = 0;
  std::optional<int> n_gpu_layers;  // The last ones.
  std::optional<int> n_cpu_moe;     // The first layers' experts stay in RAM, and no others.
  bool cpu_moe = false;             // All layers' do.
  std::optional<LoadMode> load_mode;
  std::optional<SplitMode> split_mode;  // A model that cannot be split as asked draws a warning.
  bool progressive = false;
  bool deterministic = false;
  SpeculationOptions speculation;
  bool is_one_of_several = false;  // Other models get the same options.
  VisionOptions vision;

  // What a progressive start sets for itself. Its repairs need every page of a sequence, in one pool.
  bool keeps_all_pages = false;
  uint64_t extra_working_bytes = 0;  // On the only device.

  bool places_experts() const { return n_cpu_moe || cpu_moe; }
};

// Where a model runs: its first layers on the CPU, and the rest on one card after the other, or on all at
// once.
struct Placement {
  int cpu_layers = 0;
  std::vector<int> gpu_layers;   // For each card. One that has none goes unused.
  std::vector<int> ram_experts;  // For each layer, how many of its experts lie in RAM: the lowest ids.
  bool swaps_experts = false;
  std::vector<bool> ram_mlps;  // As in Shard, and so is the next.
  double cpu_to_bus = 1;
  std::vector<double>
      tensor_shares;  // For each card, with tensor parallelism. Every card then has all layers.

  bool splits_tensors() const { return !tensor_shares.empty(); }
  bool has_ram_experts() const;
  int ram_mlp_count() const;
  bool has_ram_weights() const { return cpu_layers > 0 || has_ram_experts() || ram_mlp_count() > 0; }

  Shard cpu_shard() const { return {.layers = {0, cpu_layers}}; }
  Shard gpu_shard(size_t card) const;
};

struct Plan {
  int max_model_len = 0;  // Prompt and output together. One such sequence always fits in the pool.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_prefill_beside_decodes = 0;  // Prompt tokens in a step that others wait on for their next token.
  Placement placement;
  LoadMode load_mode = LoadMode::kRead;
  bool is_deterministic = false;
  Speculation speculation;
  std::optional<VisionOptions> vision;  // Set if the vision encoder is loaded.
  int kv_pages = 0;                     // For the layers of full attention.
  int window = 0;            // Positions that a layer with a sliding window sees, if there are such layers.
  int window_pages = 0;      // For those layers.
  int states = 0;            // Recurrent ones: a state for each running sequence, and snapshots.
  uint64_t state_bytes = 0;  // Of one, over all devices.
  uint64_t kv_bytes = 0;     // Of both pools of pages. This and the next four are sums over all devices.
  uint64_t page_bytes = 0;
  uint64_t window_page_bytes = 0;
  uint64_t weight_bytes = 0;
  uint64_t working_bytes = 0;
  uint64_t ram_weight_bytes = 0;
  bool pins_weights = false;  // Those in RAM that prompts stream to a card.
  // The pages of the file that must then stay in RAM: the pinned ones, and those of experts that trade places
  // with pinned ones.
  uint64_t held_file_bytes = 0;
  uint64_t cache_ram_bytes = 0;  // Whole pages and snapshots of the prefix cache, in the host's memory.
  PerKind<int> cache_ram_entries{};
  bool cache_ram_is_buffer = false;  // Nobody asked for it: pages only pass through, to and from the disk.
  MemoryReport report;  // What was chosen and why. Nothing may be loaded if its verdict is a refusal.

  PerKind<uint64_t> entry_bytes() const { return {{page_bytes, state_bytes, window_page_bytes}}; }

  // Experts that trade places need the file, as any of them may be the next to leave its card.
  bool maps_experts() const { return load_mode == LoadMode::kMmap || placement.swaps_experts; }
};

// What a model needs of one memory: a card's, or RAM.
struct Needs {
  uint64_t weight_bytes = 0;
  uint64_t mapped_bytes = 0;       // Of the weights, those that stay pages of the file.
  uint64_t page_bytes = 0;         // Over the layers of full attention that run there.
  uint64_t window_page_bytes = 0;  // Over those with a sliding window.
  uint64_t state_pool_bytes = 0;   // Of all the plan's recurrent states, over the layers that run there.
  uint64_t working_bytes = 0;
  uint64_t runtime_bytes = 0;   // The driver's context and graphs; in RAM, the program and its staging.
  uint64_t decode_bytes = 0;    // The weights that one token reads.
  uint64_t streamed_bytes = 0;  // Pages of the file that prompts read, beside the copies among the weights.

  uint64_t bytes_beside_kv() const { return weight_bytes + state_pool_bytes + working_bytes + runtime_bytes; }
};

struct ModelNeeds {
  std::vector<Needs> gpus;
  Needs ram;
  uint64_t loading_bytes = 0;  // The most of the model's file that is mapped just to be copied.
};

struct LayerExperts {
  int count = 0;  // 0 for a dense layer.
  uint64_t stored_bytes_each = 0;
};

// What a plan knows of a model.
struct Footprint {
  int context_length = 0;
  uint64_t page_bytes = 0;         // Over all layers of full attention.
  uint64_t window_page_bytes = 0;  // Over all layers with a sliding window.
  int window = 0;                  // The largest of their windows.
  uint64_t state_bytes = 0;        // Of one recurrent state, over all layers.
  std::vector<LayerExperts> layers;
  int64_t weights_per_token = 0;  // Roughly how many one token is multiplied by, in layers with experts.
  // Reads only the plan's placement, its load mode, its states, and its limits on sequences and steps.
  std::function<ModelNeeds(const Plan&)> needs;
  std::vector<uint64_t> mlp_bytes;    // For each layer, of an MLP that can stay in RAM. May be empty.
  double cpu_to_bus = 1;              // As in Shard.
  std::vector<double> tensor_shares;  // If the sizes are those of tensor parallelism.
};

struct Machine {
  struct Card {
    std::string name = "GPU";
    uint64_t free_bytes = 0;  // Before this process takes any.
    bool is_unified = false;
    std::optional<double> bytes_per_second;  // As in Gpu, and so is the next.
    std::optional<double> link_bytes_per_second;
  };

  uint64_t ram_bytes = 0;
  std::vector<Card> gpus;  // Those that the model may use, in the order of its layers.
};

// A pure function. What does not fit is a refusal in the plan's report. Throws Error for settings that no
// machine could serve.
Plan make_plan(const Footprint& model, const Machine& machine, const PlanOptions& options);

}  // namespace stoker
