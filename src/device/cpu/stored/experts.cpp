#include "device/cpu/stored/experts.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/arena.h"
#include "base/error.h"
#include "device/cpu/stored/product.h"
#include "device/host_memory.h"
#include "formats/assembly.h"

namespace stoker::cpu {
namespace {

// More tokens would need more memory, and with this many the arithmetic already outlasts reading the weights.
constexpr int kTokensPerExpertPass = 512;
// Tasks shrink until each thread has this many, so that all finish at about the same time.
constexpr int kLeastExpertTasksPerThread = 6;
constexpr int kPairsPerProduct = 16;

// A token and one of its experts.
struct Pair {
  int token;
  float weight;
};

// The pairs of one expert.
struct alignas(kCacheLine) PairGroup {
  ExpertWeights weights;
  int expert;
  int first_pair;
  int end_pair;
  alignas(kCacheLine) int unfinished_rows;  // Of gate and up. All threads write it.
};

struct ExpertScratch {
  ExpertScratch(Arena& arena, int most_tokens, const ExpertLimits& limits) {
    const size_t tokens = limits.count > 0 ? std::min(most_tokens, kTokensPerExpertPass) : 0;
    sums = arena.take<float>(static_cast<size_t>(most_tokens) * limits.width);
    next_pairs = arena.take<int>(limits.count);
    groups = arena.take<PairGroup>(limits.count);
    pairs = arena.take<Pair>(tokens * limits.used);
    gate_inputs = arena.take<std::byte>(tokens * converted_bytes(limits.width));
    up_inputs = arena.take<std::byte>(tokens * converted_bytes(limits.width));
    hidden = arena.take<std::byte>(tokens * limits.used * converted_bytes(limits.hidden));
  }

  float* sums;
  int* next_pairs;  // By expert, while sorting.
  PairGroup* groups;
  Pair* pairs;
  std::byte* gate_inputs;  // By token.
  std::byte* up_inputs;    // Unless gate and up have one type.
  std::byte* hidden;       // By pair: floats, until they are converted in place.
};

// One of the three matrices of every expert in a layer.
struct Projection {
  using Role = StoredTensor StoredExpert::*;

  Projection(const Kernels& kernels, const StoredExpert& any, Role own_role)
      : role(own_role),
        inputs(static_cast<int>((any.*role).columns())),
        type(assembled_type(any.*role, {0, inputs})),
        format(kernels.stored_format(type)),
        row_bytes(stored_bytes(type, inputs)) {}

  const std::byte* row(const std::byte* matrix, int index) const { return matrix + index * row_bytes; }

  void multiply(const ExpertWeights& expert, int first_row, const StoredProduct& product) const {
    multiply_stored(format, expert.stored->*role, first_row, 0, product);
  }

  Role role;
  int inputs;
  DType type;
  StoredFormat format;
  size_t row_bytes;
};

void add_biases(float* sums, int count, const float* biases, int first) {
  for (int i = 0; biases && i < count; ++i) sums[i] += biases[first + i];
}

}  // namespace

class ExpertMixer::Pass {
 public:
  Pass(const MixExpertsArgs& args, const StoredExpert& any, const ExpertScratch& scratch,
       const Kernels& kernels, ThreadPool& pool)
      : args_(args),
        scratch_(scratch),
        kernels_(kernels),
        pool_(pool),
        gate_(kernels, any, &StoredExpert::gate),
        up_(kernels, any, &StoredExpert::up),
        down_(kernels, any, &StoredExpert::down) {
    if (up_.type == gate_.type) scratch_.up_inputs = scratch_.gate_inputs;
  }

  void run() {
    const int width = args_.shape.width;
    const int hidden = args_.shape.hidden;
    sort_pairs();
    if (group_count_ == 0) {
      std::fill_n(scratch_.sums, args_.input.rows * width, 0.0F);
      return;
    }
    // A few tokens are converted sooner than other threads would learn of them.
    pool_.for_each(args_.input.rows, divide_up(4 * kNumbersPerClaim, width),
                   [&](int token, int /*thread*/) { convert_input(token); });

    const int hidden_rows = rows_per_task(group_count_ * hidden);
    const int tasks_per_group = divide_up(hidden, hidden_rows);
    pool_.for_each(group_count_ * tasks_per_group, 1, [&](int task, int /*thread*/) {
      const int first = task % tasks_per_group * hidden_rows;
      compute_hidden(task / tasks_per_group, first, std::min(hidden_rows, hidden - first));
    });
    pool_.for_each(divide_up(width, kStoredTaskRows), 1, [&](int task, int /*thread*/) {
      const int first = task * kStoredTaskRows;
      compute_outputs(first, std::min(kStoredTaskRows, width - first));
    });
  }

 private:
  int rows_per_task(int rows) const {
    const bool is_plenty = rows >= kStoredTaskRows * kLeastExpertTasksPerThread * pool_.threads();
    return is_plenty ? kStoredTaskRows : kStoredTaskRows / 2;
  }

  // A counting sort by expert, which drops the absent ones.
  void sort_pairs() {
    const int used = args_.choices.columns;
    const std::span choices(args_.choices.data, static_cast<size_t>(args_.choices.rows) * used);
    int* next_pairs = scratch_.next_pairs;
    std::fill_n(next_pairs, args_.expert_count, 0);
    for (const ExpertChoice& choice : choices) ++next_pairs[choice.expert];
    for (int expert = 0, first = 0; expert < args_.expert_count; ++expert) {
      const int count = std::exchange(next_pairs[expert], first);
      if (count == 0 || args_.experts[expert].gate == nullptr) continue;
      scratch_.groups[group_count_++] = {args_.experts[expert], expert, first, first + count,
                                         args_.shape.hidden};
      first += count;
    }
    for (int i = 0; const ExpertChoice& choice : choices) {
      const Pair pair = {i++ / used, choice.weight};
      if (args_.experts[choice.expert].gate != nullptr) scratch_.pairs[next_pairs[choice.expert]++] = pair;
    }
  }

  std::byte* input_of(std::byte* inputs, int token) const {
    return inputs + token * converted_bytes(gate_.inputs);
  }
  std::byte* hidden_of(int pair) const { return scratch_.hidden + pair * converted_bytes(down_.inputs); }

  void convert_input(int token) const {
    const int width = args_.shape.width;
    const float* numbers = static_cast<const float*>(args_.input.data) + ptrdiff_t{token} * width;
    gate_.format.convert(numbers, width, input_of(scratch_.gate_inputs, token));
    if (scratch_.up_inputs == scratch_.gate_inputs) return;
    up_.format.convert(numbers, width, input_of(scratch_.up_inputs, token));
  }

  // Whoever computes an expert's last rows converts all of them, which saves the threads a meeting.
  void compute_hidden(int group_index, int first_row, int rows) const {
    PairGroup& group = scratch_.groups[group_index];
    const std::byte* gate_rows = gate_.row(group.weights.gate, first_row);
    const std::byte* up_rows = up_.row(group.weights.up, first_row);
    const std::byte* next_rows = first_row + rows < args_.shape.hidden
                                     ? gate_.row(gate_rows, rows)
                                     : group_after(group_index).weights.gate;
    for (int first = group.first_pair; first < group.end_pair; first += kPairsPerProduct) {
      const int count = std::min(kPairsPerProduct, group.end_pair - first);
      const std::byte* gate_inputs[kPairsPerProduct];
      const std::byte* up_inputs[kPairsPerProduct];
      for (int i = 0; i < count; ++i) {
        gate_inputs[i] = input_of(scratch_.gate_inputs, scratch_.pairs[first + i].token);
        up_inputs[i] = input_of(scratch_.up_inputs, scratch_.pairs[first + i].token);
      }
      constexpr int kStride = 2 * kStoredTaskRows;
      float sums[kPairsPerProduct * kStride];
      gate_.multiply(
          group.weights, first_row,
          {gate_rows, rows, gate_.inputs, gate_.row_bytes, up_rows, gate_inputs, count, sums, kStride});
      up_.multiply(
          group.weights, first_row,
          {up_rows, rows, up_.inputs, up_.row_bytes, next_rows, up_inputs, count, sums + rows, kStride});
      for (int i = 0; i < count; ++i) {
        float* out = reinterpret_cast<float*>(hidden_of(first + i)) + first_row;
        float* both = sums + i * kStride;
        add_biases(both, rows, args_.biases.gate, group.expert * args_.shape.hidden + first_row);
        add_biases(both + rows, rows, args_.biases.up, group.expert * args_.shape.hidden + first_row);
        kernels_.rows.gate({.gate_and_up = {.data = both, .rows = 1, .columns = 2 * rows},
                            .out = {out, 1, rows},
                            .activation = args_.activation},
                           0, 0);
      }
    }
    if (std::atomic_ref(group.unfinished_rows).fetch_sub(rows, std::memory_order_acq_rel) > rows) return;
    for (int pair = group.first_pair; pair < group.end_pair; ++pair) {
      down_.format.convert(reinterpret_cast<const float*>(hidden_of(pair)), down_.inputs, hidden_of(pair));
    }
  }

  void compute_outputs(int first_row, int rows) const {
    const View<float> outputs = {scratch_.sums + first_row, args_.input.rows, args_.shape.width};
    for (int token = 0; token < outputs.rows; ++token) std::fill_n(outputs.row(token), rows, 0.0F);
    for (int index = 0; index < group_count_; ++index) {
      const PairGroup& group = scratch_.groups[index];
      const std::byte* down_rows = down_.row(group.weights.down, first_row);
      const std::byte* next_rows =
          down_.row(group_after(index).weights.down, index + 1 < group_count_ ? first_row : first_row + rows);
      for (int first = group.first_pair; first < group.end_pair; first += kPairsPerProduct) {
        const int count = std::min(kPairsPerProduct, group.end_pair - first);
        const std::byte* inputs[kPairsPerProduct];
        for (int i = 0; i < count; ++i) inputs[i] = hidden_of(first + i);
        float sums[kPairsPerProduct * kStoredTaskRows];
        down_.multiply(group.weights, first_row,
                       {down_rows, rows, down_.inputs, down_.row_bytes, next_rows, inputs, count, sums,
                        kStoredTaskRows});
        for (int i = 0; i < count; ++i) {
          const auto [token, weight] = scratch_.pairs[first + i];
          add_biases(sums + i * kStoredTaskRows, rows, args_.biases.down,
                     group.expert * outputs.columns + first_row);
          for (int row = 0; row < rows; ++row)
            outputs.row(token)[row] += weight * sums[i * kStoredTaskRows + row];
        }
      }
    }
  }

  const PairGroup& group_after(int index) const { return scratch_.groups[(index + 1) % group_count_]; }

  MixExpertsArgs args_;
  ExpertScratch scratch_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Projection gate_;
  Projection up_;
  Projection down_;
  int group_count_ = 0;
};

size_t ExpertMixer::bytes(const WorkLimits& limits) {
  return arena_bytes<ExpertScratch>(limits.tokens, limits.experts);
}

ExpertMixer::ExpertMixer(const WorkLimits& limits, const Kernels& kernels, ThreadPool& pool)
    : most_tokens_(limits.tokens),
      limits_(limits.experts),
      kernels_(kernels),
      pool_(pool),
      workspace_(map_memory(bytes(limits))) {}

View<float> ExpertMixer::mix(const MixExpertsArgs& args) {
  const int tokens = args.input.rows;
  const int width = args.shape.width;
  STOKER_CHECK(tokens <= most_tokens_ && args.choices.rows == tokens && args.choices.columns <= limits_.used);
  STOKER_CHECK(args.input.columns == width && width <= limits_.width && args.shape.hidden <= limits_.hidden);
  STOKER_CHECK(args.expert_count <= limits_.count);
  auto scratch = lay_out<ExpertScratch>(workspace_.get(), most_tokens_, limits_);
  const View<float> sums = {scratch.sums, tokens, width};
  const View<float> input = {static_cast<float*>(args.input.data), tokens, width};
  const std::span experts(args.experts, args.expert_count);
  const auto any = std::ranges::find_if(experts, &ExpertWeights::gate);
  if (any == experts.end()) {
    std::fill_n(sums.data, tokens * width, 0.0F);
    return sums;
  }
  const int passes = divide_up(tokens, kTokensPerExpertPass);
  for (int pass = 0; pass < passes; ++pass) {
    const int first = divide_up(tokens, passes) * pass;
    const int count = std::min(divide_up(tokens, passes), tokens - first);
    MixExpertsArgs part = args;
    part.input = {input.row(first), count, width};
    part.choices = {args.choices.row(first), count, args.choices.columns};
    scratch.sums = sums.row(first);
    Pass(part, *any->stored, scratch, kernels_, pool_).run();
  }
  return sums;
}

}  // namespace stoker::cpu
