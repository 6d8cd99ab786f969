#include <algorithm>

#include "base/arithmetic.h"
#include "cli/command.h"
#include "cli/model_options.h"
#include "cli/stages_text.h"
#include "formats/model_file.h"
#include "hub/resolve.h"
#include "plan/load_guard.h"
#include "progressive/late_layers.h"
#include "progressive/survey.h"
#include "runner/declared_shard.h"
#include "text/tokenizer/utf8.h"

namespace stoker::cli {
namespace {

constexpr int kWindowTokens = 512;

class StagesCommand final : public Command {
 public:
  void declare(Options& options) override {
    options
        .text("MODEL", "MODEL", model_.model, "A GGUF file, a safetensors folder, or a Hugging Face repo id")
        .required = true;
    options.begin_topic("Measurement");
    options.optional("--late-layers", "N", late_count_, integer_between(2, 1 << 16),
                     "How many layers stage 1 lacks [default: a quarter]");
    options.text("--text", "FILE", text_file_, "UTF-8 text like your traffic [default: a built-in one]");
    options.integer("--max-tokens", most_tokens_, 2, 1 << 20, "How much of the text to read");
    options.text("--stage-file", "FILE", stage_file_, "Where to write [default: beside the model]");
    model_.declare_devices(options);
    declare_load_guard(options, model_.plan.load_guard);
  }

  int run() override {
    model_.log_level = "warning";
    model_.apply_log_level();
    if (!stage_file_.empty()) check_output(stage_file_);  // Before a download.
    const Checkpoint checkpoint(
        resolve_model(model_.model, [this](const Checkpoint& headers) { check_before_download(headers); }));
    ModelSpec spec = model_.read_spec(checkpoint);
    spec.draft_head.clear();
    const LayerRange usual = default_late_layers(spec, late_count_);
    const std::vector<TokenId> text = read_text(Tokenizer(checkpoint), spec);
    const std::string path = stage_file_.empty() ? default_stage_file(checkpoint).string() : stage_file_;
    check_output(path);

    Start start;
    const LoadedModel loaded =
        load(spec, start.begin_reading(checkpoint.files(), spec, LayerRange{usual.end(), 0}, {}));
    Survey survey(spec, dynamic_cast<DeviceExecutor&>(*loaded.executor), text);
    const std::vector<double> angles = survey.angles(usual.count);
    const LayerRange late{1 + static_cast<int>(std::ranges::min_element(angles) - angles.begin()),
                          usual.count};

    fmt::print("The mean angle across each run of {} layers, over {} tokens:\n\n", late.count,
               format_count(text.size()));
    for (int first = 1; first <= std::ssize(angles); ++first) {
      fmt::print("{:>10}  {:6.2f} degrees{}\n", describe(LayerRange{first, late.count}), angles[first - 1],
                 first == late.first ? "  <- least" : "");
    }
    fmt::print("\nSTAGE  LACKS       PERPLEXITY\n");
    for (int stage = 1; stage <= kWholeStage; ++stage) {
      const std::optional<LayerRange> missing = missing_layers(late, stage);
      fmt::print("{:<5}  {:10}  {:10.2f}\n", stage, describe(missing), survey.perplexity(missing));
    }
    write_stage_file(path, spec, late);
    fmt::print("\nWrote {}. Serve with --progressive{}.\n", path,
               stage_file_.empty() ? "" : " and the same --stage-file");
    return 0;
  }

 private:
  void check_output(const std::string& path) const try {
    stage_file_at(path).check(std::vector<std::filesystem::path>{model_.model, text_file_});
  } catch (const Error& error) {
    fail("{} See --stage-file.", error.what());
  }

  static std::string describe(std::optional<LayerRange> layers) {
    return layers ? fmt::format("{} to {}", layers->first, layers->end() - 1) : "nothing";
  }

  std::vector<TokenId> read_text(const Tokenizer& tokenizer, const ModelSpec& spec) const {
    std::vector<TokenId> tokens =
        tokenizer.encode(text_file_.empty() ? std::string(kStagesText) : read_text_file(),
                         Tokenizer::Framing::kAddSpecialTokens);
    tokens.resize(std::min<size_t>(tokens.size(), most_tokens_));
    if (tokens.size() < 2) fail("{} has too little text. Give a page or more.", text_file_);
    if (std::ranges::max(tokens) >= spec.vocab_size) fail("The text has a token that the model lacks.");
    return tokens;
  }

  // Line ends and a byte order mark come from the editor, and are not what the model will be sent.
  std::string read_text_file() const {
    constexpr size_t kMostBytesPerToken = 32;
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    const ModelFile file(text_file_);
    std::string_view content = file.content();
    if (content.starts_with(kByteOrderMark)) content.remove_prefix(kByteOrderMark.size());
    std::string text;
    for (size_t i = 0; i < content.size() && text.size() < kMostBytesPerToken * most_tokens_; ++i) {
      if (content.substr(i, 2) != "\r\n") text += content[i] == '\r' ? '\n' : content[i];
    }
    std::string characters;
    tokenizing::append_characters(text, characters);
    if (!text.starts_with(characters) || text.find('\0') != std::string::npos) {
      fail("{} is not UTF-8 text. Save it as that.", text_file_);
    }
    return characters;
  }

  void check_before_download(const Checkpoint& headers) const {
    const ModelSpec spec = model_.read_spec(headers);
    default_late_layers(spec, late_count_);
    read_text(Tokenizer(headers), spec);
    ModelOptions options = model_;
    options.plan = survey_plan(spec);
    options.cache.ram_bytes = options.plan.cache_ram_bytes;
    options.start.progressive = true;
    throw_if_refused(preview_plan(options).report);
  }

  PlanOptions survey_plan(const ModelSpec& spec) const {
    const int window = std::min(kWindowTokens, spec.context_length);
    PlanOptions plan = model_.plan;
    plan.max_model_len = window;
    plan.max_num_seqs = 1;
    plan.max_num_batched_tokens = kWindowTokens;
    plan.kv_cache_memory_bytes = divide_up(window, kPageTokens) * page_bytes(spec);
    plan.cache_ram_bytes = 0;
    plan.progressive = true;
    return plan;
  }

  LoadedModel load(const ModelSpec& spec, const StartOptions& start) const {
    return load_model(spec, Devices::open(model_.device, model_.threads), survey_plan(spec), {}, start);
  }

  ModelOptions model_;
  std::optional<int> late_count_;
  std::string text_file_;
  int most_tokens_ = 4096;
  std::string stage_file_;
};

const Registration<StagesCommand> kStages(
    {.name = "stages",
     .summary = "Choose the layers that a progressive start loads last",
     .example = "stoker stages model.gguf\n"
                "stoker stages model.gguf --text chats.txt --late-layers 4"});

}  // namespace
}  // namespace stoker::cli
