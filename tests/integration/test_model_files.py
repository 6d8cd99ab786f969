"""What the loaders make of good, damaged and unsupported model files."""

import json
import os
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.model_probe import output_of, refusal_of, spec_of
from support.random_models import (
    MODELS,
    YARN_SCALING,
    write_folder,
    write_gguf,
    write_multimodal_folder,
    write_safetensors,
)
from support.random_weights import ALL_TYPES, SMALL_TYPES, Type, Weight, random_bytes, random_weight

LLAMA = MODELS["llama-linear"]
SHARDED = MODELS["llama2"]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ALL_TYPES + SMALL_TYPES, ids=lambda kind: kind.name)
def test_each_type_decodes_as_in_the_gguf_package(kind, tmp_path):
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = random_bytes(kind.name, 512 * 8 * block_bytes).reshape(512, -1)
    if kind == Type.NVFP4:
        stored.reshape(-1, block_bytes)[:, :4] &= 0x7F  # Its scales have no sign.
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "none")
    writer.add_custom_alignment(64)
    writer.add_tensor("tensor", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with np.errstate(invalid="ignore", over="ignore"):  # Random scales include infinities and NaNs.
        expected = gguf.dequantize(stored, kind).ravel()
    np.testing.assert_array_equal(np.frombuffer(output_of("decode", tmp_path), np.float32), expected)


@pytest.mark.parametrize("kind", [Type.TQ1_0, Type.TQ2_0, Type.Q8_K, Type.I32])
def test_other_types_are_refused_by_name(kind, tmp_path):
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    weight = Weight(kind, np.zeros((512, 256 // block_length * block_bytes), np.uint8))
    path = write_gguf(MODELS["llama3"], tmp_path / "m.gguf", weights={"blk.1.ffn_up.weight": weight})
    assert f"blk.1.ffn_up.weight as {kind.name}," in refusal_of(path)


def test_a_split_gguf_opens_from_any_part_and_names_a_missing_one(tmp_path):
    first = write_gguf(LLAMA, tmp_path / "m.gguf", tensors_per_split=8)
    _, second, third = sorted(tmp_path.iterdir())
    assert spec_of(first) == spec_of(second) == spec_of(tmp_path)
    third.write_bytes(second.read_bytes())
    assert "not split number 3" in refusal_of(first)
    third.unlink()
    assert f"{third} is missing" in refusal_of(first)
    assert "original names" in refusal_of(first.rename(tmp_path / "renamed.gguf"))


def test_a_cut_short_file_is_refused_with_both_sizes(tmp_path):
    for path in (
        write_gguf(LLAMA, tmp_path / "m.gguf"),
        write_folder(LLAMA, tmp_path / "m") / "model.safetensors",
    ):
        size = path.stat().st_size
        os.truncate(path, size - 100)
        message = refusal_of(path)
        assert f"{path} is cut short" in message
        assert f"ends at byte {size:,}, the file at {size - 100:,}. Download it again." in message


def gguf_header(tensors: int, keys: int, rest: bytes = b"") -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def gguf_tensor(dimensions: list[int], kind: int = 0, offset: int = 0, name: bytes = b"t") -> bytes:
    return struct.pack(f"<Q1sI{len(dimensions)}QIQ", 1, name, len(dimensions), *dimensions, kind, offset)


ARRAY_KEY = struct.pack("<Q1sI", 1, b"k", 9)
LLAMA_KEY = struct.pack("<Q20sIQ5s", 20, b"general.architecture", 8, 5, b"llama")
BAD_GGUFS = {
    "cut short": b"",
    "Git LFS pointer": LFS_POINTER.encode(),
    'not a GGUF file: it starts with "<!DOCTYPE html>': b"<!DOCTYPE html>\n<html>",
    "version 1": b"GGUF" + struct.pack("<I", 1),
    "big-endian": b"GGUF" + struct.pack(">I", 3),
    "tensors, over the limit": gguf_header(2**60, 0),
    "values, over the limit": gguf_header(0, 1, ARRAY_KEY + struct.pack("<IQ", 0, 2**40)),
    "nests arrays too deeply": gguf_header(0, 1, ARRAY_KEY + struct.pack("<IQ", 9, 1) * 100_000),
    "impossible shape": gguf_header(1, 0, gguf_tensor([2**32, 2**32])),
    "impossible offset": gguf_header(1, 0, gguf_tensor([8], offset=2**64 - 32)),
    "not whole Q8_0 blocks": gguf_header(1, 0, gguf_tensor([16, 2], kind=8)),
    "type 999": gguf_header(1, 1, LLAMA_KEY + gguf_tensor([8], kind=999)),
    "a variant of Q2_0": gguf_header(
        2,
        1,
        LLAMA_KEY + gguf_tensor([4096], kind=42) + gguf_tensor([8], offset=1088, name=b"u") + bytes(2000),
    ),
    "overlap": gguf_header(2, 0, gguf_tensor([16]) + gguf_tensor([8], offset=32, name=b"u") + bytes(200)),
    "appears twice": gguf_header(2, 0, gguf_tensor([8]) + gguf_tensor([8], offset=32) + bytes(200)),
    "holds no weights": gguf_header(0, 1, LLAMA_KEY),
}


@pytest.mark.parametrize("cause", BAD_GGUFS)
def test_a_bad_gguf_is_refused_with_its_cause(cause, tmp_path):
    (tmp_path / "m.gguf").write_bytes(BAD_GGUFS[cause])
    assert cause in refusal_of(tmp_path / "m.gguf")


def replace_weights(folder: Path, name: str) -> None:
    for path in folder.glob("model*"):
        path.unlink()
    (folder / name).touch()


INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"
FP8_HEADER = json.dumps({"t": {"dtype": "F8_E5M2", "shape": [0], "data_offsets": [0, 0]}}).encode()
BAD_FOLDERS = {
    "Git LFS pointer": lambda folder: (folder / SHARD).write_text(LFS_POINTER),
    "not a safetensors file": lambda folder: (folder / SHARD).write_text("<!DOCTYPE html>"),
    "as F8_E5M2": lambda folder: (folder / SHARD).write_bytes(
        struct.pack("<Q", len(FP8_HEADER)) + FP8_HEADER
    ),
    f"{SHARD} is missing": lambda folder: (folder / SHARD).unlink(),
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "line 2": lambda folder: (folder / "config.json").write_text('{"a": 1,\n}'),
    "nests deeper": lambda folder: (folder / "config.json").write_text('{"a":' * 99_999 + "1" + "}" * 99_999),
    "in its own folder": lambda folder: edit_json(folder / INDEX, weight_map={"t": f"../m/{SHARD}"}),
    "no weight_map": lambda folder: edit_json(folder / INDEX, weight_map=[1]),
    "PyTorch pickles": lambda folder: replace_weights(folder, "pytorch_model.bin"),
    "holds an adapter": lambda folder: replace_weights(folder, "adapter_config.json"),
    "holds no weights": lambda folder: replace_weights(folder, "mmproj-F16.gguf"),
}


@pytest.mark.parametrize("cause", BAD_FOLDERS)
def test_a_bad_folder_is_refused_with_its_cause(cause, tmp_path):
    folder = write_folder(SHARDED, tmp_path / "m")
    BAD_FOLDERS[cause](folder)
    assert cause in refusal_of(folder)


def test_the_weight_file_that_is_named_is_the_one_that_is_read(tmp_path):
    def weights(seed):
        return replace(SHARDED, name=seed).weights()

    folder = write_folder(SHARDED, tmp_path / "m")
    sharded = output_of("decode", folder)
    for name in ("model", "tuned"):
        write_safetensors(weights(name), folder / f"{name}.safetensors")
    whole, tuned = (output_of("decode", folder / f"{name}.safetensors") for name in ("model", "tuned"))
    assert len({sharded, whole, tuned}) == 3
    assert output_of("decode", folder) == output_of("decode", folder / "config.json") == whole
    assert output_of("decode", folder / SHARD) == output_of("decode", folder / INDEX) == sharded

    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert output_of("decode", folder) == tuned
    edit_json(folder / "config.json", transformers_weights="../tuned.safetensors")
    assert "transformers_weights" in refusal_of(folder)
    assert "always those in config.json" in refusal_of(
        shutil.copy(folder / "config.json", folder / "long.json")
    )


def test_a_gguf_does_not_stand_in_for_shards_without_their_index(tmp_path):
    write_gguf(LLAMA, write_folder(SHARDED, tmp_path) / "m-Q2_K.gguf")
    (tmp_path / INDEX).unlink()
    assert f"but not {INDEX}" in refusal_of(tmp_path)


def test_a_whole_gguf_with_the_name_of_a_split_is_itself(tmp_path):
    write_gguf(MODELS["qwen2-yarn"], tmp_path / "m-00001-of-00002.gguf")
    assert spec_of(write_gguf(LLAMA, tmp_path / "m-00002-of-00002.gguf"))["family"] == "llama"


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    assert "cannot read" in refusal_of(tmp_path / "m.gguf")


def test_side_files_saved_on_windows_read_the_same(tmp_path):
    folder = write_folder(SHARDED, tmp_path)
    (folder / "generation_config.json").write_text('{\n"temperature": 0.5,\n"eos_token_id": [3, 4]\n}\n')
    expected = spec_of(folder)
    assert (expected["temperature"], expected["stop_tokens"]) == (0.5, [3, 4])
    for path in folder.glob("*.json"):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert spec_of(folder) == expected


def test_a_gguf_brings_its_generation_defaults(tmp_path):
    metadata = {"general.sampling.temp": 0.25, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 7}
    spec = spec_of(write_gguf(LLAMA, tmp_path / "m.gguf", metadata))
    assert (spec["temperature"], spec["top_k"], spec["stop_tokens"]) == (0.25, 20, [0, 7])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "owl"}, '"owl"'),
        ({"hadamard_config": {"block_size": 64}}, "hadamard_config"),
        ({"prism": {"hadamard": True}}, "prism.hadamard"),
        ({"quantization": {"bits": 4}}, "sets quantization to"),
        ({"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"logit_scale": 1.0, "scale_emb": 12}, "scale_emb"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"acme.activation_scale": 2}, "acme.activation_scale"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"type": "dynamic", "factor": 2}}, 'rope_parameters.type to "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_parameters.rope_type to "longrope"'),
        ({"rope_parameters": {"mrope_section": [16, 8, 8]}}, "rope_parameters.mrope_section"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": YARN_SCALING}, "merged into rope_parameters"),
        ({"rope_parameters": YARN_SCALING | {"extrapolation_factor": 0}}, "extrapolation_factor"),
        ({"rope_theta": "big"}, "rope_theta"),
        ({"hidden_size": -1}, "hidden_size"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 2**30}, "q_proj.weight"),
        ({"intermediate_size": 64}, "has shape [384, 192], but the model's settings call for [64, 192]"),
        ({"num_hidden_layers": 2**31 - 1}, "lacks tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has tensor model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(changes, named, tmp_path):
    edit_json(write_folder(LLAMA, tmp_path) / "config.json", **changes)
    message = refusal_of(tmp_path)
    assert named in message
    assert "again" not in message


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.expert_shared_count", 1),
        ("llama.rope.dimension_count", 32),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.attention.causal", False),
        ("llama.attention.head_count_kv", [1, 3]),
        ("llama.attn_logit_softcapping", 30.0),
        ("prism.hadamard.version", 1),
        ("prism.useHadamard", True),
        ("general.rotation", "random"),
        ("acme.activation_scale", 0.5),
        ("acme.packed", ["blk.0.ffn_down.weight"]),
    ],
)
def test_a_gguf_setting_that_cannot_be_followed_is_refused_by_name(key, value, tmp_path):
    assert key in refusal_of(write_gguf(LLAMA, tmp_path / "m.gguf", {key: value}))


def test_notes_and_switches_that_are_off_do_not_refuse_a_gguf(tmp_path):
    notes = {"quantize.imatrix.file": "a.dat", "acme.quantized_by": "Acme", "prism.hadamard.version": 0}
    assert spec_of(write_gguf(LLAMA, tmp_path / "m.gguf", notes))["family"] == "llama"


@pytest.mark.parametrize(
    "name", ["hadamard_packing.json", "adapter_config.json", "hf_quant_config.json", "Rotation.npy"]
)
def test_a_side_file_that_changes_the_weights_is_refused_by_name(name, tmp_path):
    (write_folder(LLAMA, tmp_path) / name).write_text("{}")
    assert name in refusal_of(tmp_path)


def test_an_unknown_family_is_named_before_an_unknown_tensor_type(tmp_path):
    edit_json(write_folder(LLAMA, tmp_path) / "config.json", model_type="owl")
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(FP8_HEADER)) + FP8_HEADER)
    assert 'is a "owl" model' in refusal_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_experts_per_tok": 17}, "is 17, but must be at most the 16 experts"),
        ({"num_experts": 2**31 - 1}, "lacks tensor model.layers.0.mlp.experts.16.gate_proj.weight"),
        ({"moe_intermediate_size": 64}, "experts.0.gate_proj.weight"),
        ({"mlp_only_layers": [1]}, "lacks tensor model.layers.1.mlp.gate_proj.weight"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"norm_topk_prob": "yes"}, "norm_topk_prob"),
    ],
)
def test_experts_that_belie_the_config_are_refused_by_name(changes, named, tmp_path):
    edit_json(write_folder(MODELS["qwen3-moe"], tmp_path) / "config.json", **changes)
    assert named in refusal_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"linear_conv_kernel_dim": 3}, "text_config.linear_conv_kernel_dim to 3"),
        ({"linear_num_key_heads": 4}, "a divisor of the 6 value heads"),
        ({"linear_key_head_dim": 2**30}, "linear_key_head_dim"),
        ({"linear_value_head_dim": 32}, "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ({"full_attention_interval": 4}, "at most the 3 layers"),
        ({"layer_types": ["linear_attention"] * 3}, "with some full_attention"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "a list of 3"),
        ({"layer_types": ["linear_attention", "full_attention", "sliding_attention"]}, "layer_types"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.02}}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_hybrid_that_cannot_be_followed_is_refused_by_name(changes, named, tmp_path):
    config = write_multimodal_folder(MODELS["qwen3.5-narrow"], tmp_path) / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | changes)
    assert named in refusal_of(tmp_path)


def test_a_multimodal_config_counts_at_both_levels(tmp_path):
    listed = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    config = write_multimodal_folder(MODELS["qwen3.5-narrow"], tmp_path) / "config.json"
    edit_json(
        config,
        text_config=json.loads(config.read_text())["text_config"]
        | listed
        | {"full_attention_interval": None},
    )
    spec = spec_of(tmp_path)
    assert (spec["tied"], spec["stop_tokens"], spec["windows"]) == (True, [0], [None, 0, None])
    edit_json(config, quantization_config={"quant_method": "fp8"})
    assert "quantization_config" in refusal_of(tmp_path)


def test_unlike_experts_are_refused_by_name(tmp_path):
    odd = {"blk.1.ffn_up.5.weight": random_weight("odd", (256, 128), Type.Q8_0, 1)}
    path = write_gguf(MODELS["mixtral-moe"], tmp_path / "m.gguf", weights=odd, expert_form="single")
    assert "blk.1.ffn_up.5.weight as Q8_0" in refusal_of(path)


def test_mixtral_has_a_rope_base_of_its_own(tmp_path):
    stated = spec_of(write_folder(MODELS["mixtral-moe"], tmp_path))
    edit_json(tmp_path / "config.json", rope_theta=None)
    assert spec_of(tmp_path) == stated


def test_an_unused_tensor_is_refused_unless_it_changes_nothing(tmp_path):
    extra = random_weight("extra", (192,), Type.F32, 1)
    path = write_gguf(LLAMA, tmp_path / "m.gguf", weights={"blk.0.attn_output.bias": extra})
    assert "blk.0.attn_output.bias" in refusal_of(path)
    weights = LLAMA.weights() | {"model.layers.0.self_attn.rotary_emb.inv_freq": extra}
    assert spec_of(write_folder(LLAMA, tmp_path / "m", weights))["tied"]


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, [203, 0]),
        ("qwen2", {"max_window_layers": 0}, [0, 0]),
        ("qwen2-window", {}, [0, 100]),
    ],
)
def test_windows_follow_the_config(name, changes, windows, tmp_path):
    assert spec_of(write_folder(MODELS[name].with_config(**changes), tmp_path))["windows"] == windows


def yarn_of(tmp_path: Path, **settings) -> tuple[list[float], float]:
    """Of a folder, having checked it against the GGUF that the converter would write."""
    model = MODELS["qwen2-yarn"].with_config(rope_scaling=YARN_SCALING | settings)
    keys = {"attn_factor": "attn_factor", "truncate": "truncate", "extrapolation_factor": "ext_factor"}
    metadata = {
        f"qwen2.rope.scaling.yarn_{keys[key]}": value for key, value in settings.items() if key in keys
    }
    folder, file = (
        spec_of(write_folder(model, tmp_path / "m")),
        spec_of(write_gguf(model, tmp_path / "m.gguf", metadata)),
    )
    assert (folder["frequencies"], folder["magnitude"]) == (file["frequencies"], file["magnitude"])
    return folder["frequencies"], folder["magnitude"]


def test_yarn_keys_mean_the_same_in_both_formats(tmp_path):
    frequencies, magnitude = usual = yarn_of(tmp_path)
    assert magnitude == pytest.approx(1 + 0.1 * np.log(4))
    for neutral in (
        {"attn_factor": 0.8},
        {"attn_factor": 1.0},
        {"truncate": True},
        {"extrapolation_factor": 1.0},
        {"beta_fast": 0.0},
    ):
        assert yarn_of(tmp_path, **neutral) == usual
    assert yarn_of(tmp_path, attention_factor=1.25) == (frequencies, 1.25)
    assert yarn_of(tmp_path, truncate=False)[0] != frequencies


def test_yarn_extends_a_context_that_the_config_leaves_short(tmp_path):
    model = MODELS["qwen3"].with_config(max_position_embeddings=2048, rope_scaling=YARN_SCALING)
    assert spec_of(write_folder(model, tmp_path))["context_length"] == 8192
