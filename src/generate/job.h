#pragma once

#include <optional>
#include <string>
#include <vector>

#include "generate/served_model.h"
#include "schedule/request.h"
#include "text/reply/syntax.h"
#include "text/tokenizer/detokenizer.h"

namespace stoker {

constexpr int kMaxChoices = 1024;

// Whether a reply starts with its prompt. A BOS token that the client did not write has no text there.
enum class Echo { kNone, kWhole, kWithoutBos };

// A request in the terms that every wire format maps to. Choice i is a sample of prompt i / samples.
struct Job {
  std::vector<std::vector<TokenId>> prompts;
  int samples = 1;
  GenerationRequest settings;  // What all choices share; it has no prompt.
  std::vector<std::string> stop_strings;
  DecodeOptions decoding;
  Echo echo = Echo::kNone;
  bool shows_reasoning = true;
  ReplySyntax syntax;
  std::optional<Grammar> grammar;
  std::optional<int> thinking_budget;  // Tokens.
  uint64_t image_bytes = 0;            // The files and pixels that `settings` keeps for the vision encoder.

  int choices() const { return static_cast<int>(prompts.size()) * samples; }
  const std::vector<TokenId>& prompt_of(int choice) const { return prompts[choice / samples]; }
  GenerationRequest request_for(int choice, const ModelText& text) const;
};

// A job without a prompt, with the sampling settings and stop tokens of the model's generation config, and a
// random seed.
Job default_job(const ModelText& text);

// Refuses a prompt that is empty, leaves no room for a reply, or makes the job too large. `source` is the
// field to blame. All other settings must be in place.
void add_prompt(Job& job, std::vector<TokenId> prompt, const std::string& source, const ServedModel& model);

}  // namespace stoker
