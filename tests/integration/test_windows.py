"""Layers with a sliding window keep only the pages that they see."""

import json
import random

import pytest
from support import agreement
from support.random_models import MODELS, write_folder
from support.server import DEVICE, Server, wait_until

MISTRAL = MODELS["mistral"].with_config(sliding_window=128, max_position_embeddings=8192)
MIXED = MODELS["qwen2-window"]  # Its first layer has full attention.


def page_bytes(model):
    config = model.config
    return 16 * config["num_hidden_layers"] * config["num_key_value_heads"] * model.head_dim * 2 * 2


def prompt(seed, length):
    return random.Random(seed).choices(range(1, 500), k=length)


def ask(server, tokens, **fields):
    """The scores of a forced reply, and how many tokens came from the cache."""
    forced = {agreement.FORCED_TOKEN: 100}
    reply = server.complete(tokens, max_tokens=20, logprobs=0, logit_bias=forced, **fields)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return scores, cached


def same_as(scores):
    return scores if DEVICE == "cpu" else pytest.approx(scores, abs=0.1)


def next_turn(tokens):
    return tokens + [agreement.FORCED_TOKEN] * 20 + prompt(99, 10)


def test_8192_tokens_fit_in_a_tenth_of_their_pages_and_the_next_turn_hits(tmp_path):
    flags = ("--max-model-len", 8192, "--kv-cache-memory-bytes", 512 // 10 * page_bytes(MISTRAL))
    with Server(write_folder(MISTRAL, tmp_path), *flags) as server:
        first = prompt(0, 8142)
        ask(server, first)
        assert ask(server, next_turn(first))[1] == 8160


def test_a_pool_of_little_more_than_one_window_agrees_with_transformers(tmp_path):
    model = MODELS["mistral"]
    pool = ("--kv-cache-memory-bytes", 16 * page_bytes(model))
    scores = agreement.served_scores(write_folder(model, tmp_path), agreement.random_prompt(), *pool)
    gap = agreement.Gap.between(agreement.recorded_part(scores), agreement.recorded_scores("mistral"))
    assert gap.within(agreement.tolerance(quantised=False))


@pytest.mark.parametrize("model", [MISTRAL, MIXED], ids=["windows", "mixed"])
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_the_next_turn_resumes_from_a_lower_tier(model, tier, tmp_path):
    if tier == "disk" and DEVICE != "cpu":
        pytest.skip("a GPU does not wait for so little RAM to drain")
    folder = write_folder(model, tmp_path / "model")
    flags = ["--kv-cache-memory-bytes", 24 * page_bytes(model), "--max-model-len", 360]
    flags += (
        ["--cache-ram", "32MiB"]
        if tier == "ram"
        else ["--cache-ram", 2 * page_bytes(model), "--cache-dir", tmp_path / "cache"]
    )
    with Server(folder, *flags) as server:
        server.wait_for_tier(tier)
        for user in range(4):
            ask(server, prompt(user, 300))
        scores, cached = ask(server, next_turn(prompt(0, 300)))
        assert cached == 304
        assert server.tier_metric("hit_tokens_total", tier) > 0
        assert ask(server, next_turn(prompt(0, 300)), cache_salt="cold") == (same_as(scores), 0)


@pytest.mark.parametrize("model", [MISTRAL, MIXED], ids=["windows", "mixed"])
def test_files_that_hold_all_layers_of_a_page_still_hit(model, tmp_path):
    """A progressive start writes such files, as it keeps all layers in one pool."""
    folder = write_folder(model.with_config(num_hidden_layers=4), tmp_path / "model")
    stages = {"version": 1, "layers": 4, "first_late_layer": 1, "late_layers": 2}
    (folder / "stoker.stages.json").write_text(json.dumps(stages))
    flags = ("--cache-ram", 0, "--cache-dir", tmp_path / "cache")
    with Server(folder, *flags, "--progressive") as server:
        server.wait_for_tier("disk")
        scores, _ = ask(server, prompt(0, 300), full_model=True)
    with Server(folder, *flags) as server:
        wait_until(lambda: server.tier_metric("bytes", "disk") > 0)
        assert ask(server, prompt(0, 300)) == (same_as(scores), 288)
