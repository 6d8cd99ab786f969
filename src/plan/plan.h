#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/kv_type.h"
#include "plan/report.h"

namespace stoker {

// The sizes that a user gave, named as their flags are. A plan never changes one.
struct PlanOptions {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  std::optional<uint64_t> kv_cache_memory_bytes;
  std::optional<uint64_t> gpu_memory;  // All that the process may hold on the card.
  std::optional<uint64_t> ram;         // In place of the machine's.
  bool load_guard = true;
  KvType kv_type = KvType::kHalf;
  std::optional<uint64_t> cache_ram_bytes;  // 0 for none.
  uint64_t cache_disk_bytes = 0;
  bool progressive = false;
  uint64_t extra_working_bytes = 0;  // What a progressive start adds to the only device.
};

struct Plan {
  int max_model_len = 0;  // Prompt and output together. One such sequence always fits in the pool.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_prefill_beside_decodes = 0;  // Prompt tokens in a step that others wait on for their next token.
  int kv_pages = 0;
  uint64_t kv_bytes = 0;
  uint64_t page_bytes = 0;
  uint64_t cache_ram_bytes = 0;      // Whole pages of the prefix cache, in the host's memory.
  bool cache_ram_is_buffer = false;  // Nobody asked for it: pages only pass through, to and from the disk.
  uint64_t weight_bytes = 0;
  uint64_t working_bytes = 0;
  MemoryReport report;  // What was chosen and why. Nothing may be loaded if its verdict is a refusal.
};

// What a model needs on a device.
struct Footprint {
  int context_length = 0;
  uint64_t weight_bytes = 0;
  uint64_t page_bytes = 0;  // Over all layers.
  // All other buffers. Reads only the plan's limits on sequences and steps.
  std::function<uint64_t(const Plan&)> working_bytes;
  // In RAM, whichever the device: the program, the vocabulary and staging memory. Reads the same limits.
  std::function<uint64_t(const Plan&)> host_bytes;
  uint64_t loading_bytes = 0;      // The most of the model's file that is mapped at one time.
  uint64_t gpu_runtime_bytes = 0;  // The driver's context, kernels and recordings.
};

struct Machine {
  uint64_t ram_bytes = 0;
  struct Card {
    std::string name = "GPU";
    uint64_t free_bytes = 0;  // Before this process takes any.
    bool is_unified = false;
  };
  std::optional<Card> gpu;  // Where the model runs; nothing for the CPU.
};

// A pure function. What does not fit is a refusal in the plan's report. Throws Error for sizes that no
// machine could serve.
Plan make_plan(const Footprint& model, const Machine& machine, const PlanOptions& options);

}  // namespace stoker
