// Most changes to the bytes of JSON only break its syntax. These change its values instead.

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "fuzz.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace stoker::fuzz {
namespace {

using Tree = nlohmann::ordered_json;

constexpr size_t kMostParts = 4;
constexpr size_t kRememberedMembers = 1024;

auto& pick(auto& items, std::mt19937& random) { return items[random() % items.size()]; }

void collect_values(Tree& value, std::vector<Tree*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Tree& inner : value) collect_values(inner, values);
}

void change_value(Tree& root, std::mt19937& random) {
  static const Tree kEdgeCases = Tree::parse(R"([0, 1, -1, 2, 3, 33, 0.5, 1e-320, 1e308, 65536, 2147483647,
      2147483648, 4294967296, 9223372036854775807, -9223372036854775808, 18446744073709551615,
      null, true, false, "", "..", "../a", "/", "#", [], [[]], {}])");
  static std::vector<Tree> seen(kRememberedMembers, Tree{{"", nullptr}});  // Carries keys between inputs.

  std::vector<Tree*> values;
  collect_values(root, values);
  Tree& value = *pick(values, random);
  const auto any_item = [&] { return std::next(value.begin(), static_cast<int>(random() % value.size())); };
  if (value.is_object() && !value.empty()) {
    const auto member = any_item();
    pick(seen, random) = Tree::object({{member.key(), *member}});
  }
  const auto choice = random() % 4;
  if (choice == 0) {
    value = Tree(*pick(values, random));
  } else if (choice == 1 || !value.is_structured()) {
    value = pick(kEdgeCases, random);
  } else if (choice == 2 && !value.empty()) {
    value.erase(any_item());
  } else if (value.is_object()) {
    value.update(pick(seen, random));
  } else {
    value.push_back(Tree(*pick(values, random)));
  }
}

// Empty if the part that it picks is not JSON.
std::string with_changed_json(std::string_view input, std::mt19937& random) {
  std::vector<std::string_view> parts = split_parts(input, kMostParts);
  while (parts.size() > 1 && parts.back().empty()) parts.pop_back();
  std::string_view& part = pick(parts, random);
  Tree tree = Tree::parse(part, nullptr, /*allow_exceptions=*/false);
  if (tree.is_discarded()) return {};
  change_value(tree, random);
  const std::string changed = tree.dump();
  part = changed;
  return fmt::to_string(fmt::join(parts, kPartSeparator));
}

}  // namespace
}  // namespace stoker::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::mt19937 random(seed);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string changed = random() % 3 == 0 ? "" : stoker::fuzz::with_changed_json(input, random);
  if (changed.empty() || changed.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(changed, data);
  return changed.size();
}
