#pragma once

#include <cstddef>
#include <vector>

#include "device/cpu/kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"

namespace stoker::cpu {

// Divides a step's attention among threads: by sequence, key-value head and run of tokens, and where that
// leaves threads idle, by segment of the context too.
class Attention {
 public:
  Attention(const WorkLimits& limits, const AttentionKernels& kernels, ThreadPool& pool);

  static size_t bytes(const WorkLimits& limits, int threads);

  void run(const AttendArgs& args);

 private:
  // Up to kMostQueries of a sequence's queries of one key-value head, counted token by token.
  struct Task {
    int sequence;
    int kv_head;
    int first_query;
    int queries;
    int first_segment;
    int segments;
    int first_piece;  // Segments of all earlier tasks.
    int first_partial;
  };

  void plan(const AttendArgs& args);
  void run_whole_tasks(const AttendArgs& args);
  void run_by_segment(const AttendArgs& args, int pieces);
  float* partial(int index) const;

  AttentionKernels kernels_;
  ThreadPool& pool_;
  int partial_floats_;
  int partial_capacity_;
  Buffer partials_;
  std::vector<Task> tasks_;
};

}  // namespace stoker::cpu
