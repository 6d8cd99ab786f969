#include "text/chat_history.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "base/sha256.h"
#include "text/chat_template.h"
#include "text/jinja/json.h"
#include "text/jinja/print.h"
#include "text/lone_surrogates.h"
#include "text/tool_text.h"

namespace stoker::jinja {
namespace {

bool spells(const Value& value, std::string_view text) {
  return value.is_string() && value.text().bytes() == text;
}
bool has_role(const Dict& message, std::string_view role) { return spells(message.get("role"), role); }

std::string_view stripped_content(const Dict& message) {
  return strip_space(message.get("content").text()).bytes();
}

// Agents slip notes into a tool loop: as system turns, or as user turns that consist of markup, such as
// <system-reminder> and <environment_details>. People do not write like that.
bool is_reminder(const Dict& message) {
  if (!has_role(message, "user")) return has_role(message, "system");
  const std::string_view text = stripped_content(message);
  if (!text.starts_with('<')) return text.empty();
  const std::string_view last_tag = text.substr(text.rfind('<'));
  return last_tag.starts_with("</") && last_tag.ends_with('>');
}

// Qwen's templates take a user turn that is wrapped like a tool's result for one.
bool is_question(const Dict& message) {
  if (!has_role(message, "user")) return false;
  const std::string_view text = stripped_content(message);
  return !text.starts_with("<tool_response>") || !text.ends_with("</tool_response>");
}

// Moves each result up to the turn of its call, in the order of the calls.
void gather_results(std::vector<Value>& messages) {
  using Place = std::pair<size_t, size_t>;  // A turn, and a call in it counted from 1.
  std::map<std::string_view, Place> calls;
  std::multimap<Place, Value> ordered;
  for (const Value& message : messages) {
    Place place{ordered.size(), 0};
    if (const Value listed = message.dict().get("tool_calls"); listed.is_list()) {
      size_t count = 0;
      for (const Value& call : listed.list().items()) {
        const Value id = call.dict().get("id");
        if (id.is_string()) calls[id.text().bytes()] = {place.first, ++count};
      }
    }
    const Value id = message.dict().get("tool_call_id");
    if (has_role(message.dict(), "tool") && id.is_string()) {
      if (const auto call = calls.find(id.text().bytes()); call != calls.end()) place = call->second;
    }
    ordered.emplace(place, message);
  }
  std::ranges::transform(ordered, messages.begin(), [](const auto& entry) { return entry.second; });
}

// A model that explains its own format writes the tags as text. With a space between them they pass.
void loosen_channel_tags(Arena& arena, Dict& message) {
  for (const char* field : {"content", "reasoning_content"}) {
    if (!message.get(field).is_string()) continue;
    Text rest = message.get(field).text();
    Writer out(arena);
    for (size_t at = 0; (at = rest.bytes().find("<|message|>")) != std::string_view::npos;) {
      out.add(rest.slice(0, at)).add(" ").add(rest.slice(at, at + 1));
      rest = rest.from(at + 1);
    }
    message.set(field, out.add(rest).finish());
  }
}

Value with_text_defaults(Arena& arena, const Value& parameters) {
  if (!parameters.is_dict() || !parameters.dict().get("properties").is_dict()) return parameters;
  Dict properties;
  for (const auto& [name, schema] : parameters.dict().get("properties").dict().entries()) {
    properties.set(name, schema);
    if (!schema.is_dict() || !(schema.dict().find("enum") || schema.dict().find("oneOf"))) continue;
    const Value* value = schema.dict().find("default");
    if (value == nullptr || value->is_string()) continue;
    Dict changed = schema.dict();
    changed.set("default", to_json(arena, *value, {}));
    properties.set(name, arena.make_dict(std::move(changed)));
  }
  Dict changed = parameters.dict();
  changed.set("properties", arena.make_dict(std::move(properties)));
  return arena.make_dict(std::move(changed));
}

class HistoryAdapter {
 public:
  HistoryAdapter(Arena& arena, const Value& tools, const TemplateHabits& habits)
      : arena_(arena), habits_(habits), has_tools_(tools.is_truthy()) {
    if (!habits.shows_tools && has_tools_) {
      add(make_turn("system", describe_tools(arena, tools)));
      takes_system_prompt_ = true;
    }
  }

  void add(Dict message) {
    if (!message.get("content").is_truthy()) message.set("content", "");
    if (habits_.refuses_channel_tags && has_role(message, "assistant")) loosen_channel_tags(arena_, message);
    if (std::exchange(takes_system_prompt_, false) && has_role(message, "system")) return merge(message);
    if (has_role(message, "tool")) return add_result(std::move(message));
    if (joins_a_result(message)) return follows("tool") ? merge(message) : reminders_.push_back(message);
    end_tool_round();
    if (has_role(message, "system")) return add_system_turn(std::move(message));
    if (message.find("tool_calls")) return add_with_calls(std::move(message));
    add_text_turn(std::move(message));
  }

  Value finish() {
    end_tool_round();
    if (habits_.needs_user_turn && std::ranges::none_of(turns_, is_question)) {
      const auto is_system = [](const Dict& turn) { return has_role(turn, "system"); };
      turns_.insert(std::ranges::find_if_not(turns_, is_system), make_turn("user", ""));
    }
    std::vector<Value> messages;
    messages.reserve(turns_.size());
    for (Dict& turn : turns_) messages.push_back(arena_.make_dict(std::move(turn)));
    return arena_.make_list(std::move(messages));
  }

 private:
  bool follows(std::string_view role) const { return !turns_.empty() && has_role(turns_.back(), role); }
  bool follows_calls() const { return !turns_.empty() && turns_.back().get("tool_calls").is_truthy(); }

  static Dict make_turn(Text role, Text content) {
    Dict turn;
    turn.set("role", role);
    turn.set("content", content);
    return turn;
  }

  // Adds the message's text to the last turn.
  void merge(const Dict& message) {
    const Value added = message.get("content");
    if (!added.is_truthy()) return;
    const Value before = arena_.join_strings(turns_.back().get("content"), "\n\n");
    turns_.back().set("content", arena_.join_strings(before, added));
  }

  // As a user turn, a reminder would make such a template render the whole tool loop differently, which
  // loses the model's reasoning and the cached prompt. As part of a tool's result it does not.
  bool joins_a_result(const Dict& message) const {
    if (!habits_.user_turn_rewrites_history || !(follows("tool") || follows_calls())) return false;
    // Images are matched with their tokens by their order, so one must not wait for a later result.
    if (follows_calls() && stripped_content(message).find(kImageMark) != std::string_view::npos) return false;
    return is_reminder(message) && !(has_role(message, "system") && habits_.keeps_later_system_messages);
  }

  void end_tool_round() {
    while (!held_calls_.empty()) release_call();
    for (const Dict& reminder : std::exchange(reminders_, {})) {
      add_text_turn(make_turn("user", reminder.get("content").text()));
    }
  }

  void add_system_turn(Dict message) {
    if (habits_.takes_system_messages) {
      if (turns_.empty() || habits_.keeps_later_system_messages) return turns_.push_back(std::move(message));
      if (turns_.size() == 1 && follows("system")) return merge(message);
    }
    message.set("role", "user");
    add_text_turn(std::move(message));
  }

  // Where roles must alternate, calls and results do not count. An empty turn stands in for a missing one.
  void add_text_turn(Dict message) {
    const bool is_user = has_role(message, "user");
    if (habits_.needs_alternating_roles && is_user != is_users_turn_) {
      if (follows(is_user ? "user" : "assistant") && !follows_calls()) return merge(message);
      turns_.push_back(make_turn(is_user ? "assistant" : "user", ""));
    }
    turns_.push_back(std::move(message));
    is_users_turn_ = !is_user;
    has_user_turn_ = has_user_turn_ || is_user || habits_.needs_alternating_roles;
  }

  // Agents that shorten their history can leave one that starts in the middle of a tool loop.
  void ensure_user_turn_for_tools() {
    if (has_tools_ && habits_.needs_user_turn_for_tools && !has_user_turn_)
      add_text_turn(make_turn("user", ""));
  }

  void add_result(Dict message) {
    const bool is_stray = habits_.needs_results_after_calls && !follows_calls() && !follows("tool");
    if (!habits_.shows_calls || is_stray) {
      Dict as_text = make_turn("user", write_result(arena_, message.get("content")));
      return follows("user") ? merge(as_text) : add_text_turn(std::move(as_text));
    }
    ensure_user_turn_for_tools();
    if (const Value* id = message.find("tool_call_id")) message.set("tool_call_id", adapt_id(*id));
    release_call_for(message.get("tool_call_id"));
    turns_.push_back(std::move(message));
    for (const Dict& reminder : std::exchange(reminders_, {})) merge(reminder);
  }

  // An id maps to the same short one in every request: the one that the model wrote, if it ends in that.
  Value adapt_id(const Value& id) {
    constexpr size_t kLength = 9;
    if (!habits_.needs_short_call_ids || !id.is_string()) return id;
    const std::string_view bytes = id.text().bytes();
    const auto is_plain = [](unsigned char byte) { return std::isalnum(byte) != 0; };
    const Text tail = id.text().from(bytes.rfind('_') + 1);
    if (tail.size() == kLength && std::ranges::all_of(tail.bytes(), is_plain)) return tail;
    return arena_.make_text(
        to_hex(Sha256().add(std::as_bytes(std::span(bytes))).finish()).substr(0, kLength));
  }

  // Text that is no JSON object, as a call cut short leaves it, must not make the whole conversation fail.
  Value adapt_arguments(const Value& arguments) {
    if (!arguments.is_truthy()) return arena_.make_dict(Dict());
    if (!arguments.is_string()) return arguments;
    const std::string_view text = arguments.text().bytes();
    const std::optional<std::string> mended = mend_lone_surrogates(text);
    const std::optional<Value> parsed = parse_json(arena_, mended ? *mended : text);
    if (parsed && parsed->is_dict()) return *parsed;
    return habits_.needs_object_arguments ? arena_.make_dict({"arguments", arguments}) : arguments;
  }

  Value adapt_call(Dict call) {
    // Mistral's template prints this object whole, so its keys go in the order in which models write them.
    const Dict& given = call.get("function").dict();
    call.set("function", arena_.make_dict({"name", given.get("name").text(), "arguments",
                                           adapt_arguments(given.get("arguments"))}));
    if (!call.find("type")) call.set("type", "function");
    if (const Value* id = call.find("id")) call.set("id", adapt_id(*id));
    return arena_.make_dict(std::move(call));
  }

  void add_with_calls(Dict message) {
    const Value given = message.get("tool_calls");
    std::vector<Value> calls;
    if (given.is_truthy()) {
      for (const Value& call : given.list().items()) calls.push_back(adapt_call(call.dict()));
    }
    if (calls.empty() || !habits_.shows_calls) {
      message.set("content", write_calls(arena_, message.get("content"), calls));
      // Templates test for the key as often as for its items, and None is dropped before they run.
      message.set("tool_calls", None());
      return add_text_turn(std::move(message));
    }
    ensure_user_turn_for_tools();
    if (habits_.takes_one_text_per_call) move_content_to_reasoning(message);
    if (habits_.takes_one_call_per_turn) {
      held_calls_.assign(calls.rbegin(), calls.rend() - 1);
      calls.resize(1);
    }
    message.set("tool_calls", arena_.make_list(std::move(calls)));
    turns_.push_back(std::move(message));
  }

  void move_content_to_reasoning(Dict& message) {
    const Value reasoning = message.get("reasoning_content");
    const Value content = message.get("content");
    if (!content.is_string() || !content.is_truthy()) return;
    const bool has_reasoning = reasoning.is_string() && reasoning.is_truthy();
    const Value before = has_reasoning ? arena_.join_strings(reasoning, "\n\n") : Value("");
    message.set("reasoning_content", arena_.join_strings(before, content));
    message.set("content", "");
  }

  // Parallel calls become turns of one call, each just before its result.
  void release_call_for(const Value& id) {
    if (held_calls_.empty() || !id.is_string()) return;
    if (spells(held_calls_.back().dict().get("id"), id.text().bytes())) release_call();
  }

  void release_call() {
    turns_.push_back(make_turn("assistant", ""));
    turns_.back().set("tool_calls", arena_.make_list({held_calls_.back()}));
    held_calls_.pop_back();
  }

  Arena& arena_;
  const TemplateHabits& habits_;
  const bool has_tools_;
  bool takes_system_prompt_ = false;  // The first turn describes the tools, and the client's own may join it.
  bool is_users_turn_ = true;
  bool has_user_turn_ = false;
  std::vector<Dict> turns_;
  std::vector<Value> held_calls_;  // The next one last.
  std::vector<Dict> reminders_;    // They came between a call and its result, and wait for the result.
};

}  // namespace

Value adapt_history(Arena& arena, const Value& messages, const Value& tools, const TemplateHabits& habits) {
  HistoryAdapter adapter(arena, tools, habits);
  std::vector<Value> ordered(messages.list().items().begin(), messages.list().items().end());
  if (habits.needs_results_after_calls || habits.takes_one_call_per_turn) gather_results(ordered);
  for (const Value& message : ordered) adapter.add(message.dict());
  return adapter.finish();
}

Value adapt_tools(Arena& arena, const Value& tools, const TemplateHabits& habits) {
  if (!tools.is_truthy()) return habits.needs_tool_list ? arena.make_list({}) : None();
  if (!habits.needs_full_tools && !habits.needs_text_defaults) return tools;
  const Value no_parameters = arena.make_dict({"type", "object", "properties", arena.make_dict(Dict())});
  std::vector<Value> full;
  for (const Value& given : tools.list().items()) {
    Dict tool = given.dict();
    Dict function = tool.get("function").dict();
    if (!function.get("description").is_string()) function.set("description", "");
    if (!function.get("parameters").is_dict()) function.set("parameters", no_parameters);
    if (habits.needs_text_defaults)
      function.set("parameters", with_text_defaults(arena, function.get("parameters")));
    tool.set("function", arena.make_dict(std::move(function)));
    full.push_back(arena.make_dict(std::move(tool)));
  }
  return arena.make_list(std::move(full));
}

}  // namespace stoker::jinja
