#include "runner/host_mlps.h"

#include <algorithm>
#include <cmath>

namespace stoker {
namespace {

// With this many tokens, 16 cores need as long to compute an MLP as PCIe 5.0 x16 to carry it.
constexpr int kTokensThatPayForAnMlp = 24;

// Enough for a step with guesses, which should never wait for the bus.
constexpr int kLeastHostTokens = 8;

size_t float_bytes(int rows, int columns) { return sizeof(float) * rows * columns; }

}  // namespace

HostMlps::Memory::Memory(Arena& arena, const DeclaredShard& shard, const DeviceSizes& device)
    : sums(arena.take<float>(static_cast<size_t>(host_limits(shard).tokens) * shard.width())) {
  size_t most_bytes = 0;
  shard.for_each_block([&](const Declarations& block) {
    if (!stays_in_ram(block)) return;
    Arena counted;
    for (const auto& [weight, use] : block.matrices)
      counted.take<std::byte>(device.matrix_bytes(weight->parts));
    most_bytes = std::max(most_bytes, counted.bytes());
  });
  places = arena.take<std::byte>(most_bytes);
}

size_t HostMlps::working_bytes(const DeclaredShard& shard, const DeviceSizes& device) {
  return shard.has_ram_mlps() ? arena_bytes<Memory>(shard, device) : 0;
}

WorkLimits HostMlps::host_limits(const DeclaredShard& shard) {
  const auto tokens = static_cast<int>(std::lround(kTokensThatPayForAnMlp * shard.shard().cpu_to_bus));
  WorkLimits limits{.tokens = std::max(tokens, kLeastHostTokens)};
  shard.for_each_block([&](const Declarations& block) {
    if (!stays_in_ram(block)) return;
    for (const auto& [weight, use] : block.matrices) {
      limits.inputs = std::max(limits.inputs, weight->inputs());
      limits.outputs = std::max(limits.outputs, weight->outputs());
    }
  });
  return limits;
}

HostMlps::HostMlps(const DeclaredShard& shard, Device& device, std::unique_ptr<Device> cpu)
    : device_(device),
      cpu_(std::move(cpu)),
      width_(shard.width()),
      limits_(host_limits(shard)),
      mailbox_(device.make_mailbox()),
      buffer_(device.allocate(working_bytes(shard, device))),
      memory_(lay_out<Memory>(buffer_.get(), shard, device)),
      staged_input_(device.allocate_staging(float_bytes(limits_.tokens, width_))),
      staged_sums_(device.allocate_staging(float_bytes(limits_.tokens, width_))),
      cpu_input_(cpu_->allocate(float_bytes(limits_.tokens, width_))),
      cpu_hidden_(cpu_->allocate(float_bytes(limits_.tokens, limits_.inputs))) {
  cpu_->reserve_workspace(limits_);
}

void HostMlps::load(const DeclaredShard::Part& part) {
  for (size_t index = 0; index < part.blocks.size(); ++index) {
    if (!stays_in_ram(part.declared[index])) continue;
    mlps_.push_back({&part.blocks[index], &part.declared[index], DeclaredLayer({part.blocks[index]})});
    HostMlp& mlp = mlps_.back();
    const Declarations& declared = mlp.on_cpu.declared.front();
    for (const auto& [weight, use] : declared.matrices)
      weight->loaded = mlp.cpu_matrices.emplace_back(cpu_->load_matrix(weight->parts)).get();
    Scratch& hidden = *declared.scratch.front();
    hidden.data = cpu_hidden_.get();
    hidden.row_bytes = float_bytes(1, hidden.columns);
  }
}

bool HostMlps::run(const Block& block, const Batch& batch, Streams& streams) {
  const auto mlp = std::ranges::find(mlps_, &block, &HostMlp::on_device);
  if (mlp == mlps_.end()) return false;
  const int rows = streams.input.rows;
  if (rows > limits_.tokens) {
    stream(*mlp);
    block.run(device_, batch, streams);
    return true;
  }
  const size_t input_bytes = stored_bytes(device_.activation_type(), int64_t{rows} * width_);
  mailbox_->send({Copy{staged_input_.get(), streams.input.data, input_bytes}, Copy{}});
  if (!batch.is_captured) serve(*mlp, rows);
  mailbox_->fetch({memory_.sums, staged_sums_.get(), float_bytes(rows, width_)});
  streams.output = {.data = memory_.sums, .rows = rows, .columns = width_};
  return true;
}

// This thread runs ahead of the device, so the copies overlap the blocks before.
void HostMlps::stream(HostMlp& mlp) {
  Arena places(memory_.places);
  mlp.streamed.resize(mlp.declared->matrices.size());
  for (size_t index = 0; const auto& [weight, use] : mlp.declared->matrices) {
    std::unique_ptr<Matrix>& matrix = mlp.streamed[index++];
    std::unique_ptr<Matrix> fresh =
        device_.stream_matrix(weight->parts, places.take<std::byte>(device_.matrix_bytes(weight->parts)));
    // It is described alike each time, and queued operations may still point to the first description.
    if (!matrix) matrix = std::move(fresh);
    weight->loaded = matrix.get();
  }
}

void HostMlps::serve(const HostMlp& mlp, int rows) {
  const size_t numbers = static_cast<size_t>(rows) * width_;
  mailbox_->receive();
  decode(device_.activation_type(), staged_input_.get(),
         {reinterpret_cast<float*>(cpu_input_.get()), numbers});
  Streams streams({.input = cpu_input_.get(), .width = width_}, rows);
  streams.input.rows = rows;
  run_layer(mlp.on_cpu.blocks, *cpu_, {.rows = rows}, streams);
  cpu_->copy_rows(
      {.from = streams.output, .to = {reinterpret_cast<float*>(staged_sums_.get()), rows, width_}});
  mailbox_->reply();
}

void HostMlps::serve_replay(int rows) {
  for (const HostMlp& mlp : mlps_) serve(mlp, rows);
}

}  // namespace stoker
