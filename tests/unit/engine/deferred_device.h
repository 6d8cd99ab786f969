#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "device/cpu/cpu.h"
#include "device/sparse_operations.h"
#include "device/stream_operations.h"
#include "plan/devices.h"

namespace stoker {

// What a test sees and steers of a DeferredDevice.
struct DeviceProbe {
  std::atomic<int> recordings = 0;
  std::atomic<int> replays = 0;
  std::atomic<int> loaded_experts = 0;
  std::atomic<int> streamed_matrices = 0;
  std::atomic<size_t> allocated_bytes = 0;
  std::atomic<bool> held = false;         // Waits block until this is cleared and notified.
  std::atomic<bool> copies_held = false;  // The same for copy queues.
  std::atomic<bool> broken = false;       // Waits throw.
};

// The CPU as the laziest asynchronous device that the interface allows: nothing runs, and no staging memory
// is read, until a fence after it is waited for.
class DeferredDevice final : public Device {
 public:
  explicit DeferredDevice(DeviceProbe& probe) : probe_(probe) {}

  std::string description() const override { return "deferred"; }
  bool is_asynchronous() const override { return true; }
  std::string arithmetic_version() const override { return cpu_->arithmetic_version(); }
  DType activation_type() const override { return cpu_->activation_type(); }
  size_t free_bytes() const override { return 512 * kMiB; }
  size_t matrix_bytes(MatrixParts parts) const override { return cpu_->matrix_bytes(parts); }
  size_t expert_bytes(const ExpertShape& shape) const override { return cpu_->expert_bytes(shape); }
  size_t workspace_bytes(const WorkLimits& limits) const override { return cpu_->workspace_bytes(limits); }

  void reserve_workspace(const WorkLimits& limits) override {
    probe_.allocated_bytes += workspace_bytes(limits);
    cpu_->reserve_workspace(limits);
  }
  std::unique_ptr<Matrix> load_matrix(MatrixParts parts) override {
    probe_.allocated_bytes += matrix_bytes(parts);
    return cpu_->load_matrix(parts);
  }
  std::unique_ptr<Matrix> stream_matrix(MatrixParts parts, std::byte* /*place*/) override {
    ++probe_.streamed_matrices;
    return cpu_->load_matrix(parts);
  }
  Buffer allocate(size_t bytes) override {
    probe_.allocated_bytes += bytes;
    return cpu_->allocate(bytes);
  }
  Buffer allocate_staging(size_t bytes) override {
    Buffer buffer = cpu_->allocate_staging(bytes);
    staging_.emplace_back(buffer.get(), bytes);
    return buffer;
  }
  std::unique_ptr<Fence> make_fence() override { return std::make_unique<QueueFence>(*this); }
  std::unique_ptr<Mailbox> make_mailbox() override { return std::make_unique<QueueMailbox>(*this); }
  std::unique_ptr<CopyQueue> make_copy_queue(std::span<const PageRegion> regions) override {
    probe_.allocated_bytes += CopyQueue::kGpuBufferBytes;
    return std::make_unique<DeferredCopies>(probe_, cpu_->make_copy_queue(regions));
  }
  std::unique_ptr<Device> make_second_stream() const override {
    return std::make_unique<DeferredDevice>(probe_);
  }
  Collectives connect(std::span<Device* const> devices, const CollectiveLimits& limits) const override {
    std::vector<Device*> cpus;
    for (Device* device : devices) cpus.push_back(static_cast<DeferredDevice*>(device)->cpu_.get());
    probe_.allocated_bytes += limits.ranks * limits.result_bytes(activation_type());
    Collectives collectives = cpu_->connect(cpus, limits);
    for (int rank = 0; rank < limits.ranks; ++rank) {
      collectives[rank] = std::make_unique<QueueCollective>(static_cast<DeferredDevice&>(*devices[rank]),
                                                            std::move(collectives[rank]));
    }
    return collectives;
  }
  Pin pin(std::span<std::byte> memory) const override { return cpu_->pin(memory); }

  std::unique_ptr<Graph> capture(const std::function<void()>& queue) override {
    ++probe_.recordings;
    Queue pending = std::exchange(queue_, {});
    queue();
    return std::make_unique<QueueGraph>(*this, std::exchange(queue_, std::move(pending)));
  }

  void upload(void* device, const void* host, size_t bytes) override {
    queue_.emplace_back([=, this] { cpu_->upload(device, host, bytes); });
    if (!is_staging(host, bytes)) run_until(done_ + queue_.size());
  }
  void download(void* host, const void* device, size_t bytes) override {
    queue_.emplace_back([=, this] { cpu_->download(host, device, bytes); });
    if (!is_staging(host, bytes)) run_until(done_ + queue_.size());
  }

  // The real sums do not exist yet. Only the last product's are ever valid, so those are put in later.
  PartialSums multiply(Activations input, const Matrix& weights) override {
    queue_.emplace_back([this, input, &weights] { sums_ = cpu_->multiply(input, weights); });
    return {.data = &sums_, .rows = input.rows, .columns = weights.outputs()};
  }
  PartialSums mix_experts(const MixExpertsArgs& args) override {
    queue_.emplace_back([this, args] { sums_ = cpu_->mix_experts(args); });
    return {.data = &sums_, .rows = args.input.rows, .columns = args.input.columns};
  }
  std::vector<ExpertWeights> load_experts(std::span<const ExpertLoad> loads) override {
    run_until(done_ + queue_.size());
    probe_.loaded_experts += static_cast<int>(loads.size());
    return cpu_->load_experts(loads);
  }
  void route(const RouteArgs& args) override { defer(&Device::route, args, &RouteArgs::scores); }
  void embed(const EmbedArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->embed(args); });
  }
  void stash(const StashArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->stash(args); });
  }
  void gated_delta_rule(const GatedDeltaRuleArgs& args) override {
    defer(&Device::gated_delta_rule, args, &GatedDeltaRuleArgs::projected);
  }
  void attend(const AttendArgs& args) override {
    queue_.emplace_back([this, args] {
      for (int i = 0; i < args.decode_rows; ++i) {
        STOKER_CHECK(args.sequences[i].rows <= 1 && args.sequences[i].first_row == i);
      }
      cpu_->attend(args);
    });
  }
  void normalize(const NormalizeArgs& args) override {
    defer(&Device::normalize, args, &NormalizeArgs::addend);
  }
  void copy_rows(const CopyRowsArgs& args) override { defer(&Device::copy_rows, args, &CopyRowsArgs::from); }
  void layer_norm(const LayerNormArgs& args) override {
    defer(&Device::layer_norm, args, &LayerNormArgs::addend);
  }
  void add_bias(const AddBiasArgs& args) override { defer(&Device::add_bias, args, &AddBiasArgs::sums); }
  void extract_patches(const ExtractPatchesArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->extract_patches(args); });
  }
  void resample_positions(const ResamplePositionsArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->resample_positions(args); });
  }
  void rotate_patches(const RotatePatchesArgs& args) override {
    defer(&Device::rotate_patches, args, &RotatePatchesArgs::qkv);
  }
  void attend_bidirectional(const AttendBidirectionalArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->attend_bidirectional(args); });
  }
  void inject(const InjectArgs& args) override { defer(&Device::inject, args, &InjectArgs::addend); }
  void mix_streams(const MixStreamsArgs& args) override {
    queue_.emplace_back([this, mix = args]() mutable {
      if (mix.pending.addend.data == &sums_) mix.pending.addend = sums_;
      cpu_->mix_streams(mix);
    });
  }
  void gate_ngrams(const GateNgramsArgs& args) override {
    defer(&Device::gate_ngrams, args, &GateNgramsArgs::keys_and_value);
  }
  void convolve(const ConvolveArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->convolve(args); });
  }
  void index_tokens(const IndexTokensArgs& args) override {
    defer(&Device::index_tokens, args, &IndexTokensArgs::projected);
  }
  void select_groups(const SelectGroupsArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->select_groups(args); });
  }
  void attend_sparse(const AttendSparseArgs& args) override {
    queue_.emplace_back([this, args] { cpu_->attend_sparse(args); });
  }
  void gate(const GateArgs& args) override { defer(&Device::gate, args, &GateArgs::gate_and_up); }
  void rotate_and_store(const RotateAndStoreArgs& args) override {
    defer(&Device::rotate_and_store, args, &RotateAndStoreArgs::qkv);
  }
  void cap_logits(const CapLogitsArgs& args) override {
    defer(&Device::cap_logits, args, &CapLogitsArgs::logits);
  }
  void sample(const SampleArgs& args) override { defer(&Device::sample, args, &SampleArgs::logits); }
  void accept(const SampleArgs& args) override { defer(&Device::accept, args, &SampleArgs::logits); }

 private:
  using Queue = std::deque<std::function<void()>>;

  struct QueueFence final : Fence {
    explicit QueueFence(DeferredDevice& owner) : device(owner) {}
    void place() override { position = device.done_ + device.queue_.size(); }
    void wait() override {
      device.probe_.held.wait(true);
      if (device.probe_.broken) fail("the device has failed");
      device.run_until(position);
    }

    DeferredDevice& device;
    size_t position = 0;
  };

  // Running a fetch that has had no reply would be a deadlock on a GPU.
  struct QueueMailbox final : Mailbox {
    explicit QueueMailbox(DeferredDevice& owner) : device(owner) {}
    void send(const std::array<Copy, 2>& copies) override {
      device.queue_.emplace_back([=, this] {
        for (const auto [to, from, bytes] : copies) device.cpu_->download(to, from, bytes);
        ++unanswered;
      });
    }
    void fetch(const Copy& copy) override {
      device.queue_.emplace_back([=, this] {
        STOKER_CHECK(unanswered == 0);
        device.cpu_->upload(copy.to, copy.from, copy.bytes);
      });
    }
    void receive() override {
      while (unanswered == 0) device.run_until(device.done_ + 1);
    }
    void reply() override { --unanswered; }

    DeferredDevice& device;
    int unanswered = 0;
  };

  // A rank's queue stops at an exchange until the other ranks' threads run theirs.
  struct QueueCollective final : Collective {
    QueueCollective(DeferredDevice& owner, std::unique_ptr<Collective> real)
        : device(owner), cpu(std::move(real)) {}
    PartialSums all_reduce(PartialSums own) override {
      device.queue_.emplace_back([=, this] { device.sums_ = cpu->all_reduce(real(own)); });
      return {.data = &device.sums_, .rows = own.rows, .columns = own.columns};
    }
    PartialSums all_gather(PartialSums own, std::span<const IndexRange> columns) override {
      device.queue_.emplace_back([=, this] { device.sums_ = cpu->all_gather(real(own), columns); });
      return {.data = &device.sums_, .rows = own.rows, .columns = columns.back().end()};
    }
    void broadcast(std::span<int32_t> numbers) override {
      device.queue_.emplace_back([=, this] { cpu->broadcast(numbers); });
    }
    void meet() override {}
    void abandon(const std::string& reason) override { cpu->abandon(reason); }
    PartialSums real(PartialSums sums) const { return sums.data == &device.sums_ ? device.sums_ : sums; }

    DeferredDevice& device;
    std::unique_ptr<Collective> cpu;
  };

  // Knows nothing of the queue of operations, so a copy that comes too early sees or spoils stale pages.
  struct DeferredCopies final : CopyQueue {
    DeferredCopies(DeviceProbe& owner, std::unique_ptr<CopyQueue> real)
        : probe(owner), cpu(std::move(real)) {}
    void download(std::span<const PageCopy> copies) override { defer(&CopyQueue::download, copies); }
    void upload(std::span<const PageCopy> copies) override { defer(&CopyQueue::upload, copies); }
    void wait() override {
      probe.copies_held.wait(true);
      if (probe.broken) fail("the device has failed");
      for (const auto& call : std::exchange(calls, {})) call();
    }
    void defer(void (CopyQueue::*copy)(std::span<const PageCopy>), std::span<const PageCopy> copies) {
      calls.emplace_back([=, this, kept = std::vector(copies.begin(), copies.end())] { (*cpu.*copy)(kept); });
    }

    DeviceProbe& probe;
    std::unique_ptr<CopyQueue> cpu;
    Queue calls;
  };

  struct QueueGraph final : Graph {
    QueueGraph(DeferredDevice& owner, Queue recorded) : device(owner), calls(std::move(recorded)) {}
    void replay() override {
      ++device.probe_.replays;
      device.queue_.insert(device.queue_.end(), calls.begin(), calls.end());
    }

    DeferredDevice& device;
    Queue calls;
  };

  template <typename Args>
  void defer(void (Device::*operation)(const Args&), Args args, PartialSums Args::* input) {
    queue_.emplace_back([=, this]() mutable {
      if (PartialSums& sums = args.*input; sums.data == &sums_) {
        // A block may read a product as shorter rows.
        STOKER_CHECK(sums.rows * sums.columns == sums_.rows * sums_.columns);
        sums = {sums_.data, sums_.type, sums_.parts, sums.rows, sums.columns};
      }
      (*cpu_.*operation)(args);
    });
  }

  void run_until(size_t position) {
    for (; done_ < position; ++done_) {
      queue_.front()();
      queue_.pop_front();
    }
  }

  bool is_staging(const void* host, size_t bytes) const {
    const auto* first = static_cast<const std::byte*>(host);
    return std::ranges::any_of(staging_, [&](std::span<std::byte> block) {
      return first >= block.data() && first + bytes <= block.data() + block.size();
    });
  }

  DeviceProbe& probe_;
  std::unique_ptr<Device> cpu_ = make_cpu_device(1);
  std::vector<std::span<std::byte>> staging_;
  Queue queue_;
  size_t done_ = 0;
  PartialSums sums_;
};

inline Devices cpu_only() { return {.machine = {.ram_bytes = 16 * kGiB}, .threads = 1}; }

inline Devices deferred_gpus(DeviceProbe& probe, int count = 1) {
  Devices devices = cpu_only();
  for (int i = 0; i < count; ++i) {
    devices.machine.gpus.push_back({.free_bytes = 1100 * kMiB});
    devices.gpus.push_back(std::make_unique<DeferredDevice>(probe));
  }
  return devices;
}

}  // namespace stoker
