#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>

#include "base/arena.h"
#include "blocks/draft_input.h"
#include "runner/pipeline_stage.h"
#include "runner/sampler.h"

namespace stoker {

// Runs a model's draft head (multi-token prediction, MTP): one more layer, which takes a token's hidden state
// and the token after it, and predicts the token after that. Its own output then serves as the next hidden
// state. It only queues work, and its guesses reach the model's layers through the token table.
class DraftHead {
 public:
  // Leaves the embeddings of a list of tokens in the stage's residual. The list is in that stage's memory.
  // Null stands for the next tokens of the step's own batch.
  using Embed = std::function<void(const TokenId* tokens, int count)>;

  static size_t device_bytes(const StepLimits& limits);
  static size_t staging_bytes(const StepLimits& limits);

  // For the model's last stage.
  DraftHead(PipelineStage& stage, const Sampler& sampler, const StepLimits& limits, Embed embed);

  // Before a step's layers: makes the guesses that it asks for. Returns the logits of the last of them.
  PartialSums guess(const Step& step);

  // After its layers and its sampling, which writes `last_rows`. Keeps the hidden state that each slot's next
  // guess starts from, and stores the head's keys and values for all rows. That much is due in every step.
  RowMove* last_rows() const { return memory_.last_rows; }
  void follow(const Streams& result, bool has_sampled);

 private:
  struct InputSizes {
    size_t sequences = 0;
    size_t guesses = 0;
    size_t pages = 0;
  };

  // The passes follow each other in the arrays that have an entry for each guess.
  struct Input {
    Input(Arena& arena, const InputSizes& sizes);

    RowMove* first_hidden;
    TokenId* tokens;
    TokenPlace* places;
    SequenceRows* sequences;
    SampleRow* samples;
    PageId* page_table;
  };

  struct Memory {
    Memory(Arena& arena, const StepLimits& limits);

    View<float>
        hidden;  // For each slot, that of the token before its last. Several streams follow each other.
    View<float> gathered;
    RowMove* last_rows;
    SampledToken* sampled;
    std::byte* input;
  };

  Input upload(std::span<const Chunk* const> chunks);
  View<float> hidden_of(int stream) const;
  PartialSums gather_hidden(const RowMove* moves, int count);
  void keep_hidden(const Streams& result, const Batch& batch);
  Streams run_layer_on(const Batch& batch, PartialSums hidden, IndexRange wanted);

  PipelineStage& stage_;
  Device& device_;
  const Sampler& sampler_;
  TokenPlaces places_;
  Embed embed_;
  const StreamsDraftInput* of_streams_;  // Null unless the hidden state is several residual streams.
  Buffer device_buffer_;
  Memory memory_;
  std::array<Buffer, 2> staging_;
};

}  // namespace stoker
