#include "text/chat_template.h"

#include <algorithm>
#include <array>
#include <fstream>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "text/chat_history.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/json.h"
#include "text/jinja/parser.h"

namespace stoker {
namespace {

using jinja::Arena;
using jinja::Dict;
using jinja::Value;

// Put after the last message so that its end can be found in the output. The space shows if it was trimmed.
constexpr std::string_view kContinueHere = "STOKER_CONTINUES_THE_MESSAGE_HERE ";

// Templates such as Phi's spell control tokens with the role, so the usual roles count as their own text.
Value trusted_role(const Value& role) {
  constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool", "ipython"};
  if (!role.is_string()) return role;
  const auto* known = std::ranges::find(kRoles, role.text().bytes());
  return known == kRoles.end() ? role : *known;
}

// As transformers does, drops null fields and offers reasoning under both names that templates read.
Dict tidy_message(const Dict& message) {
  Value reasoning;
  for (const char* name : {"reasoning", "thinking", "reasoning_content"}) {
    if (const Value* value = message.find(name); value && !value->is_none()) reasoning = *value;
  }
  Dict tidy;
  if (!reasoning.is_undefined()) tidy.set("thinking", reasoning);
  for (const auto& [key, value] : message.entries()) {
    if (!value.is_none()) tidy.set(key, key.text().bytes() == "role" ? trusted_role(value) : value);
  }
  if (!reasoning.is_undefined()) tidy.set("reasoning_content", reasoning);
  return tidy;
}

// Text and images, as transformers' processors hand them to a template.
Value as_parts(Arena& arena, jinja::Text rest) {
  std::vector<Value> parts;
  while (!rest.empty()) {
    const size_t length = std::min(rest.bytes().find(kImageMark), rest.size());
    parts.push_back(length == 0 ? arena.make_dict({"type", "image"})
                                : arena.make_dict({"type", "text", "text", rest.slice(0, length)}));
    rest = rest.from(std::max<size_t>(length, 1));
  }
  if (parts.empty()) parts.push_back(arena.make_dict({"type", "text", "text", ""}));
  return arena.make_list(std::move(parts));
}

Value tidy_messages(Arena& arena, const Value& messages, const ChatInput& options, bool needs_parts) {
  std::vector<Value> tidy;
  for (const Value& message : messages.list().items()) {
    Dict fields = tidy_message(message.dict());
    if (options.continue_final_message && tidy.size() + 1 == messages.list().size &&
        fields.get("content").is_string()) {
      fields.set("content", arena.join_strings(fields.get("content"), kContinueHere));
    }
    if (const Value content = fields.get("content"); content.is_string()) {
      const bool has_image =
          options.has_images && content.text().bytes().find(kImageMark) != std::string_view::npos;
      if (has_image || needs_parts) fields.set("content", as_parts(arena, content.text()));
    }
    tidy.push_back(arena.make_dict(std::move(fields)));
  }
  return arena.make_list(std::move(tidy));
}

MarkedText cut_at_continuation(const MarkedText& prompt) {
  const std::string_view text = prompt.text;
  size_t end = text.rfind(kContinueHere.substr(0, kContinueHere.size() - 1));
  if (end == std::string_view::npos) {
    fail("continue_final_message needs a last message with text that the chat template shows");
  }
  if (!text.substr(end).starts_with(kContinueHere)) end = jinja::skip_space_backwards(text, end);
  MarkedText cut;
  jinja::Text(prompt).slice(0, end).append_to(cut);
  return cut;
}

// Editors put a byte order mark before the text, and the model must not see it.
std::string checked_source(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  for (size_t at = 0; at < source.size();) {
    const auto [code, size] = jinja::character_at(source, at);
    if (code == 0 || (code == 0xFFFD && size == 1)) fail("byte {} is not UTF-8 text; save it as UTF-8", at);
    at += size;
  }
  if (source.find("{{") == std::string_view::npos && source.find("{%") == std::string_view::npos) {
    fail("it holds no Jinja tag, so it would show no message");
  }
  return std::string(source);
}

template <std::invocable Render>
std::optional<std::invoke_result_t<Render>> unless_refused(const Render& render) {
  try {
    return render();
  } catch (const Error&) {
    return std::nullopt;
  }
}

// One template, with what its trials showed.
class Variant {
 public:
  Variant(std::string_view source, std::string_view origin, TemplateTokens tokens)
      : tokens_(std::move(tokens)) {
    try {
      source_ = checked_source(source);
      program_ = jinja::parse(source_);
    } catch (const Error& error) {
      fail("cannot read {}: {}.\nGive a corrected template with --chat-template.", origin, error.what());
    }
    const auto trial = [&](std::string_view messages, std::string_view tools) {
      return try_render(messages, tools, nullptr);
    };
    habits_ = jinja::observe_habits(trial);
    if (habits_.needs_content_parts) {  // Only now do the other trials show anything.
      habits_ = jinja::observe_habits(trial);
      habits_.needs_content_parts = true;
    }
    efforts_ = EffortLevels(source_, [&](std::string_view effort) {
      const nlohmann::ordered_json variables{{"enable_thinking", true}, {"reasoning_effort", effort}};
      return try_render(R"([{"role": "user", "content": "Hello"}])", "[]", &variables);
    });
  }

  std::string_view source() const { return source_; }
  const EffortLevels& efforts() const { return efforts_; }
  bool shows_tools() const { return habits_.shows_tools; }

  MarkedText render(const ChatInput& input) const {
    Arena arena;
    const Value tools = input.tools ? jinja::from_json(arena, *input.tools) : jinja::None();
    return run(arena, jinja::from_json(arena, *input.messages), tools, input);
  }

  // All attempts share one arena, and so one limit on their work.
  MarkedText render_api_messages(const ChatInput& input) const {
    Arena arena;
    const Value given = input.tools ? jinja::from_json(arena, *input.tools) : jinja::None();
    const Value tools = jinja::adapt_tools(arena, given, habits_);
    const Value messages = jinja::from_json(arena, *input.messages);
    const auto render_with = [&](const jinja::TemplateHabits& habits) {
      return run(arena, jinja::adapt_history(arena, messages, tools, habits), tools, input);
    };
    try {
      return render_with(habits_);
    } catch (const Error&) {
      for (const jinja::TemplateHabits& habits : jinja::stricter_habits(habits_)) {
        if (auto prompt = unless_refused([&] { return render_with(habits); })) return *std::move(prompt);
      }
      throw;  // The first refusal is the one about the history as the client sent it.
    }
  }

 private:
  std::optional<std::string> try_render(std::string_view messages, std::string_view tools,
                                        const nlohmann::ordered_json* variables) const {
    Arena arena;
    return unless_refused([&] {
      const ChatInput options{.kwargs = variables};
      return run(arena, *jinja::parse_json(arena, messages), *jinja::parse_json(arena, tools), options).text;
    });
  }

  MarkedText run(Arena& arena, const Value& messages, const Value& tools, const ChatInput& options) const {
    Dict variables;
    variables.set("documents", jinja::None());
    if (options.kwargs && !options.kwargs->is_null()) {
      for (const auto& [name, value] : jinja::from_json(arena, *options.kwargs).dict().entries()) {
        variables.set(name, value);
      }
    }
    // Muse-Glimmer's name for it.
    if (const Value effort = variables.get("reasoning_effort");
        effort.is_string() && !variables.find("reasoning_strength"))
      variables.set("reasoning_strength", effort);
    variables.set("messages", tidy_messages(arena, messages, options, habits_.needs_content_parts));
    variables.set("tools", tools);
    variables.set("add_generation_prompt", options.add_generation_prompt && !options.continue_final_message);
    variables.set("bos_token", jinja::Text(tokens_.bos));
    variables.set("eos_token", jinja::Text(tokens_.eos));

    MarkedText prompt;
    try {
      prompt = jinja::render(arena, program_, variables);
    } catch (const Error& error) {
      fail("the chat template cannot render these messages: {}", error.what());
    }
    if (options.continue_final_message) return cut_at_continuation(prompt);
    return prompt;
  }

  std::string source_;
  jinja::Block program_;
  TemplateTokens tokens_;
  jinja::TemplateHabits habits_;
  EffortLevels efforts_;
};

std::optional<std::string> string_member(const nlohmann::json& object, const std::string& key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? std::optional(found->get<std::string>())
                                                     : std::nullopt;
}

// A checkpoint may hold several templates by name; transformers uses "default" and "tool_use".
std::optional<std::string> find_template(const Checkpoint& checkpoint, const std::string& name) {
  const bool is_default = name == "default";
  if (checkpoint.format() == Checkpoint::Format::kGguf) {
    return string_member(checkpoint.metadata(), "tokenizer.chat_template" + (is_default ? "" : "." + name));
  }
  const std::string file =
      is_default ? "chat_template.jinja" : "additional_chat_templates/" + name + ".jinja";
  if (auto source = checkpoint.read_side_file(file)) return source;
  if (checkpoint.read_side_file("chat_template.jinja")) return std::nullopt;

  const auto config = nlohmann::json::parse(checkpoint.read_side_file("tokenizer_config.json").value_or("{}"),
                                            nullptr, false);
  if (config.is_discarded()) {
    fail("tokenizer_config.json in {} is not JSON.\nDownload it again.", checkpoint.path().string());
  }
  const auto templates = config.find("chat_template");
  if (templates == config.end() || !templates->is_array()) {
    return is_default ? string_member(config, "chat_template") : std::nullopt;
  }
  for (const nlohmann::json& entry : *templates) {
    if (string_member(entry, "name") == name) return string_member(entry, "template");
  }
  return std::nullopt;
}

}  // namespace

struct ChatTemplate::Content {
  Variant plain;
  std::optional<Variant> for_tools;

  const Variant& variant(bool has_tools) const { return has_tools && for_tools ? *for_tools : plain; }
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Content> content) : content_(std::move(content)) {}

ChatTemplate::ChatTemplate(std::string_view source, TemplateTokens tokens)
    : ChatTemplate(std::make_shared<Content>(Content{{source, "the chat template", std::move(tokens)}})) {}

ChatTemplate ChatTemplate::from_file(const std::filesystem::path& path, TemplateTokens tokens) {
  std::ifstream file(path, std::ios::binary);
  std::string source(jinja::kMaxSourceBytes + 1, '\0');
  file.read(source.data(), static_cast<std::streamsize>(source.size()));
  if (!file.is_open() || file.bad())
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  source.resize(file.gcount());
  return ChatTemplate(std::make_shared<Content>(Content{{source, path.string(), std::move(tokens)}}));
}

std::optional<ChatTemplate> ChatTemplate::from_checkpoint(const Checkpoint& checkpoint,
                                                          TemplateTokens tokens) {
  std::optional<std::string> plain = find_template(checkpoint, "default");
  if (!plain) {  // Some multimodal models have theirs only in the file of their processor.
    const std::string file = checkpoint.read_side_file("chat_template.json").value_or("{}");
    plain = string_member(nlohmann::json::parse(file, nullptr, false), "chat_template");
  }
  const std::optional<std::string> for_tools = find_template(checkpoint, "tool_use");
  if (!plain && !for_tools) return std::nullopt;
  const std::string origin = "the chat template of " + checkpoint.path().string();
  Content content{{plain ? *plain : *for_tools, origin, tokens}};
  if (plain && for_tools) content.for_tools.emplace(*for_tools, origin, std::move(tokens));
  return ChatTemplate(std::make_shared<Content>(std::move(content)));
}

MarkedText ChatTemplate::render(const ChatInput& input) const {
  return content_->variant(input.tools && !input.tools->is_null()).render(input);
}

MarkedText ChatTemplate::render_api_messages(const ChatInput& input) const {
  return content_->variant(input.tools && !input.tools->empty()).render_api_messages(input);
}

const EffortLevels& ChatTemplate::efforts() const { return content_->plain.efforts(); }

bool ChatTemplate::shows_tools() const { return content_->variant(true).shows_tools(); }

std::string_view ChatTemplate::source() const { return content_->variant(true).source(); }

}  // namespace stoker
