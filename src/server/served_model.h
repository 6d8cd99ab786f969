#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/engine.h"
#include "formats/checkpoint.h"
#include "model/spec.h"
#include "text/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker::api {

struct TextOptions {
  std::string chat_template;  // A file, or Jinja text; empty for the model's own.
};

// All that turns requests into tokens and tokens into replies. Immutable, so any thread may use it.
class ModelText {
 public:
  // Throws Error. A model whose own template is absent or unreadable still completes raw prompts.
  ModelText(const Checkpoint& checkpoint, const TextOptions& options);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const GenerationDefaults& defaults() const { return defaults_; }

  // Throws ApiError if there is none.
  const ChatTemplate& chat_template() const;

 private:
  Tokenizer tokenizer_;
  GenerationDefaults defaults_;
  std::optional<ChatTemplate> chat_template_;
  std::string why_no_chat_ = "This model has no chat template.";
};

// A model that is ready for requests. Each member needs those before it.
struct ServedModel {
  std::string name;
  std::unique_ptr<const Checkpoint> checkpoint;
  ModelSpec spec;
  std::unique_ptr<const ModelText> text;
  std::unique_ptr<Engine> engine;

  const Tokenizer& tokenizer() const { return text->tokenizer(); }
  int context_length() const { return engine->plan().max_model_len; }
};

}  // namespace stoker::api
