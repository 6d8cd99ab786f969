#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/arena.h"
#include "base/worker_pool.h"
#include "blocks/batch.h"
#include "blocks/ngram_table.h"
#include "device/device.h"
#include "runner/token_places.h"
#include "step/step.h"

namespace stoker {

// Brings each step's rows of an n-gram table to a device. They depend on the step's tokens, some of which
// only the device knows. So the device mails its token table as the step starts, and the host reads the rows
// while the layers before the table's run.
class NgramGatherer {
 public:
  static size_t staging_bytes(const NgramTable& table, const DeviceSizes& device, const StepLimits& limits);

  // Throws Error.
  NgramGatherer(const NgramTable& table, Device& device, const StepLimits& limits);

  // Where the token table lies, for batches that come without one: those of any stage but the first.
  void set_token_source(Device& device, const TokenId* token_table) { source_ = {&device, token_table}; }

  // Before the step's first operation is queued, outside any graph.
  void begin(const Step& step, const Batch& batch);

  // As NgramRows::fetch.
  void fetch(const Batch& batch, Activations to);

  // After a graph has been queued, which then waits for this.
  void serve_replay();

 private:
  struct Staging {
    Staging(Arena& arena, size_t row_bytes, const StepLimits& limits);

    TokenId* token_table;
    std::byte* for_graphs;
    std::array<std::byte*, 2> for_uploads;  // The step before may still need its own.
  };

  struct TokenSource {
    Device* device;
    const TokenId* table;
  };

  struct Row {
    int in_batch;
    int position;  // In `tokens_`.
  };

  void resolve_tokens(const TokenId* token_table);
  void read_decode_rows(std::byte* out);
  void read_all(std::span<const Row> rows, bool may_be_on_disk, std::byte* out);
  void read_some(std::span<const Row> rows, bool may_be_on_disk, std::byte* out) const;

  const NgramTable& table_;
  NgramTable::Reader reader_;
  Device& device_;
  TokenPlaces places_;
  TokenSource source_{};
  size_t row_bytes_;
  std::unique_ptr<Mailbox> mailbox_;  // Null if the device is the host.
  Buffer staging_memory_;
  Staging staging_;

  // Of the current step. Each chunk's tokens follow those that its n-grams start with.
  std::vector<TokenId> tokens_;
  std::vector<Row> prompt_rows_;  // Their rows have been prefetched.
  std::vector<Row> decode_rows_;  // Their tokens may be references.

  int wary_steps_ = 0;  // For so many more, decoded tokens' rows are taken to be on the disk.
  WorkerPool workers_;
};

}  // namespace stoker
