#pragma once

#include <memory>

#include "text/reply/call.h"
#include "text/reply/input.h"

namespace stoker::reply {

// Reads the text of one call into a Call, which must outlive it.
class CallReader {
 public:
  // Once it is over, the call is closed, or else the text broke the format.
  enum class Progress { kAdvanced, kWaiting, kOver };

  virtual ~CallReader() = default;

  // Reads a little. Waiting at the end of the reply means that the call is cut short.
  virtual Progress step(Input& in) = 0;

 protected:
  static Progress stuck(const Input& in) { return in.is_starved() ? Progress::kWaiting : Progress::kOver; }
};

// Without a marker before it, only the name of a tool on offer tells a call from an answer.
enum class Marked : bool { kNo, kYes };

std::unique_ptr<CallReader> read_xml_call(const Rules& rules, Call& call,
                                          Marked marked);  // From "<function".
std::unique_ptr<CallReader> read_json_call(const Rules& rules, Call& call, Marked marked);  // After its "{".
std::unique_ptr<CallReader> read_json_arguments(Call& call);  // After their "{".
std::unique_ptr<CallReader> read_mistral_call(Call& call);    // From its name.
std::unique_ptr<CallReader> read_gemma_call(Call& call);      // From "call:".
std::unique_ptr<CallReader> read_atem_call(Call& call);       // After "<atem:invoke".

}  // namespace stoker::reply
