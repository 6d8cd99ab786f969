#include <string>
#include <utility>

#include "text/reply/call_reader.h"

namespace stoker::reply {
namespace {

// call:NAME{KEY:VALUE,...}
//
// That is JSON with bare keys, whose strings stand between two quote tokens and have no escapes. This writes
// both as JSON's strings, and leaves the rest to the reader of JSON.
class GemmaCallReader final : public CallReader {
 public:
  explicit GemmaCallReader(Call& call) : call_(call), arguments_(read_json_arguments(call)) {}

  Progress step(Input& in) override {
    if (call_.name().empty()) return read_head(in);
    if (!call_.has_begun()) {
      in.take("{");
      call_.begin();
    }
    while (!open_.empty() && translate(in)) {
    }
    // A broken call is read to its end too, so that what follows does not depend on how the text arrived.
    Input json(json_, /*is_last=*/open_.empty());
    Progress progress = is_read_ ? Progress::kOver : Progress::kAdvanced;
    while (progress == Progress::kAdvanced) progress = arguments_->step(json);
    is_read_ = progress == Progress::kOver;
    json_.erase(0, is_read_ ? json_.size() : json_.size() - json.rest().size());
    return open_.empty() ? Progress::kOver : Progress::kWaiting;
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
      json_ += std::exchange(key_, {}) + '"';
      is_at_key_ = false;
      within_ = is_outside ? Within::kGemmaString : Within::kNothing;
      return true;
    }
    if (is_outside && in.sees(frame_of(CallFormat::kGemma).close)) {
      json_ += key_;
      if (std::exchange(open_, {}).size() == 1) json_ += '}';  // Models forget the last brace.
      return false;
    }
    if (in.is_starved()) return false;
    const char byte = in.take_bytes(1).front();
    if (is_at_key_ && continues_key(byte)) return true;
    json_ += byte;
    follow(byte);
    return true;
  }

  // A bare key runs up to its colon, spaces and all.
  bool continues_key(char byte) {
    if (key_.empty() && is_one_of(byte, kSpace)) return true;
    if (!is_one_of(byte, key_.empty() ? ":},\"'" : ":}")) {
      key_ += byte;
      return true;
    }
    json_ += byte == ':' ? '"' + escape_json(trimmed(key_)) + '"' : key_;
    key_.clear();
    is_at_key_ = false;
    return false;
  }

  void follow(char byte) {
    if (within_ == Within::kEscape) {
      within_ = Within::kJsonString;
    } else if (within_ == Within::kJsonString) {
      within_ = byte == '\\' ? Within::kEscape : byte == '"' ? Within::kNothing : within_;
    } else if (within_ == Within::kNothing) {
      if (byte == '"') within_ = Within::kJsonString;
      if (is_one_of(byte, "{[")) open_ += byte;
      if (is_one_of(byte, "}]")) open_.pop_back();
      is_at_key_ = is_one_of(byte, "{,") && open_.ends_with('{');
    }
  }

  Call& call_;
  std::unique_ptr<CallReader> arguments_;
  std::string json_;  // What `arguments_` has yet to read.
  bool is_read_ = false;
  Within within_ = Within::kNothing;
  std::string open_ = "{";  // The brackets yet to be closed.
  bool is_at_key_ = true;
  std::string key_;
};

}  // namespace

std::unique_ptr<CallReader> read_gemma_call(Call& call) { return std::make_unique<GemmaCallReader>(call); }

}  // namespace stoker::reply
