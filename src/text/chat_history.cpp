#include "text/chat_history.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/sha256.h"
#include "text/jinja/json.h"
#include "text/tool_text.h"

namespace stoker::jinja {
namespace {

bool spells(const Value& value, std::string_view text) {
  return value.is_string() && value.text().bytes() == text;
}
bool has_role(const Dict& message, std::string_view role) { return spells(message.get("role"), role); }

class HistoryAdapter {
 public:
  HistoryAdapter(Arena& arena, const Value& tools, const TemplateHabits& habits)
      : arena_(arena), habits_(habits) {
    if (!habits.shows_tools && tools.is_truthy()) {
      add(make_turn("system", describe_tools(arena, tools)));
      takes_system_prompt_ = true;
    }
  }

  void add(Dict message) {
    message.set("content", flatten(message.get("content")));
    if (has_role(message, "developer")) message.set("role", "system");
    if (std::exchange(takes_system_prompt_, false) && has_role(message, "system")) return merge(message);
    if (has_role(message, "system") && !habits_.takes_system_messages) message.set("role", "user");
    if (has_role(message, "tool") && !habits_.shows_tools) {
      message = make_turn("user", write_result(arena_, message.get("content")));
      if (follows("user")) return merge(message);
    }
    if (const Value* id = message.find("tool_call_id")) message.set("tool_call_id", adapt_id(*id));
    if (message.find("tool_calls")) return add_with_calls(std::move(message));

    if (has_role(message, "tool")) {
      release_call_for(message.get("tool_call_id"));
    } else {
      release_all_calls();
    }
    if (has_role(message, "system") && !turns_.empty()) {
      if (turns_.size() == 1 && follows("system") && !habits_.keeps_later_system_messages)
        return merge(message);
      if (!habits_.keeps_later_system_messages) message.set("role", "user");
    }
    if (has_role(message, "user") && habits_.needs_alternating_roles) {
      if (follows("user")) return merge(message);
      if (follows("tool")) turns_.push_back(make_turn("assistant", ""));
    }
    turns_.push_back(std::move(message));
  }

  Value finish() {
    release_all_calls();
    std::vector<Value> messages;
    messages.reserve(turns_.size());
    for (Dict& turn : turns_) messages.push_back(arena_.make_dict(std::move(turn)));
    return arena_.make_list(std::move(messages));
  }

 private:
  bool follows(std::string_view role) const { return !turns_.empty() && has_role(turns_.back(), role); }

  static Dict make_turn(Text role, Text content) {
    Dict turn;
    turn.set("role", role);
    turn.set("content", content);
    return turn;
  }

  void merge(const Dict& message) {
    const Value before = arena_.join_strings(turns_.back().get("content"), "\n\n");
    turns_.back().set("content", arena_.join_strings(before, message.get("content")));
  }

  Value flatten(const Value& content) {
    if (content.is_string()) return content;
    if (content.is_undefined() || content.is_none()) return "";
    if (!content.is_list()) content.refuse("a string or a list of text parts as content");
    Writer out(arena_);
    Text separator;
    for (const Value& part : content.list().items()) {
      const Value text = part.is_dict() ? part.dict().get("text") : part;
      if (!text.is_string()) fail("content holds a part without text, and this model reads only text");
      out.add(std::exchange(separator, "\n")).add_string(text);
    }
    return out.finish();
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
    const std::optional<Value> parsed = parse_json(arena_, arguments.text().bytes());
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
    release_all_calls();
    const Value given = message.get("tool_calls");
    std::vector<Value> calls;
    if (given.is_truthy()) {
      for (const Value& call : given.list().items()) calls.push_back(adapt_call(call.dict()));
    }
    if (!habits_.shows_tools) {
      message.set("content", write_calls(arena_, message.get("content"), calls));
      calls.clear();
    }
    if (habits_.takes_one_call_per_turn && calls.size() > 1) {
      held_calls_.assign(calls.rbegin(), calls.rend() - 1);
      calls.resize(1);
    }
    // Templates test for the key as often as for its items, and None is dropped before they run.
    message.set("tool_calls", calls.empty() ? None() : arena_.make_list(std::move(calls)));
    turns_.push_back(std::move(message));
  }

  // Parallel calls become turns of one call, each just before its result.
  void release_call_for(const Value& id) {
    if (held_calls_.empty() || !id.is_string()) return;
    if (spells(held_calls_.back().dict().get("id"), id.text().bytes())) release_call();
  }

  void release_all_calls() {
    while (!held_calls_.empty()) release_call();
  }

  void release_call() {
    turns_.push_back(make_turn("assistant", ""));
    turns_.back().set("tool_calls", arena_.make_list({held_calls_.back()}));
    held_calls_.pop_back();
  }

  Arena& arena_;
  const TemplateHabits& habits_;
  bool takes_system_prompt_ = false;  // The first turn describes the tools, and the client's own may join it.
  std::vector<Dict> turns_;
  std::vector<Value> held_calls_;  // The next one last.
};

std::string trial_turn(std::string_view role, std::string_view content) {
  return fmt::format(R"({{"role": "{}", "content": "{}"}})", role, content);
}

std::string trial_call(std::string_view id, std::string_view arguments = "{}") {
  return fmt::format(R"({{"id": "{}", "type": "function", "function": {{"name": "f", "arguments": {}}}}})",
                     id, arguments);
}

}  // namespace

TemplateHabits observe_habits(const TrialRender& render) {
  const std::string user = trial_turn("user", "Hello");
  const auto takes_calls = [&](std::string_view calls) {
    const std::string answer =
        fmt::format(R"({{"role": "assistant", "content": "", "tool_calls": [{}]}})", calls);
    return render(fmt::format("[{}, {}]", user, answer), "[]").has_value();
  };
  const std::string call = trial_call("abc123XYZ");

  const std::string with_later_system =
      render(fmt::format("[{}, {}, {}, {}]", user, trial_turn("assistant", "@earlier@"),
                         trial_turn("system", "@later@"), user),
             "[]")
          .value_or("");
  const size_t earlier = with_later_system.find("@earlier@");

  const std::string tool = R"([{"type": "function", "function": {"name": "@tool@", "description": "",
                                "parameters": {"type": "object", "properties": {}}}}])";
  const auto shows = [](const std::optional<std::string>& text, std::string_view part) {
    return text && text->find(part) != std::string::npos;
  };

  return {
      .shows_tools = shows(render(fmt::format("[{}]", user), tool), "@tool@"),
      .takes_system_messages =
          shows(render(fmt::format("[{}, {}]", trial_turn("system", "@first@"), user), "[]"), "@first@"),
      .keeps_later_system_messages = with_later_system.find("@later@", earlier) != std::string::npos,
      .needs_alternating_roles = !render(fmt::format("[{0}, {0}]", user), "[]"),
      .needs_short_call_ids = takes_calls(call) && !takes_calls(trial_call("call_0123456789")),
      .takes_one_call_per_turn = takes_calls(call) && !takes_calls(call + ", " + call),
      .needs_object_arguments = takes_calls(call) && !takes_calls(trial_call("abc123XYZ", R"("text")")),
      .needs_tool_list = !render(fmt::format("[{}]", user), "null"),
      .needs_full_tools =
          !render(fmt::format("[{}]", user), R"([{"type": "function", "function": {"name": "f"}}])"),
  };
}

Value adapt_history(Arena& arena, const Value& messages, const Value& tools, const TemplateHabits& habits) {
  HistoryAdapter adapter(arena, tools, habits);
  const std::span<const Value> items = messages.list().items();
  for (size_t i = 0; i < items.size(); ++i) {
    try {
      adapter.add(items[i].dict());
    } catch (const Error& error) {
      fail("messages[{}]: {}", i, error.what());
    }
  }
  return adapter.finish();
}

Value adapt_tools(Arena& arena, const Value& tools, const TemplateHabits& habits) {
  if (!tools.is_truthy()) return habits.needs_tool_list ? arena.make_list({}) : None();
  if (!habits.needs_full_tools) return tools;
  const Value no_parameters = arena.make_dict({"type", "object", "properties", arena.make_dict(Dict())});
  std::vector<Value> full;
  for (const Value& given : tools.list().items()) {
    Dict tool = given.dict();
    Dict function = tool.get("function").dict();
    if (!function.get("description").is_string()) function.set("description", "");
    if (!function.get("parameters").is_dict()) function.set("parameters", no_parameters);
    tool.set("function", arena.make_dict(std::move(function)));
    full.push_back(arena.make_dict(std::move(tool)));
  }
  return arena.make_list(std::move(full));
}

}  // namespace stoker::jinja
