"""GGUF files of full size whose weights are holes: enough for all that reads only headers."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from shape_gguf import MIXES, add_hyperparameters
from shapes import SHAPES, Type, tensors

Listing = Iterable[tuple[str, tuple[int, ...], Type]]


def stored_bytes(dims: tuple[int, ...], kind: Type) -> int:
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(dims) // block_length * block_bytes


def write_hollow(
    path: Path,
    shape: str,
    mix: str = "q4_k_m",
    settings: dict | None = None,
    extra: Listing = (),
    header_padding: int = 1,
    **changes,
) -> Path:
    """`changes` apply to the named shape; `settings` are further keys below the architecture's name."""
    model = replace(SHAPES[shape], **changes)
    out = gguf.GGUFWriter(path, model.arch)
    out.add_description("x" * header_padding)
    add_hyperparameters(out, model)
    for key, value in (settings or {}).items():
        out.add_key_value(f"{model.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    total = 0
    for name, dims, kind in [*tensors(model, *MIXES[mix]), *extra]:
        out.add_tensor_info(name, dims, np.dtype(np.float32), stored_bytes(dims, kind), raw_dtype=kind)
        total += stored_bytes(dims, kind) + 32
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    os.truncate(path, path.stat().st_size + total + 32)
    return path
