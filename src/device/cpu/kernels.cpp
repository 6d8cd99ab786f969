#include "device/cpu/kernels.h"

#include "device/cpu/kernels/entry_points.h"

namespace stoker::cpu {

STOKER_DECLARE_KERNELS(portable)
STOKER_DECLARE_KERNELS(avx2)
STOKER_DECLARE_KERNELS(avx512)
STOKER_DECLARE_KERNELS(avx512_vnni)
STOKER_DECLARE_KERNELS(avx512_vbmi)
STOKER_DECLARE_KERNELS(avx512_bf16)

#define STOKER_KERNELS(isa, integer_isa, float_isa)                                                       \
  Kernels {                                                                                               \
    float_isa::float_format, integer_isa::quantized_format, isa::attention_kernels(), isa::row_kernels(), \
        isa::sample_row, integer_isa::stored_format, isa::route_row                                       \
  }

Kernels kernels_for([[maybe_unused]] InstructionSet level) {
#ifdef __x86_64__
  if (level == InstructionSet::kAvx512Bf16) {
    Kernels kernels = STOKER_KERNELS(avx512, avx512_vnni, avx512_bf16);
    // Of the processors at this level, only Cooper Lake lacks it.
    if (__builtin_cpu_supports("avx512vbmi")) kernels.stored_format = avx512_vbmi::stored_format;
    return kernels;
  }
  if (level == InstructionSet::kAvx512Vnni) return STOKER_KERNELS(avx512, avx512_vnni, avx512);
  if (level == InstructionSet::kAvx512) return STOKER_KERNELS(avx512, avx512, avx512);
  if (level == InstructionSet::kAvx2) return STOKER_KERNELS(avx2, avx2, avx2);
#endif
  return STOKER_KERNELS(portable, portable, portable);
}

EncoderKernels encoder_kernels_for([[maybe_unused]] InstructionSet level) {
#ifdef __x86_64__
  if (level >= InstructionSet::kAvx512) return avx512::encoder_kernels();
  if (level == InstructionSet::kAvx2) return avx2::encoder_kernels();
#endif
  return portable::encoder_kernels();
}

}  // namespace stoker::cpu
