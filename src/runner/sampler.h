#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/arena.h"
#include "device/device.h"
#include "runner/token_places.h"
#include "step/step.h"

namespace stoker {

// Takes sample requests to the device and their tokens back, and keeps what each slot remembers. Each `queue`
// must be collected before the next.
class Sampler {
 public:
  static size_t device_bytes(const StepLimits& limits);
  static size_t staging_bytes(const StepLimits& limits);

  Sampler(Device& device, const StepLimits& limits, Collective* collective = nullptr);

  TokenId* token_table() const { return memory_.token_table; }  // As TokenPlaces lays it out.
  View<TokenUse> uses() const { return memory_.uses; }

  // Rows of `logits` beyond the requests are padding. `last_rows` is as in SampleArgs.
  void queue(PartialSums logits, std::span<const SampleRequest> samples, RowMove* last_rows);

  // Gives all ranks, if there are several, the token table of the first. They draw from the same logits, but
  // cards of different kinds might round a draw differently, and must never go on from different tokens.
  void share_tokens() const;

  // Ends the step. `collect` waits for all that the device has been given up to here.
  void queue_download();
  StepResult collect();

 private:
  struct InputSizes {
    size_t rows = 0;
    size_t biases = 0;
    size_t mask_words = 0;
  };

  struct Input {
    Input(Arena& arena, const InputSizes& sizes);

    SampleRow* rows;
    LogitBias* biases;
    uint32_t* masks;
  };

  // On the device, and again in staging memory.
  struct Memory {
    Memory(Arena& arena, const StepLimits& limits, int use_rows);

    std::byte* input;
    SampledToken* output;
    View<TokenUse> uses;  // A row for each slot; in staging memory, for each history of a step.
    TokenId* token_table;
  };

  void upload_histories(std::span<const SampleRequest> samples);
  SampleArgs upload_requests(PartialSums logits, std::span<const SampleRequest> samples);

  Device& device_;
  Collective* collective_;
  int vocab_size_;
  TokenPlaces places_;
  Buffer device_buffer_;
  Buffer staging_buffer_;
  Memory memory_;
  Memory staging_;
  std::unique_ptr<Fence> fence_;
  std::vector<int> top_counts_;  // For each queued request.
};

}  // namespace stoker
