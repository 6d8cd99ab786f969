#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "base/error.h"
#include "step/executor.h"
#include "step/mover.h"
#include "step/stage.h"

// A model made of hashes. Its choice depends on every earlier token as read through the page tables, so any
// wrong page, slot or position changes the output. State groups that disagree abort.
namespace stoker::simulation {

constexpr int kVocabSize = 32;

inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ (value + 1)) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

inline uint64_t hash_of(std::span<const TokenId> tokens) {
  uint64_t hash = 0;
  for (const TokenId token : tokens) hash = mix(hash, token);
  return hash;
}

// `history` is the hash of the tokens that penalties see.
inline ScoredToken choose(uint64_t logits, uint64_t history, const SampleRequest& draw) {
  uint64_t hash = mix(mix(logits, draw.params.seed), draw.position);
  if (draw.params.has_penalties()) hash = mix(hash, history);
  auto token = static_cast<TokenId>(hash % kVocabSize);
  while (!draw.mask.empty() && (draw.mask[0] >> token & 1) == 0) token = (token + 1) % kVocabSize;
  return {draw.forced >= 0 ? draw.forced : token, static_cast<float>(logits % 4096)};
}

// A row of embeddings is one number, and acts as a token beyond the vocabulary.
inline TokenId token_of_embedding(float row) { return kVocabSize + static_cast<TokenId>(row); }

inline float hidden_state(uint64_t logits) { return static_cast<float>(logits % 4096); }

// The same model with no pages: the logits after these tokens.
inline uint64_t logits_after(std::span<const TokenId> tokens) {
  uint64_t prefix = 0;
  uint64_t logits = 0;
  for (const TokenId token : tokens) {
    prefix = mix(prefix, token);
    logits = mix(logits, prefix);
  }
  return logits;
}

class SimulatedExecutor final : public Executor {
 public:
  struct Cell {
    TokenId token = 0;    // The first layer's state.
    uint64_t prefix = 0;  // The second's.
    uint64_t logits = 0;
    int exact_layers = 0;
    bool is_nan = false;

    bool operator==(const Cell&) const = default;
  };
  // In a recurrent state, the first cell stands for the layers that no repair writes and the last for the
  // others.
  using Page = std::array<Cell, kPageTokens>;

  SimulatedExecutor(const StepLimits& limits, bool asynchronous)
      : limits_(limits),
        asynchronous_(asynchronous),
        entries_{{std::vector<Page>(limits.pages), std::vector<Page>(limits.states),
                  std::vector<Page>(limits.window_pages)}},
        slots_(limits.sequences),
        logs_(limits.drafting) {}

  const StepLimits& limits() const override { return limits_; }
  bool is_asynchronous() const override { return asynchronous_; }

  // As in a real model, all chunks store a layer's state before any reads it.
  void run_layers(const Step& step) override {
    for (const Chunk& chunk : step.chunks) store_tokens(chunk, step.first_layer);
    outputs_.clear();
    hidden_.clear();
    written_states_.clear();
    int rows = 0;
    logs_before_step_ = logs_;
    for (const Chunk& chunk : step.chunks) {
      add_outputs(chunk, run_chunk(chunk, step.first_layer > 0));
      rows += chunk.rows();
    }
    for (const Chunk& chunk : step.chunks) {
      STOKER_CHECK(chunk.from_state == chunk.to_state || !written_states_.contains(chunk.from_state));
    }
    EXPECT_LE(rows, limits_.tokens);
    EXPECT_LE(std::ssize(outputs_), limits_.samples);
    EXPECT_LE(std::ssize(step.chunks), limits_.sequences);
    if (step.first_layer == 0) step_rows.push_back(rows);
    if (step_time) step_times_.push_back(step_time(step));
  }

  void sample(std::span<const SampleRequest> samples) override {
    STOKER_CHECK(samples.size() == outputs_.size() && result_.tokens.empty());
    result_.hidden = hidden_;
    int histories = 0;
    bool is_accepted = true;
    for (size_t i = 0; i < samples.size(); ++i) {
      // Nothing that follows a wrong guess is remembered.
      is_accepted =
          samples[i].guesses == 0 || (is_accepted && samples[i].guess == result_.tokens.back().token);
      Slot unused;
      Slot& slot = samples[i].slot >= 0 && is_accepted ? slots_[samples[i].slot] : unused;
      if (!samples[i].history.empty()) {
        slot.history = hash_of(samples[i].history);
        ++histories;
      }
      result_.tokens.push_back(choose(outputs_[i].logits, slot.history, samples[i]));
      result_.tokens.back().is_finite = !outputs_[i].is_nan;
      result_.tokens.back().guess = samples[i].guess;
      slot.last = result_.tokens.back().token;
      slot.history = mix(slot.history, slot.last);
    }
    EXPECT_LE(histories, limits_.histories);
  }

  StepResult collect() override {
    if (!step_times_.empty()) {
      now += std::chrono::duration_cast<std::chrono::nanoseconds>(step_times_.front());
      step_times_.pop_front();
    }
    return std::exchange(result_, {});
  }

  Page& entry(EntryKind kind, PageId id) { return entries_[kind].at(id); }

  std::vector<int> step_rows;  // Repairs aside.
  int exact_layers = kAllLayers;
  std::optional<int> nan_position;  // A row that is computed there is NaN, and so is all that follows it.
  std::function<Seconds(const Step&)> step_time;  // Without it, no time passes.
  std::chrono::steady_clock::time_point now;

 private:
  struct Slot {
    TokenId last = 0;
    uint64_t history = 0;
  };

  Cell& cell(EntryKind kind, const Chunk& chunk, int position) {
    const std::span<const PageId> pages = kind == EntryKind::kPage ? chunk.pages : chunk.window_pages;
    STOKER_CHECK(position / kPageTokens < std::ssize(pages));
    return entry(kind, pages[position / kPageTokens])[position % kPageTokens];
  }

  static Cell after(const Cell& before, Cell row) {
    row.prefix = mix(before.prefix, row.token);
    row.logits = mix(before.logits, row.prefix);
    row.is_nan = row.is_nan || before.is_nan;
    return row;
  }

  Cell input_of(const Chunk& chunk, int row) const {
    Cell input{.exact_layers = exact_layers, .is_nan = chunk.start + row == nan_position};
    input.token = chunk.tokens.empty() ? slots_[chunk.slot].last : chunk.tokens[row];
    for (const auto& [first_row, numbers] : chunk.embeddings) {
      STOKER_CHECK(first_row + std::ssize(numbers) <= chunk.rows());
      if (row >= first_row && row - first_row < std::ssize(numbers))
        input.token = token_of_embedding(numbers[row - first_row]);
    }
    return input;
  }

  void store_tokens(const Chunk& chunk, int first_layer) {
    for (int row = 0; row < chunk.rows(); ++row) {
      const int position = chunk.start + row;
      if (first_layer > 0) {
        Cell& stale = cell(EntryKind::kPage, chunk, position);
        STOKER_CHECK(std::exchange(stale.exact_layers, exact_layers) == first_layer &&
                     first_layer < exact_layers);
        continue;
      }
      if (limits_.pages > 0) cell(EntryKind::kPage, chunk, position) = input_of(chunk, row);
      if (limits_.window > 0) cell(EntryKind::kWindowPage, chunk, position) = input_of(chunk, row);
    }
  }

  // Reads all that the chunk sees, and returns the cell before it and then its own. Windows have 2 tokens or
  // more.
  std::vector<Cell> attend(EntryKind kind, const Chunk& chunk, bool is_repair) {
    const int first = kind == EntryKind::kPage ? 0 : std::max(chunk.start - limits_.window + 1, 0);
    Cell last = first > 0 ? cell(kind, chunk, first) : Cell{};
    std::vector<Cell> cells;
    for (int position = first > 0 ? first + 1 : 0; position < chunk.start + chunk.rows(); ++position) {
      if (position == chunk.start) cells.push_back(last);
      Cell& stored = cell(kind, chunk, position);
      last = after(last, stored);
      STOKER_CHECK(stored.exact_layers == exact_layers);
      if (position < chunk.start || is_repair) STOKER_CHECK(stored == last);
      if (position >= chunk.start) cells.push_back(stored = last);
    }
    return cells;
  }

  // Returns the chunk's cells.
  std::vector<Cell> run_chunk(const Chunk& chunk, bool is_repair) {
    STOKER_CHECK(chunk.tentative <= limits_.tentative);
    std::vector<Cell> cells;
    if (limits_.pages > 0) cells = attend(EntryKind::kPage, chunk, is_repair);
    if (limits_.window > 0) {
      const std::vector<Cell> in_window = attend(EntryKind::kWindowPage, chunk, is_repair);
      STOKER_CHECK(cells.empty() || cells == in_window);
      cells = in_window;
    }
    const Cell before = limits_.states > 0 ? fold(chunk, is_repair) : Cell{};
    if (cells.empty()) {
      STOKER_CHECK(limits_.states > 0 || chunk.start == 0);
      cells.push_back(before);
      for (int row = 0; row < chunk.rows(); ++row) cells.push_back(after(cells.back(), input_of(chunk, row)));
    }
    STOKER_CHECK(limits_.states == 0 || cells.front() == before);
    cells.erase(cells.begin());
    if (limits_.states > 0) write_states(chunk, cells, is_repair);
    return cells;
  }

  // The recurrent state just before the chunk's own rows.
  Cell fold(const Chunk& chunk, bool is_repair) {
    STOKER_CHECK((chunk.start == 0) == (chunk.from_state == kNoState));
    if (chunk.start == 0) return {};
    const Page& state = entry(EntryKind::kSnapshot, chunk.from_state);
    STOKER_CHECK(is_repair || state.front().prefix == state.back().prefix);
    Cell last = state.back();
    for (int row = 0; row < chunk.folded; ++row) last = after(last, logs_before_step_.at(chunk.log).at(row));
    return last;
  }

  void write_states(const Chunk& chunk, const std::vector<Cell>& cells, bool is_repair) {
    const int first = chunk.start - chunk.folded;
    int previous = first;
    const auto write = [&](int length, StateId id) {
      STOKER_CHECK(std::exchange(previous, length) < length && written_states_.insert(id).second);
      Page& state = entry(EntryKind::kSnapshot, id);
      state.back() = length > chunk.start ? cells.at(length - 1 - chunk.start)
                                          : logs_before_step_.at(chunk.log).at(length - 1 - first);
      if (!is_repair) state.front() = state.back();
    };
    for (const auto [length, id] : chunk.snapshots) {
      STOKER_CHECK(length % kPageTokens == 0);
      if (id != kNoState) write(length, id);
    }
    const int end = chunk.start + (chunk.tentative > 0 ? 0 : chunk.rows());
    if (end > first) write(end, chunk.to_state);
    if (chunk.tentative > 0) logs_.at(chunk.log) = cells;
  }

  void add_outputs(const Chunk& chunk, std::span<const Cell> cells) {
    cells = cells.last(chunk.samples);
    if (chunk.want == Want::kTokens) {
      outputs_.insert(outputs_.end(), cells.begin(), cells.end());
      return;
    }
    std::vector<float>& rows = hidden_.emplace_back();
    for (const Cell& row : cells) {
      rows.push_back(row.is_nan ? std::numeric_limits<float>::quiet_NaN() : hidden_state(row.logits));
    }
    if (chunk.want == Want::kPooled)
      rows = {std::reduce(rows.begin(), rows.end()) / static_cast<float>(rows.size())};
  }

  StepLimits limits_;
  bool asynchronous_;
  PerKind<std::vector<Page>> entries_;
  std::vector<Slot> slots_;
  std::vector<std::vector<Cell>> logs_;  // Each has the rows of a tentative chunk.
  std::vector<std::vector<Cell>> logs_before_step_;
  std::vector<Cell> outputs_;  // These three are of the step last run.
  std::vector<std::vector<float>> hidden_;
  std::set<StateId> written_states_;
  StepResult result_;
  std::deque<Seconds> step_times_;  // Of the steps in flight.
};

}  // namespace stoker::simulation
