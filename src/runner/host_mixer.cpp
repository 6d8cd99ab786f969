#include "runner/host_mixer.h"

#include <algorithm>

#include "device/cpu/cpu.h"

namespace stoker {

HostMixer::Staging::Staging(Arena& arena, size_t rows, const ExpertLimits& limits)
    : input(arena.take<std::byte>(rows * limits.width * sizeof(float))),
      choices(arena.take<ExpertChoice>(rows * limits.used)),
      sums(arena.take<float>(rows * limits.width)) {}

size_t HostMixer::device_bytes(int rows, const ExpertLimits& limits) {
  return 2 * sizeof(float) * rows * limits.width;
}

HostMixer::HostMixer(Device& device, int rows, const ExpertLimits& limits, int threads)
    : device_(device),
      input_type_(device.activation_type()),
      width_(limits.width),
      cpu_(make_cpu_device(threads)),
      mailbox_(device.make_mailbox()),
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

void HostMixer::send(const MixExpertsArgs& args) {
  const int64_t rows = args.input.rows;
  mailbox_->send(
      {Copy{staging_.input, args.input.data, stored_bytes(input_type_, rows * width_)},
       Copy{staging_.choices, args.choices.data, rows * args.choices.columns * sizeof(ExpertChoice)}});
}

// The device's own sums are put in place while the CPU still works.
PartialSums HostMixer::fetch(int rows, PartialSums own) {
  const View<float> parts{reinterpret_cast<float*>(device_sums_.get()), rows, width_};
  if (own.data) device_.copy_rows({.from = own, .to = {parts.row(rows), rows, width_}});
  mailbox_->fetch({parts.data, staging_.sums, sizeof(float) * rows * width_});
  return {.data = parts.data, .parts = own.data ? 2 : 1, .rows = rows, .columns = width_};
}

std::span<const ExpertChoice> HostMixer::receive(int rows, int used) {
  input_.resize(static_cast<size_t>(rows) * width_);
  mailbox_->receive();
  choices_.assign(staging_.choices, staging_.choices + ptrdiff_t{rows} * used);  // The next may come at once.
  return choices_;
}

void HostMixer::reply(MixExpertsArgs in_ram) {
  const int rows = static_cast<int>(input_.size()) / width_;
  decode(input_type_, staging_.input, input_);
  in_ram.input = {input_.data(), rows, width_};
  in_ram.choices = {choices_.data(), rows, static_cast<int>(choices_.size()) / rows};
  const PartialSums sums = cpu_->mix_experts(in_ram);
  std::copy_n(static_cast<const float*>(sums.data), input_.size(), staging_.sums);
  mailbox_->reply();
}

}  // namespace stoker
