#include <deque>

#include "base/arithmetic.h"
#include "device/device_test.h"

// Products with weights that were made for FP8 activations, which a GPU keeps in a layout of their own.
namespace stoker {
namespace {

struct ScaleBlock {
  int rows;
  int columns;
};

class Fp8Test : public DeviceTest {
 protected:
  static constexpr int kMostRows = 301;

  void start_for(int outputs, int inputs) {
    start({.tokens = kMostRows,
           .logit_rows = 1,
           .inputs = inputs,
           .outputs = outputs,
           .weights = size_t{1} * outputs * inputs,
           .vocab_size = 64});
  }

  WeightView fp8(int rows, int columns, ScaleBlock block) {
    reference::Weights& weights = weights_.emplace_back(random_.weights(DType::kF8E4M3, rows, columns));
    const Table& scales = scales_.emplace_back(
        random_.normal(divide_up(rows, block.rows), divide_up(columns, block.columns), 0.01F, 0.05F));
    weights.tensor.packing = Packing::kRows;
    weights.tensor.scales = {DType::kF32, std::as_bytes(std::span(scales.numbers)), block.rows,
                             block.columns};
    weights.tensor.has_fp8_activations = true;
    return WeightView::of(weights.tensor);
  }

  WeightView other(DType type, int rows, int columns) {
    return WeightView::of(weights_.emplace_back(random_.weights(type, rows, columns)).tensor);
  }

  static Table decoded(const std::vector<WeightView>& parts) {
    Table table(total_rows(parts), parts.front().columns.count);
    auto next = table.numbers.begin();
    for (const WeightView& part : parts) next = std::ranges::copy(decode(part), next).out;
    return table;
  }

  // Whole numbers up to 14 are exact in FP8 at the scale that 14 gives. So the result is as close with FP8
  // activations as without, while a wrong order or scale is far off.
  Table exact_input(int inputs) {
    Table input = random_.normal(kMostRows, inputs, 4);
    for (int row = 0; row < input.rows; ++row) {
      for (int i = 0; i < inputs; ++i) {
        const float whole =
            i % 32 == row % 32 ? 14 : std::clamp(std::round(input.row(row)[i]), -14.0F, 14.0F);
        input.row(row)[i] = whole * static_cast<float>(1 << (row + i / 128) % 3);
      }
    }
    return input;
  }

  void check_product(const std::vector<WeightView>& parts, double tolerance = 1e-2) {
    const Matrix& matrix = put_matrix(parts);
    const Table input = exact_input(matrix.inputs());
    const Table expected = reference::multiply(input, decoded(parts));
    for (const int rows : {1, 9, 64, 65, 128, kMostRows}) {
      const PartialSums sums = device().multiply(put_activations(input.slice(0, rows)), matrix);
      EXPECT_TRUE(is_close(get(sums), expected.slice(0, rows), tolerance))
          << rows << " rows, " << matrix.inputs() << " inputs, " << matrix.outputs() << " outputs";
    }
  }

 private:
  std::deque<reference::Weights> weights_;
  std::deque<Table> scales_;
};

STOKER_TEST_ON_ALL_DEVICES(Fp8Test);

TEST_P(Fp8Test, MultipliesWithScalesByTensorRowOrBlock) {
  start_for(400, 640);
  check_product({fp8(400, 640, {400, 640})});
  check_product({fp8(336, 576, {1, 576})});
  check_product({fp8(384, 640, {128, 128})});
  check_product({fp8(320, 576, {128, 128})});  // The last block is cut short.
  check_product({fp8(301, 256, {1, 256})});
}

TEST_P(Fp8Test, MultipliesPartsThatHaveTheirOwnScalesOrTypes) {
  start_for(512, 256);
  check_product({fp8(256, 256, {256, 256}), fp8(48, 256, {48, 256}), fp8(80, 256, {1, 256})});
  check_product({fp8(384, 256, {128, 128}), other(DType::kBF16, 24, 256)});
  // For Q8_0 the CPU rounds the inputs to integers of 8 bits, in which they are not exact.
  check_product({other(DType::kQ8_0, 40, 256), fp8(256, 256, {1, 256}), fp8(128, 256, {128, 128})},
                tolerance(2e-2, 1e-2));
}

TEST_P(Fp8Test, MultipliesByPartOfATensor) {
  start_for(384, 512);
  check_product({fp8(512, 512, {128, 128}).cut_rows({64, 384}).cut_columns({128, 256})});
  check_product({fp8(512, 512, {1, 512}).cut_rows({16, 320}).cut_columns({96, 224})});
}

TEST_P(Fp8Test, Embeds) {
  start_for(64, 256);
  const std::vector<TokenId> tokens{3, 47, 0};
  const std::vector table{fp8(48, 256, {16, 128})};
  const View<float> residual = put_floats(random_.normal(3, 256));
  device().embed({&put_matrix(table), put(tokens), nullptr, residual});
  EXPECT_TRUE(is_close(get(residual), decoded(table).pick(tokens), 1e-5));
}

}  // namespace
}  // namespace stoker
