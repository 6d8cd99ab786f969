#include "device/cuda/collective.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "device/cuda/kernels/exchange.h"
#include "device/cuda/kernels/rowwise.h"
#include "device/rendezvous.h"

namespace stoker::cuda {
namespace {

// Above this, a sum takes the copy engines. They need longer to start, but then leave the kernels free to
// compute.
constexpr size_t kMostBytesByKernel = kMiB;

// Only the last slice of a sum travels with no product beside it. Smaller ones would multiply poorly.
constexpr int kMostSlices = 4;
constexpr int kSliceRows = 256;

size_t bf16_bytes(int64_t rows, int columns) { return stored_bytes(DType::kBF16, rows * columns); }

void copy_on(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy between GPUs");
}

struct Outbox {
  Outbox(Arena& arena, const CollectiveLimits& limits)
      : channels(arena.take<Channel>(kChannels)),
        sums{arena.take<std::byte>(bf16_bytes(limits.tokens, limits.width)),
             arena.take<std::byte>(bf16_bytes(limits.tokens, limits.width))} {}

  Channel* channels;
  std::array<std::byte*, 2> sums;  // For the copy engines. They alternate, as a channel's slots do.
};

// What the other ranks see of one.
struct Sender {
  Sender(const Queue& queue, const CollectiveLimits& limits, bool is_on_card)
      : memory(is_on_card ? allocate_on_gpu(queue, limits.outbox_bytes())
                          : allocate_pinned(limits.outbox_bytes())),
        outbox(lay_out<Outbox>(memory.get(), limits)) {
    STOKER_CHECK(arena_bytes<Outbox>(limits) <= limits.outbox_bytes());
    if (!is_on_card) std::memset(memory.get(), 0, kChannels * sizeof(Channel));
    check(cudaStreamSynchronize(queue.stream), "clear memory");
    for (auto& of_one_sum : sent)
      std::ranges::generate(of_one_sum, [&] { return std::make_unique<Event>(stream.get()); });
  }

  Buffer memory;
  Outbox outbox;
  Stream stream = make_stream();
  std::array<std::array<std::unique_ptr<Event>, kMostSlices>, 2> sent;  // As `outbox.sums`, by slice.
};

struct CardGroup {
  CardGroup(std::span<const Queue> queues, const CollectiveLimits& limits, bool has_peer_access)
      : rendezvous(limits.ranks) {
    for (const Queue& queue : queues) {
      queue.select();
      senders.emplace_back(queue, limits, has_peer_access);
    }
  }

  Rendezvous rendezvous;
  std::vector<Sender> senders;
};

// Outside a graph, no rank queues a wait before the others have queued what it waits for. So it does no harm
// when the driver holds a thread up until a card is idle, as it does to load a kernel or to free memory.
class CardCollective final : public Collective {
 public:
  CardCollective(const Queue& queue, int rank, std::shared_ptr<CardGroup> group,
                 const CollectiveLimits& limits)
      : queue_(queue),
        group_(std::move(group)),
        sender_(group_->senders[rank]),
        result_(allocate_on_gpu(queue, limits.result_bytes(DType::kBF16))),
        rounds_(allocate_on_gpu(queue, kChannels * sizeof(uint32_t))),
        links_{.rounds = reinterpret_cast<uint32_t*>(rounds_.get()), .rank = rank, .ranks = limits.ranks} {
    std::ranges::transform(group_->senders, links_.outboxes,
                           [](const Sender& one) { return one.outbox.channels; });
  }

  // The last rank to die frees all outboxes.
  ~CardCollective() override { cudaStreamSynchronize(queue_.stream); }

  PartialSums all_reduce(PartialSums own) override {
    if (!suits_copy_engines(own.rows, own.columns)) {
      exchange().sum(own, result_.get());
      return reduced(own.rows, own.columns);
    }
    round_into_own_part(own, own.rows, 0);
    return reduce_by_copies(own.rows, own.columns, [](IndexRange /*slice*/) {});
  }

  PartialSums all_reduce_rows(IndexRange rows, int width, const RowSource& compute) override {
    if (!suits_copy_engines(rows.count, width)) return all_reduce(compute(rows));
    return reduce_by_copies(rows.count, width, [&](IndexRange slice) {
      round_into_own_part(compute({rows.first + slice.first, slice.count}), rows.count, slice.first);
    });
  }

  PartialSums all_gather(PartialSums own, std::span<const IndexRange> columns) override {
    exchange().gather(own, columns, reinterpret_cast<float*>(result_.get()));
    return {.data = result_.get(), .rows = own.rows, .columns = columns.back().end()};
  }

  void broadcast(std::span<int32_t> numbers) override { exchange().broadcast(numbers); }
  void meet() override { group_->rendezvous.meet(); }
  void abandon(const std::string& reason) override { group_->rendezvous.abandon(reason); }

 private:
  bool is_capturing() const {
    queue_.select();
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(queue_.stream, &status), "look at a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  bool suits_copy_engines(int rows, int width) const {
    return bf16_bytes(rows, width) > kMostBytesByKernel && !is_capturing();
  }

  Exchange exchange() {
    if (is_capturing()) return {queue_, links_, nullptr};
    return {queue_, links_, [this] { meet(); }};
  }

  PartialSums reduced(int rows, int width) const {
    return {result_.get(), DType::kBF16, links_.ranks, rows, width};
  }

  std::byte* result_row(int rank, int rows, int width, int row) const {
    return result_.get() + bf16_bytes(int64_t{rank} * rows + row, width);
  }

  void round_into_own_part(PartialSums slice, int rows, int first_row) {
    add_bias(queue_,
             {.sums = slice,
              .out = {result_row(links_.rank, rows, slice.columns, first_row), slice.rows, slice.columns}});
  }

  // `fill` queues what puts a slice into this rank's part of the result.
  PartialSums reduce_by_copies(int rows, int width, const std::function<void(IndexRange)>& fill) {
    const int slice_rows =
        round_up(divide_up(rows, std::clamp(rows / kSliceRows, 1, kMostSlices)), kSliceRows / 4);
    const int slices = divide_up(rows, slice_rows);
    const auto slice_at = [&](int index) {
      return IndexRange{index * slice_rows, std::min(slice_rows, rows - index * slice_rows)};
    };
    turn_ = 1 - turn_;
    for (int index = 0; index < slices; ++index) {
      const auto [first, count] = slice_at(index);
      fill({first, count});
      filled_.place();
      filled_.hold_back(sender_.stream.get());
      // Until then, the kernels before may still read the last result.
      if (index == 0) filled_.hold_back(arrivals_.get());
      copy_on(sender_.stream.get(), sender_.outbox.sums[turn_] + bf16_bytes(first, width),
              result_row(links_.rank, rows, width, first), bf16_bytes(count, width));
      sender_.sent[turn_][index]->place();
    }
    meet();
    for (int index = 0; index < slices; ++index) {
      const auto [first, count] = slice_at(index);
      for (int rank = 0; rank < links_.ranks; ++rank) {
        if (rank == links_.rank) continue;
        const Sender& other = group_->senders[rank];
        other.sent[turn_][index]->hold_back(arrivals_.get());
        copy_on(arrivals_.get(), result_row(rank, rows, width, first),
                other.outbox.sums[turn_] + bf16_bytes(first, width), bf16_bytes(count, width));
      }
    }
    arrived_.place();
    arrived_.hold_back(queue_.stream);
    sender_.sent[turn_][slices - 1]->hold_back(queue_.stream);
    return reduced(rows, width);
  }

  Queue queue_;
  std::shared_ptr<CardGroup> group_;
  Sender& sender_;
  Buffer result_;
  Buffer rounds_;
  Links links_;
  Stream arrivals_ = make_stream();
  Event filled_{queue_.stream};
  Event arrived_{arrivals_.get()};
  int turn_ = 0;
};

// Some boards report peer access and then lose what is sent, so a few bytes are tried.
bool can_read_from(const Queue& reader, const Queue& owner) {
  if (reader.ordinal == owner.ordinal) return true;
  int is_possible = 0;
  check(cudaDeviceCanAccessPeer(&is_possible, reader.ordinal, owner.ordinal), "ask for peer access");
  if (is_possible == 0) return false;
  reader.select();
  if (const cudaError_t status = cudaDeviceEnablePeerAccess(owner.ordinal, 0); status != cudaSuccess) {
    cudaGetLastError();
    if (status != cudaErrorPeerAccessAlreadyEnabled) return false;
  }

  const std::string written = fmt::format("from {} to {}", owner.ordinal, reader.ordinal);
  std::string read(written.size(), '\0');
  const Buffer copy = allocate_on_gpu(reader, written.size());
  owner.select();
  const Buffer original = allocate_uncleared(written.size());
  copy_on(owner.stream, original.get(), written.data(), written.size());
  check(cudaStreamSynchronize(owner.stream), "copy between GPUs");
  reader.select();
  copy_on(reader.stream, copy.get(), original.get(), written.size());
  copy_on(reader.stream, read.data(), copy.get(), written.size());
  check(cudaStreamSynchronize(reader.stream), "copy between GPUs");
  return read == written;
}

bool enable_peer_access(std::span<const Queue> queues) {
  return std::ranges::all_of(queues, [&](const Queue& reader) {
    return std::ranges::all_of(queues, [&](const Queue& owner) { return can_read_from(reader, owner); });
  });
}

}  // namespace

Collectives connect_cards(std::span<const Queue> queues, const CollectiveLimits& limits,
                          bool may_use_peer_access) {
  const bool has_peer_access = may_use_peer_access && enable_peer_access(queues);
  log::info("The cards exchange their sums {}.", has_peer_access ? "by peer access" : "through RAM");
  const auto group = std::make_shared<CardGroup>(queues, limits, has_peer_access);
  Collectives collectives;
  collectives.reserve(queues.size());
  for (int rank = 0; rank < limits.ranks; ++rank) {
    queues[rank].select();
    collectives.push_back(std::make_unique<CardCollective>(queues[rank], rank, group, limits));
  }
  return collectives;
}

}  // namespace stoker::cuda
