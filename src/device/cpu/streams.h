#pragma once

#include "device/cpu/thread_pool.h"
#include "device/device.h"
#include "device/stream_operations.h"
#include "host/instruction_set.h"

namespace stoker::cpu {

// Each takes one token. Those of a hyper-connection come before, between and after its two products.
struct StreamKernels {
  void (*inject)(const InjectArgs& args, int row);
  void (*normalize)(const MixStreamsArgs& args, int out_row);
  void (*activate)(const MixStreamsArgs& args, const PartialSums& down, int row);
  void (*blend)(const MixStreamsArgs& args, const PartialSums& up, int row);
  void (*gate_ngrams)(const GateNgramsArgs& args, int row);
};

#define STOKER_DECLARE_STREAMS(isa) \
  namespace isa {                   \
  StreamKernels stream_kernels();   \
  }

STOKER_DECLARE_STREAMS(portable)
STOKER_DECLARE_STREAMS(avx2)
STOKER_DECLARE_STREAMS(avx512)

// Divides the operations on several residual streams among threads.
class StreamOperations {
 public:
  StreamOperations(InstructionSet level, ThreadPool& pool);

  void inject(const InjectArgs& args);
  void mix(const MixStreamsArgs& args, Device& multiplier);
  void gate_ngrams(const GateNgramsArgs& args);
  void convolve(const ConvolveArgs& args);

 private:
  StreamKernels kernels_;
  ThreadPool& pool_;
};

}  // namespace stoker::cpu
