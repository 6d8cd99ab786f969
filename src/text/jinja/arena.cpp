#include "text/jinja/arena.h"

#include "base/error.h"
#include "base/units.h"

namespace stoker::jinja {
namespace {

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("a text grows past the limit of {}", format_size(kMaxTextBytes));
}

}  // namespace

void Arena::refuse_work() { fail("the work passes the limit of {} steps", format_count(kMaxSteps)); }

void Arena::check_time() const {
  if (std::chrono::steady_clock::now() - start_ > time_limit_)
    fail("the work passes the limit of {} s", Seconds(time_limit_).count());
}

void Arena::count_memory(size_t count, size_t bytes_each) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) || bytes > kMaxAllocatedBytes - bytes_) {
    fail("the values pass the limit of {}", format_size(kMaxAllocatedBytes));
  }
  bytes_ += bytes;
}

Value Arena::make_list(std::vector<Value> items, List::Kind kind) {
  count_memory(items.capacity(), sizeof(Value));
  std::vector<Value>& store = keep(std::move(items));
  return List{.store = &store, .size = static_cast<uint32_t>(store.size()), .kind = kind};
}

Value Arena::make_dict(Dict dict) {
  count_memory(dict.entries().size(), 2 * sizeof(Dict::Entry));  // Twice, for spare room and the index.
  return &std::as_const(keep(std::move(dict)));
}

Value Arena::make_dict(const std::vector<Value>& keys_and_values) {
  Dict dict;
  for (size_t i = 0; i < keys_and_values.size(); i += 2) {
    spend(1);
    dict.set(keys_and_values[i], keys_and_values[i + 1]);
  }
  return make_dict(std::move(dict));
}

Text Arena::make_text(std::string own_bytes) {
  count_memory(own_bytes.size());
  return Text(keep(MarkedText{.text = std::move(own_bytes)}));
}

Value Arena::join_strings(const Value& left, const Value& right) {
  const size_t size = left.text_size() + right.text_size();
  check_text_size(size);
  return &keep(Rope{.left = left, .right = right, .size = size, .arena = this});
}

// A list that ends where its vector ends grows in place: other views of the vector do not see the new
// items, and they stay valid because the vector never grows past its capacity.
Value Arena::join_lists(const List& left, const List& right) {
  List joined = left;
  const std::vector<Value>& store = *left.store;
  if (left.begin + left.size != store.size() || store.size() + right.size > store.capacity()) {
    std::vector<Value> roomy;
    roomy.reserve(left.size + left.size / 2 + right.size);
    roomy.assign(left.items().begin(), left.items().end());
    joined = make_list(std::move(roomy), left.kind).list();
  }
  for (const Value& item : right.items()) joined.store->push_back(item);
  joined.size += right.size;
  return joined;
}

Writer& Writer::add(Text text) {
  check_text_size(out_.text.size() + text.size());
  const size_t ranges_before = out_.from_request.size();
  text.append_to(out_);
  arena_.count_memory(text.size() + (out_.from_request.size() - ranges_before) * sizeof(ByteRange));
  arena_.spend(1);
  return *this;
}

Writer& Writer::add_string(const Value& string) {
  for (const Value* piece = &string;;) {
    if (const auto* rope = piece->get_if<Rope*>(); rope && !(*rope)->flat) {
      pending_.push_back(&(*rope)->right);
      piece = &(*rope)->left;
      continue;
    }
    add(piece->text());
    if (pending_.empty()) return *this;
    piece = pending_.back();
    pending_.pop_back();
  }
}

void check_data_depth(int depth) {
  if (depth > kMaxDataDepth) fail("lists and dicts are nested deeper than the limit of {}", kMaxDataDepth);
}

}  // namespace stoker::jinja
