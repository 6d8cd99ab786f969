#pragma once

#include <memory>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// The rig for small cards. With STOKER_CUDA_RIG=8 in the environment, each device gets a group of 8
// multiprocessors to itself, as a green context, and has no peer access to the others. So `--device
// cuda:0,cuda:0` behaves as two small cards do, on one large card whose settings stay as they are.
class RigGroup {
 public:
  // The group of that card that the fewest devices hold, or null without the rig. Throws Error.
  static std::shared_ptr<const RigGroup> take(int ordinal);

  RigGroup(void* context, int multiprocessors) : context_(context), multiprocessors_(multiprocessors) {}

  int multiprocessors() const { return multiprocessors_; }
  Stream make_stream() const;  // Its kernels, and the graphs captured of them, stay within the group.

 private:
  void* context_;  // Lasts as long as the process.
  int multiprocessors_;
};

}  // namespace stoker::cuda
