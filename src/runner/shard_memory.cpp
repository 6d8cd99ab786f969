#include "runner/shard_memory.h"

#include <algorithm>
#include <span>

namespace stoker {
namespace {

// A log holds one chunk: a token that is certain, and the guesses after it.
int logged_rows(const StepLimits& limits) { return limits.drafting * (limits.tentative + 1); }

View<float> take_table(Arena& arena, int rows, int columns) {
  return {arena.take<float>(static_cast<size_t>(rows) * columns), rows, columns};
}

void place_scratch(const Declarations& block, bool lasting, Arena& arena, DType activation_type,
                   const StepLimits& limits) {
  for (Scratch* scratch : block.scratch) {
    if (scratch->is_lasting != lasting) continue;
    scratch->row_bytes = scratch->bytes_each ? scratch->columns * *scratch->bytes_each
                                             : stored_bytes(activation_type, scratch->columns);
    scratch->data = arena.take<std::byte>(limits.tokens * scratch->row_bytes);
  }
}

// With an arena that only counts, this leaves null pointers in the blocks.
Streams::Memory place_working_memory(const DeclaredShard& shard, Arena& arena, DType activation_type,
                                     const StepLimits& limits) {
  const Streams::Memory streams{
      .residual = take_table(arena, shard.residual_streams() * limits.tokens, shard.width()).data,
      .input = arena.take<std::byte>(limits.tokens * stored_bytes(activation_type, shard.width())),
      .count = shard.residual_streams(),
      .most_rows = limits.tokens,
      .width = shard.width(),
      .injection =
          take_table(arena, shard.residual_streams() > 1 ? limits.tokens : 0, shard.residual_streams()).data};
  shard.for_each_block([&](const Declarations& block) {
    RecurrentState* state = block.recurrent;
    if (state) state->log = take_table(arena, logged_rows(limits), state->shape.projected_width());
    if (ConvolutionState* inputs = block.convolution)
      inputs->log = take_table(arena, logged_rows(limits), inputs->channels);
    place_scratch(block, /*lasting=*/true, arena, activation_type, limits);
  });

  // Blocks run one after the other, so each one's scratch starts at the same place.
  const Arena scratch_start = arena;
  shard.for_each_block([&](const Declarations& block) {
    Arena scratch = scratch_start;
    place_scratch(block, /*lasting=*/false, scratch, activation_type, limits);
    if (scratch.bytes() > arena.bytes()) arena = scratch;
  });
  return streams;
}

// `place` is to receive the address of a block's first page.
struct PoolUser {
  std::byte** place;
  size_t page_bytes;
};

ShardMemory::Pool allocate_pool(Device& device, std::span<const PoolUser> users, size_t pages) {
  size_t bytes = 0;
  for (const PoolUser& user : users) bytes += pages * user.page_bytes;
  ShardMemory::Pool pool{device.allocate(bytes)};
  std::byte* next = pool.memory.get();
  for (const PoolUser& user : users) {
    *user.place = next;
    pool.regions.push_back({next, user.page_bytes});
    next += pages * user.page_bytes;
  }
  return pool;
}

}  // namespace

size_t ShardMemory::working_bytes(const DeclaredShard& shard, const DeviceSizes& device,
                                  const StepLimits& limits) {
  Arena arena;
  place_working_memory(shard, arena, device.activation_type(), limits);
  return arena.bytes();
}

ShardMemory::ShardMemory(const DeclaredShard& shard, Device& device, const StepLimits& limits, KvType kv_type)
    : working_(device.allocate(working_bytes(shard, device, limits))) {
  Arena arena(working_.get());
  streams_ = place_working_memory(shard, arena, device.activation_type(), limits);

  std::vector<PoolUser> full;
  std::vector<PoolUser> window;
  std::vector<PoolUser> recurrent;
  shard.for_each_block([&](const Declarations& block) {
    if (KvState* kv = block.kv) {
      kv->pages = {.page_stride = page_bytes(*kv, kv_type), .type = kv_type};
      (kv->window > 0 && limits.window > 0 ? window : full)
          .push_back({&kv->pages.data, kv->pages.page_stride});
    }
    if (RecurrentState* state = block.recurrent) {
      state->states.state_stride = recurrent_state_bytes(state->shape);
      recurrent.push_back({&state->states.data, state->states.state_stride});
    }
    if (ConvolutionState* state = block.convolution) {
      state->states.state_stride = state->bytes();
      recurrent.push_back({&state->states.data, state->bytes()});
    }
  });
  pages_ = allocate_pool(device, full, limits.pages);
  window_pages_ = allocate_pool(device, window, limits.window_pages);
  states_ = allocate_pool(device, recurrent, limits.states);
}

}  // namespace stoker
