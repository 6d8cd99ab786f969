#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stoker {

// How numbers are stored. The values are GGUF's type ids. A file may hold ids that are not named here.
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
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ4_XS = 23,
  kBF16 = 30,
};

struct DTypeInfo {
  std::string_view name;  // "Q4_K"
  int block_length;       // Numbers per block; 1 for plain floats.
  int block_bytes;
};

// Null unless `id` is one of GGML's types, be it one that the engine can run or not.
const DTypeInfo* find_dtype(uint32_t id);

// `type` is known to find_dtype, as that of every StoredTensor is.
const DTypeInfo& info(DType type);

// The types that the engine can run: those named above.
std::span<const DType> supported_dtypes();
bool is_supported(DType type);

// `count` is a multiple of the type's block length.
size_t stored_bytes(DType type, int64_t count);

// The plain decoder, against which all kernels are tested. Fills all of `numbers`, which is whole
// blocks of a supported type. `stored` need not be aligned.
void decode(DType type, const std::byte* stored, std::span<float> numbers);

}  // namespace stoker
