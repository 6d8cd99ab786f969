#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/output.h"

namespace stoker::reply {

// Reads a reply that is a series of messages, as those of gpt-oss (Harmony) and Muse-Glimmer are:
//
//   HEADER<|message|>BODY<|end|><|start|>assistantHEADER<|message|>BODY...
//
// A header names a channel or a recipient, which makes the body thinking, answer or a call. Only control
// tokens give the reply its structure, so their spellings in a body stay text.
class ChannelReader {
 public:
  ChannelReader(const Rules& rules, Output& out);  // Borrows both.

  static bool reads(std::string_view control_token);

  void push(std::string_view text);
  void push_token(std::string_view control_token);
  void finish(bool is_cut_short);

  bool is_thinking() const { return part_ == Part::kThinking; }
  bool is_in_call() const { return part_ == Part::kCalls; }
  std::optional<OpenedCall> take_opened_call() { return std::exchange(opened_, std::nullopt); }

 private:
  enum class Part { kHeader, kThinking, kAnswer, kCalls };

  void add_to_header(std::string_view text);
  void begin_body();
  std::string_view recipient_in_header() const;
  void begin_text(Part part);
  void add_text(std::string_view text);
  void end_message(bool is_cut_short);

  void read_calls(bool is_last);
  bool find_call(Input& in);  // Returns whether there is more to do with the text at hand.
  void show_call();
  void end_call();

  const Rules& rules_;
  Output& out_;
  Part part_ = Part::kHeader;
  std::string header_;
  bool has_seen_token_ = false;
  bool follows_text_ = false;  // Of an earlier message, with no call in between.
  bool is_body_empty_ = true;

  std::string recipient_;
  std::string unread_;
  int calls_in_body_ = 0;
  std::optional<Call> call_;
  std::unique_ptr<CallReader> reader_;
  size_t shown_bytes_ = 0;  // Of the call's arguments.
  std::optional<OpenedCall> opened_;
};

}  // namespace stoker::reply
