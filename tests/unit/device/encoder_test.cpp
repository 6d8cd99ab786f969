#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "device/device_test.h"

namespace stoker {
namespace {

const WorkLimits kEncoderLimits = {.tokens = 1024,
                                   .inputs = 64,
                                   .outputs = 64,
                                   .vocab_size = 8,
                                   .context_length = 1024,
                                   .bidirectional_heads = {{3, 3, 72}}};

Table plus_bias(Table rows, const Table& bias) {
  for (size_t i = 0; i < rows.numbers.size(); ++i) rows.numbers[i] += bias.numbers[i % rows.columns];
  return rows;
}

Table plain_layer_norm(Table rows, const Table& weight, const Table& bias, double epsilon) {
  for (int index = 0; index < rows.rows; ++index) {
    const std::span<float> row = rows.row(index);
    const double mean = std::accumulate(row.begin(), row.end(), 0.0) / rows.columns;
    double variance = 0;
    for (const float x : row) variance += (x - mean) * (x - mean) / rows.columns;
    for (int i = 0; i < rows.columns; ++i)
      row[i] = (row[i] - mean) / std::sqrt(variance + epsilon) * weight.numbers[i] + bias.numbers[i];
  }
  return rows;
}

void plain_bidirectional_head(const Table& qkv, const SequenceRows& own, int first_column, int dim,
                              Table& out) {
  const auto head = [&](int token, int part) {
    return qkv.row(own.first_row + token).data() + part * out.columns + first_column;
  };
  for (int token = 0; token < own.rows; ++token) {
    const float* query = head(token, 0);
    std::vector<double> mixed(dim);
    double total = 0;
    for (int key = 0; key < own.length; ++key) {
      const double weight =
          std::exp(std::inner_product(query, query + dim, head(key, 1), 0.0) / std::sqrt(dim));
      const float* value = head(key, 2);
      double* sums = mixed.data();
      for (int i = 0; i < dim; ++i) sums[i] += weight * value[i];
      total += weight;
    }
    for (int i = 0; i < dim; ++i) out.row(own.first_row + token)[first_column + i] = mixed[i] / total;
  }
}

TEST_P(DeviceTest, LayerNormReplacesTheResidual) {
  start(kEncoderLimits);
  for (const int width : {40, 384, 1032}) {
    for (const SumsForm form : kSumsForms) {
      SCOPED_TRACE(testing::Message() << width << ", " << form);
      const Table residual = random_.normal(5, width, 1, 3);
      const Table addend = random_.normal(5, width);
      const Table addend_bias = random_.normal(1, width);
      const Table weight = random_.normal(1, width);
      const Table bias = random_.normal(1, width);
      const LayerNormArgs args{put_floats(residual),
                               put_sums(addend, form),
                               put(addend_bias.numbers),
                               put(weight.numbers),
                               put(bias.numbers),
                               0.1F,
                               nullptr,
                               poisoned(5, width)};
      device().layer_norm(args);
      const Table expected =
          plain_layer_norm(plus_bias(reference::add(residual, addend), addend_bias), weight, bias, 0.1);
      EXPECT_TRUE(is_close(get(args.out), expected, tolerance(1e-5, 5e-3)));
      EXPECT_TRUE(is_close(get(args.residual), expected, 1e-5));
    }
  }
}

TEST_P(DeviceTest, LayerNormOfPickedRowsLeavesTheResidual) {
  start(kEncoderLimits);
  const Table residual = random_.normal(7, 64);
  const Table weight = random_.normal(1, 64);
  const Table bias = random_.normal(1, 64);
  const std::vector<int32_t> picked{6, 0, 3};
  const LayerNormArgs args{.residual = put_floats(residual),
                           .weight = put(weight.numbers),
                           .bias = put(bias.numbers),
                           .epsilon = 1e-12F,
                           .picked_rows = put(picked),
                           .out = poisoned(3, 64)};
  device().layer_norm(args);
  EXPECT_TRUE(is_close(get(args.out), plain_layer_norm(residual.pick(picked), weight, bias, 0),
                       tolerance(1e-5, 5e-3)));
  EXPECT_EQ(get(args.residual), residual);
}

TEST_P(DeviceTest, APreNormLeavesTheSumInTheResidual) {
  start(kEncoderLimits);
  const Table residual = random_.normal(3, 1152, 1, 3);
  const Table addend = random_.normal(3, 1152);
  const Table bias = random_.normal(1, 1152);
  const LayerNormArgs args{.residual = put_floats(residual),
                           .addend = put_sums(addend),
                           .addend_bias = put(bias.numbers),
                           .weight = put(bias.numbers),
                           .bias = put(bias.numbers),
                           .epsilon = 0.1F,
                           .out = poisoned(3, 1152),
                           .is_pre_norm = true};
  device().layer_norm(args);
  const Table sum = plus_bias(reference::add(residual, addend), bias);
  EXPECT_TRUE(is_close(get(args.residual), sum, 1e-6));
  EXPECT_TRUE(is_close(get(args.out), plain_layer_norm(sum, bias, bias, 0.1), tolerance(1e-5, 5e-3)));
}

TEST_P(DeviceTest, AddsABiasBeforeEachNonlinearity) {
  start(kEncoderLimits);
  constexpr int kWidth = 1048;
  const Table sums = random_.normal(3, kWidth, 3);
  const Table bias = random_.normal(1, kWidth);
  for (const Nonlinearity nonlinearity :
       {Nonlinearity::kNone, Nonlinearity::kGelu, Nonlinearity::kGeluTanh, Nonlinearity::kTanh}) {
    Table expected = plus_bias(sums, bias);
    for (float& x : expected.numbers) {
      if (nonlinearity == Nonlinearity::kGelu) x *= std::erfc(-x / std::sqrt(2.0)) / 2;
      if (nonlinearity == Nonlinearity::kGeluTanh)
        x *= (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2;
      if (nonlinearity == Nonlinearity::kTanh) x = std::tanh(x);
    }
    for (const SumsForm form : kSumsForms) {
      const Activations out = poisoned(3, kWidth);
      device().add_bias({put_sums(sums, form), put(bias.numbers), nonlinearity, out});
      EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-5, 5e-3))) << form;
    }
  }
  const Activations out = poisoned(3, kWidth);
  device().add_bias({.sums = put_sums(sums), .out = out});
  EXPECT_EQ(get(out), sums);
}

TEST_P(DeviceTest, AddsABiasToAProductOfAnySize) {
  constexpr int kInputs = 64;
  constexpr int kOutputs = 264;
  start({.tokens = 100, .inputs = kInputs, .outputs = kOutputs, .weights = size_t{kInputs} * kOutputs});
  const reference::Weights weights[] = {random_.weights(DType::kBF16, kOutputs, kInputs)};
  const Matrix& matrix = put_matrix(weights);
  const Table bias = random_.normal(1, kOutputs);
  for (const int rows : {3, 100}) {
    const Table input = random_.normal(rows, kInputs);
    for (const Nonlinearity nonlinearity : {Nonlinearity::kNone, Nonlinearity::kGelu}) {
      Table expected = plus_bias(reference::multiply(input, reference::decode(weights)), bias);
      for (float& x : expected.numbers) {
        if (nonlinearity == Nonlinearity::kGelu) x *= std::erfc(-x / std::sqrt(2.0)) / 2;
      }
      const Activations out = poisoned(rows, kOutputs);
      device().linear({put_activations(input), &matrix, put(bias.numbers), nonlinearity, out});
      EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-5, 5e-3))) << rows << " rows";
    }
  }
}

TEST_P(DeviceTest, AttendsBothWaysWithinEachSequence) {
  start(kEncoderLimits);
  constexpr int kHeads = 2;
  // Around the edges of tiles. The third has rows that no other sees, and the NaNs at row 150 belong to none.
  const std::vector<SequenceRows> sequences{
      {0, 1, 1}, {1, 64, 64}, {65, 20, 7}, {85, 65, 65}, {151, 139, 139}};
  const std::vector<int> dims = on_cpu() ? std::vector{32, 72, 26} : std::vector{16, 32, 64, 72};
  for (const int dim : dims) {
    Table qkv = random_.normal(290, 3 * kHeads * dim, 1.5F);
    std::ranges::fill(qkv.row(150), std::numeric_limits<float>::quiet_NaN());
    Table expected(qkv.rows, kHeads * dim);
    for (const SequenceRows& own : sequences) {
      for (int head = 0; head < kHeads; ++head) plain_bidirectional_head(qkv, own, head * dim, dim, expected);
    }
    std::ranges::fill(expected.row(150), 1);
    Table before(qkv.rows, expected.columns);
    std::ranges::fill(before.numbers, 1);
    const Activations out = put_activations(before);
    device().attend_bidirectional({put_activations(qkv), kHeads, dim, put(sequences), 5, 139, out});
    EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-5, 1.5e-2))) << dim;
  }
}

TEST_P(DeviceTest, AttendsBothWaysWithinALongSequence) {
  if (on_cpu()) GTEST_SKIP() << "Only a GPU takes keys in rounds.";
  start(kEncoderLimits);
  for (const auto& [dim, rows] : {std::pair{32, 513}, {64, 640}, {72, 708}}) {
    const Table qkv = random_.normal(rows, 3 * 2 * dim, 1.5F);
    const std::vector<SequenceRows> sequences{{0, rows, rows}};
    Table expected(rows, 2 * dim);
    for (int head = 0; head < 2; ++head)
      plain_bidirectional_head(qkv, sequences[0], head * dim, dim, expected);
    const Activations out = poisoned(rows, 2 * dim);
    device().attend_bidirectional({put_activations(qkv), 2, dim, put(sequences), 1, rows, out});
    EXPECT_TRUE(is_close(get(out), expected, 1.5e-2)) << dim;
  }
}

}  // namespace
}  // namespace stoker
