#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "device/collective.h"
#include "device/cuda/runtime.h"

// Kernels that pass small tables between cards. They need no atomics, which cards lack across PCIe: a rank
// writes only its own outbox, and reads those of the others.
namespace stoker::cuda {

// Each block of a kernel talks to the same block on the other cards, through a channel of its own.
constexpr int kChannels = 16;
constexpr size_t kChannelBytes = size_t{128} << 10;

constexpr int kChannelThreads = 256;  // Few enough that all blocks run at once on the smallest card.

struct Channel {
  alignas(128) uint32_t round;  // The last that has been written whole.
  // For alternate rounds. No rank gets two rounds ahead of another, so none overwrites what is being read.
  alignas(128) std::byte slots[2][kChannelBytes];
  // Likewise for small sums, as pairs of four bytes and the number of their round.
  alignas(128) uint32_t stamped[2][2][kChannelThreads][4];
};

struct Links {
  Channel* outboxes[kMostRanks];  // [kChannels] each, zeroed at first.
  uint32_t* rounds;               // [kChannels], on this card. A graph could not count them in its arguments.
  int rank;
  int ranks;
};

struct Exchange {
  const Queue& queue;
  const Links& links;
  // If set, writing and reading are two kernels, and this is called between their launches. Otherwise they
  // are one.
  std::function<void()> between;

  void sum(PartialSums own, void* parts) const;  // [ranks, rows, columns] in BF16
  void gather(PartialSums own, std::span<const IndexRange> columns, float* whole) const;
  void broadcast(std::span<int32_t> numbers) const;
};

}  // namespace stoker::cuda
