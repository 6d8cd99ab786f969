#pragma once

#include <memory>

#include "text/reply/input.h"
#include "text/reply/output.h"

namespace stoker::reply {

// Reads one call. If it is over without having started one in the output, the text was no call.
class CallReader {
 public:
  enum class Progress { kAdvanced, kWaiting, kOver };

  virtual ~CallReader() = default;

  // Reads a little. Waiting on the last input means that the call is cut short.
  virtual Progress step(Input& in) = 0;

  // Hands over what is known of the call, however it ended.
  virtual void close() {}
};

// Without a marker before it, only the name of a tool on offer tells a call from an answer.
enum class Marked : bool { kNo, kYes };

std::unique_ptr<CallReader> read_json_call(const Rules& rules, Output& out, Marked marked);  // After its "{".
std::unique_ptr<CallReader> read_xml_call(const Rules& rules, Output& out,
                                          Marked marked);    // After "<function=".
std::unique_ptr<CallReader> read_mistral_call(Output& out);  // From its name.

}  // namespace stoker::reply
