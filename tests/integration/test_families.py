"""Gemma 4, gpt-oss, Muse-Glimmer and Qwen3-Next against records of transformers, on either device."""

import json
import subprocess
from pathlib import Path

import pytest
from support import agreement
from support.agreement import Gap, tolerance
from support.random_families import (
    FAMILY_MODELS,
    GLOBAL,
    LOCAL,
    PROMPT,
    pack_experts,
    recorded_part,
    recorded_scores,
)
from support.random_weights import Type, from_values, random_weight
from support.server import STOKER, Server


def agrees(name: str, path: Path, *flags: object) -> bool:
    scores = recorded_part(agreement.served_scores(path, PROMPT, *flags))
    return Gap.between(scores, recorded_scores(name), FAMILY_MODELS[name].is_routed).within(tolerance(False))


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_a_folder_agrees(name, tmp_path):
    assert agrees(name, FAMILY_MODELS[name].write_folder(tmp_path))


def test_gpt_oss_agrees_in_mxfp4(tmp_path):
    scores = agreement.served_scores(pack_experts(FAMILY_MODELS["gpt-oss"].write_folder(tmp_path)), PROMPT)
    assert Gap.between(recorded_part(scores), recorded_scores("gpt-oss"), routed=True).within(
        tolerance(quantised=True)
    )


def test_gemma4_agrees_as_it_is_published_and_in_odd_chunks(tmp_path):
    model = FAMILY_MODELS["gemma4-small"]
    weights = {
        name.replace("model.", "model.language_model.", 1): weight for name, weight in model.weights().items()
    }
    for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
        weights[f"model.{tower}.weight"] = random_weight(tower, (8, 8), Type.BF16, 1)
    folder = model.write_folder(tmp_path, weights)
    text_config = model.config | {"use_bidirectional_attention": "vision"}
    (folder / "config.json").write_text(
        json.dumps(
            {
                "model_type": "gemma4",
                "text_config": text_config,
                "vision_config": {"model_type": "gemma4_vision"},
            }
        )
    )
    assert agrees("gemma4-small", folder, "--max-num-batched-tokens", 67)


def test_layers_that_share_kv_skip_the_prompt_but_for_its_last_token(tmp_path):
    """Scoring a prompt takes all of its rows through them, and plain generation does not."""
    folder = FAMILY_MODELS["gemma4-small"].write_folder(tmp_path)
    with Server(folder, "--max-num-batched-tokens", 67) as server:
        forced = {agreement.FORCED_TOKEN: 100}
        reply = server.complete(PROMPT, logprobs=1, max_tokens=agreement.DECODE_STEPS, logit_bias=forced)
    expected = recorded_scores("gemma4-small")[-agreement.DECODE_STEPS :]
    assert Gap.between(reply["choices"][0]["logprobs"]["token_logprobs"], expected).within(tolerance(False))


def test_qwen3_next_drafts_with_its_head_and_writes_the_same_text(tmp_path):
    folder, texts = FAMILY_MODELS["qwen3-next"].write_folder(tmp_path), []
    plan = subprocess.run([STOKER, "plan", folder, "--device", "cpu"], capture_output=True, text=True)
    assert "draft head" in plan.stdout
    for flags in ([], ["--speculate", "off"]):
        with Server(folder, "--device", "cpu", *flags) as server:
            texts.append(server.complete(PROMPT[:40], max_tokens=24, ignore_eos=True)["choices"][0]["text"])
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4-small", {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}),
        ("gpt-oss", {"sliding_window": 40}),
        ("muse-glimmer", {"layer_rope_theta": [5e5] * 5}),
        ("muse-glimmer", {"post_norm_eps": 1e-5}),
    ],
)
def test_a_wrong_setting_breaks_the_tolerance(name, fault, tmp_path):
    assert not agrees(name, FAMILY_MODELS[name].with_config(**fault).write_folder(tmp_path))


@pytest.mark.parametrize(
    ("name", "ending", "value"),
    [
        ("gemma4", "layer_scalar", 1),
        ("gemma4-moe", "per_expert_scale", 1),
        ("gemma4-small", "embed_tokens_per_layer.weight", 0),
        ("gpt-oss", "sinks", -100),
        ("gpt-oss", "down_proj_bias", 0),
    ],
)
def test_a_neutral_weight_breaks_the_tolerance(name, ending, value, tmp_path):
    weights = FAMILY_MODELS[name].weights()
    weights |= {
        key: from_values(0 * weights[key].values + value, Type.BF16)
        for key in weights
        if key.endswith(ending)
    }
    assert not agrees(name, FAMILY_MODELS[name].write_folder(tmp_path, weights))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}, "2": {"head_dim": 512}}}),
        ("gemma4", {"per_layer_config": {"2": {"head_dim": 512, "sliding_window": 9}}}),
        ("gemma4", {"num_global_key_value_heads": 3}),
        ("gemma4-small", {"num_kv_shared_layers": 5}),
        ("gemma4-small", {"layer_types": [LOCAL, GLOBAL]}),
        ("gpt-oss", {"swiglu_limit": 10}),
        ("muse-glimmer", {"layer_rope_theta": [0]}),
        ("qwen3-next", {"norm_topk_prob": False}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, tmp_path):
    model = FAMILY_MODELS[name]
    folder = model.with_config(**changes).write_folder(tmp_path, model.weights())
    result = subprocess.run([STOKER, "plan", folder, "--device", "cpu"], capture_output=True, text=True)
    assert result.returncode != 0 and next(iter(changes)) in result.stderr
