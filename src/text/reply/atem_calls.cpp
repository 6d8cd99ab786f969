#include <string>

#include "text/reply/call_reader.h"

namespace stoker::reply {
namespace {

// Takes the rest of a tag: name="NAME">
bool take_name_attribute(Input& in, std::string_view& name) {
  return in.take_if([&](Input& tag) {
    if (!tag.take(" name=")) return false;
    name = trimmed(tag.take_until("<>\n", kMaxNameBytes + 2), " \"'");
    return tag.take(">") && !name.empty();
  });
}

// <atem:invoke name="NAME"><atem:parameter name="KEY">VALUE</atem:parameter>...</atem:invoke>
//
// A value has no escapes and no padding. Its closing tag counts only where another tag of the format follows.
class AtemCallReader final : public CallReader {
 public:
  explicit AtemCallReader(Call& call) : call_(call) {}

  Progress step(Input& in) override {
    if (is_in_value_) return read_value(in);
    std::string_view name;
    if (!call_.has_begun()) {
      if (!take_name_attribute(in, name)) return stuck(in);
      call_.set_name(name);
      call_.begin();
      return Progress::kAdvanced;
    }
    in.skip_space();
    is_in_value_ =
        in.take_if([&](Input& tag) { return tag.take(kAtemParameter) && take_name_attribute(tag, name); });
    if (is_in_value_) {
      call_.begin_text(std::string(name), Call::Notation::kBare);
      return Progress::kAdvanced;
    }
    if (in.take(kAtemInvokeClose)) call_.close();
    return stuck(in);
  }

 private:
  Progress read_value(Input& in) {
    call_.add_text(in.take_until("<"));
    if (in.rest().empty()) return Progress::kWaiting;
    is_in_value_ = !in.take_if([](Input& tags) {
      if (!tags.take(kAtemParameterClose)) return false;
      tags.skip_space(kMostSpaceAhead);
      return tags.sees(kAtemParameter) || tags.sees(kAtemInvokeClose);
    });
    if (in.is_starved()) return Progress::kWaiting;
    is_in_value_ ? call_.add_text(in.take_bytes(1)) : call_.end_text();
    return Progress::kAdvanced;
  }

  Call& call_;
  bool is_in_value_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_atem_call(Call& call) { return std::make_unique<AtemCallReader>(call); }

}  // namespace stoker::reply
