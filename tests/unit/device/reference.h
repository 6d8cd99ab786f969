#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/operations.h"
#include "formats/stored_tensor.h"

// Seeded inputs, and the operations as plain loops in double precision.
namespace stoker::reference {

struct Table {
  Table() = default;
  Table(int row_count, int column_count);

  std::span<float> row(int index);
  std::span<const float> row(int index) const;
  Table pick(std::span<const int32_t> indices) const;
  Table slice(int first_row, int row_count) const;
  bool operator==(const Table&) const = default;

  int rows = 0;
  int columns = 0;
  std::vector<float> numbers;
};

struct Weights {
  Weights() = default;
  Weights(Weights&&) = default;

  std::vector<std::byte> storage;
  StoredTensor tensor;
};

class Random {
 public:
  // Roughly normal, and exact in BF16.
  Table normal(int rows, int columns, float deviation = 1, float mean = 0);
  // Exact in BF16, and also after quantising to 8 bits in blocks of 32 or 256.
  Table whole_steps(int rows, int columns);
  Weights weights(DType type, int rows, int columns);
  std::vector<int32_t> shuffled(int count);

 private:
  float next_normal();

  std::mt19937_64 engine_{1};
};

std::vector<std::byte> encode(const Table& table, DType type);  // F32 or BF16
Table add_up(std::span<const std::byte> parts, DType type, int rows, int columns);

// Empty if each row is within `tolerance` by relative norm and no single number is far off.
std::string mismatch(const Table& actual, const Table& expected, double tolerance);

Table decode(std::span<const Weights> parts);
Table multiply(const Table& input, const Table& weights);
Table add(const Table& a, const Table& b);
Table add_to_rows(Table rows, std::span<const float> bias);
Table normalize(Table rows, std::span<const float> weight, float epsilon);
Table gate(const Table& gate_and_up, Activation activation = Activation::kSilu);

// `args` points to host memory, and only its settings are read. Row i has position i.
// Each row is at the position of its number, plus `offsets`, if there are any.
Table rotate(Table qkv, const RotateAndStoreArgs& args, RopeOffsets (*offsets)(int row) = nullptr);
// For the last `rows` of `rotated`.
Table attend(const Table& rotated, int rows, HeadShape shape, int window, std::span<const float> sinks = {});
// Returns the same without the gates, and the gates.
std::pair<Table, Table> split_gates(const Table& qkv, HeadShape shape);

// A whole sequence. `args` points to host memory, and only its weights and settings are read.
Table gated_delta_rule(const Table& projected, const GatedDeltaRuleArgs& args);

double sigmoid(double x);
std::vector<double> log_softmax(std::span<const float> logits);
// The probability of each token after temperature, min_p, top_k and top_p.
std::vector<double> distribution(std::span<const float> logits, const SamplingParams& params);
// Most likely first; ties by id.
std::vector<TokenId> ranking(std::span<const float> logits);

}  // namespace stoker::reference
