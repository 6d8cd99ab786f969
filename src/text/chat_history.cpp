#include "text/chat_history.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/sha256.h"
#include "text/jinja/json.h"

namespace stoker::jinja {
namespace {

bool spells(const Value& value, std::string_view text) {
  return value.is_string() && value.text().bytes() == text;
}
bool has_role(const Dict& message, std::string_view role) { return spells(message.get("role"), role); }

class HistoryAdapter {
 public:
  HistoryAdapter(Arena& arena, const TemplateHabits& habits) : arena_(arena), habits_(habits) {}

  void add(Dict message) {
    message.set("content", flatten(message.get("content")));
    if (has_role(message, "developer")) message.set("role", "system");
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
      if (follows("tool")) turns_.push_back(empty_answer());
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

  static Dict empty_answer() {
    Dict answer;
    answer.set("role", "assistant");
    answer.set("content", "");
    return answer;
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

  // Text that is no JSON object, as a call cut short leaves it, is the template's to take or refuse.
  Value adapt_arguments(const Value& arguments) {
    if (!arguments.is_truthy()) return arena_.make_dict(Dict());
    if (!arguments.is_string()) return arguments;
    const std::optional<Value> parsed = parse_json(arena_, arguments.text().bytes());
    return parsed && parsed->is_dict() ? *parsed : arguments;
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
    turns_.push_back(empty_answer());
    turns_.back().set("tool_calls", arena_.make_list({held_calls_.back()}));
    held_calls_.pop_back();
  }

  Arena& arena_;
  const TemplateHabits& habits_;
  std::vector<Dict> turns_;
  std::vector<Value> held_calls_;  // The next one last.
};

std::string trial_turn(std::string_view role, std::string_view content) {
  return fmt::format(R"({{"role": "{}", "content": "{}"}})", role, content);
}

std::string trial_call(std::string_view id) {
  return fmt::format(R"({{"id": "{}", "type": "function", "function": {{"name": "f", "arguments": {{}}}}}})",
                     id);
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

  return {
      .keeps_later_system_messages = with_later_system.find("@later@", earlier) != std::string::npos,
      .needs_alternating_roles = !render(fmt::format("[{0}, {0}]", user), "[]"),
      .needs_short_call_ids = takes_calls(call) && !takes_calls(trial_call("call_0123456789")),
      .takes_one_call_per_turn = takes_calls(call) && !takes_calls(call + ", " + call),
      .needs_tool_list = !render(fmt::format("[{}]", user), "null"),
  };
}

Value adapt_history(Arena& arena, const Value& messages, const TemplateHabits& habits) {
  HistoryAdapter adapter(arena, habits);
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

}  // namespace stoker::jinja
