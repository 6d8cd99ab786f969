#include <algorithm>
#include <deque>
#include <random>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "device/device_test.h"
#include "formats/assembly.h"
#include "formats/copies.h"

// Weights whose scales lie apart from their codes. The oracles' tests vouch for how a whole tensor decodes.
namespace stoker {
namespace {

struct SplitForm {
  DType type;
  Packing packing;
  int block_rows;
  int block_columns;
  DType scale_type = DType::kBF16;
  bool has_zeros = false;
};

constexpr int kAll = 1 << 20;
constexpr SplitForm kSplitForms[] = {
    {DType::kF8E4M3, Packing::kRows, kAll, kAll, DType::kF32},
    {DType::kF8E4M3, Packing::kRows, 1, kAll},
    {DType::kF8E4M3, Packing::kRows, 128, 128, DType::kF32},
    {DType::kF8E4M3, Packing::kRows, 32, 32},
    {DType::kNVFP4, Packing::kRows, 1, 16, DType::kF8E4M3},
    {DType::kMXFP4, Packing::kRows, 1, 32, DType::kF8E8M0},
    {DType::kInt4G128, Packing::kRows, 1, 128},
    {DType::kInt4G32, Packing::kRows, 1, 64, DType::kF32, true},
    {DType::kInt8G128, Packing::kSignedRows, 1, kAll},
    {DType::kInt4G128, Packing::kAwq, 1, 128, DType::kF16, true},
    {DType::kInt4G32, Packing::kGptq, 1, 32, DType::kF16, true},
    {DType::kInt8G32, Packing::kGptqV2, 1, 64, DType::kF16, true},
};

std::ostream& operator<<(std::ostream& out, const SplitForm& form) {
  return out << fmt::format("{}, packing {}, blocks of {} x {}", info(form.type).name,
                            static_cast<int>(form.packing), form.block_rows, form.block_columns);
}

Table table_of(const WeightView& view) {
  Table table(view.rows.count, view.columns.count);
  table.numbers = decode(view);
  return table;
}

class AssembledTest : public DeviceTest {
 protected:
  void start_in(CpuLayout layout) {
    start({.tokens = 300,
           .logit_rows = 300,
           .inputs = 512,
           .outputs = 512,
           .weights = size_t{512} * 512,
           .vocab_size = 512,
           .context_length = 64,
           .heads = {{4, 4, 64}},
           .experts = {3, 2, 256, 128, size_t{1} << 20}},
          2, layout);
  }

  // With weights of about 0.05.
  const StoredTensor& tensor(const SplitForm& form, int rows, int columns) {
    const bool is_fp8 = form.type == DType::kF8E4M3;
    const int bits = is_fp8 || form.type >= DType::kInt8G32 ? 8 : 4;
    StoredTensor& made =
        tensors_.emplace_back(StoredTensor{.name = "weights",
                                           .type = form.type,
                                           .shape = {rows, columns},
                                           .bytes = bytes(rows * columns * bits / 8, is_fp8 ? 0xbf : 0xff),
                                           .packing = form.packing});
    const int count = divide_up(rows, form.block_rows) * divide_up(columns, form.block_columns);
    made.scales = {form.scale_type, scales(form.scale_type, count, is_fp8 ? 0.1F : 0.1F / (1 << bits)),
                   std::min(form.block_rows, rows), std::min(form.block_columns, columns)};
    if (form.has_zeros) made.zeros = {DType::kI32, bytes(count * bits / 8), 1, form.block_columns};
    if (form.type == DType::kNVFP4)
      made.factors = {DType::kF32, scales(DType::kF32, 1, 2e-4F), rows, columns};
    return made;
  }

  std::span<std::byte> bytes(size_t count, int kept = 0xff, int forced = 0) {
    std::vector<std::byte>& made = storage_.emplace_back(count);
    for (std::byte& byte : made) byte = static_cast<std::byte>((engine_() & kept) | forced);
    return made;
  }

  std::span<const std::byte> scales(DType type, int count, float size) {
    if (type == DType::kF8E4M3) return bytes(count, 0x8f, 0x60);
    if (type == DType::kF8E8M0) return bytes(count, 3, 120);
    return storage_.emplace_back(reference::encode(random_.normal(1, count, size / 4, size), type));
  }

  void check_product(MatrixParts parts) {
    Table weights(0, parts.front().columns.count);
    for (const WeightView& part : parts) {
      std::ranges::copy(decode(part), std::back_inserter(weights.numbers));
      weights.rows += part.rows.count;
    }
    const Matrix& matrix = put_matrix(parts);
    const Table input = random_.whole_steps(9, weights.columns);
    const Table expected = reference::multiply(input, weights);
    for (const int rows : {1, 9, on_cpu() ? 20 : 300}) {
      std::vector<int32_t> picked(rows);
      for (int i = 0; i < rows; ++i) picked[i] = i % input.rows;
      EXPECT_TRUE(is_close(get(device().multiply(put_activations(input.pick(picked)), matrix)),
                           expected.pick(picked), tolerance(1e-5, 1e-2)))
          << rows << " rows";
    }
  }

  // Each token takes the first expert and the last.
  void check_experts(std::span<const StoredExpert> stored) {
    const ExpertShape shape = shape_of(stored.front());
    const Table input = random_.whole_steps(20, shape.width);
    std::vector<ExpertLoad> loads;
    for (const StoredExpert& expert : stored)
      loads.push_back({&expert, poisoned(device().expert_bytes(shape))});
    const ExpertWeights* table = put(device().load_experts(loads));
    const auto output_of = [&](const StoredExpert& expert) {
      Table both(2 * shape.hidden, shape.width);
      std::ranges::copy(decode(expert.up), std::ranges::copy(decode(expert.gate), both.numbers.begin()).out);
      return reference::multiply(reference::gate(reference::multiply(input, both)),
                                 table_of(WeightView::of(expert.down)));
    };
    const Table expected = reference::add(output_of(stored.front()), output_of(stored.back()));
    const int count = static_cast<int>(stored.size());
    for (const int rows : {1, input.rows}) {
      std::vector<ExpertChoice> choices;
      choices.reserve(size_t{2} * rows);
      for (int i = 0; i < 2 * rows; ++i) choices.push_back({i % 2 * (count - 1), 1});
      const MixExpertsArgs args{
          put_activations(input.slice(0, rows)), {put(choices), rows, 2}, shape, table, count};
      EXPECT_TRUE(is_close(get(device().mix_experts(args)), expected.slice(0, rows), 5e-2))
          << rows << " rows";
    }
  }

 private:
  std::mt19937 engine_{1};
  std::deque<std::vector<std::byte>> storage_;
  std::deque<StoredTensor> tensors_;
};

STOKER_TEST_ON_ALL_DEVICES(AssembledTest);

TEST_P(AssembledTest, MultipliesPartsWithTheirOwnScales) {
  for (const CpuLayout layout : {CpuLayout::kPacked, CpuLayout::kStored}) {
    start_in(layout);
    for (const SplitForm& form : kSplitForms) {
      SCOPED_TRACE(form);
      const WeightView parts[] = {WeightView::of(tensor(form, 136, 384)),
                                  WeightView::of(tensor(form, 24, 384))};
      check_product(parts);
    }
  }
}

TEST_P(AssembledTest, MultipliesAndEmbedsCuts) {
  constexpr IndexRange kRows{69, 83};
  for (const CpuLayout layout : {CpuLayout::kPacked, CpuLayout::kStored}) {
    start_in(layout);
    for (const SplitForm& form : kSplitForms) {
      SCOPED_TRACE(form);
      const IndexRange columns{3 * column_multiple(form.type) % 256, 256};
      const WeightView whole = WeightView::of(tensor(form, 160, 512));
      const WeightView cut[] = {whole.cut_rows(kRows).cut_columns(columns)};
      const Table decoded = table_of(cut[0]);
      const Table last = table_of(whole.cut_rows({kRows.end() - 1, 1}));
      EXPECT_TRUE(std::ranges::equal(decoded.row(kRows.count - 1),
                                     last.row(0).subspan(columns.first, columns.count)));
      check_product(cut);

      const std::vector<TokenId> tokens = {82, 0, 59};
      const View<float> residual = put_floats(Table(3, columns.count));
      device().embed({.table = &put_matrix(cut), .tokens = put(tokens), .residual = residual});
      EXPECT_TRUE(is_close(get(residual), decoded.pick(tokens), tolerance(1e-6, 6e-3)));
    }
  }
}

TEST_P(AssembledTest, MultipliesByJoinedColumns) {
  start_in(CpuLayout::kPacked);
  constexpr IndexRange kRows{8, 80};
  constexpr IndexRange kRuns[] = {{384, 128}, {0, 256}};
  for (const SplitForm& form : kSplitForms) {
    SCOPED_TRACE(form);
    const StoredTensor& whole = tensor(form, 96, 512);
    const StoredTensor joined =
        copy_matrix(whole, kRows, kRuns, bytes(copy_bytes(whole, kRows, kRuns)).data());
    std::vector<float> expected;
    for (int row = kRows.first; row < kRows.end(); ++row) {
      for (const IndexRange run : kRuns)
        std::ranges::copy(decode(WeightView::of(whole).cut_rows({row, 1}).cut_columns(run)),
                          std::back_inserter(expected));
    }
    EXPECT_TRUE(decode(joined) == expected);
    check_product(std::array{WeightView::of(joined)});
  }
}

TEST_P(AssembledTest, RoundsFloatsToFp8WhileLoading) {
  start_in(CpuLayout::kPacked);
  const reference::Weights floats[] = {random_.weights(DType::kBF16, 128, 256),
                                       random_.weights(DType::kF32, 256, 128)};
  const StoredTensor wide = floats[0].tensor.rounded_to_fp8();
  EXPECT_TRUE(is_close(table_of(WeightView::of(wide)), table_of(WeightView::of(floats[0].tensor)), 4e-2));
  std::vector<StoredExpert> experts(2, {wide, wide, floats[1].tensor.rounded_to_fp8()});
  check_experts(experts);
  StoredExpert* moved[] = {experts.data()};
  const Buffer memory = read_into_ram(moved, false);
  EXPECT_TRUE(decode(experts[0].up) == decode(wide));
  EXPECT_EQ(experts[0].up.file_bytes(), 128 * (256 + sizeof(float)));
  check_experts(experts);
}

TEST_P(AssembledTest, MixesExpertsInTheFileAndInRam) {
  start_in(CpuLayout::kPacked);
  for (const SplitForm& form : kSplitForms) {
    SCOPED_TRACE(form);
    std::vector<StoredExpert> experts(3);
    for (StoredExpert& expert : experts)
      expert = {tensor(form, 128, 256), tensor(form, 128, 256), tensor(form, 256, 128)};
    check_experts(experts);
    const std::vector<float> before = decode(experts[2].up);
    StoredExpert* moved[] = {experts.data(), &experts[2]};
    const Buffer memory = read_into_ram(moved, false);
    EXPECT_EQ(decode(experts[2].up), before);
    check_experts(experts);
  }
}

TEST_P(AssembledTest, MixesExpertsWhoseGateAndUpAlternate) {
  start_in(CpuLayout::kPacked);
  const SplitForm mxfp4{DType::kMXFP4, Packing::kRows, 1, 32, DType::kF8E8M0};
  const reference::Weights floats[] = {random_.weights(DType::kBF16, 256, 256),
                                       random_.weights(DType::kBF16, 128, 256)};
  const StoredTensor turned = floats[0].tensor.transposed();
  EXPECT_EQ(decode(turned)[3 * 256 + 7], decode(floats[0].tensor)[7 * 256 + 3]);
  const std::pair<StoredTensor, StoredTensor> forms[] = {{tensor(mxfp4, 256, 256), tensor(mxfp4, 256, 128)},
                                                         {turned, floats[1].tensor.transposed()}};
  for (const auto& [both, down] : forms) {
    const StoredExpert experts[] = {{both.alternate_rows(0), both.alternate_rows(1), down},
                                    {both.alternate_rows(1), both.alternate_rows(0), down}};
    const Table whole = table_of(WeightView::of(both));
    EXPECT_TRUE(table_of(WeightView::of(experts[0].gate)).slice(5, 1) == whole.slice(10, 1));
    EXPECT_TRUE(table_of(WeightView::of(experts[0].up)).slice(127, 1) == whole.slice(255, 1));
    check_experts(experts);
  }
}

}  // namespace
}  // namespace stoker
