#include "device/cuda/uploader.h"

#include <algorithm>
#include <future>

#include "base/arithmetic.h"
#include "base/units.h"
#include "device/cuda/pinned_weights.h"
#include "formats/assembly.h"

namespace stoker::cuda {
namespace {

// Twelve readers with slots of 2 MiB fill an H100's bus. With a quarter of that size, the driver's calls
// halve it.
constexpr int kReaders = 12;
constexpr size_t kSlots = size_t{2} * kReaders;
constexpr size_t kSlotBytes = 2 * kMiB;

// Blocks are assembled at the alignment that they will have on the GPU.
constexpr size_t kAlignmentBytes = 16;

struct SlotContents {
  std::vector<WeightView> views;
  size_t bytes = 0;
};

// Gives every reader the same number of turns, or some would idle through the last.
size_t bytes_per_slot(std::span<const WeightView> sources) {
  size_t bytes = 0;
  for (const WeightView& source : sources) bytes += source.rows.count * Uploader::row_bytes(source);
  const size_t room = kSlotBytes - Uploader::kMostRowBytes / 4;
  const size_t turns = std::max<size_t>(round_up(divide_up(bytes, room), size_t{kReaders}), 1);
  return std::max(divide_up(bytes, turns), Uploader::kMostRowBytes);
}

// Cuts the sources anew. A slot is closed by the row that fills its share, or before one that does not fit.
std::vector<SlotContents> cut_into_slots(std::span<const WeightView> sources) {
  const size_t share = bytes_per_slot(sources);
  std::vector<SlotContents> slots;
  for (const WeightView& source : sources) {
    const size_t row_bytes = Uploader::row_bytes(source);
    const auto room = [&] { return (kSlotBytes - kAlignmentBytes - slots.back().bytes) / row_bytes; };
    for (int first = 0; first < source.rows.count;) {
      if (slots.empty() || slots.back().bytes >= share || room() == 0) slots.emplace_back();
      const auto fitting =
          static_cast<int>(std::min(divide_up(share - slots.back().bytes, row_bytes), room()));
      const int rows = std::min(source.rows.count - first, fitting);
      slots.back().views.push_back(source.cut_rows({first, rows}));
      slots.back().bytes += rows * row_bytes;
      first += rows;
    }
  }
  return slots;
}

// Empty unless the source can be copied in one piece from where it lies.
std::span<const std::byte> pinned_bytes(const WeightView& source) {
  if (needs_assembly(source) || source.columns.count != source.tensors.front()->columns()) return {};
  const std::span<const std::byte> bytes = source.pieces().front();
  return is_pinned(bytes) ? bytes : bytes.first(0);
}

void read_views(std::span<const WeightView> views, std::byte* out) {
  for (const WeightView& view : views) {
    if (needs_assembly(view)) {
      assemble(view, out);
      out += view.rows.count * Uploader::row_bytes(view);
      continue;
    }
    // Not ranges::copy, which GCC 12 turns into a loop over bytes.
    for (const std::span<const std::byte> piece : view.pieces())
      out = std::copy_n(piece.data(), piece.size(), out);
  }
}

}  // namespace

size_t Uploader::row_bytes(const WeightView& view) {
  return stored_bytes(assembled_type(view), view.columns.count);
}

Uploader::Uploader(const Queue& card, cudaStream_t stream)
    : card_(card), stream_(stream), ring_(allocate_pinned(kSlots * kSlotBytes)), readers_(kReaders) {
  for (size_t i = 0; i < kSlots; ++i)
    slots_.push_back({ring_.get() + i * kSlotBytes, std::make_unique<Event>(stream)});
}

Uploader::Reads Uploader::start(std::byte* destination, std::span<const WeightView> sources) {
  Reads reads;
  while (!sources.empty()) {
    size_t taken = 1;
    if (std::span<const std::byte> run = pinned_bytes(sources.front()); !run.empty()) {
      for (; taken < sources.size(); ++taken) {
        const std::span<const std::byte> next = pinned_bytes(sources[taken]);
        if (next.empty() || next.data() != run.data() + run.size()) break;
        const std::span longer(run.data(), run.size() + next.size());
        if (!is_pinned(longer)) break;
        run = longer;
      }
      check(cudaMemcpyAsync(destination, run.data(), run.size(), cudaMemcpyHostToDevice, stream_),
            "copy weights");
      destination += run.size();
    } else {
      while (taken < sources.size() && pinned_bytes(sources[taken]).empty()) ++taken;
      destination = stage(destination, sources.first(taken), reads);
    }
    sources = sources.subspan(taken);
  }
  return reads;
}

std::byte* Uploader::stage(std::byte* destination, std::span<const WeightView> sources, Reads& reads) {
  for (SlotContents& contents : cut_into_slots(sources)) {
    Slot& slot = slots_[next_slot_++ % kSlots];
    if (slot.read.valid()) slot.read.wait();
    const size_t bytes = contents.bytes;
    const auto read = std::make_shared<std::packaged_task<void()>>(
        [this, &slot, destination, bytes, views = std::move(contents.views)] {
          card_.select();
          slot.copied->wait();
          std::byte* first = slot.data + reinterpret_cast<uintptr_t>(destination) % kAlignmentBytes;
          read_views(views, first);
          check(cudaMemcpyAsync(destination, first, bytes, cudaMemcpyHostToDevice, stream_), "copy weights");
          slot.copied->place();
        });
    slot.read = reads.emplace_back(read->get_future());
    readers_.run([read] { (*read)(); });
    destination += bytes;
  }
  return destination;
}

void Uploader::finish(const Reads& reads) {
  for (const auto& read : reads) read.wait();
  for (const auto& read : reads) read.get();
}

}  // namespace stoker::cuda
