// `text_bench MODEL [TEMPLATE.jinja]` times, on one core, the text work around a request: rendering and
// tokenising a conversation, and the token masks of constrained output. It reads no weights. Run it in the
// repository's root: the conversations quote its docs and sources.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "formats/model_file.h"
#include "text/chat_template.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace {

using Document = nlohmann::ordered_json;

constexpr int kRepeats = 5;

template <typename Work>
double milliseconds_for(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size() - 1))];
}

constexpr size_t kTokensPerMessage = 500;

// What a coding agent reads.
std::vector<TokenId> repository_tokens(const Tokenizer& tokenizer) {
  std::set<std::filesystem::path> files;
  for (const char* folder : {"docs", "src"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file()) files.insert(entry.path());
    }
  }
  std::string text;
  for (const auto& file : files) text += ModelFile(file).content();
  return tokenizer.encode(text);
}

// A hard case: these join into words that the vocabulary lacks, which take far more merging than prose.
std::vector<TokenId> random_tokens(const Tokenizer& tokenizer) {
  std::mt19937 random(1);
  std::vector<TokenId> tokens;
  while (tokens.size() < 100'000) {
    const auto token = static_cast<TokenId>(random() % tokenizer.size());
    if (decode(tokenizer, {&token, 1}, {.continues_text = true}) == tokenizer.bytes(token))
      tokens.push_back(token);
  }
  return tokens;
}

// The messages go round `source` until they hold `length` tokens.
void time_conversation(const Tokenizer& tokenizer, const ChatTemplate& chat, const char* name,
                       std::span<const TokenId> source, size_t length) {
  Document messages = Document::array();
  for (size_t turn = 0; turn <= length / kTokensPerMessage; ++turn) {
    const size_t start = turn % (source.size() / kTokensPerMessage) * kTokensPerMessage;
    messages.push_back({{"role", turn % 2 == 0 ? "user" : "assistant"},
                        {"content", decode(tokenizer, source.subspan(start, kTokensPerMessage))}});
  }
  std::vector<double> rendering;
  std::vector<double> tokenising;
  size_t count = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    MarkedText prompt;
    rendering.push_back(
        milliseconds_for([&] { prompt = chat.render_api_messages({.messages = &messages}); }));
    tokenising.push_back(milliseconds_for([&] { count = tokenizer.encode(prompt).size(); }));
  }
  std::printf("%-13s %9zu %9zu %10.1f %12.1f\n", name, count, messages.size(), quantile(rendering, 0.5),
              quantile(tokenising, 0.5));
}

struct MaskCase {
  const char* name;
  const char* schema;
};

constexpr MaskCase kMaskCases[] = {
    {"any object", R"({"type": "object"})"},
    {"typed record", R"({"type": "object", "required": ["id", "title", "score", "kind", "seen", "text"],
      "properties": {"id": {"type": "integer", "minimum": 0}, "title": {"type": "string"},
      "score": {"type": "number", "minimum": 0, "maximum": 1}, "kind": {"enum": ["bug", "feature", "question"]},
      "seen": {"type": "string", "format": "date-time"}, "text": {"type": "string"}}})"},
    {"bounded strings", R"({"additionalProperties": {"type": ["string", "number"], "maxLength": 300}})"},
    {"bounded patterns", R"({"additionalProperties": {"type": ["string", "number"], "maxLength": 300,
      "pattern": "^[\\w .,:-]*$"}})"},
};

constexpr std::string_view kReply =
    R"({
  "id": 4711,
  "title": "The export stops halfway through large projects",
  "score": 0.85,
  "kind": "bug",
  "seen": "2025-03-14T09:26:53Z",
  "text": "When a project holds more than a few thousand files, the export runs for about a minute and then )"
    R"(ends without a message. The archive that it leaves behind cannot be opened."
})";

// Each repeat is a new request, with nothing remembered from the one before.
void time_masks(const Tokenizer& tokenizer, const GrammarVocabulary& vocabulary, const MaskCase& test) {
  const Document schema = Document::parse(test.schema);
  std::vector<uint32_t> mask(vocabulary.mask_words());
  std::vector<double> compiling;
  std::vector<double> steps;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    std::optional<GrammarMatcher> matcher;
    compiling.push_back(milliseconds_for([&] {
      GrammarBuilder builder(tokenizer);
      matcher.emplace(builder.build(builder.sequence({builder.whitespace(), builder.json(schema)})),
                      vocabulary);
    }));
    for (const TokenId token : tokenizer.encode(kReply)) {
      steps.push_back(milliseconds_for([&] {
        matcher->fill_mask(mask);
        STOKER_CHECK(matcher->accept(token));
      }));
    }
  }
  const double mean = std::reduce(steps.begin(), steps.end()) / static_cast<double>(steps.size());
  std::printf("%-17s %10.2f %9.3f %9.3f %9.3f\n", test.name, quantile(compiling, 0.5), mean,
              quantile(steps, 0.99), quantile(steps, 1));
}

void run_benchmarks(const char* model, const char* template_file) {
  const Checkpoint checkpoint(model);
  std::optional<Tokenizer> tokenizer;
  std::optional<GrammarVocabulary> vocabulary;
  const double loading = milliseconds_for([&] { tokenizer.emplace(checkpoint); });
  const double indexing = milliseconds_for([&] { vocabulary.emplace(*tokenizer); });
  std::printf("%d tokens: %.0f ms to load, %.0f ms to index for masks\n", tokenizer->size(), loading,
              indexing);

  const TemplateTokens spellings{std::string(tokenizer->bos_text()), std::string(tokenizer->eos_text())};
  const auto chat = template_file != nullptr ? ChatTemplate::from_file(template_file, spellings)
                                             : ChatTemplate::from_checkpoint(checkpoint, spellings);
  if (!chat) fail("the model has no chat template; give one as the second argument");
  std::puts("\ntext             tokens  messages  render ms  tokenise ms");
  for (const auto& [name, source] : {std::pair("docs and code", repository_tokens(*tokenizer)),
                                     std::pair("random tokens", random_tokens(*tokenizer))}) {
    for (const size_t length : {100'000, 1'000'000})
      time_conversation(*tokenizer, *chat, name, source, length);
  }
  std::puts("\nschema            compile ms   mean ms    p99 ms    max ms");
  for (const MaskCase& test : kMaskCases) time_masks(*tokenizer, *vocabulary, test);
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) stoker::fail("usage: text_bench MODEL [TEMPLATE.jinja]");
  stoker::run_benchmarks(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
