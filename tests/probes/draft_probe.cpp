// Shows pytest the logits of a model's draft head, on the CPU.
//
//   draft_probe MODEL DEPTH TOKEN...   those of each greedy guess after the tokens, as raw 32-bit floats

#include <cstdio>
#include <numeric>
#include <string>

#include "base/error.h"
#include "device/cpu/cpu.h"
#include "formats/checkpoint.h"
#include "runner/device_executor.h"

namespace stoker {
namespace {

constexpr int kMostTokens = 256;

void print_draft_logits(const ModelSpec& spec, int depth, std::span<const TokenId> tokens) {
  std::vector<PageId> pages(kMostTokens / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  const StepLimits limits{.tokens = kMostTokens,
                          .sequences = 1,
                          .samples = 1,
                          .sequence_length = kMostTokens,
                          .pages = static_cast<int>(pages.size()),
                          .vocab_size = spec.vocab_size,
                          .states = 1,
                          .tentative = depth,
                          .drafting = 1,
                          .has_draft_head = true,
                          .width = spec.width,
                          .residual_streams = spec.residual_streams};
  std::vector<Assignment> assignments;
  assignments.push_back({make_cpu_device(1), whole_model(spec)});
  DeviceExecutor executor(spec, std::move(assignments), limits, {});

  // The last token is as if the model had sampled it.
  const int known = static_cast<int>(tokens.size()) - 1;
  executor.run_layers({{Chunk{.tokens = tokens.first(known), .pages = pages, .samples = 1, .to_state = 0}}});
  executor.sample(std::array{SampleRequest{.slot = 0, .forced = tokens.back()}});
  executor.collect();

  const SamplingParams greedy{.temperature = 0};
  for (std::vector rows{tokens.back(), kHeadGuess}; std::ssize(rows) <= depth + 1;
       rows.push_back(kHeadGuess)) {
    const int guesses = static_cast<int>(rows.size()) - 1;
    const PartialSums logits = executor.draft_head().guess(
        {{Chunk{.tokens = rows, .start = known, .pages = pages, .tentative = guesses, .sampling = &greedy}}});
    std::fwrite(logits.data, sizeof(float), spec.vocab_size, stdout);
  }
}

}  // namespace
}  // namespace stoker

// NOLINTNEXTLINE(bugprone-exception-escape): any exception is a fault, and should crash the probe.
int main(int argc, char** argv) {
  const stoker::Checkpoint checkpoint(argv[1]);
  const stoker::ModelSpec spec = stoker::read_model_spec(checkpoint);
  if (spec.draft_head.empty()) stoker::fail("There is no draft head. {}", spec.draft_head_fault);
  std::vector<stoker::TokenId> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));
  stoker::print_draft_logits(spec, std::stoi(argv[2]), tokens);
}
