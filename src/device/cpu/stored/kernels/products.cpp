#include "device/cpu/kernels.h"
#include "device/cpu/stored/kernels/grid_step.h"
#include "device/cpu/stored/kernels/steps.h"
#include "device/cpu/stored/kernels/vbmi_steps.h"

// Walks along stored rows. A token's sums see the same operations whatever other tokens come with it.
namespace stoker::cpu::STOKER_ISA {
namespace stored {
namespace {

template <typename Step>
struct RowProduct {
  using Input = typename Step::Input;
  static constexpr int kLength = Step::kLength;
  static_assert(sizeof(Input) <= kLength * sizeof(float));

  [[gnu::flatten]] static void convert(const float* numbers, int count, std::byte* converted) {
    for (int first = 0; first < count; first += kLength) {
      float padded[kLength];
      for (int i = 0; i < kLength; i += kLanes) {
        store(padded + i, first + i < count ? load(numbers + first + i, count - first - i) : Floats{});
      }
      Input input{};
      Step::convert(padded, input);
      std::memcpy(converted + first / kLength * sizeof(Input), &input, sizeof(input));
    }
  }

  // Each token needs three registers, and unpacking needs a few more.
  template <int Tokens = kLanes / 2>
  static void multiply_from(const StoredProduct& product, int token) {
    for (; token + Tokens <= product.token_count; token += Tokens) multiply_exactly<Tokens>(product, token);
    if constexpr (Tokens > 1) multiply_from<Tokens / 2>(product, token);
  }

  static void multiply(const StoredProduct& product) { multiply_from(product, 0); }

  template <int Tokens>
  [[gnu::flatten, gnu::noinline]] static void multiply_exactly(const StoredProduct& product,
                                                               int first_token) {
    const int steps = divide_up(product.inputs, kLength);
    const int whole_steps = kLength == 256 ? steps : product.inputs / kLength;
    const size_t whole_bytes = whole_steps * Step::kStoredBytes;
    const size_t end_bytes = product.inputs % kLength * Step::kStoredBytes / kLength;
    const int rows_ahead =
        std::min<int>(divide_up(kStoredFetchAheadBytes, product.row_stride), product.row_count);
    std::byte padded_end[Step::kStoredBytes] = {};
    for (int row = 0; row < product.row_count; ++row) {
      const std::byte* stored = product.rows + row * product.row_stride;
      const int next_row = row + rows_ahead - product.row_count;
      const std::byte* ahead = next_row < 0 ? stored + rows_ahead * product.row_stride
                                            : product.next_rows + next_row * product.row_stride;
      if (whole_steps < steps) std::memcpy(padded_end, stored + whole_bytes, end_bytes);

      RowSums sums[Tokens] = {};
      for (int step = 0; step < steps; ++step) {
        const size_t offset = step * Step::kStoredBytes;
        STOKER_UNROLL for (size_t line = 0; line < Step::kStoredBytes; line += kCacheLine) {
          __builtin_prefetch(ahead + offset + line);
        }
        const Input* inputs[Tokens];
        STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
          inputs[token] = reinterpret_cast<const Input*>(product.tokens[first_token + token]) + step;
        }
        Step::template accumulate<Tokens>(step < whole_steps ? stored + offset : padded_end, inputs, sums);
      }
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        product.out[(first_token + token) * product.out_stride + row] =
            sum_of_lanes(sums[token][0] + sums[token][1]);
      }
    }
  }

  static constexpr StoredFormat kFormat = {convert, multiply};
};

template <typename Block>
constexpr StoredFormat block_format() {
  if constexpr (Block::kGrid || kIsOneOf<Block, BlockIQ3_S>) {
    return RowProduct<GridStep<Block>>::kFormat;
  } else if constexpr (IsFp8Block<Block>) {
    return RowProduct<Fp8Step<Block>>::kFormat;
  } else if constexpr (Block::kLength == 256) {
    return RowProduct<LongBlockStep<Block>>::kFormat;
  } else if constexpr (Block::kLength == 32) {
    return RowProduct<ShortBlockStep<Block>>::kFormat;
  } else {
    return RowProduct<MiddleBlockStep<Block>>::kFormat;
  }
}

}  // namespace
}  // namespace stored

StoredFormat stored_format(DType type) {
  using stored::FloatStep, stored::RowProduct;
#ifdef __AVX512VBMI__
  if (type == DType::kIQ3_S) return RowProduct<stored::Iq3sStep>::kFormat;
  if (type == DType::kIQ4_NL) return RowProduct<stored::Iq4nlStep>::kFormat;
#endif
  if (type == DType::kF32) return RowProduct<FloatStep<DType::kF32>>::kFormat;
  if (type == DType::kF16) return RowProduct<FloatStep<DType::kF16>>::kFormat;
  if (type == DType::kBF16) return RowProduct<FloatStep<DType::kBF16>>::kFormat;
  return visit_block_type(
      type, []<typename Block>(std::type_identity<Block>) { return stored::block_format<Block>(); });
}

}  // namespace stoker::cpu::STOKER_ISA
