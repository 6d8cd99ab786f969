#pragma once

#include <string_view>

namespace stoker {

// Each level includes those before it.
enum class InstructionSet {
  kPortable,
  kAvx2,        // With FMA and F16C.
  kAvx512,      // F, BW, DQ and VL: from Skylake's Xeons on.
  kAvx512Vnni,  // With 8-bit dot products: from Cascade Lake on.
  kAvx512Bf16,  // With BF16 dot products: from Zen 4 and Sapphire Rapids on.
};

// The highest level that both the processor and the operating system support.
InstructionSet best_instruction_set();

std::string_view display_name(InstructionSet level);  // "AVX-512"

}  // namespace stoker
