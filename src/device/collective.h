#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "base/index_range.h"
#include "device/view.h"

namespace stoker {

constexpr int kMostRanks = 8;

// The largest arguments that a collective will get.
struct CollectiveLimits {
  int ranks = 0;
  int tokens = 0;  // Rows and columns of a sum.
  int width = 0;
  int logit_rows = 0;  // Rows and columns of what is gathered.
  int vocab_size = 0;

  // Of the table that holds a result, on a device with such activations.
  size_t result_bytes(DType activation_type) const;

  // Of what one GPU keeps for the others to read: in RAM, or on the card if they have peer access to it.
  size_t outbox_bytes() const;
};

// One device's end of a group that computes each layer together (tensor parallelism). Each member is a rank,
// and has a thread of its own. All make the same calls in the same order, with tables of the same shape.
//
// These are operations of the device, and can be captured in a graph, but a call may wait until the other
// ranks have made it too. Every rank gets the same bits, which are valid until the next call. Any call throws
// Error once a rank has abandoned the group, or has not come in time. Must die before its device.
class Collective {
 public:
  using RowSource = std::function<PartialSums(IndexRange rows)>;

  virtual ~Collective() = default;

  // The sum of all ranks' tables. Each is rounded to the device's activation type, and is one part of the
  // result.
  virtual PartialSums all_reduce(PartialSums own) = 0;

  // The same, for a table that `compute` has yet to queue. It may be asked for a slice of the rows at a time,
  // so that one slice travels while the next is computed.
  virtual PartialSums all_reduce_rows(IndexRange rows, int /*width*/, const RowSource& compute) {
    return all_reduce(compute(rows));
  }

  // The ranks' tables side by side, as floats. `columns` says where that of each rank goes.
  virtual PartialSums all_gather(PartialSums own, std::span<const IndexRange> columns) = 0;

  // Gives every rank the numbers of rank 0.
  virtual void broadcast(std::span<int32_t> numbers) = 0;

  // Waits until all ranks' threads are here. Due just before and after a graph with any of the above is
  // replayed. A rank that did anything else might hold the driver, which waits for kernels, which wait for
  // another rank's launch.
  virtual void meet() = 0;

  // Ends the group, for a rank that has failed. Safe from any thread.
  virtual void abandon(const std::string& reason) = 0;
};

}  // namespace stoker
