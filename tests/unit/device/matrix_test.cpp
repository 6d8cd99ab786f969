#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "device/device_test.h"

// Products, embeddings and the operations between products.
namespace stoker {
namespace {

using reference::Weights;

constexpr int kRowCounts[] = {1, 2, 3, 5, 8, 10, 16, 33, 50, 64, 72, 100, 129, 200, 300};
constexpr int kDistinctRows = 37;  // Longer inputs repeat these, which keeps the reference quick.

struct Part {
  DType type;
  int outputs;
};

WorkLimits product_limits(int outputs, int inputs) {
  return {.tokens = 300,
          .logit_rows = 300,
          .inputs = inputs,
          .outputs = outputs,
          .weights = static_cast<size_t>(outputs) * inputs,
          .vocab_size = outputs,
          .context_length = 64,
          .heads = {{4, 4, 64}}};
}

int whole_blocks(DType type, int columns) { return round_up(columns, column_multiple(type)); }

// For many rows, a GPU may round both operands to 8 bits.
double gpu_tolerance(int rows) { return rows > 128 ? 3e-2 : 1e-2; }

std::vector<int32_t> cycle(int count, int period) {
  std::vector<int32_t> indices(count);
  for (int i = 0; i < count; ++i) indices[i] = i % period;
  return indices;
}

class MatrixTest : public DeviceTest {
 protected:
  // The inputs survive quantisation, so on the CPU only the rounding of sums is left.
  void check_product(const std::vector<Part>& parts, int inputs) {
    std::vector<Weights> weights;
    std::string shape = fmt::format("{} inputs, outputs:", inputs);
    for (const Part& part : parts) {
      weights.push_back(random_.weights(part.type, part.outputs, inputs));
      shape += fmt::format(" {} {}", part.outputs, info(part.type).name);
    }
    const Matrix& matrix = put_matrix(weights);
    const Table input = random_.whole_steps(kDistinctRows, inputs);
    const Table expected = reference::multiply(input, reference::decode(weights));
    for (const int rows : kRowCounts) {
      const auto indices = cycle(rows, kDistinctRows);
      const PartialSums sums = device().multiply(put_activations(input.pick(indices)), matrix);
      EXPECT_TRUE(is_close(get(sums), expected.pick(indices), tolerance(1e-5, gpu_tolerance(rows))))
          << rows << " rows, " << shape << "; came as " << SumsForm{sums.type, sums.parts};
    }
  }
};

STOKER_TEST_ON_ALL_DEVICES(MatrixTest);

TEST_P(MatrixTest, MultipliesEveryType) {
  start(product_limits(128, 512));
  for (const DType type : supported_dtypes()) check_product({{type, 128}}, 512);
}

TEST_P(MatrixTest, MultipliesRaggedShapes) {
  start(product_limits(203, 768));
  for (const DType type : supported_dtypes()) {
    check_product({{type, 37}}, whole_blocks(type, 576));
    check_product({{type, 203}}, whole_blocks(type, 96));
  }
}

TEST_P(MatrixTest, MultipliesFloatsOfAnyWidth) {
  start(product_limits(40, 200));
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    check_product({{type, 40}}, 200);
    if (on_cpu()) check_product({{type, 40}}, 77);
  }
}

TEST_P(MatrixTest, MultipliesPartsOfMixedTypes) {
  start(product_limits(384, 512));
  check_product({{DType::kQ4_K, 256}, {DType::kQ4_K, 64}, {DType::kQ6_K, 64}}, 512);
  check_product({{DType::kQ8_0, 130}, {DType::kIQ3_S, 70}, {DType::kQ3_K, 64}, {DType::kQ5_K, 8}}, 512);
  check_product({{DType::kQ5_0, 96}, {DType::kQ5_0, 48}, {DType::kQ8_0, 48}}, 288);
  check_product({{DType::kIQ4_XS, 40}, {DType::kBF16, 24}, {DType::kQ2_K, 9}, {DType::kQ2_K, 35}}, 256);
}

TEST_P(MatrixTest, MultipliesLargeShapes) {
  start(product_limits(4096, 14336));
  if (on_cpu()) {
    check_product({{DType::kQ4_K, 40}}, 14336);
    // The activations of these parts do not fit the workspace together.
    return check_product({{DType::kF32, 3}, {DType::kQ8_0, 2}, {DType::kF16, 1}}, 14336 - 32);
  }
  for (const DType type : {DType::kQ4_K, DType::kQ6_K, DType::kQ8_0, DType::kBF16}) {
    check_product({{type, 4096}}, 4096);
    check_product({{type, 1024}}, 14336);
  }
}

TEST_P(MatrixTest, MultipliesByAVocabularyLargerThanAnyLayer) {
  const int vocab = on_cpu() ? 1001 : 50257;
  WorkLimits limits = product_limits(64, 256);
  limits.vocab_size = vocab;
  start(limits);
  for (const DType type : {DType::kQ6_K, DType::kBF16}) check_product({{type, vocab}}, 256);
}

// A GPU picks the width of its blocks, and the kernel, by the number of rows.
TEST_P(MatrixTest, MultipliesAnyNumberOfRows) {
  if (on_cpu()) GTEST_SKIP() << "the CPU's kernels are the same at any size";
  constexpr int kMostRows = 1100;
  constexpr int kOutputs = 17000;  // Enough to fill a card without splitting the tokens.
  WorkLimits limits = product_limits(kOutputs, 256);
  limits.tokens = 2 * kMostRows;
  start(limits);
  const Weights weights[] = {random_.weights(DType::kQ4_K, kOutputs, 256)};
  const Matrix& matrix = put_matrix(weights);
  const Table input = random_.whole_steps(kDistinctRows, 256);
  const Table expected = reference::multiply(input, reference::decode(weights));
  for (int rows = 17; rows <= kMostRows; rows += rows < 200 ? 15 : 413) {
    const auto indices = cycle(rows, kDistinctRows);
    EXPECT_TRUE(is_close(get(device().multiply(put_activations(input.pick(indices)), matrix)),
                         expected.pick(indices), gpu_tolerance(rows)))
        << rows << " rows";
  }
}

TEST_P(MatrixTest, ConvertsALargeMatrixInSlicesWhereStepsAreSmall) {
  if (on_cpu()) GTEST_SKIP() << "the CPU converts nothing";
  constexpr int kRows = 1000;
  constexpr int kInputs = 4096;
  constexpr int kPartRows = 512;
  const Weights kinds[] = {random_.weights(DType::kQ4_K, kPartRows, kInputs),
                           random_.weights(DType::kQ6_K, kPartRows, kInputs)};
  std::vector parts(25, WeightView::of(kinds[0].tensor));
  parts.push_back(WeightView::of(kinds[1].tensor));
  WorkLimits limits = product_limits(total_rows(parts), kInputs);
  limits.tokens = kRows;
  limits.vocab_size = 64;
  start(limits);
  const Table input = random_.whole_steps(3, kInputs);
  const Table of_kinds = reference::multiply(input, reference::decode(kinds));
  Table expected(input.rows, limits.outputs);
  for (int row = 0; row < expected.rows; ++row) {
    for (int i = 0; i < expected.columns; ++i)
      expected.row(row)[i] =
          of_kinds.row(row)[i % kPartRows + (i < expected.columns - kPartRows ? 0 : kPartRows)];
  }
  const Table sums =
      get(device().multiply(put_activations(input.pick(cycle(kRows, input.rows))), put_matrix(parts)));
  for (const int first : {0, kRows - 4})
    EXPECT_TRUE(is_close(sums.slice(first, input.rows), expected, gpu_tolerance(kRows)))
        << "from row " << first;
}

// Wide enough not to count as a router, whose scores are never rounded.
TEST_P(MatrixTest, MultipliesManyRowsByEveryType) {
  if (on_cpu()) GTEST_SKIP() << "the CPU's kernels are the same at any size";
  constexpr int kRows = 1700;
  WorkLimits limits = product_limits(304, 768);
  limits.tokens = kRows;
  limits.vocab_size = 64;
  start(limits);
  for (const DType type : supported_dtypes()) {
    const int inputs = round_up(576, column_multiple(type));
    const Weights weights[] = {random_.weights(type, 280, inputs), random_.weights(DType::kBF16, 24, inputs)};
    const Matrix& matrix = put_matrix(weights);
    Table input = random_.normal(kDistinctRows, inputs, 1, 0.5F);
    for (int row = 0; row < kDistinctRows; row += 2) input.row(row)[7 * row] = 64;  // As trained models have.
    const Table expected = reference::multiply(input, reference::decode(weights));
    for (const int rows : {129, 257, kRows}) {
      const auto indices = cycle(rows, kDistinctRows);
      EXPECT_TRUE(is_close(get(device().multiply(put_activations(input.pick(indices)), matrix)),
                           expected.pick(indices), gpu_tolerance(rows)))
          << rows << " rows of " << info(type).name;
    }
  }
}

TEST_P(MatrixTest, KeepsRouterScoresInFloats) {
  constexpr int kExperts = 256;
  constexpr int kMostRows = 2100;
  start({.tokens = kMostRows,
         .logit_rows = 1,
         .inputs = 256,
         .outputs = kExperts,
         .weights = size_t{kExperts} * 256,
         .vocab_size = 64});
  for (const DType type : {DType::kF32, DType::kBF16, DType::kQ8_0}) {
    const Weights weights[] = {random_.weights(type, kExperts, 256)};
    const Matrix& matrix = put_matrix(weights);
    const Table input = random_.whole_steps(kDistinctRows, 256);
    const Table expected = reference::multiply(input, reference::decode(weights));
    for (const int rows : {1, 33, on_cpu() ? 100 : kMostRows}) {
      const auto indices = cycle(rows, kDistinctRows);
      const PartialSums scores = device().multiply(put_activations(input.pick(indices)), matrix);
      EXPECT_EQ(scores.type, DType::kF32) << rows << " rows of " << info(type).name;
      EXPECT_TRUE(is_close(get(scores), expected.pick(indices), type == DType::kBF16 ? 1e-5 : 1e-2));
    }
  }
}

TEST_P(MatrixTest, LosesLittleByRoundingActivations) {
  start(product_limits(256, 512));
  Table input = random_.normal(5, 512);
  std::ranges::fill(input.row(3), 0);
  for (const DType type : supported_dtypes()) {
    const Weights weights[] = {random_.weights(type, 256, 512)};
    EXPECT_TRUE(is_close(get(device().multiply(put_activations(input), put_matrix(weights))),
                         reference::multiply(input, reference::decode(weights)), 1e-2))
        << info(type).name;
  }
}

TEST_P(MatrixTest, GivesEachTokenTheSameBitsInAnyBatch) {
  if (!is_batch_invariant()) GTEST_SKIP() << "not promised";
  constexpr int kInputs = 1280;  // More than one slice.
  const Table input = reference::add(random_.normal(29, kInputs), random_.normal(29, kInputs, 0.01F));
  for (const DType type : supported_dtypes()) {
    const Weights weights[] = {random_.weights(type, 70, kInputs)};
    start(product_limits(70, kInputs), 1);
    const Table whole = get(device().multiply(put_activations(input), put_matrix(weights)));
    if (on_cpu()) start(product_limits(70, kInputs), 3);
    const Matrix& matrix = put_matrix(weights);
    for (int rows = 1; rows <= 14; ++rows) {
      EXPECT_TRUE(get(device().multiply(put_activations(input.slice(rows, rows)), matrix)) ==
                  whole.slice(rows, rows))
          << rows << " rows of " << info(type).name;
    }
    for (const int rows : {40, 64, 100, 200, 300}) {
      if (on_cpu()) break;  // Its tiles have all been tried.
      const auto indices = cycle(rows, input.rows);
      EXPECT_TRUE(get(device().multiply(put_activations(input.pick(indices)), matrix)) == whole.pick(indices))
          << rows << " rows of " << info(type).name;
    }
  }
}

TEST_P(MatrixTest, GivesTheTokensOfALongStepTheSameBits) {
  if (!is_batch_invariant() || on_cpu()) GTEST_SKIP() << "only a GPU takes a long step in bands";
  constexpr int kTokens = 4200;
  for (const int inputs : {1280, 10240}) {  // Parts that are folded in registers, and in memory.
    WorkLimits limits = product_limits(200, inputs);
    limits.tokens = kTokens;
    start(limits);
    const Weights weights[] = {random_.weights(DType::kQ4_K, 200, inputs)};
    const Matrix& matrix = put_matrix(weights);
    const Table input = random_.normal(11, inputs);
    const Table few = get(device().multiply(put_activations(input), matrix));
    const auto indices = cycle(kTokens, input.rows);
    EXPECT_TRUE(get(device().multiply(put_activations(input.pick(indices)), matrix)) == few.pick(indices))
        << inputs;
  }
}

TEST_P(MatrixTest, MultipliesByPartsOfATensor) {
  constexpr int kOutputs = 100;
  constexpr IndexRange kRows{21, 70};
  for (const CpuLayout layout : {CpuLayout::kPacked, CpuLayout::kStored}) {
    start(product_limits(kOutputs, 1024), 2, layout);
    for (const DType type : supported_dtypes()) {
      const IndexRange columns{256, info(type).block_length == 256 ? 512 : whole_blocks(type, 96)};
      const Weights whole[] = {random_.weights(type, kOutputs, 1024)};
      const Table decoded = reference::decode(whole).slice(kRows.first, kRows.count);
      Table cut(kRows.count, columns.count);
      for (int row = 0; row < cut.rows; ++row) {
        std::ranges::copy(decoded.row(row).subspan(columns.first, columns.count), cut.row(row).begin());
      }
      const WeightView views[] = {WeightView::of(whole[0].tensor).cut_rows(kRows).cut_columns(columns)};
      EXPECT_EQ(decode(views[0]), cut.numbers) << info(type).name;
      const Table input = random_.whole_steps(3, columns.count);
      EXPECT_TRUE(is_close(get(device().multiply(put_activations(input), put_matrix(views))),
                           reference::multiply(input, cut), tolerance(1e-5, 1e-2)))
          << info(type).name;
    }
  }
}

TEST_P(MatrixTest, CopiesAndAddsRows) {
  start(product_limits(64, 64));
  for (const int width : {4096, 200, 36}) {
    const Table before = random_.normal(5, width);
    const Table sums = random_.normal(5, width);
    for (const SumsForm form : kSumsForms) {
      const View<float> added = put_floats(before);
      device().copy_rows({.from = put_sums(sums, form), .to = added, .adds = true});
      EXPECT_TRUE(is_close(get(added), reference::add(before, sums), 1e-6)) << width << ", " << form;

      const View<float> moved = put_floats(before);
      device().copy_rows({.from = put_sums(sums, form),
                          .to = moved,
                          .moves = put<RowMove>({{4, 0}, {1, 3}}),
                          .move_count = 2});
      Table expected = before;
      std::ranges::copy(sums.row(4), expected.row(0).begin());
      std::ranges::copy(sums.row(1), expected.row(3).begin());
      EXPECT_TRUE(is_close(get(moved), expected, 1e-6)) << width << ", " << form;
    }
  }
}

TEST_P(MatrixTest, KeepsWeightsNearTheirStoredSize) {
  const auto most_growth = [&](DType type) {
    if (type == DType::kIQ3_S) return tolerance(1.7, 1.28);
    return type == DType::kQ2_K ? tolerance(1.0801, 1.25) : 1.0801;
  };
  start(product_limits(256, 1024));
  for (const DType type : supported_dtypes()) {
    const Weights weights = random_.weights(type, 256, 1024);
    const WeightView parts[] = {WeightView::of(weights.tensor)};
    EXPECT_LE(device().matrix_bytes(parts), weights.storage.size() * most_growth(type)) << info(type).name;
  }
}

TEST_P(MatrixTest, EmbedsEveryTypeAndTheLastTokensOfSlots) {
  start(product_limits(301, 768));
  const TokenId* token_table = put<TokenId>({7, 300, 150});
  const TokenId* tokens = put<TokenId>({0, 300, token_reference(2), 17, 17, token_reference(0), 255, 288});
  const std::vector<int32_t> meant = {0, 300, 150, 17, 17, 7, 255, 288};
  for (const DType type : supported_dtypes()) {
    const int width = whole_blocks(type, 576);
    const Weights table[] = {random_.weights(type, 301, width)};
    const View<float> residual = put_floats(random_.normal(8, width));
    device().embed({&put_matrix(table), tokens, token_table, residual, /*scale=*/2});
    const Table rows = reference::decode(table).pick(meant);
    EXPECT_TRUE(is_close(get(residual), reference::add(rows, rows), tolerance(1e-6, 6e-3)))
        << info(type).name;
  }
}

TEST_P(MatrixTest, AddsAndNormalizes) {
  constexpr float kEpsilon = 0.05F;  // Large enough to matter.
  start(product_limits(8192, 8192));
  for (const auto& [rows, width] : {std::pair{1, 4096}, {33, 576}, {3, 200}, {2, 8192}}) {
    const Table before = random_.normal(rows, width);
    const Table addend = random_.normal(rows, width);
    const Table weight = random_.normal(1, width, 0.3F, 1);
    const Table after = reference::add(before, addend);
    const std::vector<int32_t> picked = {rows - 1, 0, rows / 2, rows - 1};
    const auto check = [&](PartialSums sums, const Table& total) {
      for (const bool picks : {false, true}) {
        const View<float> residual = put_floats(before);
        const Activations out = poisoned(picks ? 4 : before.rows, before.columns);
        device().normalize(
            {residual, sums, put(weight.numbers), kEpsilon, picks ? put(picked) : nullptr, out});
        const Table expected =
            reference::normalize(picks ? total.pick(picked) : total, weight.numbers, kEpsilon);
        SCOPED_TRACE(testing::Message() << "picked rows: " << picks << ", addend: " << (sums.data != nullptr)
                                        << ", " << (SumsForm{sums.type, sums.parts}));
        EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-5, 4e-3)));
        EXPECT_TRUE(is_close(get(residual), picks ? before : total, 1e-6));
      }
    };
    check({}, before);
    for (const SumsForm form : kSumsForms) check(put_sums(addend, form), after);
  }
}

TEST_P(MatrixTest, NormalizesEachRowToTheSameBitsInAnyBatch) {
  if (!is_batch_invariant()) GTEST_SKIP() << "not promised";
  start(product_limits(8192, 8192));
  for (const int width : {200, 2048, 5120, 8192}) {
    const Table before = random_.normal(5, width);
    const Table addend = random_.normal(5, width);
    const float* weight = put(random_.normal(1, width, 0.3F, 1).numbers);
    const auto normalize = [&](const std::vector<int32_t>& rows) {
      const Activations out = poisoned(static_cast<int>(rows.size()), width);
      device().normalize(
          {put_floats(before.pick(rows)), put_sums(addend.pick(rows)), weight, 1e-5F, nullptr, out});
      return get(out);
    };
    const Table few = normalize(cycle(5, 5));
    EXPECT_TRUE(normalize(cycle(200, 5)) == few.pick(cycle(200, 5))) << width;
  }
}

TEST_P(MatrixTest, NormalizesSumsWithoutAResidual) {
  start(product_limits(576, 576));
  const Table sums = random_.normal(33, 576);
  const Table weight = random_.normal(1, 576, 0.3F, 1);
  for (const SumsForm form : kSumsForms) {
    const Activations out = poisoned(33, 576);
    device().normalize(
        {.addend = put_sums(sums, form), .weight = put(weight.numbers), .epsilon = 0.05F, .out = out});
    EXPECT_TRUE(is_close(get(out), reference::normalize(sums, weight.numbers, 0.05F), tolerance(1e-5, 4e-3)))
        << form;
  }
}

TEST_P(MatrixTest, AppliesAnEpilogueBeforeAdding) {
  start(product_limits(5376, 5376));
  for (const auto& [rows, width] : {std::pair{1, 5376}, {140, 200}}) {
    const Table before = random_.normal(rows, width);
    const Table addend = random_.normal(rows, width, 3);
    const Table bias = random_.normal(1, width);
    const Table norm = random_.normal(1, width, 0.3F, 1);
    const Table weight = random_.normal(1, width, 0.3F, 1);
    const std::vector<int32_t> picked = {rows - 1, 0};
    for (const int steps : {1, 2, 7}) {
      SCOPED_TRACE(testing::Message() << width << " wide, steps " << steps);
      const Epilogue epilogue{.bias = steps & 1 ? put(bias.numbers) : nullptr,
                              .norm = steps & 2 ? put(norm.numbers) : nullptr,
                              .epsilon = 0.7F,
                              .scale = steps & 4 ? put(std::vector{0.3F}) : nullptr};
      Table total = epilogue.bias ? reference::add_to_rows(addend, bias.numbers) : addend;
      total = reference::add(before, epilogue.norm ? reference::normalize(total, norm.numbers, 0.7F) : total);
      for (float& number : total.numbers) number *= epilogue.scale ? 0.3F : 1;
      const Table expected = reference::normalize(total, weight.numbers, 0.05F);
      const auto run = [&](const int32_t* picks, Activations out) {
        const View<float> residual = put_floats(before);
        device().normalize({residual, put_sums(addend, kSumsForms[steps % 4]),
                            out.data ? put(weight.numbers) : nullptr, 0.05F, picks, out, epilogue});
        EXPECT_TRUE(is_close(get(residual), picks ? before : total, 1e-5));
        return out;
      };
      EXPECT_TRUE(is_close(get(run(nullptr, poisoned(rows, width))), expected, tolerance(1e-5, 4e-3)));
      EXPECT_TRUE(
          is_close(get(run(put(picked), poisoned(2, width))), expected.pick(picked), tolerance(1e-5, 4e-3)));
      run(nullptr, {nullptr, rows, width});
    }
  }
}

TEST_P(MatrixTest, CapsLogits) {
  start(product_limits(256, 256));
  Table logits = random_.normal(3, 1301, 40);
  logits.row(1)[0] = 65536;
  logits.row(1)[1] = -65536;
  Table expected = logits;
  for (float& logit : expected.numbers) logit = 30 * std::tanh(logit * 0.5F / 30);
  for (const int parts : {1, 4}) {
    PartialSums sums = put_sums(logits, {DType::kF32, parts});
    device().cap_logits({sums, 0.5F, 30});
    sums.parts = 1;
    EXPECT_TRUE(is_close(get(sums), expected, 1e-5));
  }
}

TEST_P(MatrixTest, GatesColumnsOfAnotherTable) {
  start(product_limits(256, 256));
  const Table both = random_.normal(5, 2 * 64);
  Table gates(5, 64);
  for (int row = 0; row < 5; ++row) std::ranges::copy(both.row(row).first(64), gates.row(row).begin());
  const Activations out = poisoned(5, 64);
  device().gate(
      {.gate_and_up = put_sums(gates), .out = out, .up = {put(both.numbers) + 64, 5, both.columns}});
  EXPECT_TRUE(is_close(get(out), reference::gate(both), tolerance(1e-6, 5e-3)));
}

TEST_P(MatrixTest, Gates) {
  start(product_limits(2 * 14336, 14336));
  for (const auto& [rows, hidden] : {std::pair{1, 14336}, {33, 1536}, {3, 200}}) {
    Table sums = random_.normal(rows, 2 * hidden, 3);
    sums.row(0)[1] = -200;
    sums.row(0)[2] = 100;
    for (const SumsForm form : kSumsForms) {
      for (const Activation activation :
           {Activation::kSilu, Activation::kGeluTanh, Activation::kClampedSwiglu}) {
        const Activations out = poisoned(rows, hidden);
        device().gate({.gate_and_up = put_sums(sums, form), .out = out, .activation = activation});
        EXPECT_TRUE(is_close(get(out), reference::gate(sums, activation), tolerance(1e-6, 5e-3))) << form;
      }
    }
  }
}

}  // namespace
}  // namespace stoker
