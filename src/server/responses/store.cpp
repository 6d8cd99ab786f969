#include "server/responses/store.h"

#include <algorithm>
#include <utility>

namespace stoker::api::responses {

size_t StoredResponse::bytes() const {
  constexpr size_t kBookkeeping = 512;
  size_t total = kBookkeeping + changes.capacity() + output.capacity() + body.capacity() +
                 input.capacity() * sizeof(Message);
  for (const Message& message : input) {
    total += message.content.capacity() + message.reasoning.capacity() + message.tool_call_id.size();
    for (const Attachment& part : message.attachments)
      total += sizeof(part) + part.type.size() + part.field.size() + (part.image ? part.image->size() : 0);
    for (const ToolCall& call : message.tool_calls) {
      total += sizeof(call) + call.id.size() + call.name.size() + call.arguments.size();
    }
  }
  return total;
}

void ResponseStore::add(StoredResponse response) {
  const auto entry = std::make_shared<const StoredResponse>(std::move(response));
  if (entry->bytes() > most_bytes_) return;  // It would push out all others, and then itself.
  const std::scoped_lock lock(mutex_);
  by_id_.emplace(entry->id, by_use_.insert(by_use_.end(), entry));
  bytes_ += entry->bytes();
  touch_conversation(entry->id);
  while (bytes_ > most_bytes_) erase(by_use_.begin());
}

bool ResponseStore::remove(std::string_view id) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return false;
  erase(found->second);
  return true;
}

ResponseStore::Entry ResponseStore::find(std::string_view id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : *found->second;
}

std::vector<ResponseStore::Entry> ResponseStore::conversation(std::string_view id) {
  const std::scoped_lock lock(mutex_);
  return touch_conversation(id);
}

// Earlier responses count as used later, since none is of use without those before it.
std::vector<ResponseStore::Entry> ResponseStore::touch_conversation(std::string_view id) {
  std::vector<Entry> chain;
  for (; !id.empty(); id = chain.back()->previous_id) {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return {};
    by_use_.splice(by_use_.end(), by_use_, found->second);
    chain.push_back(*found->second);
  }
  std::ranges::reverse(chain);
  return chain;
}

void ResponseStore::erase(Place place) {
  bytes_ -= (*place)->bytes();
  by_id_.erase((*place)->id);
  by_use_.erase(place);
}

}  // namespace stoker::api::responses
