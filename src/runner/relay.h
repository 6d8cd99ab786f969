#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "device/device.h"

namespace stoker {

// Copies from one device's memory to another's through RAM, in order with the operations of both. Between
// asynchronous devices the host does not wait, so the first may go on to the next step while the second
// works.
class Relay {
 public:
  static constexpr int kSlots = 2;  // Each takes the bytes given to the constructor, in RAM.

  Relay(Device& from, Device& to, size_t most_bytes);

  void carry(std::span<const Copy> copies);

 private:
  struct Slot {
    Buffer staging;
    std::unique_ptr<Fence> filled;
    std::unique_ptr<Fence> emptied;
  };

  Device& from_;
  Device& to_;
  std::array<Slot, kSlots> slots_;
  int next_slot_ = 0;
};

}  // namespace stoker
