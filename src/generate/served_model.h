#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/engine.h"
#include "formats/checkpoint.h"
#include "generate/token_masks.h"
#include "models/generation_defaults.h"
#include "models/spec.h"
#include "text/chat_template.h"
#include "text/reply/format.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {

// What the operator has chosen for requests that leave it open. It wins over the model's own defaults.
struct ReplyDefaults {
  std::optional<float> temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  std::optional<int> top_k, max_tokens;
  std::string template_variables = "{}";  // A JSON object.
};

struct TextOptions {
  std::string chat_template;     // A file, or Jinja text; empty for the model's own.
  std::string tool_call_parser;  // These two are empty to go by the template.
  std::string reasoning_parser;
  bool uses_generation_config = true;
  ReplyDefaults reply_defaults;
};

// All that turns requests into tokens and tokens into replies. Any thread may use it.
class ModelText {
 public:
  // Throws Error. A model whose own template is absent or unreadable still completes raw prompts.
  ModelText(const Checkpoint& checkpoint, const TextOptions& options, bool generates = true);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const GenerationDefaults& defaults() const { return defaults_; }
  const std::string& default_template_variables() const { return template_variables_; }  // A JSON object.
  const ReplyFormat& reply_format() const { return reply_format_; }
  TokenMasks& masks() const { return masks_; }

  // Set if every chat must start with BOS, even where the template writes none.
  std::optional<TokenId> bos_of_chats() const { return bos_of_chats_; }

  // Throws RequestError if there is none.
  const ChatTemplate& chat_template() const;

 private:
  void read_chat_template(const Checkpoint& checkpoint, const std::string& given);

  Tokenizer tokenizer_;
  GenerationDefaults defaults_;
  std::string template_variables_;
  std::optional<TokenId> bos_of_chats_;
  std::optional<ChatTemplate> chat_template_;
  std::string why_no_chat_ = "This model has no chat template.";
  ReplyFormat reply_format_;
  mutable TokenMasks masks_{tokenizer_};
};

// A model that is ready for requests. Each member needs those before it.
struct ServedModel {
  std::string name;
  std::unique_ptr<const Checkpoint> checkpoint;
  std::unique_ptr<const Checkpoint> draft_head_file;  // Null unless the head has a file of its own.
  std::unique_ptr<const Checkpoint> mmproj_file;      // Likewise for the vision encoder.
  ModelSpec spec;
  std::unique_ptr<const ModelText> text;
  std::unique_ptr<Engine> engine;

  const Tokenizer& tokenizer() const { return text->tokenizer(); }
  int context_length() const { return engine->plan().max_model_len; }
};

}  // namespace stoker
