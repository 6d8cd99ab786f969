#include "device/device_test.h"

#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "device/cpu/cpu.h"
#include "device/cpu/thread_pool.h"
#include "device/cuda/cuda.h"

namespace stoker {

void DeviceTest::SetUp() {
  if (on_cpu()) {
    if (*GetParam().cpu > best_instruction_set()) GTEST_SKIP() << "this processor lacks " << GetParam().name;
  } else if (const auto reason = why_no_cuda()) {
    GTEST_SKIP() << *reason;
  }
}

void DeviceTest::start(WorkLimits limits, int threads, CpuLayout layout) {
  limits.is_batch_invariant = GetParam().is_batch_invariant;
  matrices_.clear();
  buffers_.clear();
  device_.reset();
  device_ = on_cpu() ? make_cpu_device(threads, GetParam().cpu, layout) : make_cuda_device();
  device_->reserve_workspace(limits);
}

void* DeviceTest::put_bytes(const void* bytes, size_t count) {
  if (count == 0) return nullptr;
  void* memory = buffers_.emplace_back(device_->allocate(count)).get();
  device_->upload(memory, bytes, count);
  return memory;
}

void DeviceTest::get_bytes(void* host, const void* from, size_t count) {
  device_->download(host, from, count);
  const auto fence = device_->make_fence();
  fence->place();
  fence->wait();
}

std::byte* DeviceTest::poisoned(size_t bytes) {
  return static_cast<std::byte*>(put_bytes(std::string(bytes, '\xff').data(), bytes));
}

Activations DeviceTest::poisoned(int rows, int columns) {
  return {poisoned(stored_bytes(device_->activation_type(), int64_t{rows} * columns)), rows, columns};
}

View<float> DeviceTest::put_floats(const Table& table) {
  return {put(table.numbers), table.rows, table.columns};
}

Activations DeviceTest::put_activations(const Table& table) {
  return {put(reference::encode(table, device_->activation_type())), table.rows, table.columns};
}

PartialSums DeviceTest::put_sums(const Table& table, SumsForm form) {
  // Each number is dealt to the parts as 2x, -x and zeros, or whole, so that they add up exactly.
  Table parts(form.parts * table.rows, table.columns);
  const size_t count = table.numbers.size();
  const float* numbers = table.numbers.data();
  float* dealt = parts.numbers.data();
  if (form.parts == 1) parts = table;
  for (size_t i = 0; form.parts > 1 && i < count; ++i) {
    dealt[i % form.parts * count + i] = 2 * numbers[i];
    dealt[(i + 1) % form.parts * count + i] = -numbers[i];
  }
  return {put(reference::encode(parts, form.type)), form.type, form.parts, table.rows, table.columns};
}

const Matrix& DeviceTest::put_matrix(std::span<const reference::Weights> parts) {
  std::vector<WeightView> views;
  for (const reference::Weights& part : parts) views.push_back(WeightView::of(part.tensor));
  return put_matrix(views);
}

const Matrix& DeviceTest::put_matrix(MatrixParts parts) {
  return *matrices_.emplace_back(device_->load_matrix(parts));
}

Table DeviceTest::get(const PartialSums& sums) {
  const size_t bytes = stored_bytes(sums.type, int64_t{sums.parts} * sums.rows * sums.columns);
  return reference::add_up(get(static_cast<const std::byte*>(sums.data), bytes), sums.type, sums.rows,
                           sums.columns);
}

Table DeviceTest::get(const Activations& activations) {
  return get(
      PartialSums{activations.data, device_->activation_type(), 1, activations.rows, activations.columns});
}

Table DeviceTest::get(const View<float>& view) {
  return get(PartialSums{view.data, DType::kF32, 1, view.rows, view.columns});
}

testing::AssertionResult is_close(const Table& actual, const Table& expected, double tolerance) {
  const std::string report = reference::mismatch(actual, expected, tolerance);
  return report.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << report;
}

std::vector<DeviceChoice> device_choices() {
  return {{"portable", InstructionSet::kPortable},     {"avx2", InstructionSet::kAvx2},
          {"avx512", InstructionSet::kAvx512},         {"avx512vnni", InstructionSet::kAvx512Vnni},
          {"avx512bf16", InstructionSet::kAvx512Bf16}, {"cuda", std::nullopt},
          {"cuda_invariant", std::nullopt, true}};
}

STOKER_TEST_ON_ALL_DEVICES(DeviceTest);

namespace {

const WorkLimits kSmallLimits = {.tokens = 8,
                                 .logit_rows = 8,
                                 .inputs = 256,
                                 .outputs = 512,
                                 .weights = 256 * 512,
                                 .vocab_size = 512,
                                 .context_length = 64,
                                 .heads = {{4, 4, 64}}};

TEST_P(DeviceTest, AllocatesZeroedAlignedMemoryAndCopiesThroughStaging) {
  constexpr size_t kBytes = 3'000'001;
  start(kSmallLimits);
  const Buffer memory = device().allocate(kBytes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
  std::string seen(kBytes, 'x');
  get_bytes(seen.data(), memory.get(), kBytes);
  EXPECT_EQ(seen.find_first_not_of('\0'), std::string::npos);

  const Buffer staging = device().allocate_staging(16);
  std::memcpy(staging.get(), "stoking", 8);
  device().upload(memory.get() + kBytes - 8, staging.get(), 8);
  get_bytes(staging.get() + 8, memory.get() + kBytes - 8, 8);
  EXPECT_STREQ(reinterpret_cast<const char*>(staging.get() + 8), "stoking");

  EXPECT_THROW(device().allocate(size_t{1} << 60), Error);
}

TEST_P(DeviceTest, ReplaysAGraphOnNewData) {
  start(kSmallLimits);
  if (!device().is_asynchronous()) GTEST_SKIP() << "only asynchronous devices record";
  const reference::Weights weights[] = {random_.weights(DType::kQ4_K, 512, 256)};
  const Matrix& matrix = put_matrix(weights);
  const Activations input = poisoned(8, 256);
  const Activations out = put_activations(Table(8, 256));
  const auto graph = device().capture([&] { device().gate({device().multiply(input, matrix), out}); });
  EXPECT_TRUE(get(out) == Table(8, 256)) << "recording must not run the operations";

  for (int round = 0; round < 3; ++round) {
    const Table numbers = random_.normal(8, 256);
    const auto bytes = reference::encode(numbers, device().activation_type());
    device().upload(input.data, bytes.data(), bytes.size());
    graph->replay();
    EXPECT_TRUE(
        is_close(get(out), reference::gate(reference::multiply(numbers, reference::decode(weights))), 0.03));
  }
}

TEST_P(DeviceTest, TheHostTakesPartInAGraph) {
  start(kSmallLimits);
  if (!device().is_asynchronous()) GTEST_SKIP() << "only asynchronous devices have couriers";
  constexpr int kCount = 5000;
  constexpr int kRounds = 1000;  // More kernels than a deep model's step has.
  constexpr size_t kBytes = kCount * sizeof(int64_t);
  std::vector<int64_t> expected(kCount);
  std::iota(expected.begin(), expected.end(), 0);
  int64_t* numbers = put(expected);
  const Buffer staging = device().allocate_staging(kBytes);
  const std::span staged(reinterpret_cast<int64_t*>(staging.get()), kCount);
  const auto mailbox = device().make_mailbox();
  const auto graph = device().capture([&] {
    for (int round = 0; round < kRounds; ++round) {
      mailbox->send({Copy{&staged[1], numbers + 1, kBytes - 8}, Copy{staged.data(), numbers, 8}});
      mailbox->fetch({numbers, staged.data(), kBytes});
    }
  });
  for (int replay = 0; replay < 2; ++replay) {
    graph->replay();
    for (int round = 0; round < kRounds; ++round) {
      mailbox->receive();
      for (int64_t& number : staged) ++number;
      mailbox->reply();
    }
  }
  for (int64_t& number : expected) number += 2 * kRounds;
  EXPECT_TRUE(get(numbers, kCount) == expected);
}

TEST_P(DeviceTest, ScalesTheRowsOfASharedExpert) {
  start(kSmallLimits);
  const Table gate_and_up = random_.normal(5, 2 * 136);
  const Table input = random_.normal(5, 1096);
  const Table scale = random_.normal(1, input.columns, 0.05F);
  const Activations out = poisoned(5, 136);
  device().gate({put_sums(gate_and_up), out, put(scale.numbers), put_activations(input)});

  Table expected = reference::gate(gate_and_up);
  const Table scores = reference::multiply(input, scale);
  for (int row = 0; row < expected.rows; ++row) {
    for (float& number : expected.row(row)) number *= reference::sigmoid(scores.numbers[row]);
  }
  EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-4, 1e-2)));
}

TEST_P(DeviceTest, StashesRowsInPagesAndBringsThemBack) {
  start(kSmallLimits);
  const Table rows = random_.normal(3, 264);
  const View<float> pages = put_floats(Table(2 * kPageTokens, 264));
  const TokenPlace* places = put(std::vector<TokenPlace>{{37, 1}, {0, -1}, {2, 0}});
  device().stash({StashArgs::kSave, put_floats(rows), places, pages.data});
  const View<float> back = put_floats(Table(3, 264));
  device().stash({StashArgs::kRestore, back, places, pages.data});

  Table expected = rows;
  std::fill_n(&expected.numbers[264], 264, 0);
  EXPECT_TRUE(get(back) == expected);
  EXPECT_EQ(get(pages).numbers[(kPageTokens + 5) * 264], rows.numbers[0]);
}

TEST_P(DeviceTest, MultipliesByWhatItsSecondStreamHasLoaded) {
  start(kSmallLimits);
  const reference::Weights weights[] = {random_.weights(DType::kQ4_K, 512, 256)};
  std::unique_ptr<Matrix> matrix;
  std::jthread([&] {
    const std::unique_ptr<Device> second_stream = device().make_second_stream();
    const WeightView parts[] = {WeightView::of(weights[0].tensor)};
    matrix = second_stream->load_matrix(parts);
    const std::unique_ptr<Fence> fence = second_stream->make_fence();
    fence->place();
    fence->wait();
  }).join();
  const Activations input = put_activations(random_.normal(8, 256));
  const Table by_second_stream = get(device().multiply(input, *matrix));
  EXPECT_TRUE(by_second_stream == get(device().multiply(input, put_matrix(weights))));
}

TEST(ThreadPool, RunsEachIndexOnceWithMoreThreadsThanCores) {
  cpu::ThreadPool pool(static_cast<int>(2 * std::thread::hardware_concurrency() + 1));
  for (int round = 0; round < 3000; ++round) {
    if (round % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // Workers fall asleep.
    std::vector<int> visits(round % 97);
    std::vector<std::atomic<bool>> busy(pool.threads());
    const auto visit = [&](int index, int thread) {
      EXPECT_FALSE(busy.at(thread).exchange(true));
      if (index == round % 300) std::this_thread::yield();
      ++visits[index];
      busy[thread] = false;
    };
    pool.for_each_in_order(round % 97, visit);
    pool.for_each(round % 97, 1 + round % 5, visit);
    ASSERT_EQ(visits, std::vector<int>(round % 97, 2));
  }
}

}  // namespace
}  // namespace stoker
