"""Speculative decoding changes the number of steps, and nothing that a client sees."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import draft_heads
from support.agents import openai_tools
from support.random_models import MODELS, write_gguf
from support.server import DEVICE, REAL_MODEL, Server, run_stoker, wait_until

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
GUESSED = "vllm:spec_decode_num_draft_tokens_total"
HYBRID = MODELS["qwen3.5-narrow"]
PROMPT = random.Random(1).choices(range(1, 500), k=45)
FEW_TOKENS = {str(token): 12 for token in range(260, 266)}  # Among so few, n-grams repeat.
SCHEMA = {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 12}
REQUESTS = [
    {},
    {"logit_bias": FEW_TOKENS},
    {"logit_bias": FEW_TOKENS, "temperature": 0.7, "top_p": 0.9, "seed": 3, "n": 3},
    {"logit_bias": FEW_TOKENS, "presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
    {"logit_bias": FEW_TOKENS, "temperature": 1, "seed": 4, "frequency_penalty": 0.3},
    {"logit_bias": FEW_TOKENS, "temperature": 1, "seed": 5, "stop": ["aeae", "fag"]},
    {"logit_bias": FEW_TOKENS | {"0": 14}, "ignore_eos": False, "min_tokens": 30},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}},
]

exact = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU rounds differently in a step with guesses")


def ask(server, fields, prompt=PROMPT):
    reply = server.complete(prompt, **{"max_tokens": 70, "logprobs": 3, "ignore_eos": True} | fields)
    return reply["choices"], reply["usage"]["completion_tokens"]


def ask_all(server):
    """One after the other, and then all at once."""
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return [ask(server, fields) for fields in REQUESTS], list(pool.map(ask, [server] * 8, REQUESTS))


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return draft_heads.write_gguf_with_head(HYBRID, tmp_path_factory.mktemp("models") / "hybrid.gguf")


@exact
@pytest.mark.parametrize("name", ["qwen3", "mistral", "qwen3-moe", "qwen3.5-narrow", "qwen3.5-moe"])
def test_text_and_scores_are_the_same_to_the_bit(name, tmp_path):
    model = MODELS[name]
    path = (draft_heads.write_gguf_with_head if model.hybrid else write_gguf)(model, tmp_path / "m.gguf")
    with Server(path, "--speculate", "off") as server:
        expected = [ask(server, fields) for fields in REQUESTS]
        assert server.metric(GUESSED) == 0
    fixed = [
        ("--speculate", source, "--speculate-tokens", 4) for source in ["ngram", "mtp"][: 1 + model.hybrid]
    ]
    for flags in [(), *fixed]:
        with Server(path, *flags) as server:
            assert ask_all(server) == (expected, expected), flags
            assert not flags or 0 < server.metric(ACCEPTED) < server.metric(GUESSED)


@exact
def test_preemption_changes_nothing(with_head):
    # So small a model may end one request before the next arrives, but the prompts of one come together.
    prompts = [[first, *PROMPT] for first in range(1, 7)]
    with Server(with_head, "--speculate", "off") as server:
        expected = [ask(server, fields) for fields in REQUESTS]
        together = [ask(server, fields, prompts) for fields in REQUESTS]
    with Server(with_head, "--speculate-tokens", 3, "--kv-cache-memory-bytes", "96KiB") as server:
        assert ask_all(server)[1] == expected
        assert [ask(server, fields, prompts) for fields in REQUESTS] == together
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric(ACCEPTED) > 20


def test_on_any_device_the_scores_are_those_of_a_plain_reading(with_head):
    with Server(with_head, "--speculate", "mtp", "--speculate-tokens", 3) as server:
        fields = {
            "logit_bias": FEW_TOKENS,
            "temperature": 1,
            "seed": 1,
            "return_tokens_as_token_ids": True,
            "max_tokens": 200,
        }
        scores = ask(server, fields)[0][0]["logprobs"]
        assert 20 < server.metric(ACCEPTED) < server.metric(GUESSED)
        reply = [int(token.removeprefix("token_id:")) for token in scores["tokens"]]
        read = ask(server, {"echo": True, "max_tokens": 0}, PROMPT + reply)[0][0]["logprobs"]
    np.testing.assert_allclose(scores["token_logprobs"], read["token_logprobs"][len(PROMPT) :], atol=0.1)


@exact
def test_a_trained_model_that_repeats_a_passage_takes_few_steps():
    passage = "The stoker feeds the fire, the fire heats the water, and the steam drives the ship. "
    prompt = passage * 6 + "The stoker"
    with Server(REAL_MODEL, "--speculate", "off") as server:
        expected = ask(server, {}, prompt)
    with Server(REAL_MODEL) as server:
        assert ask(server, {}, prompt) == expected
        assert server.metric(ACCEPTED) > 30
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == server.metric(ACCEPTED)


@exact
@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("two calls", {"tools": openai_tools()}),
        (
            "two calls",
            {"tools": [t | {"function": t["function"] | {"strict": True}} for t in openai_tools()]},
        ),
        ("endless thought", {"thinking_token_budget": 75, "chat_template_kwargs": {"open_thought": True}}),
    ],
    ids=["tools", "strict tools", "thinking budget"],
)
def test_calls_and_thoughts_are_the_same(agent_script, script, fields):
    def converse(server):
        # Past its end the script starts again, and only then is there anything to look up.
        reply = server.chat(
            "Hi", logprobs=True, ignore_eos=True, max_tokens=100, **fields, **agent_script.cue(script)
        )
        for call in reply["choices"][0]["message"].get("tool_calls") or []:
            del call["id"]
        return reply["choices"], reply["usage"]

    with Server(agent_script.path, "--speculate", "off") as server:
        expected = converse(server)
    with Server(agent_script.path, "--speculate-tokens", 5) as server:
        assert converse(server) == expected
        assert server.metric(ACCEPTED) > 10


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_head_agrees_with_transformers(name, tmp_path):
    recorded = json.loads(draft_heads.RECORDS.read_text())[name]
    folder = draft_heads.write_folder_with_head(MODELS[name], tmp_path / "folder")
    for path in (folder, draft_heads.write_gguf_with_head(MODELS[name], tmp_path / "m.gguf")):
        logits = draft_heads.recorded_part(draft_heads.draft_logits(path))
        np.testing.assert_allclose(logits, recorded, atol=draft_heads.TOLERANCE)


def test_a_head_in_a_file_of_its_own_guesses_the_same(with_head, tmp_path):
    def accepted(model, *flags):
        with Server(model, "--speculate", "mtp", "--speculate-tokens", 2, *flags) as server:
            ask(server, {"logit_bias": FEW_TOKENS})
            return server.metric(ACCEPTED)

    model = write_gguf(HYBRID, tmp_path / "Owl-BF16.gguf")
    head = draft_heads.write_head_alone(HYBRID, tmp_path / "head.gguf")
    expected = accepted(with_head)
    assert accepted(model, "--mtp-file", head) == expected > 0
    head.rename(tmp_path / "mtp-Owl-BF16.gguf")
    assert accepted(model) == expected


def test_a_head_for_another_model_is_refused_if_named_and_else_left_out(tmp_path):
    model = write_gguf(HYBRID, tmp_path / "Owl-BF16.gguf")
    head = draft_heads.write_head_alone(MODELS["qwen3.5-moe"], tmp_path / "mtp-Owl-BF16.gguf")
    named = run_stoker("plan", model, "--mtp-file", head)
    assert named.returncode != 0
    assert "is the draft head of a qwen35moe model" in named.stderr
    found = run_stoker("plan", model)
    assert found.returncode == 0
    assert "The draft head is left out" in found.stdout
    assert "needs a draft head" in run_stoker("plan", model, "--speculate", "mtp").stderr


@pytest.mark.parametrize(("writer", "reader"), [("off", "mtp"), ("mtp", "off"), ("mtp", "mtp")])
def test_a_disk_cache_serves_with_and_without_the_head(with_head, tmp_path, writer, reader):
    prompt = random.Random(2).choices(range(1, 500), k=330)
    replies = []
    for source in (writer, reader):
        flags = ("--cache-dir", tmp_path, "--speculate", source, "--speculate-tokens", 2)
        with Server(with_head, *flags) as server:
            server.wait_for_tier("disk")
            replies.append(server.complete(prompt, max_tokens=40, logit_bias=FEW_TOKENS, logprobs=1))
            assert source == "off" or server.metric(ACCEPTED) > 0
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 320
    assert DEVICE != "cpu" or replies[0]["choices"] == replies[1]["choices"]


def test_a_progressive_start_guesses_once_the_model_is_whole(tmp_path):
    path = draft_heads.write_gguf_with_head(MODELS["qwen3.5"], tmp_path / "m.gguf")
    stages = {"version": 1, "layers": 4, "first_late_layer": 1, "late_layers": 2}
    Path(f"{path}.stages.json").write_text(json.dumps(stages))
    with Server(path, "--progressive-manual", "--speculate", "mtp", "--speculate-tokens", 2) as server:
        ask(server, {})
        assert server.metric(GUESSED) == 0
        while server.metric("stoker:load_stage") < 3:
            server.post("/stages/next")
        wait_until(lambda: server.metric("stoker:load_catching_up") == 0)
        ask(server, {})
        assert server.metric(GUESSED) > 0


def test_synthetic_acceptance_is_exact_and_marked(with_head):
    with Server(
        with_head, "--speculate", "mtp", "--speculate-tokens", 3, "--speculate-synthetic", 2.5
    ) as server:
        body = {"prompt": PROMPT, "max_tokens": 102, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).headers["X-Stoker-Synthetic"] == "true"
        assert server.metric("vllm:spec_decode_num_drafts_total") == 40
        assert "replies are not the model's" in server.log


def test_the_plan_leaves_the_head_out_where_it_would_cost_context(with_head):
    def plan(*flags):
        result = run_stoker("plan", with_head, "--json", *flags)
        return json.loads(result.stdout), result.stdout

    roomy, text = plan()
    assert "from the model's draft head" in text
    tight, text = plan("--kv-cache-memory-bytes", "1MiB")
    assert "is left out, to keep the room" in text
    forced, _ = plan("--kv-cache-memory-bytes", "1MiB", "--speculate", "mtp")
    assert forced["max_model_len"] < tight["max_model_len"] < roomy["max_model_len"]
    exact_fit = ("--kv-cache-memory-bytes", "1MiB", "--max-model-len", tight["max_model_len"])
    assert plan(*exact_fit)[0]["max_model_len"] == tight["max_model_len"]
