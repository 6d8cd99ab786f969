#include "blocks/ngram_table.h"

#include <algorithm>
#include <utility>

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "formats/assembly.h"

namespace stoker {
namespace {

struct TableRow {
  const StoredTensor* shard;
  int64_t index;
  std::span<const std::byte> bytes;
};

std::byte* start_of_page(const std::byte* address) {
  static const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  return const_cast<std::byte*>(address) - reinterpret_cast<uintptr_t>(address) % page_bytes;
}

void touch(const TableRow& row) {
  for (const volatile std::byte* end : {&row.bytes.front(), &row.bytes.back()}) {
    [[maybe_unused]] const std::byte touched = *end;
  }
}

long faults_that_read_the_disk() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_majflt;
}

}  // namespace

NgramTable::NgramTable(Shape shape, std::vector<const StoredTensor*> shards,
                       std::function<Constants()> read_constants)
    : shape_(shape), shards_(std::move(shards)), read_constants_(std::move(read_constants)) {}

uint64_t NgramTable::bytes() const {
  uint64_t total = 0;
  for (const StoredTensor* shard : shards_) total += shard->bytes.size();
  return total;
}

NgramTable::Reader::Reader(const NgramTable& table)
    : table_(table),
      constants_(table.read_constants_()),
      row_bytes_(table.shards_.front()->bytes.size() / table.shards_.front()->rows()) {
  int64_t rows = 0;
  for (const StoredTensor* shard : table.shards_) shard_ends_.push_back(rows += shard->rows());
  for (int head = 0; head < table.shape_.heads(); ++head) {
    const int64_t offset = constants_.offsets[head];
    const int64_t size = constants_.sizes[head];
    if (offset >= 0 && size > 0 && size <= rows - offset) continue;
    fail(
        "head {} of the n-gram table is said to have {} rows from row {} on, but tensor {} ends at row {}. "
        "Download the model again.",
        head, size, offset, table.shards_.back()->name, rows);
  }
}

// Calls `visit(row)`, by position and then by head.
void NgramTable::Reader::for_each_row(std::span<const TokenId> tokens, IndexRange positions,
                                      auto visit) const {
  const Shape& shape = table_.shape_;
  for (int position = positions.first; position < positions.end(); ++position) {
    uint64_t hash = tokens[position] * static_cast<uint64_t>(constants_.multipliers[0]);
    bool has_ended = false;
    for (int age = 1, head = 0; age < shape.tokens; ++age) {
      has_ended = has_ended || age > position || tokens[position - age] == shape.end_token;
      hash ^= (has_ended ? shape.end_token : tokens[position - age]) *
              static_cast<uint64_t>(constants_.multipliers[age]);
      for (; head < age * shape.heads_per_ngram; ++head) {
        const int64_t row = constants_.offsets[head] + static_cast<int64_t>(hash % constants_.sizes[head]);
        const auto end = std::ranges::upper_bound(shard_ends_, row);
        const StoredTensor& shard = *table_.shards_[end - shard_ends_.begin()];
        const int64_t index = shard.rows() - (*end - row);
        visit(TableRow{&shard, index, shard.bytes.subspan(index * row_bytes_, row_bytes_)});
      }
    }
  }
}

void NgramTable::Reader::read(std::span<const TokenId> tokens, int position, std::span<float> out) const {
  for_each_row(tokens, {position, 1}, [](const TableRow& row) {
    __builtin_prefetch(&row.bytes.front());
    __builtin_prefetch(&row.bytes.back());
  });
  for_each_row(tokens, {position, 1}, [next = out.data()](const TableRow& row) mutable {
    const int columns = static_cast<int>(row.shard->columns());
    decode_row(*row.shard, row.index, {0, columns}, std::exchange(next, next + columns));
  });
  for (float& number : out) number *= constants_.scale;
}

// A page fault would wait for the disk, and read a hundred kilobytes around the row.
void NgramTable::Reader::request(std::span<const TokenId> tokens, IndexRange positions) const {
  for_each_row(tokens, positions, [](const TableRow& row) {
    std::byte* first = start_of_page(row.bytes.data());
    madvise(first, row.bytes.data() + row.bytes.size() - first, MADV_WILLNEED);
  });
}

// A request costs a system call for each row. So they are left out if all rows of the first token are in RAM.
// mincore cannot tell that: it calls every page of a file resident that the process may not write.
void NgramTable::Reader::prefetch(std::span<const TokenId> tokens, IndexRange positions) const {
  const long faults = faults_that_read_the_disk();
  bool seems_cached = true;
  for_each_row(tokens, {positions.first, 1}, [&](const TableRow& row) {
    if (seems_cached) touch(row);
    seems_cached = faults_that_read_the_disk() == faults;
  });
  if (!seems_cached) request(tokens, positions);
  for_each_row(tokens, positions, touch);
}

}  // namespace stoker
