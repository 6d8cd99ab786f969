#include "hub/selection.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/gguf_names.h"
#include "formats/json_object.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

constexpr std::string_view kDefaultVariant = "Q4_K_M";

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !part.empty() && is_word(part.front()) && part.find("--") == std::string_view::npos &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// How well a variant fits the name of a file, from worst to best.
enum class Fit { kNone, kWithin, kEndAfterMtp, kEnd };

// The variant must be whole words: F16 is not in "BF16", nor Q6_K in "Q6_K_L". And the last tag of a name is
// the file's own, so BF16 is not the variant of "Owl-BF16-Q4_K_M".
Fit fit_of(const std::string& stem, const std::string& variant) {
  const std::string name = in_lower_case(stem);
  const size_t start = name.rfind(in_lower_case(variant));
  if (start == std::string::npos) return Fit::kNone;
  const std::string before = name.substr(0, start);
  const std::string after = name.substr(start + variant.size());
  const auto is_one_of = [](char c, std::string_view set) { return set.find(c) != std::string_view::npos; };
  if (!before.empty() && !is_one_of(before.back(), "-_./ ")) return Fit::kNone;
  if (!after.empty()) {
    return is_one_of(after.front(), "-./ ") && !mentions_quantisation(after) ? Fit::kWithin : Fit::kNone;
  }
  // Beside "Owl-Q8_0", "Owl-MTP-Q8_0" is either a draft model or the same model with one.
  return std::ranges::count(words_of_name(before), "mtp") > 0 ? Fit::kEndAfterMtp : Fit::kEnd;
}

// A model that is offered both whole and split counts once.
std::map<std::string, std::string> gguf_files_by_stem(const std::vector<std::string>& files) {
  std::map<std::string, std::string> by_stem;
  for (const std::string& file : files) by_stem.insert_or_assign(gguf_stem(file), file);
  return by_stem;
}

std::string choose_variant(const HubName& name, const std::vector<std::string>& models) {
  const std::string variant = gguf_stem(name.variant.empty() ? kDefaultVariant : name.variant);
  std::map<Fit, std::vector<std::string>> files_by_fit;
  std::vector<std::string> choices;
  for (const auto& [stem, file] : gguf_files_by_stem(models)) {
    if (stem == variant) return file;
    if (const Fit fit = fit_of(stem, variant); fit != Fit::kNone) files_by_fit[fit].push_back(file);
    choices.push_back(excerpt(stem));
  }
  if (!files_by_fit.empty() && files_by_fit.rbegin()->second.size() == 1)
    return files_by_fit.rbegin()->second.front();
  fail("{} has {} for {}. Write {}:VARIANT, where VARIANT is how one of these names ends: {}.",
       name.repository, files_by_fit.empty() ? "no GGUF file" : "several GGUF files", variant,
       name.repository, fmt::join(choices, ", "));
}

// A whole file name means that file, even if it is no model by its name.
bool names_file(const HubName& name, const std::set<std::string>& files) {
  return starts_gguf(name.variant) && files.contains(name.variant);
}

std::filesystem::path gather_gguf(const std::string& first_file, const FetchFile& fetch) {
  std::filesystem::path path = fetch(first_file);
  if (const auto split = GgufSplitName::parse(first_file)) {
    for (int number = 2; number <= split->count; ++number) fetch(split->sibling(number));
  }
  return path;
}

std::filesystem::path gather_folder(const std::set<std::string>& listing, const FetchFile& fetch) {
  const std::filesystem::path config = fetch(std::string(kConfigFile));
  for (const std::string& file : listing) {
    if (std::ranges::count(kSideFiles, file) + std::ranges::count(kPoolingFiles, file) +
            std::ranges::count(kProcessorFiles, file) >
        0)
      fetch(file);
  }
  const std::string weights =
      default_weights_file(parse_json_object(ModelFile(config).content(), config.string()), listing);
  const std::filesystem::path weights_path = fetch(weights);
  if (names_safetensors_index(weights)) {
    for (const std::string& shard : read_safetensors_index(ModelFile(weights_path))) fetch(shard);
  }
  return config.parent_path();
}

// It also names a file in the cache's refs/.
std::string checked_revision(std::string_view text) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-./+").find(c) != std::string_view::npos;
  };
  if (text.empty() || text.starts_with('/') || text.find("..") != std::string_view::npos ||
      !std::ranges::all_of(text, is_allowed))
    fail("'{}' is not the name of a branch, a tag or a commit.", text);
  return std::string(text);
}

// "org/name@REVISION:FILE" for "https://hf.co/org/name/blob/REVISION/FILE". Other text stays as it is.
std::string shorten_hub_address(std::string_view text) {
  std::string_view rest = text;
  for (const std::string_view prefix : {"https://", "www."}) {
    if (rest.starts_with(prefix)) rest.remove_prefix(prefix.size());
  }
  if (!rest.starts_with("hf.co/") && !rest.starts_with("huggingface.co/")) return std::string(text);
  rest = rest.substr(0, rest.find('?')).substr(rest.find('/') + 1);
  if (rest.ends_with('/')) rest.remove_suffix(1);
  const size_t end = rest.find('/', rest.find('/') + 1);
  for (const std::string_view view : {"/tree/", "/blob/", "/resolve/"}) {
    if (end == std::string_view::npos || !rest.substr(end).starts_with(view)) continue;
    std::string place(rest.substr(end + view.size()));
    if (const size_t slash = place.find('/'); slash != std::string::npos) place[slash] = ':';
    return fmt::format("{}@{}", rest.substr(0, end), place);
  }
  return std::string(rest);
}

std::optional<HubName> parse_repository_and_variant(std::string_view text) {
  const std::string_view repository = text.substr(0, text.find(':'));
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1))) {
    return std::nullopt;
  }
  if (repository != text) {
    const std::string_view variant = text.substr(repository.size() + 1);
    // An unset variable in a script leaves this, and the default may be another quantisation than was meant.
    if (gguf_stem(variant).empty())
      fail("{} names no variant. Add one, such as Q4_K_M, or leave out the colon.", text);
    return HubName{std::string(repository), std::string(variant)};
  }
  if (text.ends_with(".gguf") || text.ends_with(".safetensors")) return std::nullopt;
  return HubName{std::string(repository), ""};
}

}  // namespace

std::optional<HubName> HubName::parse(std::string_view text) {
  const std::string plain = shorten_hub_address(text);
  const size_t at = plain.find('@');
  const size_t colon = std::min(plain.find(':'), plain.size());
  if (at > colon) return parse_repository_and_variant(plain);
  if (colon == plain.size() && holds_weights(plain)) return std::nullopt;
  std::optional<HubName> name = parse_repository_and_variant(plain.substr(0, at) + plain.substr(colon));
  if (name) name->revision = checked_revision(plain.substr(at + 1, colon - at - 1));
  return name;
}

std::vector<std::string> variants_among(const std::set<std::string>& listing) {
  std::vector<std::string> variants;
  if (has_safetensors_model(listing)) return variants;
  for (const auto& [stem, file] : gguf_files_by_stem(gguf_models_among(listing))) variants.push_back(stem);
  return variants;
}

std::string choose_model(const HubName& name, const std::set<std::string>& listing) {
  if (name.variant.empty() && has_safetensors_model(listing)) return std::string(kConfigFile);
  if (names_file(name, listing)) return name.variant;
  const std::vector<std::string> models = gguf_models_among(listing);
  if (models.empty() && name.variant.empty())
    fail("{} has no safetensors or GGUF weights. Use a repository that has them.", name.repository);
  if (models.empty()) {
    fail("{} has no GGUF files. Leave out \":{}\", or name a repository that has them.", name.repository,
         name.variant);
  }
  const std::map<std::string, std::string> by_stem = gguf_files_by_stem(models);
  if (name.variant.empty() && by_stem.size() == 1) return by_stem.begin()->second;
  return choose_variant(name, models);
}

std::string choose_model_among_some(const HubName& name, const std::set<std::string>& cached) {
  std::string chosen = choose_model(name, cached);
  if (!holds_weights(chosen) || names_file(name, cached)) return chosen;
  const bool is_merely_alone = name.variant.empty() && mentions_quantisation(chosen) &&
                               fit_of(gguf_stem(chosen), std::string(kDefaultVariant)) == Fit::kNone;
  if (is_merely_alone || names_draft_model(chosen))
    fail("{} may not be what the name means.", excerpt(chosen));
  return chosen;
}

bool holds_weights(std::string_view file) {
  return file.ends_with(".gguf") || file.ends_with(".safetensors");
}

std::filesystem::path gather_model(const std::string& chosen, const std::set<std::string>& listing,
                                   const FetchFile& fetch) {
  return holds_weights(chosen) ? gather_gguf(chosen, fetch) : gather_folder(listing, fetch);
}

}  // namespace stoker
