#pragma once

#include <span>

#include "base/arithmetic.h"
#include "device/cuda/kernels/weights.h"

// The product for many tokens on cards without Hopper's instructions. A GeForce card multiplies 8-bit
// integers four times as fast as BF16 numbers with 32-bit sums.
//
// Both operands are rounded to 8 bits, with a scale for each 128 inputs. Before that, each such group is
// turned by the same Hadamard matrix. That leaves the product as it is, and spreads an outlier over its
// group, where it would otherwise round all the others to zero.
namespace stoker::cuda {

// Of one operand.
constexpr size_t int8_operand_bytes(size_t rows, size_t inputs) {
  return round_up(rows * divide_up(inputs, kPanelDepth) * (kPanelDepth + sizeof(float)), 256);
}

// BF16, [parts, tokens, columns]. The columns and the outputs are multiples of 8.
struct Int8Sums {
  std::byte* data;
  int columns;
  int parts;
};

// Into how many parts to cut the inputs, so that the last wave of blocks leaves few multiprocessors idle.
int int8_parts(const Queue& queue, const Activations& input, int outputs, int most);

// `scratch` has room for both operands.
void int8_product(const Queue& queue, const Activations& input, std::span<const Weights> segments,
                  std::byte* scratch, const Int8Sums& sums);

}  // namespace stoker::cuda
