#include "host/instruction_set.h"

namespace stoker {

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return InstructionSet::kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return InstructionSet::kAvx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return InstructionSet::kAvx512;
  return __builtin_cpu_supports("avx512bf16") ? InstructionSet::kAvx512Bf16 : InstructionSet::kAvx512Vnni;
#else
  return InstructionSet::kPortable;
#endif
}

std::string_view display_name(InstructionSet level) {
  switch (level) {
    case InstructionSet::kAvx2: return "AVX2";
    case InstructionSet::kAvx512: return "AVX-512";
    case InstructionSet::kAvx512Vnni: return "AVX-512 VNNI";
    case InstructionSet::kAvx512Bf16: return "AVX-512 BF16";
    case InstructionSet::kPortable: break;
  }
  return "portable";
}

}  // namespace stoker
