#include "device/cpu/attention.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/host_memory.h"

namespace stoker::cpu {
namespace {

// With fewer tasks than this, the last ones leave threads idle for a noticeable share of the time.
constexpr int kTasksPerThread = 4;
// There is room to divide this many tokens by segment at the full context, and more at a shorter one.
constexpr int kDividedTokens = 2;

int partial_capacity(const WorkLimits& limits, int threads) {
  return std::max(2 * threads * kMostQueries, kDividedTokens * largest_need(limits.heads, &HeadShape::heads) *
                                                  divide_up(limits.context_length, kSegmentTokens));
}

Query locate_query(const AttendArgs& args, const SequenceRows& sequence, int kv_head, int index) {
  const HeadShape& shape = args.shape;
  const int group_size = shape.heads / shape.kv_heads;
  const int token = index / group_size;
  const int head = kv_head * group_size + index % group_size;
  const ptrdiff_t offset = (ptrdiff_t{sequence.first_row + token} * shape.heads + head) * shape.head_dim;
  const int end = sequence.length - sequence.rows + token + 1;
  return {.numbers = static_cast<const float*>(args.query.data) + offset,
          .out = static_cast<float*>(args.out.data) + offset,
          .first_visible = args.window > 0 ? std::max(0, end - args.window) : 0,
          .end_visible = end,
          .sink = args.sinks ? args.sinks + head : nullptr};
}

// A QueryGroup with the storage for its queries.
class LocatedGroup : public QueryGroup {
 public:
  LocatedGroup(const AttendArgs& args, int sequence_index, int head, int first_query, int query_count) {
    const SequenceRows& sequence = args.sequences[sequence_index];
    for (int i = 0; i < query_count; ++i) storage_[i] = locate_query(args, sequence, head, first_query + i);
    QueryGroup::operator=({storage_, query_count, args.shape.head_dim, head, args.pages,
                           args.page_table + sequence.first_page});
  }
  LocatedGroup(const LocatedGroup&) = delete;

 private:
  Query storage_[kMostQueries];
};

void apply_gates(const AttendArgs& args, const QueryGroup& group) {
  if (!args.gate.data) return;
  for (const Query& query : std::span(group.queries, group.count)) {
    const float* gate =
        static_cast<float*>(args.gate.data) + (query.out - static_cast<float*>(args.out.data));
    for (int i = 0; i < group.head_dim; ++i) query.out[i] *= gate[i];
  }
}

}  // namespace

Attention::Attention(const WorkLimits& limits, const AttentionKernels& kernels, ThreadPool& pool)
    : kernels_(kernels),
      pool_(pool),
      partial_floats_(partial_floats(largest_need(limits.heads, &HeadShape::head_dim))),
      partial_capacity_(partial_capacity(limits, pool.threads())),
      partials_(map_memory(bytes(limits, pool.threads()))) {}

size_t Attention::bytes(const WorkLimits& limits, int threads) {
  return sizeof(float) * partial_floats(largest_need(limits.heads, &HeadShape::head_dim)) *
         partial_capacity(limits, threads);
}

float* Attention::partial(int index) const {
  return reinterpret_cast<float*>(partials_.get()) + ptrdiff_t{index} * partial_floats_;
}

void Attention::run(const AttendArgs& args) {
  STOKER_CHECK(partial_floats(args.shape.head_dim) <= partial_floats_);
  plan(args);
  if (std::ssize(tasks_) < kTasksPerThread * pool_.threads() && pool_.threads() > 1) {
    int pieces = 0;
    int partials = 0;
    for (Task& task : tasks_) {
      task.first_piece = std::exchange(pieces, pieces + task.segments);
      task.first_partial = std::exchange(partials, partials + task.segments * task.queries);
    }
    if (pieces > std::ssize(tasks_) && partials <= partial_capacity_) return run_by_segment(args, pieces);
  }
  run_whole_tasks(args);
}

void Attention::plan(const AttendArgs& args) {
  tasks_.clear();
  for (int index = 0; index < args.sequence_count; ++index) {
    const SequenceRows& sequence = args.sequences[index];
    const int queries = sequence.rows * (args.shape.heads / args.shape.kv_heads);
    for (int kv_head = 0; kv_head < args.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kMostQueries) {
        const int count = std::min(kMostQueries, queries - first);
        const int first_segment = locate_query(args, sequence, kv_head, first).first_visible / kSegmentTokens;
        const int end = locate_query(args, sequence, kv_head, first + count - 1).end_visible;
        tasks_.push_back(
            {index, kv_head, first, count, first_segment, divide_up(end, kSegmentTokens) - first_segment});
      }
    }
  }
  // Long tasks go first, so that threads finish together.
  std::ranges::sort(tasks_, {}, [](const Task& task) {
    return std::tuple(-task.segments * task.queries, task.sequence, task.kv_head, task.first_query);
  });
}

void Attention::run_whole_tasks(const AttendArgs& args) {
  pool_.for_each_in_order(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    const LocatedGroup group(args, task.sequence, task.kv_head, task.first_query, task.queries);
    float* total = partial(2 * thread * kMostQueries);
    float* latest = partial((2 * thread + 1) * kMostQueries);
    kernels_.attend_segment(group, task.first_segment, total);
    for (int segment = 1; segment < task.segments; ++segment) {
      kernels_.attend_segment(group, task.first_segment + segment, latest);
      kernels_.merge(group, latest, total);
    }
    kernels_.finish(group, total);
    apply_gates(args, group);
  });
}

void Attention::run_by_segment(const AttendArgs& args, int pieces) {
  pool_.for_each(pieces, 1, [&](int piece, int /*thread*/) {
    const Task& task = *std::prev(std::ranges::upper_bound(tasks_, piece, {}, &Task::first_piece));
    const LocatedGroup group(args, task.sequence, task.kv_head, task.first_query, task.queries);
    const int segment = piece - task.first_piece;
    kernels_.attend_segment(group, task.first_segment + segment,
                            partial(task.first_partial + segment * task.queries));
  });
  pool_.for_each(static_cast<int>(tasks_.size()), 1, [&](int index, int /*thread*/) {
    const Task& task = tasks_[index];
    const LocatedGroup group(args, task.sequence, task.kv_head, task.first_query, task.queries);
    float* total = partial(task.first_partial);
    for (int segment = 1; segment < task.segments; ++segment) {
      kernels_.merge(group, partial(task.first_partial + segment * task.queries), total);
    }
    kernels_.finish(group, total);
    apply_gates(args, group);
  });
}

}  // namespace stoker::cpu
