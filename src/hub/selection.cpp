#include "hub/selection.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "formats/gguf.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

constexpr std::string_view kDefaultVariant = "Q4_K_M";
constexpr std::string_view kNameSeparators = "-_./";

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !part.empty() && is_word(part.front()) && part.find("--") == std::string_view::npos &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

// Without ".gguf" and the numbers of a split.
std::string gguf_stem(std::string_view file) {
  if (const auto split = GgufSplitName::parse(file)) return split->stem;
  return std::string(file.ends_with(".gguf") ? file.substr(0, file.rfind('.')) : file);
}

// "model-BF16" ends with the variant "bf16", but not with "F16".
bool ends_with_variant(std::string_view stem, std::string_view variant) {
  if (variant.size() > stem.size()) return false;
  const size_t start = stem.size() - variant.size();
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return (start == 0 || kNameSeparators.find(stem[start - 1]) != std::string_view::npos) &&
         std::ranges::equal(stem.substr(start), variant, {}, lower, lower);
}

std::string choose_gguf(const HubName& name, const std::set<std::string>& available) {
  std::map<std::string, std::string> file_by_stem;  // A model offered both whole and split counts once.
  for (const std::string& file : available) {
    if (names_gguf_model(file)) file_by_stem.insert_or_assign(gguf_stem(file), file);
  }
  if (file_by_stem.empty()) {
    if (name.variant.empty())
      fail("{} has no safetensors or GGUF weights. Use a repository that has them.", name.repository);
    fail("{} has no GGUF files. Leave out \":{}\", or name a repository that has them.", name.repository,
         name.variant);
  }
  if (name.variant.empty() && file_by_stem.size() == 1) return file_by_stem.begin()->second;

  const std::string variant = gguf_stem(name.variant.empty() ? kDefaultVariant : name.variant);
  if (file_by_stem.contains(variant)) return file_by_stem.at(variant);
  std::vector<std::string> matches;
  std::vector<std::string> choices;
  for (const auto& [stem, file] : file_by_stem) {
    if (ends_with_variant(stem, variant)) matches.push_back(file);
    choices.push_back(excerpt(stem));
  }
  if (matches.size() == 1) return matches.front();
  fail("{} has {} for {}. Write {}:VARIANT, where VARIANT is how one of these names ends: {}.",
       name.repository, matches.empty() ? "no GGUF file" : "several GGUF files", variant, name.repository,
       fmt::join(choices, ", "));
}

std::filesystem::path gather_gguf(const std::string& first_file, const FetchFile& fetch) {
  std::filesystem::path path = fetch(first_file);
  if (const auto split = GgufSplitName::parse(first_file)) {
    for (int number = 2; number <= split->count; ++number) fetch(split->sibling(number));
  }
  return path;
}

std::filesystem::path gather_folder(const std::set<std::string>& available, const FetchFile& fetch) {
  std::filesystem::path folder = fetch("config.json").parent_path();
  for (const char* file :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
        "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    if (available.contains(file)) fetch(file);
  }
  if (available.contains(std::string(kSafetensorsFile))) {
    fetch(std::string(kSafetensorsFile));
  } else {
    for (const std::string& shard : read_safetensors_index(ModelFile(fetch(std::string(kSafetensorsIndex)))))
      fetch(shard);
  }
  return folder;
}

}  // namespace

std::optional<HubName> HubName::parse(std::string_view text) {
  const std::string_view repository = text.substr(0, text.find(':'));
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1))) {
    return std::nullopt;
  }
  if (repository != text)
    return HubName{std::string(repository), std::string(text.substr(repository.size() + 1))};
  if (text.ends_with(".gguf") || text.ends_with(".safetensors")) return std::nullopt;
  return HubName{std::string(repository), ""};
}

std::filesystem::path gather_model(const HubName& name, const std::set<std::string>& available,
                                   const FetchFile& fetch) {
  const bool has_safetensors =
      available.contains(std::string(kSafetensorsFile)) || available.contains(std::string(kSafetensorsIndex));
  if (name.variant.empty() && has_safetensors) return gather_folder(available, fetch);
  return gather_gguf(choose_gguf(name, available), fetch);
}

}  // namespace stoker
