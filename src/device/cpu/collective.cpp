#include "device/cpu/collective.h"

#include <algorithm>

#include "base/error.h"
#include "device/collective.h"
#include "device/rendezvous.h"

namespace stoker::cpu {
namespace {

struct SharedTables {
  explicit SharedTables(int ranks) : rendezvous(ranks), tables(ranks) {}

  Rendezvous rendezvous;
  std::vector<const void*> tables;  // What each rank offers in the present exchange.
};

class MemoryCollective final : public Collective {
 public:
  MemoryCollective(Device& device, int rank, std::shared_ptr<SharedTables> shared,
                   const CollectiveLimits& limits)
      : device_(device),
        rank_(rank),
        shared_(std::move(shared)),
        limits_(limits),
        result_(device.allocate(limits.result_bytes(DType::kF32))) {}

  PartialSums all_reduce(PartialSums own) override {
    STOKER_CHECK(own.rows <= limits_.tokens && own.columns <= limits_.width);
    const size_t count = static_cast<size_t>(own.rows) * own.columns;
    exchange(as_floats(own),
             [&](int rank, const float* table) { std::copy_n(table, count, result() + rank * count); });
    return {.data = result(), .parts = limits_.ranks, .rows = own.rows, .columns = own.columns};
  }

  PartialSums all_gather(PartialSums own, std::span<const IndexRange> columns) override {
    const View<float> whole{result(), own.rows, columns.back().end()};
    STOKER_CHECK(whole.rows <= limits_.logit_rows && whole.columns <= limits_.vocab_size);
    exchange(as_floats(own), [&](int rank, const float* table) {
      const View<const float> part{table, own.rows, columns[rank].count};
      for (int row = 0; row < own.rows; ++row)
        std::copy_n(part.row(row), part.columns, whole.row(row) + columns[rank].first);
    });
    return {.data = whole.data, .rows = whole.rows, .columns = whole.columns};
  }

  void broadcast(std::span<int32_t> numbers) override {
    exchange(numbers.data(), [&](int rank, const int32_t* table) {
      if (rank == 0 && rank_ != 0) std::copy_n(table, numbers.size(), numbers.data());
    });
  }

  void meet() override { shared_->rendezvous.meet(); }
  void abandon(const std::string& reason) override { shared_->rendezvous.abandon(reason); }

 private:
  float* result() const { return reinterpret_cast<float*>(result_.get()); }

  const float* as_floats(PartialSums sums) {
    floats_.resize(static_cast<size_t>(sums.rows) * sums.columns);
    device_.copy_rows({.from = sums, .to = {floats_.data(), sums.rows, sums.columns}});
    return floats_.data();
  }

  // Calls `read(rank, table)` for each rank's table. The second meeting keeps the tables as they are until
  // then.
  template <typename Number>
  void exchange(const Number* own, auto read) {
    shared_->tables[rank_] = own;
    meet();
    for (int rank = 0; rank < limits_.ranks; ++rank)
      read(rank, static_cast<const Number*>(shared_->tables[rank]));
    meet();
  }

  Device& device_;
  int rank_;
  std::shared_ptr<SharedTables> shared_;
  CollectiveLimits limits_;
  Buffer result_;
  std::vector<float> floats_;
};

}  // namespace

Collectives connect_in_memory(std::span<Device* const> devices, const CollectiveLimits& limits) {
  const auto shared = std::make_shared<SharedTables>(limits.ranks);
  Collectives collectives;
  collectives.reserve(devices.size());
  for (int rank = 0; rank < limits.ranks; ++rank)
    collectives.push_back(std::make_unique<MemoryCollective>(*devices[rank], rank, shared, limits));
  return collectives;
}

}  // namespace stoker::cpu
