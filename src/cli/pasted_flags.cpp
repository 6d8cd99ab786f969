#include "cli/pasted_flags.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/text_lists.h"
#include "cli/command.h"
#include "cli/config_file.h"
#include "cli/pasted_speculation.h"
#include "tools/flags/foreign_flags.h"

namespace stoker::cli {
namespace {

constexpr int kMostPastedCards = 16;

// One flag of the command line, with its value.
struct PastedFlag {
  std::string typed;
  std::optional<std::string> value;
  const ForeignFlag* foreign = nullptr;  // Null for Stoker's own.
  std::vector<std::string> further_values;
};

// vLLM gives these flags all the words up to the next flag.
bool takes_several_words(std::string_view name) {
  return name == "--served-model-name" || name == "--api-key" || name == "--cudagraph-capture-sizes" ||
         name == "--allowed-media-domains";
}

int64_t signed_count(const std::string& text) { return integer_between(-2, INT32_MAX)(text); }

nlohmann::json parse_pasted_object(const std::string& text) {
  nlohmann::json object = nlohmann::json::parse(text, nullptr, false);
  if (!object.is_object()) fail("it must be a JSON object");
  return object;
}

class Translator {
 public:
  explicit Translator(const Options& own) : own_(own) {}

  Translation translate(std::span<const std::string> arguments) && {
    while (!arguments.empty()) read_next(arguments);
    if (!is_model_named()) take_model_from_values();
    for (const PastedFlag& flag : flags_) translate_one(flag);
    if (refusals_.empty()) take_key_from_environment();
    if (!refusals_.empty()) throw UsageError(fmt::to_string(fmt::join(refusals_, "\n       ")));
    if (!cards_.empty() && !find("--device"))
      emit("--device", fmt::format("cuda:{}", fmt::join(cards_, ",cuda:")));
    emit_speculation();
    std::ranges::move(rest_, std::back_inserter(result_.arguments));
    return std::move(result_);
  }

 private:
  void read_next(std::span<const std::string>& arguments) {
    const std::string& word = arguments.front();
    if (word == "--") {
      rest_.insert(rest_.end(), arguments.begin(), arguments.end());
      arguments = {};
      return;
    }
    arguments = arguments.subspan(1);
    PastedFlag flag{.typed = word.substr(0, word.find('='))};
    if (flag.typed != word) flag.value = word.substr(flag.typed.size() + 1);
    const auto own = std::ranges::find(own_.all(), with_dashes(flag.typed), &Option::names);
    const bool is_own = own != own_.all().end() || flag.typed == "--config";
    if (word.starts_with('-') && !is_own) flag.foreign = find_foreign(flag.typed);
    if (!word.starts_with('-') || (!is_own && flag.foreign == nullptr)) return rest_.push_back(word);

    const bool has_value = is_own ? own == own_.all().end() || !own->value_name.empty()
                                  : !arguments.empty() && takes(*flag.foreign, arguments.front());
    if (!flag.value && has_value && !arguments.empty()) {
      flag.value = arguments.front();
      arguments = arguments.subspan(1);
    }
    while (takes_several_words(with_dashes(flag.typed)) && !arguments.empty() &&
           !arguments.front().starts_with('-')) {
      flag.further_values.push_back(arguments.front());
      arguments = arguments.subspan(1);
    }
    flags_.push_back(std::move(flag));
  }

  bool is_model_named() const {
    const auto is_flag = [](const std::string& word) { return word.starts_with('-'); };
    return !std::ranges::all_of(rest_, is_flag) || find("--model") || find("--hf-repo");
  }

  // In `--api-key KEY MODEL`, the last word is no key.
  void take_model_from_values() {
    for (PastedFlag& flag : flags_) {
      if (flag.further_values.empty()) continue;
      if (flag.further_values.size() > 1 || is_model_named())
        throw UsageError(
            fmt::format("{}: its values cannot be told from MODEL. Put MODEL first.", flag.typed));
      rest_.insert(rest_.begin(), flag.further_values.front());
      flag.further_values.clear();
    }
  }

  const ForeignFlag* find_foreign(const std::string& typed) {
    // vLLM takes one key of a JSON value after a dot.
    const ForeignFlag* of_vllm = find_flag(vllm_flags(), typed.substr(0, typed.find('.')));
    if (of_vllm != nullptr &&
        (of_vllm->fate != ForeignFlag::Fate::kRenamed || typed.find('.') == std::string::npos ||
         of_vllm->name() == "--speculative-config" || of_vllm->name() == "--limit-mm-per-prompt")) {
      is_from_vllm_ = true;
      is_from_llama_ |= typed == "--model";  // Both have it.
      return of_vllm;
    }
    const ForeignFlag* of_llama = find_flag(llama_server_flags(), typed);
    is_from_llama_ |= of_llama != nullptr;
    return of_llama;
  }

  static bool takes(const ForeignFlag& flag, const std::string& word) {
    constexpr std::array kWords{"on", "off", "auto", "0", "1", "true", "false", "enabled", "disabled"};
    if (flag.arity == ForeignFlag::Arity::kWordIfAny) return std::ranges::count(kWords, word) > 0;
    return flag.arity == ForeignFlag::Arity::kValue;
  }

  static std::string name_of(const PastedFlag& flag) {
    const bool keeps_name = flag.foreign == nullptr || flag.foreign->is_negated_by(flag.typed);
    return keeps_name ? with_dashes(flag.typed) : std::string(flag.foreign->name());
  }

  // The value of the last flag of that usual name. A switch has an empty one.
  std::optional<std::string> find(std::string_view name) const {
    const auto last = std::ranges::find(flags_.rbegin(), flags_.rend(), name, name_of);
    return last == flags_.rend() ? std::nullopt : std::optional(last->value.value_or(""));
  }

  void emit(std::string_view flag, const std::string& value) {
    result_.arguments.insert(result_.arguments.end(), {std::string(flag), value});
  }

  void note(const PastedFlag& flag, std::string_view text) {
    result_.notes.push_back(fmt::format("{}: {}.", flag.typed, text));
  }

  void translate_one(const PastedFlag& flag) try {
    if (flag.foreign != nullptr) return translate_foreign(flag);
    pass_own(flag);
    if (!flag.further_values.empty()) pass_further_values(flag);
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    refusals_.push_back(fmt::format("{}: {}{}", flag.typed, reason, reason.ends_with('.') ? "" : "."));
  }

  // An unset variable in a script must not leave the server open, or locked with the next flag as its key.
  void check_own_value(const PastedFlag& flag) {
    const std::string name = name_of(flag);
    if (name == "--config" && flag.value == "") fail("the file's name is empty");
    if (name == "--api-key" && flag.value && is_known_flag(flag.value->substr(0, flag.value->find('='))))
      fail("the key is missing, since a flag follows");
    if (name == "--device" && flag.value && flag.value != find(name))
      note(flag, fmt::format("only the last counts, so {} is dropped. For several cards, write cuda:0,cuda:1",
                             *flag.value));
  }

  bool is_known_flag(const std::string& word) const {
    return word.starts_with('-') &&
           (word == "--config" || std::ranges::count(own_.all(), with_dashes(word), &Option::names) > 0 ||
            find_flag(llama_server_flags(), word) != nullptr || find_flag(vllm_flags(), word) != nullptr);
  }

  // Some names are also llama-server's or vLLM's, with values that Stoker would read in another way.
  void pass_own(const PastedFlag& flag) {
    const std::string name = with_dashes(flag.typed);
    const auto own = std::ranges::find(own_.all(), name, &Option::names);
    check_own_value(flag);
    if (!flag.value) {
      if (own == own_.all().end() || !own->value_name.empty()) fail("it lacks its value");
      result_.arguments.push_back(name);
    } else if (own != own_.all().end() && own->value_name.empty()) {
      result_.arguments.push_back(name + "=" + *flag.value);
    } else if (name == "--quantization") {
      translate_quantization(flag, *flag.value);
    } else if (name == "--cache-ram" && is_from_llama_) {
      translate_cache_ram(flag, *flag.value);
    } else if (name == "--api-key" && is_from_llama_ && !is_from_vllm_) {
      for (const std::string_view key : split_at_commas(*flag.value)) emit(name, std::string(key));
    } else if (name == "--allowed-origins" && flag.value->starts_with('[')) {
      const nlohmann::json origins = nlohmann::json::parse(*flag.value, nullptr, false);
      if (!origins.is_array()) fail("it must be one origin, or a JSON list");
      for (const nlohmann::json& origin : origins)
        emit(name, origin.is_string() ? origin.get<std::string>() : origin.dump());
    } else {
      emit(name, *flag.value);
    }
  }

  void pass_further_values(const PastedFlag& flag) {
    if (name_of(flag) != "--api-key")
      return note(flag, fmt::format("replies carry the name {}, and requests may give any", *flag.value));
    for (const std::string& key : flag.further_values) {
      // Anyone could guess a key that was meant as one more model.
      std::error_code ignored;
      if (key.find('/') != std::string::npos || key.ends_with(".gguf") ||
          std::filesystem::exists(key, ignored))
        fail(
            "a word after the key looks like a model. Put all models first, and give each key its own "
            "--api-key");
      emit("--api-key", key);
    }
    note(flag, fmt::format("each of its {} words is a key", flag.further_values.size() + 1));
  }

  void translate_foreign(const PastedFlag& flag) {
    const ForeignFlag& row = *flag.foreign;
    if (row.fate == ForeignFlag::Fate::kRefused) fail("{}", row.detail);
    if (row.arity == ForeignFlag::Arity::kValue && !flag.value) fail("it lacks its value");
    if (row.fate == ForeignFlag::Fate::kUnneeded) {
      return note(flag,
                  fmt::format("Stoker needs no such flag{}{}", row.detail.empty() ? "" : ": ", row.detail));
    }
    using Step = void (Translator::*)(const PastedFlag&, const std::string&);
    static const std::map<std::string_view, Step> kSteps = {
        {"MODEL", &Translator::translate_model},
        {"--allowed-origins", &Translator::translate_origins},
        {"--api-key", &Translator::translate_key_file},
        {"--cache-ram", &Translator::translate_cache_ram},
        {"--default-chat-template-kwargs", &Translator::translate_template_variable},
        {"--device", &Translator::translate_cards},
        {"--kv-cache-dtype", &Translator::translate_kv_type},
        {"--limit-mm-per-prompt", &Translator::translate_image_limit},
        {"--load-mode", &Translator::translate_load_mode},
        {"--max-model-len", &Translator::translate_context},
        {"--quantization", &Translator::translate_quantization},
        {"--reasoning-parser", &Translator::translate_reasoning_format},
        {"--speculate", &Translator::read_speculation},
        {"--temperature", &Translator::translate_sampling},
        {"--vision-device", &Translator::translate_vision_device}};
    if (kSteps.contains(row.detail)) return (this->*kSteps.at(row.detail))(flag, flag.value.value_or(""));
    if (!flag.value) {
      result_.arguments.emplace_back(row.detail);
      return;
    }
    // For counts, -1 leaves the choice to the program.
    const bool is_count =
        row.detail == "--max-num-seqs" || row.detail == "--max-tokens" || row.detail == "--idle-unload";
    if (!is_count || signed_count(*flag.value) >= 0) emit(row.detail, *flag.value);
  }

  // vLLM's other values, such as awq_marlin, name the scheme that the files have.
  void translate_quantization(const PastedFlag& flag, const std::string& value) {
    if (lower_case(value) == "fp8" || value == "auto") return emit("--quantization", lower_case(value));
    note(flag,
         "Stoker needs no such flag: the model's files tell their format. Only fp8 quantises while loading");
  }

  void translate_model(const PastedFlag& flag, const std::string& value) {
    const std::optional<std::string> file = find("--hf-file");
    if (name_of(flag) == "--hf-file") {
      if (!find("--hf-repo")) fail("name its repository with -hf");
    } else if (name_of(flag) == "--hf-repo" && file) {
      rest_.insert(rest_.begin(), value.substr(0, value.find(':')) + ":" + *file);
    } else {
      rest_.insert(rest_.begin(), value);
    }
  }

  // llama-server divides --ctx-size among its slots, unless they share one pool.
  void translate_context(const PastedFlag& flag, const std::string& value) {
    int64_t tokens = signed_count(value);
    if (tokens <= 0 || (name_of(flag) == "--ctx-size" && find("--kv-unified-per-slot"))) return;
    const int64_t slots = signed_count(find("--parallel").value_or("1"));
    if (name_of(flag) == "--ctx-size" && slots > 1 && !find("--kv-unified")) {
      tokens /= slots;
      note(flag, fmt::format("each of {} slots had {} tokens, so that is --max-model-len", slots, tokens));
    }
    emit("--max-model-len", std::to_string(tokens));
  }

  void translate_kv_type(const PastedFlag& flag, const std::string& value) {
    const auto is_quantised = [](const std::string& type) {
      return type.starts_with('q') || type.starts_with("iq");
    };
    const std::string keys = find("--cache-type-k").value_or("");
    const std::string values = find("--cache-type-v").value_or("");
    const bool both_are = is_quantised(keys) && is_quantised(values);
    const bool has_four_bits = keys.find("q4") != std::string::npos && values.find("q4") != std::string::npos;
    if (!is_quantised(value) && value != "f16" && value != "bf16" && value != "f32")
      fail("'{}' is not a cache type", value);
    if (is_quantised(value) && !both_are)
      note(flag, "keys and values have one type here, so both keep 16 bits");
    if (both_are && !has_four_bits && value != "q8_0")
      note(flag, "keys and values both have 8 bits here, or both 4, so it takes 8");
    if (value == "f32") note(flag, "Stoker keeps keys and values in 16 bits");
    emit("--kv-cache-dtype", has_four_bits ? "q4" : both_are ? "q8" : "auto");
  }

  // A switch that leaves the vision encoder out, or vLLM's --limit-mm-per-prompt.KIND.
  void translate_image_limit(const PastedFlag& flag, const std::string& value) {
    if (flag.foreign->arity == ForeignFlag::Arity::kSwitch) return emit("--limit-mm-per-prompt", "0");
    if (flag.typed.ends_with(".image") || flag.typed.ends_with(".image.count"))
      return emit("--limit-mm-per-prompt", value);
    note(flag, "Stoker limits only the count of images, and reads no other media");
  }

  void translate_vision_device(const PastedFlag& flag, const std::string&) {
    emit("--vision-device", flag.foreign->is_negated_by(flag.typed) ? "cpu" : "gpu");
  }

  void translate_load_mode(const PastedFlag& flag, const std::string&) {
    const bool is_on = !flag.foreign->is_negated_by(flag.typed);
    const bool reads = flag.foreign->name() == "--mmap" ? !is_on : is_on;
    if (reads) emit("--load-mode", find("--mlock") ? "mlock" : "read");
    if (name_of(flag) == "--mmap" && !find("--mlock")) emit("--load-mode", "mmap");
  }

  void translate_cache_ram(const PastedFlag& flag, const std::string& value) {
    if (value == "-1") return note(flag, "Stoker's prefix cache always has a limit, so it keeps its default");
    const bool has_unit = value.find_first_not_of("0123456789.") != std::string::npos;
    emit("--cache-ram", has_unit ? value : value + (name_of(flag) == "--cache-ram" ? "MiB" : "GiB"));
  }

  void translate_cards(const PastedFlag& flag, const std::string& value) {
    const std::string name = name_of(flag);
    if (name == "--device") return emit("--device", value);
    const bool takes_one_card = find("--split-mode") == "none";
    if (name == "--split-mode" || name == "--tensor-parallel-size") {
      emit(name, value);
    } else if (name == "--main-gpu") {
      if (takes_one_card && signed_count(value) > 0) cards_ = {signed_count(value)};
      if (!takes_one_card) note(flag, "Stoker has no main card; see --device");
    } else if (name == "--tensor-split") {
      if (!takes_one_card) take_cards_with_shares(value);
      note(flag, "Stoker shares the model out by free memory. For other shares, give --gpu-memory SIZE,SIZE");
    } else {
      const auto count = integer_between(1, kMostPastedCards);
      cards_.resize(count(find("--tensor-parallel-size").value_or("1")) *
                    count(find("--pipeline-parallel-size").value_or("1")));
      std::iota(cards_.begin(), cards_.end(), 0);
      if (cards_.size() == 1) cards_.clear();
      if (count(value) > 1 && !find("--tensor-parallel-size")) emit("--split-mode", "layer");
    }
  }

  void take_cards_with_shares(std::string list) {
    std::ranges::replace(list, '/', ',');
    const std::vector<std::string_view> shares = split_at_commas(list);
    cards_.clear();
    for (int card = 0; card < std::ssize(shares); ++card) {
      if (number_between(0, 1e9)(std::string(shares[card])) > 0) cards_.push_back(card);
    }
  }

  void read_speculation(const PastedFlag& flag, const std::string& value) {
    speculation_.read(name_of(flag), flag.typed, value);
  }

  // Stoker's own flags win.
  void emit_speculation() {
    PastedSpeculation::Result translated = speculation_.translate();
    for (const auto& [flag, value] : translated.flags) {
      if (!find(flag)) emit(flag, value);
    }
    std::ranges::move(translated.notes, std::back_inserter(result_.notes));
  }

  void translate_sampling(const PastedFlag& flag, const std::string& value) {
    if (name_of(flag) == "--temperature") return emit("--temperature", value);
    const nlohmann::json settings = parse_pasted_object(value);
    for (const auto& [key, number] : settings.items()) {
      constexpr std::array kKeys{
          "temperature",       "top_k",         "top_p", "min_p", "repetition_penalty", "presence_penalty",
          "frequency_penalty", "max_new_tokens"};
      if (std::ranges::count(kKeys, key) == 0) fail("Stoker has no default for '{}'", key);
      emit(key == "max_new_tokens" ? "--max-tokens" : with_dashes("--" + key), number.dump());
    }
  }

  void translate_template_variable(const PastedFlag& flag, const std::string& value) {
    const std::string name = name_of(flag);
    nlohmann::json variables = nlohmann::json::object();
    if (name == "--chat-template-kwargs") variables = parse_pasted_object(value);
    if (name == "--reasoning" && value != "auto") variables["enable_thinking"] = parse_boolean(value);
    if (name == "--reasoning-effort" && value != "default") variables["reasoning_effort"] = value;
    if (name == "--reasoning-budget" && signed_count(value) > 0)
      fail("set a thinking budget in each request");
    if (name == "--reasoning-budget" && signed_count(value) == 0) variables["enable_thinking"] = false;
    emit(flag.foreign->detail, variables.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }

  void translate_reasoning_format(const PastedFlag& flag, const std::string& value) {
    if (value != "auto" && value != "deepseek")
      fail("Stoker sends thinking apart from the answer; see --reasoning-parser");
    note(flag, "Stoker needs no such flag: it sends thinking apart from the answer");
  }

  void translate_origins(const PastedFlag&, const std::string& list) {
    for (const std::string_view origin : split_at_commas(list))
      emit("--allowed-origins", std::string(origin));
  }

  void translate_key_file(const PastedFlag&, const std::string& path) {
    std::ifstream file(expand_tilde(path));
    const size_t before = result_.arguments.size();
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
      if (line.find_first_not_of(" \t\r") != std::string::npos && !line.starts_with('#'))
        emit("--api-key", line);
    }
    if (result_.arguments.size() == before) fail("{} cannot be read, or holds no key", path);
  }

  bool has_own_key() const {
    if (find("--api-key") || std::getenv("STOKER_API_KEY") != nullptr) return true;
    const std::optional<std::string> config = find("--config");
    return config &&
           std::ranges::count(read_config_file(expand_tilde(*config)), "api-key", &ConfigEntry::key) > 0;
  }

  // The old server was locked by its own variable, and the new one must not be open for that.
  void take_key_from_environment() {
    if (has_own_key()) return;
    if (const char* path = std::getenv("LLAMA_ARG_API_KEY_FILE"); path != nullptr && is_from_llama_) {
      const PastedFlag variable{.typed = "LLAMA_ARG_API_KEY_FILE",
                                .value = path,
                                .foreign = find_flag(llama_server_flags(), "--api-key-file")};
      translate_one(variable);
      note(variable, "clients must send one of its keys");
    }
    if (const char* keys = std::getenv("LLAMA_API_KEY"); keys != nullptr && is_from_llama_) {
      for (const std::string_view key : split_at_commas(keys)) emit("--api-key", std::string(key));
      result_.notes.emplace_back("LLAMA_API_KEY: clients must send this key.");
    } else if (const char* key = std::getenv("VLLM_API_KEY"); key != nullptr && is_from_vllm_) {
      emit("--api-key", key);
      result_.notes.emplace_back("VLLM_API_KEY: clients must send this key.");
    }
  }

  const Options& own_;
  std::vector<PastedFlag> flags_;
  std::vector<std::string> rest_;  // The model, and words that are left for the parser to object to.
  bool is_from_llama_ = false;
  bool is_from_vllm_ = false;
  std::vector<int64_t> cards_;
  PastedSpeculation speculation_;
  std::vector<std::string> refusals_;
  Translation result_;
};

}  // namespace

Translation translate_pasted_flags(std::span<const std::string> arguments, const Options& own) {
  return Translator(own).translate(arguments);
}

}  // namespace stoker::cli
