#pragma once

#include <cstddef>

#include "base/arena.h"
#include "device/cpu/kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"
#include "device/sparse_operations.h"

namespace stoker::cpu {

struct SparseKernels {
  // `scratch` has room for one head of the indexer.
  void (*index_token)(const IndexTokensArgs& args, int row, float* scratch);
  // `pages` are those of the row's sequence.
  void (*score_groups)(const SelectGroupsArgs& args, int row, const PageId* pages, int groups, float* scores);
  // Copies one segment of the selected tokens, for the group's head, to consecutive pages of that head alone.
  void (*gather)(const QueryGroup& from, const SelectedTokens& tokens, int segment, const KvPages& to);
};

#define STOKER_DECLARE_SPARSE(isa) \
  namespace isa {                  \
  SparseKernels sparse_kernels();  \
  }

STOKER_DECLARE_SPARSE(portable)
STOKER_DECLARE_SPARSE(avx2)
STOKER_DECLARE_SPARSE(avx512)

// Divides sparse attention among threads, by token and key-value head. The selected tokens are gathered a
// segment at a time, and go through the kernels of dense attention.
class SparseAttention {
 public:
  SparseAttention(const WorkLimits& limits, InstructionSet level, ThreadPool& pool);

  static size_t bytes(const WorkLimits& limits, int threads);

  void index_tokens(const IndexTokensArgs& args);
  void select_groups(const SelectGroupsArgs& args);
  void attend(const AttendSparseArgs& args);

 private:
  struct ThreadMemory {
    ThreadMemory(Arena& arena, const WorkLimits& limits);

    float* head;
    float* scores;
    float* ranked;
    float* total;   // Partial results of attention: over the segments so far,
    float* latest;  // and over the last.
    std::byte* gathered;
  };

  ThreadMemory memory_of(int thread) const;
  void attend_heads(const AttendSparseArgs& args, int row, int first_head, int heads, int thread);

  WorkLimits limits_;
  SparseKernels kernels_;
  AttentionKernels dense_;
  ThreadPool& pool_;
  size_t thread_bytes_;
  Buffer memory_;
};

}  // namespace stoker::cpu
