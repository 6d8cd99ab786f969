#pragma once

namespace stoker::cpu {

// Divides the cores among the threads that start parallel loops, such as the engines of several models. Those
// that are busy at once use, all together, no more threads than the most demanding one asks for. Each gets a
// part in proportion to its demand, and at least itself.
//
// The calling thread is busy while this lives, and for a moment after, which bridges the gap to its next
// loop.
class CoreShare {
 public:
  explicit CoreShare(int wanted_threads);
  CoreShare(const CoreShare&) = delete;
  CoreShare& operator=(const CoreShare&) = delete;
  ~CoreShare();

  int threads() const { return threads_; }

 private:
  int threads_;
};

}  // namespace stoker::cpu
