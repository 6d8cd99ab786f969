#include "execute/host_mixer.h"

#include <algorithm>

#include "device/cpu/cpu.h"

namespace stoker {

HostMixer::Staging::Staging(Arena& arena, size_t rows, const ExpertLimits& limits)
    : input(arena.take<std::byte>(rows * limits.width * sizeof(float))),
      choices(arena.take<ExpertChoice>(rows * limits.used)),
      sums(arena.take<float>(rows * limits.width)) {}

size_t HostMixer::device_bytes(int rows, const ExpertLimits& limits) {
  return sizeof(float) * rows * limits.width;
}

HostMixer::HostMixer(Device& device, int rows, const ExpertLimits& limits, int threads)
    : device_(device),
      cpu_(make_cpu_device(threads)),
      received_(device.make_fence()),
      staging_memory_(device.allocate_staging(arena_bytes<Staging>(rows, limits))),
      staging_(lay_out<Staging>(staging_memory_.get(), rows, limits)),
      device_sums_(device.allocate(device_bytes(rows, limits))) {
  cpu_->reserve_workspace(
      {.tokens = rows, .inputs = std::max(limits.width, limits.hidden), .experts = limits});
}

ExpertWeights HostMixer::find(const StoredExpert& expert) {
  const ExpertLoad load{.stored = &expert};
  return cpu_->load_experts({&load, 1}).front();
}

void HostMixer::request(const MixExpertsArgs& args) {
  const int64_t rows = args.input.rows;
  device_.download(staging_.input, args.input.data,
                   stored_bytes(device_.activation_type(), rows * args.input.columns));
  device_.download(staging_.choices, args.choices.data, rows * args.choices.columns * sizeof(ExpertChoice));
  received_->place();
}

std::span<const ExpertChoice> HostMixer::receive(const MixExpertsArgs& args) {
  received_->wait();
  return {staging_.choices, static_cast<size_t>(args.choices.rows) * args.choices.columns};
}

Sums HostMixer::mix(const MixExpertsArgs& args, std::span<const ExpertWeights> in_ram) {
  input_.resize(static_cast<size_t>(args.input.rows) * args.input.columns);
  decode(device_.activation_type(), staging_.input, input_);
  MixExpertsArgs on_host = args;
  on_host.input.data = input_.data();
  on_host.choices.data = staging_.choices;
  on_host.experts = in_ram.data();
  Sums sums = cpu_->mix_experts(on_host);

  // The upload before this one has ended, as `receive` has waited since.
  std::copy_n(static_cast<const float*>(sums.data), input_.size(), staging_.sums);
  device_.upload(device_sums_.get(), staging_.sums, input_.size() * sizeof(float));
  sums.data = device_sums_.get();
  return sums;
}

}  // namespace stoker
