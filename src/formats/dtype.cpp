#include "formats/dtype.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "formats/blocks.h"

namespace stoker {
namespace {

struct KnownDType {
  uint32_t id;
  DTypeInfo info;
};

template <typename Block>
constexpr DTypeInfo block_info(std::string_view name) {
  return {name, Block::kLength, sizeof(Block)};
}

// The gaps are types that GGML has withdrawn.
constexpr auto kKnownDTypes = std::to_array<KnownDType>({
    {0, {"F32", 1, 4}},
    {1, {"F16", 1, 2}},
    {2, block_info<BlockQ4_0>("Q4_0")},
    {3, block_info<BlockQ4_1>("Q4_1")},
    {6, block_info<BlockQ5_0>("Q5_0")},
    {7, block_info<BlockQ5_1>("Q5_1")},
    {8, block_info<BlockQ8_0>("Q8_0")},
    {9, {"Q8_1", 32, 36}},
    {10, block_info<BlockQ2_K>("Q2_K")},
    {11, block_info<BlockQ3_K>("Q3_K")},
    {12, block_info<BlockQ4_K>("Q4_K")},
    {13, block_info<BlockQ5_K>("Q5_K")},
    {14, block_info<BlockQ6_K>("Q6_K")},
    {15, {"Q8_K", 256, 292}},
    {16, block_info<BlockIQ2_XXS>("IQ2_XXS")},
    {17, block_info<BlockIQ2_XS>("IQ2_XS")},
    {18, block_info<BlockIQ3_XXS>("IQ3_XXS")},
    {19, block_info<BlockIQ1_S>("IQ1_S")},
    {20, block_info<BlockIQ4_NL>("IQ4_NL")},
    {21, block_info<BlockIQ3_S>("IQ3_S")},
    {22, block_info<BlockIQ2_S>("IQ2_S")},
    {23, block_info<BlockIQ4_XS>("IQ4_XS")},
    {24, {"I8", 1, 1}},
    {25, {"I16", 1, 2}},
    {26, {"I32", 1, 4}},
    {27, {"I64", 1, 8}},
    {28, {"F64", 1, 8}},
    {29, block_info<BlockIQ1_M>("IQ1_M")},
    {30, {"BF16", 1, 2}},
    {34, {"TQ1_0", 256, 54}},
    {35, {"TQ2_0", 256, 66}},
    {39, block_info<BlockMXFP4>("MXFP4")},
    {40, block_info<BlockNVFP4>("NVFP4")},
    {41, block_info<BlockQ1_0>("Q1_0")},
    {42, block_info<BlockQ2_0>("Q2_0")},
    {43, {"F8_E4M3", 1, 1}},
});

// In the order of their values, from DType::kU8 on.
constexpr auto kOwnDTypes = std::to_array<DTypeInfo>({
    {"U8", 1, 1},
    {"F8_E8M0", 1, 1},
    block_info<BlockInt4G32>("INT4_G32"),
    block_info<BlockInt4G128>("INT4_G128"),
    block_info<BlockInt8G32>("INT8_G32"),
    block_info<BlockInt8G128>("INT8_G128"),
    block_info<BlockF8G32>("F8_G32"),
    block_info<BlockF8G64>("F8_G64"),
});

// clang-format off
constexpr std::array kSupportedDTypes = {
    DType::kF32,    DType::kF16,     DType::kBF16,    DType::kF8E4M3,  DType::kMXFP4,   DType::kNVFP4,
    DType::kQ8_0,   DType::kQ4_0,    DType::kQ4_1,    DType::kQ5_0,    DType::kQ5_1,    DType::kQ1_0,
    DType::kQ2_0,   DType::kQ2_K,    DType::kQ3_K,    DType::kQ4_K,    DType::kQ5_K,    DType::kQ6_K,
    DType::kIQ4_NL, DType::kIQ4_XS,  DType::kIQ3_S,   DType::kIQ3_XXS, DType::kIQ2_S,   DType::kIQ2_XS,
    DType::kIQ2_XXS, DType::kIQ1_M,  DType::kIQ1_S,   DType::kInt4G32, DType::kInt4G128, DType::kInt8G32,
    DType::kInt8G128};
// clang-format on

template <typename T>
T load_unaligned(const std::byte* array, size_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <typename Bits, auto widen>
void decode_floats(const std::byte* stored, std::span<float> numbers) {
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = widen(load_unaligned<Bits>(stored, i));
}

template <typename Block>
void decode_blocks(const std::byte* stored, std::span<float> numbers) {
  STOKER_CHECK(numbers.size() % Block::kLength == 0);
  for (size_t index = 0; index < numbers.size() / Block::kLength; ++index) {
    const auto block = load_unaligned<Block>(stored, index);
    for (int i = 0; i < Block::kLength; ++i) numbers[index * Block::kLength + i] = block_weight(block, i);
  }
}

}  // namespace

const DTypeInfo* find_dtype(uint32_t id) {
  const auto* const known = std::ranges::find(kKnownDTypes, id, &KnownDType::id);
  return known == kKnownDTypes.end() ? nullptr : &known->info;
}

const DTypeInfo& info(DType type) {
  if (type >= DType::kU8) return kOwnDTypes.at(static_cast<size_t>(type) - static_cast<size_t>(DType::kU8));
  const DTypeInfo* const found = find_dtype(static_cast<uint32_t>(type));
  STOKER_CHECK(found != nullptr);
  return *found;
}

std::span<const DType> supported_dtypes() { return kSupportedDTypes; }

bool is_supported(DType type) { return std::ranges::count(kSupportedDTypes, type) > 0; }

int column_multiple(DType type) { return info(type == DType::kF8E4M3 ? DType::kF8G32 : type).block_length; }

size_t stored_bytes(DType type, int64_t count) {
  const DTypeInfo& layout = info(type);
  STOKER_CHECK(count % layout.block_length == 0);
  return static_cast<size_t>(count / layout.block_length) * layout.block_bytes;
}

void decode(DType type, const std::byte* stored, std::span<float> numbers) {
  switch (type) {
    case DType::kF32:
      std::copy_n(stored, numbers.size_bytes(), std::as_writable_bytes(numbers).data());
      return;
    case DType::kF16: return decode_floats<uint16_t, half_to_float>(stored, numbers);
    case DType::kBF16: return decode_floats<uint16_t, bf16_to_float>(stored, numbers);
    case DType::kF8E4M3: return decode_floats<uint8_t, e4m3_to_float>(stored, numbers);
    case DType::kF8E8M0: return decode_floats<uint8_t, e8m0_to_float>(stored, numbers);
    default:
      visit_block_type(
          type, [&]<typename Block>(std::type_identity<Block>) { decode_blocks<Block>(stored, numbers); });
  }
}

}  // namespace stoker
