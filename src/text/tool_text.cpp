#include "text/tool_text.h"

#include "text/jinja/print.h"

namespace stoker::jinja {

Text describe_tools(Arena& arena, const Value& tools) {
  Writer out(arena);
  out.add("You can call these tools:\n<tools>\n");
  for (const Value& tool : tools.list().items()) out.add(to_json(arena, tool, {})).add("\n");
  out.add(
      "</tools>\n\nTo call one, write:\n"
      "<tool_call>\n{\"name\": <its name>, \"arguments\": <a JSON object>}\n</tool_call>");
  return out.finish();
}

Text write_calls(Arena& arena, const Value& content, std::span<const Value> calls) {
  Writer out(arena);
  out.add_string(content);
  Text separator = content.is_truthy() ? "\n" : "";
  for (const Value& call : calls) {
    out.add(std::exchange(separator, "\n")).add("<tool_call>\n");
    out.add(to_json(arena, call.dict().get("function"), {})).add("\n</tool_call>");
  }
  return out.finish();
}

Text write_result(Arena& arena, const Value& content) {
  return Writer(arena).add("<tool_response>\n").add_string(content).add("\n</tool_response>").finish();
}

}  // namespace stoker::jinja
