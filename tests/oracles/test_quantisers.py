"""Each quantised format against the package of its makers, and whole models against transformers."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.quantization import QuantizationScheme
from llama_cpp_converter import TREE, convert, needs_converter
from safetensors.torch import load_file
from shape_folder import SCHEMES, Tensor, random_bits
from support import agreement
from support.agreement import QUANTISED_TOLERANCE, Gap
from support.model_probe import output_of
from support.quantised_folders import (
    DENSE,
    SPARSE,
    decoded_by_stoker,
    tolerance_of,
    write_float_twin,
    write_quantised,
)
from support.random_models import write_gguf
from support.random_weights import SMALL_TYPES
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers_oracle import load, oracle_scores

PROMPT = agreement.random_prompt()[:500]
# These become compressed-tensors by its own converters.
CONVERTERS = {
    "awq": (AutoAWQConverter(), "int4_g32_asymmetric", {"group_size": 128}),
    "nvfp4_modelopt": (ModelOptConverter(quant_algo="NVFP4", targets=["re:.*_proj$"]), "nvfp4", {}),
    "fp8_tensor": (
        ModelOptConverter(quant_algo="FP8", targets=["re:.*_proj$"]),
        "fp8_channel",
        {"strategy": "tensor"},
    ),
}


def decompress(scheme: str, parts: dict[str, torch.Tensor], **changes) -> torch.Tensor:
    if scheme == "fp8_block":
        return Fp8Dequantize(None)._dequantize_one(parts["weight"], parts["weight_scale_inv"])
    config = SCHEMES[scheme].config
    group = config["config_groups"]["group_0"]
    if parts["weight_scale"].element_size() == 2:  # Or the result would be rounded to 16 bits.
        parts = parts | {"weight_scale": parts["weight_scale"].float()}
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    return compressor.decompress(
        parts, QuantizationScheme(**group | {"weights": group["weights"] | changes})
    )["weight"]


def decoded_by_makers(scheme: str, folder) -> dict[str, np.ndarray]:
    tensors, changes = load_file(folder / "model.safetensors"), {}
    if scheme in CONVERTERS:
        converter, scheme, changes = CONVERTERS[scheme]
        tensors = converter.process(tensors)
    modules: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    return {
        f"{module}.weight": (decompress(scheme, parts, **changes) if len(parts) > 1 else parts["weight"])
        .float()
        .numpy()
        for module, parts in modules.items()
    }


def assert_model_agrees(model, served, values, folder, tolerance=QUANTISED_TOLERANCE):
    expected = oracle_scores(load(write_float_twin(model, values, folder)), PROMPT)
    gap = Gap.between(agreement.served_scores(served, PROMPT), expected, routed=model.experts > 0)
    assert gap.within(tolerance)


@pytest.mark.parametrize(
    ("model", "scheme"),
    [(DENSE, name) for name in SCHEMES if "gptq" not in name]
    + [(SPARSE, "nvfp4_modelopt"), (SPARSE, "fp8_block")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_folder_decodes_and_runs_as_its_makers_say(model, scheme, tmp_path):
    folder = write_quantised(model, scheme, tmp_path / "quantised")
    ours, theirs = decoded_by_stoker(folder), decoded_by_makers(scheme, folder)
    assert ours.keys() == theirs.keys()
    # compressed-tensors gives NVFP4 only in BF16.
    rounding = 2**-7 if "nvfp4" in scheme else 0
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=rounding, atol=0, err_msg=name)
    assert_model_agrees(model, folder, ours, tmp_path / "twin", tolerance_of(scheme))


@needs_converter
@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "gptq" in name])
def test_gptq_decodes_as_in_the_converter_of_llama_cpp(scheme, tmp_path):
    # With heads of two, the converter's reordering of the queries' and keys' rows changes nothing.
    model = DENSE.with_config(
        vocab_size=49152, num_attention_heads=128, num_key_value_heads=32, num_hidden_layers=1
    )
    folder = write_quantised(model.with_config(rope_scaling=None), scheme, tmp_path / "quantised")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).write_bytes((agreement.real_model_folder() / file).read_bytes())
    theirs = decoded_by_stoker(convert(folder, tmp_path / "m.gguf", "--outtype", "f32"))
    ours = decoded_by_stoker(folder)
    for name, in_gguf in [
        ("self_attn.q_proj", "attn_q"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ]:
        np.testing.assert_array_equal(
            ours[f"model.layers.0.{name}.weight"], theirs[f"blk.0.{in_gguf}.weight"]
        )


def test_rounding_to_fp8_gives_the_weights_of_torch(tmp_path):
    def rounded(values: np.ndarray) -> np.ndarray:
        scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(448)
        return torch.from_numpy(values / scales).to(torch.float8_e4m3fn).float().numpy() * scales

    model = DENSE.with_config(num_key_value_heads=2)
    values = {name: weight.values for name, weight in model.weights().items()}
    served = write_float_twin(model, values, tmp_path / "floats")
    values |= {name: rounded(values[name]) for name in values if name.endswith("_proj.weight")}
    expected = oracle_scores(load(write_float_twin(model, values, tmp_path / "rounded")), PROMPT)
    scores = agreement.served_scores(served, PROMPT, "--quantization", "fp8", "--device", "cpu")
    assert Gap.between(scores, expected).within(Gap(0.005, 0.05))


def test_stacks_of_mxfp4_decode_as_in_transformers(tmp_path):
    parts = {
        "experts.down_proj_blocks": Tensor("U8", (3, 10, 5, 16), random_bits()),
        "experts.down_proj_scales": Tensor("U8", (3, 10, 5), random_bits(0x0F, 0x70)),
    }
    folder = write_quantised(DENSE, "mxfp4", tmp_path, parts)
    stored = load_file(folder / "model.safetensors")
    expected = convert_moe_packed_tensors(*(stored[name] for name in parts), dtype=torch.float32)
    np.testing.assert_array_equal(
        decoded_by_stoker(folder)["experts.down_proj"], expected.transpose(1, 2).numpy()
    )


WRITE_WITH_GGUF_PY = """
import sys, gguf, numpy as np
kind = gguf.GGMLQuantizationType[sys.argv[1]]
stored = np.random.default_rng(0).integers(0, 256, (512, 8 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
writer = gguf.GGUFWriter(sys.argv[2], "none")
writer.add_tensor("tensor", stored, raw_dtype=kind)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
sys.stdout.buffer.write(gguf.dequantize(stored, kind).tobytes())
"""


@needs_converter
@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "F8_E4M3"])
def test_the_types_that_only_llama_cpp_s_own_package_has_decode_as_there(kind, tmp_path):
    command = [sys.executable, "-c", WRITE_WITH_GGUF_PY, kind, tmp_path / "one.gguf"]
    expected = subprocess.run(command, cwd=TREE / "gguf-py", capture_output=True, check=True).stdout
    ours = output_of("decode", tmp_path)
    np.testing.assert_array_equal(np.frombuffer(ours, np.float32), np.frombuffer(expected, np.float32))


def test_a_model_of_the_small_gguf_types_agrees(tmp_path):
    model = replace(DENSE, types=SMALL_TYPES)
    values = {name: weight.values for name, weight in model.weights().items()}
    assert_model_agrees(model, write_gguf(model, tmp_path / "m.gguf"), values, tmp_path / "twin")
