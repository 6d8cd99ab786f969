// The functions that transformers offers to every template.

#include <ctime>

#include "base/error.h"
#include "base/units.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

Value raise_exception(const Call& call) {
  fail("{}", to_string(call.arena, call.get(0, "message")).text().bytes());
}

Value strftime_now(const Call& call) {
  const Text pattern = call.get(0, "format").text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char buffer[256];
  const size_t size = std::strftime(buffer, sizeof buffer, std::string(pattern.bytes()).c_str(), &local);
  return Writer(call.arena).add(pattern.respelled({buffer, size})).finish();
}

Value make_range(const Call& call) {
  const bool has_start = call.arguments.size() > 1;
  const int64_t stop = call.get(has_start ? 1 : 0, "stop").integer();
  const int64_t step = call.get(2, "step", 1).integer();
  if (step == 0) fail("range() cannot have a step of zero");
  std::vector<Value> numbers;
  for (int64_t i = has_start ? call.arguments[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (numbers.size() == kMaxRange) fail("range() passes the limit of {} items", format_count(kMaxRange));
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return call.arena.make_list(std::move(numbers));
}

// The arguments of Python's `dict`: a dict or pairs, then keywords.
Dict collect_entries(const Call& call) {
  Dict dict;
  for (const Value& source : call.positional()) {
    if (source.is_dict()) {
      call.arena.spend(source.dict().entries().size());
      dict = source.dict();
      continue;
    }
    for (const Value& pair : iterate(call.arena, source)) {
      dict.set(get_item(call.arena, pair, 0), get_item(call.arena, pair, 1));
    }
  }
  for (const std::string& name : call.keywords) dict.set(Text(name), *call.find_keyword(name));
  return dict;
}

Value make_namespace(const Call& call) {
  Dict fields = collect_entries(call);
  call.arena.count_memory(fields.entries().size_bytes());
  return &call.arena.keep(Namespace{std::move(fields)});
}

}  // namespace

const Builtins& global_functions() {
  static const Builtins kFunctions = {
      {"raise_exception", raise_exception},
      {"strftime_now", strftime_now},
      {"range", make_range},
      {"dict", [](const Call& call) { return call.arena.make_dict(collect_entries(call)); }},
      {"namespace", make_namespace},
  };
  return kFunctions;
}

}  // namespace stoker::jinja
