#include "runner/ngram_gatherer.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <latch>
#include <utility>

#include "formats/half.h"
#include "runner/chunk_order.h"

namespace stoker {
namespace {

constexpr int kLookupThreads = 8;
constexpr int kLeastRowsPerThread = 2;  // Waking a thread takes about as long as reading these.

constexpr std::chrono::microseconds kSlowToken{200};  // A few reads from an SSD.
constexpr int kWarySteps = 128;

size_t activation_row_bytes(const NgramTable& table, const DeviceSizes& device) {
  return stored_bytes(device.activation_type(), table.width());
}

int most_captured_rows(const StepLimits& limits) {
  return std::min(limits.tokens, limits.sequences * (limits.tentative + 1));
}

}  // namespace

NgramGatherer::Staging::Staging(Arena& arena, size_t row_bytes, const StepLimits& limits)
    : token_table(arena.take<TokenId>(TokenPlaces(limits).size())),
      for_graphs(arena.take<std::byte>(most_captured_rows(limits) * row_bytes)),
      for_uploads{arena.take<std::byte>(limits.tokens * row_bytes),
                  arena.take<std::byte>(limits.tokens * row_bytes)} {}

size_t NgramGatherer::staging_bytes(const NgramTable& table, const DeviceSizes& device,
                                    const StepLimits& limits) {
  return arena_bytes<Staging>(activation_row_bytes(table, device), limits);
}

NgramGatherer::NgramGatherer(const NgramTable& table, Device& device, const StepLimits& limits)
    : table_(table),
      reader_(table),
      device_(device),
      places_(limits),
      row_bytes_(activation_row_bytes(table, device)),
      mailbox_(device.is_asynchronous() ? device.make_mailbox() : nullptr),
      staging_memory_(mailbox_ ? device.allocate_staging(staging_bytes(table, device, limits)) : nullptr),
      staging_(lay_out<Staging>(staging_memory_.get(), row_bytes_, limits)),
      workers_(kLookupThreads - 1) {
  if (mailbox_) std::memset(staging_.for_graphs, 0, most_captured_rows(limits) * row_bytes_);  // For padding.
}

void NgramGatherer::begin(const Step& step, const Batch& batch) {
  tokens_.clear();
  prompt_rows_.clear();
  decode_rows_.clear();
  place_chunks(step, [&](const Chunk& chunk, int /*sequence*/, int first_row) {
    const size_t history = std::min<size_t>(table_.shape().tokens - 1, chunk.earlier_tokens.size());
    tokens_.push_back(table_.shape().end_token);
    std::ranges::copy(chunk.earlier_tokens.last(history), std::back_inserter(tokens_));
    std::vector<Row>& rows = chunk.rows() == chunk.tentative + 1 ? decode_rows_ : prompt_rows_;
    for (int row = 0; row < chunk.rows(); ++row) {
      rows.push_back({first_row + row, static_cast<int>(tokens_.size())});
      tokens_.push_back(token_at(chunk, row, places_));
    }
  });
  if (decode_rows_.empty()) return;
  const size_t table_bytes = places_.size() * sizeof(TokenId);
  if (!batch.token_table) {
    std::vector<TokenId> table(places_.size());
    source_.device->download(table.data(), source_.table, table_bytes);
    resolve_tokens(table.data());
  }
  if (!mailbox_) return resolve_tokens(batch.token_table);
  mailbox_->send(
      {Copy{staging_.token_table, batch.token_table, batch.token_table ? table_bytes : 0}, Copy{}});
}

void NgramGatherer::fetch(const Batch& batch, Activations to) {
  const size_t bytes = to.rows * row_bytes_;
  if (batch.is_captured) return mailbox_->fetch({to.data, staging_.for_graphs, bytes});

  std::swap(staging_.for_uploads[0], staging_.for_uploads[1]);
  std::byte* out = mailbox_ ? staging_.for_uploads[0] : static_cast<std::byte*>(to.data);
  read_all(prompt_rows_, /*may_be_on_disk=*/false, out);
  if (mailbox_ && !decode_rows_.empty()) {
    mailbox_->receive();
    resolve_tokens(staging_.token_table);
    mailbox_->reply();
  }
  read_decode_rows(out);
  if (mailbox_) device_.upload(to.data, out, bytes);
}

void NgramGatherer::serve_replay() {
  mailbox_->receive();
  resolve_tokens(staging_.token_table);
  read_decode_rows(staging_.for_graphs);
  mailbox_->reply();
}

void NgramGatherer::resolve_tokens(const TokenId* token_table) {
  for (const Row& row : decode_rows_)
    tokens_[row.position] = resolve_token(tokens_[row.position], token_table);
}

// Asking for rows ahead costs a system call for each. That pays only while some are on the disk, which shows
// in the time.
void NgramGatherer::read_decode_rows(std::byte* out) {
  if (decode_rows_.empty()) return;
  const bool may_be_on_disk = wary_steps_ > 0;
  const auto start = std::chrono::steady_clock::now();
  read_all(decode_rows_, may_be_on_disk, out);
  const size_t turns = kLeastRowsPerThread + decode_rows_.size() / kLookupThreads;
  if (may_be_on_disk) {
    --wary_steps_;
  } else if (std::chrono::steady_clock::now() - start > turns * kSlowToken) {
    wary_steps_ = kWarySteps;
  }
}

void NgramGatherer::read_all(std::span<const Row> rows, bool may_be_on_disk, std::byte* out) {
  const int tasks = std::clamp(static_cast<int>(rows.size()) / kLeastRowsPerThread, 1, kLookupThreads);
  const auto read_share = [&](size_t task) {
    const size_t first = rows.size() * task / tasks;
    read_some(rows.subspan(first, rows.size() * (task + 1) / tasks - first), may_be_on_disk, out);
  };
  // A worker may still be inside `count_down` when this returns.
  const auto unfinished = std::make_shared<std::latch>(tasks - 1);
  for (int task = 1; task < tasks; ++task) {
    workers_.run([&read_share, unfinished, task] {
      read_share(task);
      unfinished->count_down();
    });
  }
  read_share(0);
  unfinished->wait();
}

void NgramGatherer::read_some(std::span<const Row> rows, bool may_be_on_disk, std::byte* out) const {
  if (may_be_on_disk) {
    for (const Row& row : rows) reader_.request(tokens_, {row.position, 1});
  }
  std::vector<float> numbers(table_.width());
  for (const auto [in_batch, position] : rows) {
    reader_.read(tokens_, position, numbers);
    std::byte* row = out + in_batch * row_bytes_;
    if (device_.activation_type() == DType::kF32) {
      std::memcpy(row, numbers.data(), row_bytes_);
    } else {
      std::ranges::transform(numbers, reinterpret_cast<uint16_t*>(row), float_to_bf16);
    }
  }
}

}  // namespace stoker
