#include <algorithm>

#include "base/arithmetic.h"
#include "device/cuda/kernels/deadline.cuh"
#include "device/cuda/kernels/exchange.h"
#include "device/cuda/kernels/run.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = kChannelThreads;

// Loads that a thread has under way, as each takes microseconds to cross the bus.
constexpr int kLoadsInFlight = 4;

// Ranks are never more than a layer apart.
constexpr int kMostWaitSeconds = 20;

__device__ void store_volatile(uint32_t* to, uint4 words) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ uint4 load_volatile(const uint32_t* from) {
  uint4 words;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from)
               : "memory");
  return words;
}

// A message says how many words each rank has, makes this rank's, and puts any rank's in their place.
struct SumMessage {
  using Word = uint4;

  PartialSums own;
  Word* parts;

  __host__ __device__ int words(int /*rank*/) const { return own.rows * own.columns / kRun; }
  __device__ void put(int rank, int index, Word word) const {
    parts[size_t{1} * rank * words(rank) + index] = word;
  }

  __device__ Word make(int index) const {
    Word word;
    store(reinterpret_cast<__nv_bfloat16*>(&word), load(own, 0, index * kRun));
    return word;
  }
};

// A vocabulary may have any size, so this goes number by number.
struct GatherMessage {
  using Word = float;

  PartialSums own;
  IndexRange columns[kMostRanks];
  View<float> whole;

  __host__ __device__ int words(int rank) const { return own.rows * columns[rank].count; }

  __device__ void put(int rank, int index, Word word) const {
    const auto [first, count] = columns[rank];
    whole.row(index / count)[first + index % count] = word;
  }

  __device__ Word make(int index) const {
    float sum = 0;
    for (int part = 0; part < own.parts; ++part) {
      const size_t at = size_t{1} * part * own.rows * own.columns + index;
      sum += own.type == DType::kF32 ? static_cast<const float*>(own.data)[at]
                                     : __bfloat162float(static_cast<const __nv_bfloat16*>(own.data)[at]);
    }
    return sum;
  }
};

struct BroadcastMessage {
  using Word = int32_t;

  Word* numbers;
  int count;

  __host__ __device__ int words(int rank) const { return rank == 0 ? count : 0; }
  __device__ void put(int /*rank*/, int index, Word word) const { numbers[index] = word; }
  __device__ Word make(int index) const { return numbers[index]; }
};

// The part of a message that one kernel carries.
struct Round {
  IndexRange words;
  bool writes;
  bool reads;

  // Of the word that this thread has in a turn. Its place in the channel is `turn * kThreads + threadIdx.x`.
  __device__ int index(int turn) const {
    return words.first + (turn * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  }
};

template <typename Message>
__device__ void write_channel(const Message& message, int rank, const Round& round, Channel& channel,
                              uint32_t number) {
  auto* slot = reinterpret_cast<typename Message::Word*>(channel.slots[number % 2]) + threadIdx.x;
  const int end = min(round.words.end(), message.words(rank));
  for (int turn = 0; round.index(turn) < end; ++turn) {
    const auto word = message.make(round.index(turn));
    slot[turn * kThreads] = word;
    message.put(rank, round.index(turn), word);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&channel.round) = number;
}

template <typename Message>
__device__ void read_channel(const Message& message, int rank, const Round& round, const Channel& channel,
                             uint32_t number) {
  using Word = typename Message::Word;
  const auto* slot = reinterpret_cast<const Word*>(channel.slots[number % 2]) + threadIdx.x;
  const int end = min(round.words.end(), message.words(rank));
  for (int turn = 0; round.index(turn) < end; turn += kLoadsInFlight) {
    Word words[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      words[i] = round.index(turn + i) < end ? __ldcv(slot + (turn + i) * kThreads) : Word{};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (round.index(turn + i) < end) message.put(rank, round.index(turn + i), words[i]);
    }
  }
}

// The next kernel is admitted only after the wait. Where two ranks share a card, it could otherwise take the
// multiprocessors that the other rank needs to get here.
template <typename Message>
__global__ __launch_bounds__(kThreads) void exchange_words(const __grid_constant__ Message message,
                                                           const __grid_constant__ Links links, Round round) {
  await_earlier_kernels();
  const uint32_t number = __ldcv(links.rounds + blockIdx.x) + 1;
  if (round.writes) write_channel(message, links.rank, round, links.outboxes[links.rank][blockIdx.x], number);
  if (!round.reads) return;

  if (const int other = threadIdx.x; other < links.ranks && other != links.rank) {
    const volatile uint32_t* written = &links.outboxes[other][blockIdx.x].round;
    spin_until<kMostWaitSeconds>([&] { return static_cast<int32_t>(*written - number) >= 0; });
  }
  __syncthreads();
  admit_next_kernel();
  for (int other = 0; other < links.ranks; ++other) {
    if (other != links.rank) read_channel(message, other, round, links.outboxes[other][blockIdx.x], number);
  }
  if (threadIdx.x == 0) links.rounds[blockIdx.x] = number;
}

// A sum of at most one word for each thread, in a single trip across the bus where the other kernel needs
// three and two fences. Eight aligned bytes arrive whole, so each four of data carry their round's number.
__global__ __launch_bounds__(kThreads) void exchange_stamped(const __grid_constant__ SumMessage message,
                                                             const __grid_constant__ Links links) {
  await_earlier_kernels();
  const uint32_t number = __ldcv(links.rounds + blockIdx.x) + 1;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const auto place = [&](int rank, int half) {
    return links.outboxes[rank][blockIdx.x].stamped[number % 2][half][threadIdx.x];
  };
  if (index < message.words(links.rank)) {
    const uint4 own = message.make(index);
    store_volatile(place(links.rank, 0), {own.x, number, own.y, number});
    store_volatile(place(links.rank, 1), {own.z, number, own.w, number});
    message.put(links.rank, index, own);
    for (int other = 0; other < links.ranks; ++other) {
      if (other == links.rank) continue;
      uint4 low;
      uint4 high;
      spin_without_fence<kMostWaitSeconds>([&] {
        low = load_volatile(place(other, 0));
        high = load_volatile(place(other, 1));
        return low.y == number && low.w == number && high.y == number && high.w == number;
      });
      message.put(other, index, {low.x, low.z, high.x, high.z});
    }
  }
  __syncthreads();
  admit_next_kernel();
  if (threadIdx.x == 0) links.rounds[blockIdx.x] = number;
}

template <typename Message>
void exchange_message(const Exchange& exchange, const Message& message) {
  constexpr int kRoundWords = kChannels * kChannelBytes / sizeof(typename Message::Word);
  int words = 0;
  for (int rank = 0; rank < exchange.links.ranks; ++rank) words = std::max(words, message.words(rank));
  for (int first = 0; first < words; first += kRoundWords) {
    const IndexRange range{first, std::min(kRoundWords, words - first)};
    const auto run = [&](bool writes, bool reads) {
      launch<exchange_words<Message>>(exchange.queue,
                                      {dim3(std::min(kChannels, divide_up(range.count, kThreads))), kThreads},
                                      message, exchange.links, Round{range, writes, reads});
    };
    run(/*writes=*/true, /*reads=*/!exchange.between);
    if (!exchange.between) continue;
    exchange.between();
    run(/*writes=*/false, /*reads=*/true);
  }
}

}  // namespace

void Exchange::sum(PartialSums own, void* parts) const {
  const SumMessage message{own, static_cast<uint4*>(parts)};
  const int blocks = divide_up(message.words(links.rank), kThreads);
  if (between || blocks > kChannels) return exchange_message(*this, message);
  launch<exchange_stamped>(queue, {dim3(blocks), kThreads}, message, links);
}

void Exchange::gather(PartialSums own, std::span<const IndexRange> columns, float* whole) const {
  GatherMessage message{own, {}, {whole, own.rows, columns.back().end()}};
  std::ranges::copy(columns, message.columns);
  exchange_message(*this, message);
}

void Exchange::broadcast(std::span<int32_t> numbers) const {
  exchange_message(*this, BroadcastMessage{numbers.data(), static_cast<int>(numbers.size())});
}

}  // namespace stoker::cuda
