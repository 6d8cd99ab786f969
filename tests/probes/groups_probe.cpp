// Shows pytest which groups a model's sparse attention selects, on the CPU.
//
//   groups_probe MODEL TOKEN...   for each such layer and then each token, a line with the groups' numbers

#include <numeric>
#include <string>

#include <fmt/format.h>

#include "blocks/sparse_attention.h"
#include "device/cpu/cpu.h"
#include "formats/checkpoint.h"
#include "runner/device_executor.h"

namespace stoker {
namespace {

struct WatchedAttention {
  SparseAttention attention;

  void declare(Declarations& declarations) { attention.declare(declarations); }

  void run(Device& device, const Batch& batch, Streams& streams) const {
    attention.run(device, batch, streams);
    const View<int32_t> selected = attention.selected.view<int32_t>(batch.rows);
    for (int row = 0; row < batch.rows; ++row) {
      const int count = std::min(selected.columns, (row + 1) / attention.dense.kv.index->group_tokens);
      fmt::print("{}\n", fmt::join(selected.row(row), selected.row(row) + count, " "));
    }
  }
};

void print_groups(ModelSpec spec, std::span<const TokenId> tokens) {
  spec.draft_head.clear();
  for (Layer& layer : spec.layers) {
    for (Block& block : layer) {
      if (const auto* attention = block.as<SparseAttention>()) block = WatchedAttention{*attention};
    }
  }
  const int length = static_cast<int>(tokens.size());
  std::vector<PageId> pages(divide_up(length, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  const StepLimits limits{.tokens = length,
                          .sequences = 1,
                          .samples = 1,
                          .sequence_length = length,
                          .pages = static_cast<int>(pages.size()),
                          .vocab_size = spec.vocab_size,
                          .states = 1};
  std::vector<Assignment> assignments;
  assignments.push_back({make_cpu_device(1), whole_model(spec)});
  DeviceExecutor executor(spec, std::move(assignments), limits, {});
  executor.run_layers({{Chunk{.tokens = tokens, .pages = pages, .samples = 1, .to_state = 0}}});
}

}  // namespace
}  // namespace stoker

// NOLINTNEXTLINE(bugprone-exception-escape): any exception is a fault, and should crash the probe.
int main(int argc, char** argv) {
  const stoker::Checkpoint checkpoint(argv[1]);
  std::vector<stoker::TokenId> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));
  stoker::print_groups(stoker::read_model_spec(checkpoint), tokens);
}
