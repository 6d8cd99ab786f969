#include "runner/relay.h"

namespace stoker {

Relay::Relay(Device& from, Device& to, size_t most_bytes) : from_(from), to_(to) {
  Device& owner = to.is_asynchronous() ? to : from;
  for (Slot& slot : slots_) slot = {owner.allocate_staging(most_bytes), from.make_fence(), to.make_fence()};
}

void Relay::carry(std::span<const Copy> copies) {
  const Slot& slot = slots_[next_slot_];
  next_slot_ = (next_slot_ + 1) % kSlots;
  from_.await(*slot.emptied);
  for (std::byte* staging = slot.staging.get(); const Copy& copy : copies) {
    from_.download(staging, copy.from, copy.bytes);
    staging += copy.bytes;
  }
  slot.filled->place();
  to_.await(*slot.filled);
  for (const std::byte* staging = slot.staging.get(); const Copy& copy : copies) {
    to_.upload(copy.to, staging, copy.bytes);
    staging += copy.bytes;
  }
  slot.emptied->place();
}

}  // namespace stoker
