#include <string>
#include <utility>

#include "text/reply/call_reader.h"

namespace stoker::reply {
namespace {

// call:NAME{KEY:VALUE,...}
//
// That is JSON with bare keys, whose strings stand between two quote tokens and have no escapes. This writes
// such strings as JSON's, and leaves the rest to the reader of JSON.
class GemmaCallReader final : public CallReader {
 public:
  explicit GemmaCallReader(Call& call) : call_(call), arguments_(read_json_arguments(call)) {}

  Progress step(Input& in) override {
    if (call_.name().empty()) return read_head(in);
    if (!call_.has_begun()) {
      in.take("{");
      call_.begin();
    }
    while (depth_ > 0 && translate(in)) {
    }
    // A broken call is read to its end too, so that what follows does not depend on how the text arrived.
    Input json(json_, /*is_last=*/depth_ == 0);
    Progress progress = is_read_ ? Progress::kOver : Progress::kAdvanced;
    while (progress == Progress::kAdvanced) progress = arguments_->step(json);
    is_read_ = progress == Progress::kOver;
    json_.erase(0, is_read_ ? json_.size() : json_.size() - json.rest().size());
    return depth_ == 0 ? Progress::kOver : Progress::kWaiting;
  }

 private:
  enum class Within { kNothing, kGemmaString, kJsonString, kEscape };

  Progress read_head(Input& in) {
    std::string_view name;
    const bool has_head = in.take_if([&](Input& head) {
      if (!head.take(kGemmaCall)) return false;
      name = trimmed(head.take_until("{<\n", kMaxNameBytes));
      return head.sees("{") && !name.empty();
    });
    if (!has_head) return stuck(in);
    call_.set_name(name);
    call_.set_head(CallHead::kGemmaName);
    return Progress::kAdvanced;
  }

  // Returns whether there is more to do with the text at hand.
  bool translate(Input& in) {
    if (within_ == Within::kGemmaString) json_ += escape_json(in.take_until("<"));
    if (in.rest().empty()) return false;
    const bool is_outside = within_ == Within::kNothing;
    if ((is_outside || within_ == Within::kGemmaString) && in.take(kGemmaQuote)) {
      json_ += '"';
      within_ = is_outside ? Within::kGemmaString : Within::kNothing;
      return true;
    }
    if (is_outside && in.sees(frame_of(CallFormat::kGemma).close)) {
      if (std::exchange(depth_, 0) == 1) json_ += '}';  // Models forget the last brace.
      return false;
    }
    if (in.is_starved()) return false;
    json_ += in.take_bytes(1);
    follow(json_.back());
    return true;
  }

  void follow(char byte) {
    if (within_ == Within::kEscape) {
      within_ = Within::kJsonString;
    } else if (within_ == Within::kJsonString) {
      within_ = byte == '\\' ? Within::kEscape : byte == '"' ? Within::kNothing : within_;
    } else if (within_ == Within::kNothing) {
      if (byte == '"') within_ = Within::kJsonString;
      if (is_one_of(byte, "{[")) ++depth_;
      if (is_one_of(byte, "}]")) --depth_;
    }
  }

  Call& call_;
  std::unique_ptr<CallReader> arguments_;
  std::string json_;  // What `arguments_` has yet to read.
  bool is_read_ = false;
  Within within_ = Within::kNothing;
  size_t depth_ = 1;
};

}  // namespace

std::unique_ptr<CallReader> read_gemma_call(Call& call) { return std::make_unique<GemmaCallReader>(call); }

}  // namespace stoker::reply
