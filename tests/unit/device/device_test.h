#pragma once

#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "device/cpu/cpu.h"
#include "device/device.h"
#include "device/reference.h"
#include "host/instruction_set.h"

// One suite for every device. Choose one with, for example, --gtest_filter='*/cuda*'.
namespace stoker {

using reference::Table;

struct DeviceChoice {
  std::string name;
  std::optional<InstructionSet> cpu;  // Or CUDA.
  bool is_batch_invariant = false;    // Asked to be. The CPU is anyway.

  friend std::ostream& operator<<(std::ostream& out, const DeviceChoice& choice) {
    return out << choice.name;
  }
};

// How a test lays out the PartialSums that it hands to an operation.
struct SumsForm {
  DType type = DType::kF32;
  int parts = 1;

  friend std::ostream& operator<<(std::ostream& out, const SumsForm& form) {
    return out << form.parts << " parts of " << info(form.type).name;
  }
};

constexpr SumsForm kSumsForms[] = {{DType::kF32, 1}, {DType::kBF16, 1}, {DType::kF32, 4}, {DType::kBF16, 3}};

// Device memory lives until the test ends or `start` is called again.
class DeviceTest : public testing::TestWithParam<DeviceChoice> {
 protected:
  void SetUp() override;

  // Replaces the device. `threads` and `layout` matter on the CPU only.
  void start(WorkLimits limits, int threads = 2, CpuLayout layout = CpuLayout::kPacked);
  Device& device() { return *device_; }
  bool on_cpu() const { return GetParam().cpu.has_value(); }
  bool is_batch_invariant() const { return on_cpu() || GetParam().is_batch_invariant; }
  double tolerance(double on_the_cpu, double on_cuda) const { return on_cpu() ? on_the_cpu : on_cuda; }

  void* put_bytes(const void* bytes, size_t count);
  void get_bytes(void* host, const void* from, size_t count);

  template <typename T>
  T* put(const std::vector<T>& values) {
    return static_cast<T*>(put_bytes(values.data(), values.size() * sizeof(T)));
  }

  template <typename T>
  std::vector<T> get(const T* from, size_t count) {
    std::vector<T> values(count);
    get_bytes(values.data(), from, count * sizeof(T));
    return values;
  }

  // Filled with NaNs, in any floating-point type.
  std::byte* poisoned(size_t bytes);
  Activations poisoned(int rows, int columns);

  View<float> put_floats(const Table& table);
  Activations put_activations(const Table& table);
  PartialSums put_sums(const Table& table, SumsForm form = {});  // `table` must be exact in BF16.
  const Matrix& put_matrix(std::span<const reference::Weights> parts);
  const Matrix& put_matrix(MatrixParts parts);

  Table get(const PartialSums& sums);
  Table get(const Activations& activations);
  Table get(const View<float>& view);

  reference::Random random_;

 private:
  std::unique_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

std::vector<DeviceChoice> device_choices();

#define STOKER_TEST_ON_ALL_DEVICES(fixture) \
  INSTANTIATE_TEST_SUITE_P(, fixture, testing::ValuesIn(device_choices()), testing::PrintToStringParamName())

testing::AssertionResult is_close(const Table& actual, const Table& expected, double tolerance);

}  // namespace stoker
