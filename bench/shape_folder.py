#!/usr/bin/env python3
"""Write a quantised safetensors folder with a real model's shapes and seeded random weights.

As with shape_gguf.py, the text is noise: these folders are for measuring speed and memory.

    shape_folder.py llama-8b fp8_channel out/        (needs: numpy, gguf)
"""

import argparse
import itertools
import json
import math
import os
import string
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from shape_gguf import WEIGHT_STD
from shapes import SHAPES, Shape

ITEM_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4, "I32": 4, "I64": 8}
PIECE_BYTES = 1 << 22  # One thread's task.

# Returns that many of a tensor's bytes.
Fill = Callable[[np.random.Generator, int], np.ndarray]


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    fill: Fill

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


Parts = dict[str, Tensor]


def random_bits(kept: int = 0xFF, forced: int = 0) -> Fill:
    def fill(rng: np.random.Generator, size: int) -> np.ndarray:
        data = rng.bit_generator.random_raw((size + 7) // 8).view(np.uint8)[:size]
        return data if kept == 0xFF else data & np.uint8(kept) | np.uint8(forced)

    return fill


def repeated(values: np.ndarray) -> Fill:
    return lambda rng, size: np.resize(values.view(np.uint8), size)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "BF16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(np.float16 if dtype == "F16" else np.float32).view(np.uint8)


def scales(dtype: str, shape: tuple[int, ...], mean: float) -> Tensor:
    def fill(rng: np.random.Generator, size: int) -> np.ndarray:
        return encode(mean * rng.uniform(0.5, 1.5, size // ITEM_BYTES[dtype]), dtype)

    return Tensor(dtype, shape, fill)


def zero_points(shape: tuple[int, ...], bits: int, less: int = 0) -> Tensor:
    """Packed ones, of the two values that are nearest to the mean of random codes."""

    def fill(rng: np.random.Generator, size: int) -> np.ndarray:
        low, high = rng.integers(0, 2, (2, size), np.uint8) + np.uint8(2 ** (bits - 1) - 1 - less)
        return np.asarray(low | high << 4 if bits == 4 else low)

    return Tensor("I32", shape, fill)


def fp8(
    rows: int, columns: int, deviation: float, name: str, dtype: str, block: tuple[int, int] | None
) -> Parts:
    """A block's width of 0 is the whole row."""
    shape = (-(-rows // block[0]), -(-columns // (block[1] or columns))) if block else ()
    return {
        "weight": Tensor("F8_E4M3", (rows, columns), random_bits(0x9F, 0x40)),
        name: scales(dtype, shape, deviation / 13),
    } | ({} if block else {"input_scale": scales("F32", (), 0.02)})


def nvfp4(rows: int, columns: int, deviation: float, by_modelopt: bool) -> Parts:
    codes = Tensor("U8", (rows, columns // 2), random_bits())
    parts = {"weight_scale": Tensor("F8_E4M3", (rows, columns // 16), random_bits(0x0F, 0x60))}
    factor, for_inputs = deviation / 2.9 / 74, scales("F32", (1,), 1)
    if by_modelopt:
        return parts | {
            "weight": codes,
            "weight_scale_2": scales("F32", (), factor),
            "input_scale": for_inputs,
        }
    divisor = scales("F32", (1,), 1 / factor)
    return parts | {"weight_packed": codes, "weight_global_scale": divisor, "input_global_scale": for_inputs}


def mxfp4(rows: int, columns: int, deviation: float) -> Parts:
    lower = 127 + math.floor(math.log2(deviation / 2.9))
    return {
        "weight_packed": Tensor("U8", (rows, columns // 2), random_bits()),
        "weight_scale": Tensor(
            "U8", (rows, columns // 32), lambda rng, size: rng.integers(lower, lower + 2, size, np.uint8)
        ),
    }


def step_of(bits: int, deviation: float) -> float:
    return float(deviation * math.sqrt(12) / 2**bits)


def packed_integers(
    rows: int, columns: int, deviation: float, bits: int, group: int, symmetric: bool
) -> Parts:
    groups = columns // group
    return {
        "weight_packed": Tensor("I32", (rows, columns * bits // 32), random_bits()),
        "weight_scale": scales("BF16", (rows, groups), step_of(bits, deviation)),
        "weight_shape": Tensor("I64", (2,), repeated(np.array([rows, columns], np.int64))),
    } | ({} if symmetric else {"weight_zero_point": zero_points((-(-rows * bits // 32), groups), bits)})


def signed_bytes(rows: int, columns: int, deviation: float) -> Parts:
    return {
        "weight": Tensor("I8", (rows, columns), random_bits()),
        "weight_scale": scales("BF16", (rows, 1), step_of(8, deviation)),
    }


def awq(rows: int, columns: int, deviation: float) -> Parts:
    return {
        "qweight": Tensor("I32", (columns, rows // 8), random_bits()),
        "qzeros": zero_points((columns // 128, rows // 8), 4),
        "scales": scales("F16", (columns // 128, rows), step_of(4, deviation)),
    }


def gptq(rows: int, columns: int, deviation: float, bits: int, group: int, version: int) -> Parts:
    groups = -(-columns // group)
    return {
        "qweight": Tensor("I32", (columns * bits // 32, rows), random_bits()),
        "qzeros": zero_points((groups, rows * bits // 32), bits, less=version == 1),
        "scales": scales("F16", (groups, rows), step_of(bits, deviation)),
        "g_idx": Tensor("I32", (columns,), repeated(np.arange(columns, dtype=np.int32) // group)),
    }


def compressed(
    form: str, kind: str, bits: int, inputs: dict[str, object] | None = None, **weights: object
) -> dict[str, object]:
    group = {
        "targets": ["Linear"],
        "weights": {"type": kind, "num_bits": bits, "symmetric": True} | weights,
        "input_activations": inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


@dataclass(frozen=True)
class Scheme:
    config: dict[str, object]  # quantization_config
    parts: Callable[[int, int, float], Parts]  # Of a matrix with these rows, columns and deviation.


def packed_scheme(bits: int, group: int, symmetric: bool) -> Scheme:
    config = compressed(
        "pack-quantized", "int", bits, strategy="group", group_size=group, symmetric=symmetric
    )
    return Scheme(config, partial(packed_integers, bits=bits, group=group, symmetric=symmetric))


def gptq_scheme(bits: int, group: int, version: int) -> Scheme:
    form = "gptq" if version == 1 else "gptq_v2"
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "desc_act": False,
        "checkpoint_format": form,
    }
    return Scheme(config, partial(gptq, bits=bits, group=group, version=version))


FP8_BY_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
SCHEMES = {
    "fp8_tensor": Scheme(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        partial(fp8, name="weight_scale", dtype="F32", block=None),
    ),
    "fp8_channel": Scheme(
        compressed("float-quantized", "float", 8, FP8_BY_TOKEN, strategy="channel"),
        partial(fp8, name="weight_scale", dtype="BF16", block=(1, 0)),
    ),
    "fp8_block": Scheme(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(fp8, name="weight_scale_inv", dtype="F32", block=(128, 128)),
    ),
    "nvfp4_modelopt": Scheme(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, by_modelopt=True)
    ),
    "nvfp4": Scheme(
        compressed("nvfp4-pack-quantized", "float", 4, strategy="tensor_group", group_size=16),
        partial(nvfp4, by_modelopt=False),
    ),
    "mxfp4": Scheme(compressed("mxfp4-pack-quantized", "float", 4, strategy="group", group_size=32), mxfp4),
    "int4": packed_scheme(4, 128, symmetric=True),
    "int4_g32_asymmetric": packed_scheme(4, 32, symmetric=False),
    "int8": packed_scheme(8, 128, symmetric=False),
    "int8_channel": Scheme(compressed("int-quantized", "int", 8, strategy="channel"), signed_bytes),
    "awq": Scheme({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, awq),
    "gptq": gptq_scheme(4, 128, version=1),
    "gptq_v2_g64": gptq_scheme(4, 64, version=2),
    "gptq_int8": gptq_scheme(8, 32, version=1),
}


def write_safetensors(path: Path, tensors: Parts, seed: int = 0) -> None:
    """On all cores, with the wider types first, as the safetensors package has them."""
    header, pieces, end = {}, [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]):
        header[name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.size],
        }
        for done in range(0, tensor.size, PIECE_BYTES):
            pieces.append((tensor.fill, end + done, min(PIECE_BYTES, tensor.size - done)))
        end += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write_piece(fill: Fill, offset: int, size: int) -> None:
        with path.open("r+b") as file:
            file.seek(8 + len(text) + offset)
            file.write(fill(np.random.default_rng([seed, offset]), size).data)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda piece: write_piece(*piece), pieces))


def quantised(module: str, scheme: Scheme, rows: int, columns: int, deviation: float) -> Parts:
    return {f"{module}.{name}": part for name, part in scheme.parts(rows, columns, deviation).items()}


def random_bf16(rng: np.random.Generator, size: int) -> np.ndarray:
    return (random_bits()(rng, size).view(np.uint16) & np.uint16(0x80FF) | np.uint16(0x3C00)).view(np.uint8)


def tensors_of(s: Shape, scheme: Scheme) -> Iterator[Parts]:
    def norm(name: str, length: int = s.width) -> Parts:
        return {f"{name}.weight": Tensor("BF16", (length,), repeated(encode(np.ones(1), "BF16")))}

    for name in ["model.embed_tokens"] + ["lm_head"] * (not s.tied):
        yield {f"{name}.weight": Tensor("BF16", (s.vocab, s.width), random_bf16)}
    yield norm("model.norm")
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    for layer in (f"model.layers.{index}" for index in range(s.layers)):
        yield norm(f"{layer}.input_layernorm") | norm(f"{layer}.post_attention_layernorm")
        matrices = [("self_attn.q", q, s.width), ("self_attn.k", kv, s.width), ("self_attn.v", kv, s.width)]
        matrices.append(("self_attn.o", s.width, q))
        if s.experts:
            yield norm(f"{layer}.self_attn.q_norm", s.head_dim) | norm(
                f"{layer}.self_attn.k_norm", s.head_dim
            )
            yield {f"{layer}.mlp.gate.weight": Tensor("BF16", (s.experts, s.width), random_bf16)}
        for mlp in [f"mlp.experts.{expert}" for expert in range(s.experts)] or ["mlp"]:
            matrices += [
                (f"{mlp}.gate", s.ffn, s.width),
                (f"{mlp}.up", s.ffn, s.width),
                (f"{mlp}.down", s.width, s.ffn),
            ]
        for name, rows, columns in matrices:
            yield quantised(f"{layer}.{name}_proj", scheme, rows, columns, WEIGHT_STD)


def config_of(s: Shape, scheme: Scheme) -> dict[str, object]:
    experts = {
        "num_experts": s.experts,
        "num_experts_per_tok": s.experts_used,
        "moe_intermediate_size": s.ffn,
    }
    config: dict[str, object] = {
        "model_type": "qwen3_moe" if s.experts else "llama",
        "num_hidden_layers": s.layers,
        "hidden_size": s.width,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head_dim,
        "intermediate_size": s.ffn,
        "vocab_size": s.vocab,
        "tie_word_embeddings": s.tied,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 0,
        "quantization_config": scheme.config,
    }
    return config | experts if s.experts else config


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE: an end token, all bytes, then short lower-case words with and without a space."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    singles = ["</s>", *map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    words: Iterable[str] = (
        "".join(word) for n in range(1, 5) for word in itertools.product(string.ascii_lowercase, repeat=n)
    )
    pieces = (piece for word in words for piece in (word, "\u0120" + word) if len(piece) > 1)
    merged = list(itertools.islice(pieces, size - len(singles)))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "added_tokens": [{"id": 0, "content": "</s>", "special": True} | flags],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {text: index for index, text in enumerate(singles + merged)},
            "merges": [[piece[:-1], piece[-1]] for piece in merged],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": template})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "shape", choices=[name for name, s in SHAPES.items() if s.arch in ("llama", "qwen3moe")]
    )
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick run")
    args = parser.parse_args()
    shape, scheme = SHAPES[args.shape], SCHEMES[args.scheme]
    shape = replace(shape, layers=args.layers or shape.layers)
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config_of(shape, scheme), indent=2))
    write_tokenizer(args.folder, shape.vocab)
    tensors = {name: tensor for parts in tensors_of(shape, scheme) for name, tensor in parts.items()}
    write_safetensors(args.folder / "model.safetensors", tensors, args.seed)


if __name__ == "__main__":
    main()
