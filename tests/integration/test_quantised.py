"""Quantised safetensors and GGUF's scale tensors. tests/oracles compares them with the makers' decoders."""

import json
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from shape_folder import SCHEMES, Tensor, random_bits, repeated, scales
from support import agreement
from support.agreement import Gap
from support.model_probe import refusal_of, spec_of
from support.quantised_folders import (
    DENSE,
    SPARSE,
    decoded_by_stoker,
    quantised_tensors,
    tolerance_of,
    write_float_twin,
    write_quantised,
)
from support.random_models import gguf_weights, write_folder, write_gguf
from support.random_weights import Type, Weight, from_values, random_bytes
from support.server import STOKER, run_stoker

PROMPT = agreement.random_prompt()[:200]
UP = "model.layers.1.mlp.up_proj"


def assert_agrees_with_floats(model, scheme, folder, *flags):
    twin = write_float_twin(model, decoded_by_stoker(folder), folder / "twin")
    scores, expected = agreement.served_scores(folder, PROMPT, *flags), agreement.served_scores(twin, PROMPT)
    assert Gap.between(scores, expected, routed=model.experts > 0).within(tolerance_of(scheme))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_agrees_with_its_decoded_weights(scheme, tmp_path):
    assert_agrees_with_floats(DENSE, scheme, write_quantised(DENSE, scheme, tmp_path))


@pytest.mark.parametrize("mode", ["read", "mmap"])
@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4_modelopt", "awq"])
def test_experts_agree_with_their_decoded_weights(scheme, mode, tmp_path):
    assert_agrees_with_floats(SPARSE, scheme, write_quantised(SPARSE, scheme, tmp_path), "--load-mode", mode)


def test_each_tensor_goes_by_its_own_type(tmp_path):
    tensors = quantised_tensors(DENSE, "nvfp4_modelopt", "fp8_tensor")
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = scales("F32", (), 1)
    folder = write_quantised(DENSE, "fp8_tensor", tmp_path, tensors, quant_algo="MIXED_PRECISION")
    assert_agrees_with_floats(DENSE, "fp8_tensor", folder)


def test_packed_integers_of_both_widths_are_told_apart_by_their_groups(tmp_path):
    groups = {name: SCHEMES[name].config["config_groups"]["group_0"] for name in ("int4", "int8")}
    folder = write_quantised(DENSE, "int4", tmp_path, quantised_tensors(DENSE, *groups), config_groups=groups)
    assert spec_of(folder)["family"] == "llama"


def decoded_gptq(folder, stored_zeros, **options):
    tensors = quantised_tensors(DENSE, "gptq")
    tensors[f"{UP}.qzeros"] = replace(tensors[f"{UP}.qzeros"], fill=random_bits(0, stored_zeros))
    return decoded_by_stoker(write_quantised(DENSE, "gptq", folder, tensors, **options))[f"{UP}.weight"]


AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


@pytest.mark.parametrize(
    ("stored_zeros", "options"),
    [
        (0x77, {"sym": True}),
        (0x88, {"sym": True}),  # As in Qwen3.5's own files.
        (0x88, AUTO_ROUND | {"sym": False, "packing_format": "auto_round"}),
        (0x88, AUTO_ROUND | {"sym": False, "packing_format": "auto_round:gptqmodel"}),
    ],
)
def test_each_way_to_state_gptq_s_middle_zero_point_gives_the_same_weights(stored_zeros, options, tmp_path):
    expected = decoded_gptq(tmp_path, 0x77, sym=False)
    np.testing.assert_array_equal(decoded_gptq(tmp_path, stored_zeros, **options), expected)


@pytest.mark.parametrize(
    "options",
    [{"dynamic": {"+:.*up_proj": {"sym": False}}}, AUTO_ROUND | {"extra_config": {UP: {"sym": False}}}],
)
def test_an_asymmetric_layer_of_a_symmetric_model_keeps_its_zero_points(options, tmp_path):
    expected = decoded_gptq(tmp_path, 0x25, sym=False)
    np.testing.assert_array_equal(decoded_gptq(tmp_path, 0x25, sym=True, **options), expected)


def test_modelopt_needs_no_more_than_its_side_file(tmp_path):
    write_quantised(DENSE, "nvfp4_modelopt", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(DENSE.config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert spec_of(tmp_path)["family"] == "llama"


def test_nvfp4_in_a_gguf_takes_each_expert_s_scale(tmp_path):
    name, rows, columns = "blk.0.ffn_up_exps", 128, 128
    stored = (random_bytes(name, 16 * rows * columns // 64 * 36) & 0x77).reshape(16, rows, -1)
    factors = np.geomspace(1e-5, 1e-3, 16, dtype=np.float32)
    weights = {
        f"{name}.weight": Weight(Type.NVFP4, stored),
        f"{name}.scale": from_values(factors, Type.F32),
        f"{name}.input_scale": from_values(factors, Type.F32),
    }
    path = write_gguf(SPARSE, tmp_path / "m.gguf", weights=weights)
    decoded = decoded_by_stoker(path)
    assert set(decoded) == set(gguf_weights(SPARSE, "qwen3moe"))
    expected = gguf.dequantize(stored, Type.NVFP4) * factors[:, None, None]
    np.testing.assert_array_equal(decoded[f"{name}.weight"], expected)
    assert spec_of(path)["family"] == "qwen3moe"


@pytest.mark.parametrize("model", [DENSE, SPARSE], ids=lambda model: model.name)
def test_a_float_model_is_rounded_to_fp8_only_on_request(model, tmp_path):
    folder = write_folder(model, tmp_path)
    plain, rounded = (agreement.served_scores(folder, PROMPT, *flags) for flags in ([], ["-q", "fp8"]))
    gap = Gap.between(rounded, plain, routed=model.experts > 0)
    assert gap.mean > 0.01
    assert gap.within(Gap(0.2, 1))
    assert planned_weight_bytes(folder, "--quantization", "fp8") < 0.7 * planned_weight_bytes(folder)


def test_a_quantised_model_is_not_rounded_again(tmp_path):
    folder = write_quantised(DENSE, "awq", tmp_path)
    for scheme in ("fp8", "awq_marlin"):
        assert planned_weight_bytes(folder, "--quantization", scheme) == planned_weight_bytes(folder)


def planned_weight_bytes(folder, *flags):
    command = [STOKER, "plan", folder, "--device", "cpu", "--json", *flags]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return next(part["bytes"] for part in plan["ram_parts"] if part["name"] == "Weights")


def test_a_plan_counts_about_the_file_s_size(tmp_path):
    folder = write_quantised(DENSE, "int4", tmp_path)
    size = (folder / "model.safetensors").stat().st_size
    assert planned_weight_bytes(folder) == pytest.approx(size, rel=0.05)


def with_weights(scheme, **changes):
    group = SCHEMES[scheme].config["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("scheme", "options", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method to bitsandbytes"),
        ("awq", {"quant_method": None}, "quant_method to nothing"),
        ("awq", {"version": "GEMV"}, "version to gemv"),
        ("awq", {"group_size": 16}, "group_size to 16"),
        ("gptq", {"bits": 3}, "bits to 3"),
        ("gptq", {"desc_act": True}, "desc_act to true"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format to marlin"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "up_proj.bits to 2"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("fp8_block", {"fmt": "e5m2"}, "fmt to e5m2"),
        ("fp8_tensor", {"quant_algo": "W4A16_AWQ"}, "quant_algo to w4a16_awq"),
        ("int4", {"format": "marlin-24"}, "format to marlin-24"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("int4", with_weights("int4", actorder="group"), "weights.actorder to group"),
        ("int4", with_weights("int4", num_bits=3), "weights.num_bits to 3"),
        ("int4", with_weights("int4", group_size=64), "fits none of the config_groups"),
    ],
)
def test_an_unknown_option_is_refused_by_name(scheme, options, named, tmp_path):
    assert named in refusal_of(write_quantised(DENSE, scheme, tmp_path, **options))


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("gptq", {"desc_act": True, "static_groups": True}),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        ("int4", {"sparsity_config": {}, "transform_config": {}} | with_weights("int4", actorder="weight")),
    ],
)
def test_options_that_leave_the_layout_alone_are_accepted(scheme, options, tmp_path):
    assert spec_of(write_quantised(DENSE, scheme, tmp_path, **options))["family"] == "llama"


@pytest.mark.parametrize(
    ("scheme", "part", "changes", "named"),
    [
        ("fp8_block", "weight_scale_inv", None, "lacks its scale"),
        ("fp8_block", "weight_scale_inv", {"shape": (3, 2)}, "weight_scale_inv is F32 of shape [3, 2]"),
        ("nvfp4_modelopt", "weight_scale_2", None, "lacks its scale_2"),
        ("nvfp4", "weight_scale", {"shape": (512, 8)}, "weight_scale is F8_E4M3 of shape [512, 8]"),
        ("int8", "weight_zero_point", {"shape": (2, 128)}, "weight_zero_point is I32"),
        ("int8", "weight_zero_point", None, "lacks its zero_point"),
        ("awq", "qzeros", None, "lacks its qzeros"),
        ("gptq", "g_idx", {"fill": random_bits(1)}, "act-order"),
    ],
)
def test_a_weight_with_a_wrong_part_is_refused_by_name(scheme, part, changes, named, tmp_path):
    tensors = quantised_tensors(DENSE, scheme)
    tensor = tensors.pop(f"{UP}.{part}")
    if changes:
        tensors[f"{UP}.{part}"] = replace(tensor, **changes)
    message = refusal_of(write_quantised(DENSE, scheme, tmp_path, tensors))
    assert f"tensor {UP}.weight in" in message
    assert named in message


def test_an_fp8_output_matrix_needs_its_scale_too(tmp_path):
    head = {"lm_head.weight": SCHEMES["fp8_block"].parts(512, 256, 1)["weight"]}
    folder = write_quantised(DENSE, "fp8_block", tmp_path, quantised_tensors(DENSE, "fp8_block") | head)
    assert "lacks its scale" in refusal_of(folder)


def test_an_override_of_the_scheme_is_refused(tmp_path):
    overrides = json.dumps({"quantization_config": {"checkpoint_format": "gptq_v2"}})
    result = run_stoker(
        "plan", write_quantised(DENSE, "gptq", tmp_path), "--device", "cpu", "--hf-overrides", overrides
    )
    assert result.returncode != 0
    assert "cannot change quantization_config" in result.stderr


def test_a_part_that_no_importer_reads_is_refused(tmp_path):
    tensors = quantised_tensors(DENSE, "fp8_tensor") | {f"{UP}.pre_quant_scale": scales("F32", (256,), 1)}
    assert "pre_quant_scale" in refusal_of(write_quantised(DENSE, "fp8_tensor", tmp_path, tensors))


def test_gptq_s_extra_biases_pass_only_as_zeros(tmp_path):
    tensors = quantised_tensors(DENSE, "gptq")
    zeros = {f"{UP}.bias": Tensor("F16", (512,), repeated(np.zeros(1, np.float16)))}
    assert spec_of(write_quantised(DENSE, "gptq", tmp_path, tensors | zeros))["family"] == "llama"
    others = {f"{UP}.bias": scales("F16", (512,), 1)}
    assert f"{UP}.bias" in refusal_of(write_quantised(DENSE, "gptq", tmp_path, tensors | others))
