#include "device/cpu/sparse_attention.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>

#include "device/host_memory.h"

namespace stoker::cpu {
namespace {

constexpr int kSegmentPages = kSegmentTokens / kPageTokens;

SparseKernels sparse_kernels_for([[maybe_unused]] InstructionSet level) {
#ifdef __x86_64__
  if (level >= InstructionSet::kAvx512) return avx512::sparse_kernels();
  if (level == InstructionSet::kAvx2) return avx2::sparse_kernels();
#endif
  return portable::sparse_kernels();
}

// `ranked` has room for a copy of the scores, of which there are more than `selected` takes.
void keep_best(std::span<const float> scores, float* ranked, std::span<int32_t> selected) {
  float* last = ranked + selected.size() - 1;
  std::nth_element(ranked, last, std::ranges::copy(scores, ranked).out, std::greater{});
  auto ties = std::count(ranked, last + 1, *last);
  auto next = selected.begin();
  for (int group = 0; next != selected.end(); ++group) {
    if (scores[group] > *last || (scores[group] == *last && ties-- > 0)) *next++ = group;
  }
}

}  // namespace

SparseAttention::ThreadMemory::ThreadMemory(Arena& arena, const WorkLimits& limits) {
  const int groups = largest_need(
      limits.indexers, [&](const IndexShape& shape) { return limits.context_length / shape.group_tokens; });
  const int head_dim = largest_need(limits.heads, &HeadShape::head_dim);
  head = arena.take<float>(largest_need(limits.indexers, &IndexShape::head_dim));
  scores = arena.take<float>(groups);
  ranked = arena.take<float>(groups);
  total = arena.take<float>(kMostQueries * partial_floats(head_dim));
  latest = arena.take<float>(kMostQueries * partial_floats(head_dim));
  gathered = arena.take<std::byte>(round_up(kSegmentPages * kv_page_bytes(1, head_dim), Arena::kAlignment));
}

size_t SparseAttention::bytes(const WorkLimits& limits, int threads) {
  return limits.indexers.empty() ? 0 : threads * arena_bytes<ThreadMemory>(limits);
}

SparseAttention::SparseAttention(const WorkLimits& limits, InstructionSet level, ThreadPool& pool)
    : limits_(limits),
      kernels_(sparse_kernels_for(level)),
      dense_(kernels_for(level).attention),
      pool_(pool),
      thread_bytes_(bytes(limits, 1)),
      memory_(map_memory(bytes(limits, pool.threads()))) {}

SparseAttention::ThreadMemory SparseAttention::memory_of(int thread) const {
  return lay_out<ThreadMemory>(memory_.get() + thread * thread_bytes_, limits_);
}

void SparseAttention::index_tokens(const IndexTokensArgs& args) {
  pool_.for_each(args.query.rows, 1,
                 [&](int row, int thread) { kernels_.index_token(args, row, memory_of(thread).head); });
}

void SparseAttention::select_groups(const SelectGroupsArgs& args) {
  pool_.for_each(args.query.rows, 1, [&](int row, int thread) {
    const SequenceRows sequence = args.sequences.of_row(row);
    const int groups = length_at(sequence, row) / args.shape.group_tokens;
    const std::span<int32_t> selected(args.selected.row(row), std::min(groups, args.shape.budget_groups));
    if (groups <= args.shape.budget_groups) return std::iota(selected.begin(), selected.end(), 0);
    const ThreadMemory memory = memory_of(thread);
    kernels_.score_groups(args, row, args.page_table + sequence.first_page, groups, memory.scores);
    keep_best(std::span(memory.scores, groups), memory.ranked, selected);
  });
}

void SparseAttention::attend(const AttendSparseArgs& args) {
  const HeadShape& shape = args.dense.shape;
  const int group_size = shape.heads / shape.kv_heads;
  pool_.for_each(args.dense.out.rows * shape.kv_heads, 1, [&](int task, int thread) {
    for (int done = 0; done < group_size; done += kMostQueries) {
      attend_heads(args, task / shape.kv_heads, task % shape.kv_heads * group_size + done,
                   std::min(kMostQueries, group_size - done), thread);
    }
  });
}

// The heads share one head of keys and values.
void SparseAttention::attend_heads(const AttendSparseArgs& args, int row, int first_head, int heads,
                                   int thread) {
  const AttendArgs& dense = args.dense;
  const int dim = dense.shape.head_dim;
  const SequenceRows sequence = args.sequences().of_row(row);
  const SelectedTokens tokens = args.tokens_of(row, length_at(sequence, row));
  if (tokens.count == 0) return;

  const ptrdiff_t first = (ptrdiff_t{row} * dense.shape.heads + first_head) * dim;
  float* out = static_cast<float*>(dense.out.data) + first;
  std::array<Query, kMostQueries> queries;
  for (int i = 0; i < heads; ++i)
    queries[i] = {.numbers = static_cast<const float*>(dense.query.data) + first + i * dim,
                  .out = out + i * dim};
  const QueryGroup stored{queries.data(),
                          heads,
                          dim,
                          first_head / (dense.shape.heads / dense.shape.kv_heads),
                          dense.pages,
                          dense.page_table + sequence.first_page};

  const ThreadMemory memory = memory_of(thread);
  std::array<PageId, kSegmentPages> in_order;
  std::iota(in_order.begin(), in_order.end(), 0);
  QueryGroup gathered = stored;
  gathered.kv_head = 0;
  gathered.pages = {memory.gathered, kv_page_bytes(1, dim, dense.pages.type), dense.pages.type};
  gathered.page_table = in_order.data();

  for (int segment = 0; segment * kSegmentTokens < tokens.count; ++segment) {
    kernels_.gather(stored, tokens, segment, gathered.pages);
    for (Query& query : queries)
      query.end_visible = std::min(tokens.count - segment * kSegmentTokens, kSegmentTokens);
    dense_.attend_segment(gathered, 0, segment == 0 ? memory.total : memory.latest);
    if (segment > 0) dense_.merge(gathered, memory.latest, memory.total);
  }
  dense_.finish(gathered, memory.total);
  if (!dense.gate.data) return;
  const float* gates = static_cast<const float*>(dense.gate.data) + first;
  std::transform(gates, gates + heads * dim, out, out, std::multiplies{});
}

}  // namespace stoker::cpu
