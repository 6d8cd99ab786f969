#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stoker {

// How numbers are stored. Values below 256 are GGUF's type ids. A file may hold ids that are not named here.
enum class DType : uint32_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ2_XXS = 16,
  kIQ2_XS = 17,
  kIQ3_XXS = 18,
  kIQ1_S = 19,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ2_S = 22,
  kIQ4_XS = 23,
  kI8 = 24,
  kI32 = 26,
  kI64 = 27,
  kIQ1_M = 29,
  kBF16 = 30,
  kMXFP4 = 39,
  kNVFP4 = 40,
  kQ1_0 = 41,
  kQ2_0 = 42,
  kF8E4M3 = 43,

  // Only in safetensors, as parts of a quantised weight.
  kU8 = 256,
  kF8E8M0,

  // In no file: the blocks that such parts are assembled into. See scaled_blocks.h.
  kInt4G32,
  kInt4G128,
  kInt8G32,
  kInt8G128,
  kF8G32,
  kF8G64,
};

struct DTypeInfo {
  std::string_view name;  // "Q4_K"
  int block_length;       // Numbers per block; 1 for plain floats.
  int block_bytes;
};

// Null unless `id` is one of GGML's types, be it one that the engine can run or not.
const DTypeInfo* find_dtype(uint32_t id);

// `type` is named above or known to find_dtype, as that of every StoredTensor is.
const DTypeInfo& info(DType type);

// The types of weights that the engine can run.
std::span<const DType> supported_dtypes();
bool is_supported(DType type);

constexpr bool is_plain_float(DType type) {
  return type == DType::kF32 || type == DType::kF16 || type == DType::kBF16;
}

// What the columns of a matrix, and of any cut of it, must be a multiple of.
int column_multiple(DType type);

// `count` is a multiple of the type's block length.
size_t stored_bytes(DType type, int64_t count);

// The plain decoder, against which all kernels are tested. Fills all of `numbers`, which is whole
// blocks of a supported type, or scales of any type. `stored` need not be aligned.
void decode(DType type, const std::byte* stored, std::span<float> numbers);

}  // namespace stoker
