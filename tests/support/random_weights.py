"""Seeded weights in any storage type.

All come from PCG64's raw stream, which numpy keeps the same in every version, so records made from them last.
"""

import math
import zlib
from dataclasses import dataclass

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
# Where the fp16 scale of a block lies, and the multiple of it that follows to centre the weights.
BLOCK_SCALES = {
    Type.Q8_0: (0, None),
    Type.Q4_0: (0, None),
    Type.Q4_1: (0, -7.5),
    Type.Q5_0: (0, None),
    Type.Q5_1: (0, -15.5),
    Type.Q2_K: (80, 1.5),
    Type.Q3_K: (108, None),
    Type.Q4_K: (0, 7.5),
    Type.Q5_K: (0, 15.5),
    Type.Q6_K: (208, None),
    Type.IQ4_NL: (0, None),
    Type.IQ4_XS: (0, None),
    Type.IQ3_S: (0, None),
}
ALL_TYPES = (*BLOCK_SCALES, *FLOAT_TYPES)
# Apart, since the records of a model depend on the list of its types.
SMALL_TYPES = (
    Type.IQ3_XXS,
    Type.IQ2_S,
    Type.IQ2_XS,
    Type.IQ2_XXS,
    Type.IQ1_M,
    Type.IQ1_S,
    Type.MXFP4,
    Type.NVFP4,
)


@dataclass(frozen=True)
class Weight:
    type: Type
    stored: np.ndarray  # Bytes, shaped [rows, bytes per row] or [bytes].

    @property
    def values(self) -> np.ndarray:
        return (
            self.stored.view(np.int64) if self.type == Type.I64 else gguf.dequantize(self.stored, self.type)
        )


def random_bytes(seed: str, count: int) -> np.ndarray:
    return np.random.PCG64(zlib.crc32(seed.encode())).random_raw(-(-count // 8)).view(np.uint8)[:count]


def from_values(values: np.ndarray, kind: Type) -> Weight:
    return Weight(kind, gguf.quantize(values.astype(np.float32), kind).view(np.uint8))


def power_of_two_near(value: float) -> float:
    return 2.0 ** round(math.log2(value))


def random_weight(seed: str, shape: tuple[int, ...], kind: Type, deviation: float) -> Weight:
    """Centred weights whose deviation is within a factor of 1.5 of the one given.

    The three float types get the very same values, which all of them hold exactly.
    """
    if kind in FLOAT_TYPES:
        levels = random_bytes(seed, math.prod(shape)).view(np.int8).reshape(shape)
        return from_values(levels * power_of_two_near(deviation / 74), kind)

    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random_bytes(seed, math.prod(shape) // block_length * block_bytes).reshape(-1, block_bytes)
    offset, centre = BLOCK_SCALES.get(kind, (0, None))

    def with_scale(scale: float) -> Weight:
        scales = np.array([scale] if centre is None else [scale, scale * centre], np.float16).view(np.uint8)
        exponent = round(math.log2(scale))
        if kind == Type.MXFP4:
            blocks[:, 0] = 127 + exponent
        elif kind == Type.NVFP4:  # Its smallest scales are subnormal.
            blocks[:, :4] = 8 * (exponent + 7) if exponent > -7 else 1 << max(0, exponent + 9)
        elif kind == Type.IQ1_M:
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | np.stack([scales << 4, scales & 0xF0], axis=1).ravel()
        else:
            blocks[:, offset : offset + scales.size] = scales
        return Weight(kind, blocks.reshape(shape[0], -1))

    return with_scale(power_of_two_near(deviation / float(with_scale(1).values.std())))


def random_norm(seed: str, length: int, kind: Type, gain: float = 1) -> Weight:
    """From half to one and a half times `gain`, which is a power of two."""
    return from_values((64 + random_bytes(seed, length) // 2) / 128 * gain, kind)
