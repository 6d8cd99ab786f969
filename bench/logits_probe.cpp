// Whole rows of logits, for accuracy_table.py.
//
//   logits_probe MODEL LENGTH ROWS [cpu|cuda] [auto|q8|q4]
//
// Reads sequences of LENGTH 32-bit token ids from standard input, and writes the logits of the last ROWS
// tokens of each as 32-bit floats.

#include <cstdio>
#include <exception>
#include <numeric>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/cpu/cpu.h"
#include "device/cuda/cuda.h"
#include "formats/checkpoint.h"
#include "runner/pipeline_stage.h"

namespace stoker {
namespace {

void write_logits(const std::string& model, int length, int rows, bool on_gpu, KvType kv_type) {
  if (rows < 1 || rows > length) fail("ROWS is {}, but must be from 1 to LENGTH, {}.", rows, length);
  const Checkpoint checkpoint(model);
  const ModelSpec spec = read_model_spec(checkpoint);
  const StepLimits limits = {.tokens = length,
                             .sequences = 1,
                             .samples = rows,
                             .sequence_length = length,
                             .pages = divide_up(length, kPageTokens),
                             .vocab_size = spec.vocab_size};
  PipelineStage stage(spec, on_gpu ? make_cuda_device() : make_cpu_device(), whole_model(spec), limits,
                      {.kv_type = kv_type});
  const auto fence = stage.device().make_fence();

  std::vector<TokenId> tokens(length);
  std::vector<PageId> pages(limits.pages);
  std::iota(pages.begin(), pages.end(), 0);
  while (std::fread(tokens.data(), sizeof(TokenId), tokens.size(), stdin) == tokens.size()) {
    const Step step = {.chunks = {{.tokens = tokens, .pages = pages, .samples = rows}}};
    const PartialSums logits = stage.run(step, nullptr).output;
    const size_t count = static_cast<size_t>(logits.rows) * logits.columns;
    std::vector<float> parts(logits.parts * count);
    stage.device().download(parts.data(), logits.data, sizeof(float) * parts.size());
    fence->place();
    fence->wait();
    for (size_t i = count; i < parts.size(); ++i) parts[i % count] += parts[i];
    std::fwrite(parts.data(), sizeof(float), count, stdout);
  }
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) try {
  using stoker::KvType;
  if (argc < 4 || argc > 6) stoker::fail("usage: logits_probe MODEL LENGTH ROWS [cpu|cuda] [auto|q8|q4]");
  const std::string device = argc > 4 ? argv[4] : "cpu";
  const std::string kv_type = argc > 5 ? argv[5] : "auto";
  stoker::write_logits(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), device == "cuda",
                       kv_type == "q8"   ? KvType::kQ8
                       : kv_type == "q4" ? KvType::kQ4
                                         : KvType::kHalf);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
