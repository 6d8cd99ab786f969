#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace stoker {

// The sizes that a user gave, named as their flags are. A plan never changes one.
struct PlanOptions {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  std::optional<uint64_t> kv_cache_memory_bytes;
};

struct Plan {
  int max_model_len = 0;  // Prompt and output together. One such sequence always fits in the pool.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int max_prefill_beside_decodes = 0;  // Prompt tokens in a step that others wait on for their next token.
  int kv_pages = 0;
  uint64_t kv_bytes = 0;
  uint64_t weight_bytes = 0;
  uint64_t working_bytes = 0;
  std::vector<std::string> notes;  // What was chosen and why, one log line each.
};

// What a model needs on a device.
struct Footprint {
  int context_length = 0;
  uint64_t weight_bytes = 0;
  uint64_t page_bytes = 0;  // Over all layers.
  // All other buffers. Reads only the plan's limits on sequences and steps.
  std::function<uint64_t(const Plan&)> working_bytes;
};

struct DeviceMemory {
  bool is_gpu = false;
  uint64_t bytes = 0;  // What is free on a GPU; all the RAM that this process may use otherwise.
};

// A pure function. Throws Error, with the numbers, if the model or a given size does not fit.
Plan make_plan(const Footprint& model, const DeviceMemory& memory, const PlanOptions& options);

}  // namespace stoker
