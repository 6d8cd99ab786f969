#pragma once

#include <cstddef>

#include "device/device.h"

// The shapes and sizes of weights in GPU memory, which a build without CUDA must know too.
//
// Rows are cut into panels of 64 rows by 128 inputs, padded with zeros and laid out as tensor cores want them
// (kernels/packed.cuh). What cuBLASLt can multiply by stays row-major: floats, which all become BF16, and FP8
// that was made for FP8 activations.
namespace stoker::cuda {

constexpr int kPanelRows = 64;
constexpr int kPanelDepth = 128;
constexpr int kStripRows = 16;
constexpr int kStripsPerPanel = kPanelRows / kStripRows;

// Those of row-major FP8, [per_row, stride]. They follow its codes in memory.
struct RowScales {
  float* data = nullptr;
  int per_row = 0;  // One, or one for each kPanelDepth inputs.
  int stride = 0;

  constexpr float& at(int row, int input) const {
    return data[(per_row == 1 ? 0 : input / kPanelDepth) * stride + row];
  }
};

struct Weights {
  std::byte* data;
  DType type;  // kBF16, kF8E4M3 or a type of blocks.
  int rows;
  int inputs;
  bool is_row_major = false;
  RowScales scales;

  constexpr bool is_bf16_table() const { return is_row_major && type == DType::kBF16; }
  constexpr bool is_fp8_table() const { return is_row_major && type == DType::kF8E4M3; }
};

inline Weights bf16_table(const Activations& rows) {
  return {static_cast<std::byte*>(rows.data), DType::kBF16, rows.rows, rows.columns, true};
}

// Of weights in panels.
constexpr DType type_on_gpu(DType stored) {
  if (stored == DType::kF8E4M3 || stored == DType::kF8G64) return DType::kF8G32;
  return is_plain_float(stored) ? DType::kBF16 : stored;
}

// A quarter of a panel, whose type is one that `type_on_gpu` gives.
constexpr int strip_bytes(DType type) {
  // clang-format off
  const auto for_a_row = [](int bytes) { return kStripRows * bytes; };
  switch (type) {
    case DType::kQ1_0: return for_a_row(18);
    case DType::kIQ1_S: return for_a_row(26);
    case DType::kIQ1_M: return for_a_row(30);
    case DType::kIQ2_XXS: return for_a_row(34);
    case DType::kQ2_0: return for_a_row(36);
    case DType::kIQ2_XS: return for_a_row(38);
    case DType::kIQ2_S: return for_a_row(42);
    case DType::kIQ3_XXS: return for_a_row(50);
    case DType::kQ2_K: return for_a_row(52);
    case DType::kQ3_K: return for_a_row(58);
    case DType::kInt4G128: return for_a_row(68);
    case DType::kIQ3_S: case DType::kIQ4_XS: return for_a_row(70);
    case DType::kQ4_0: case DType::kIQ4_NL: case DType::kMXFP4: return for_a_row(72);
    case DType::kNVFP4: return for_a_row(72) + 8;
    case DType::kQ4_K: return for_a_row(76);
    case DType::kQ4_1: case DType::kInt4G32: return for_a_row(80);
    case DType::kQ5_0: return for_a_row(88);
    case DType::kQ5_K: return for_a_row(92);
    case DType::kQ5_1: return for_a_row(96);
    case DType::kQ6_K: return for_a_row(106);
    case DType::kInt8G128: return for_a_row(132);
    case DType::kQ8_0: case DType::kF8G32: return for_a_row(136);
    case DType::kInt8G32: return for_a_row(144);
    default: return for_a_row(256);
  }
  // clang-format on
}

// What a kernel needs in shared memory beside the weights: the points of the type's grid, if it has one.
constexpr int kGridTableBytes = 32 << 10;
int table_bytes(DType type);

// How many of a matrix's numbers a product for many tokens converts at once. Small steps are chosen where
// memory is short, and then it goes slice by slice.
size_t converted_weights(const WorkLimits& limits);

// Without addresses.
Weights shape_on_gpu(const WeightView& view);

// The same weights at `place`.
Weights placed(Weights shape, std::byte* place);

// Some of the rows, of which the first starts a panel.
Weights rows_of(const Weights& weights, IndexRange rows);

size_t weight_bytes(const Weights& weights);
size_t matrix_bytes(MatrixParts parts);

// Where an expert's matrices lie in its place, or would lie.
struct ExpertLayout {
  explicit ExpertLayout(const ExpertShape& shape, std::byte* place = nullptr);

  Weights gate, up, down;
  size_t bytes;
};

}  // namespace stoker::cuda
