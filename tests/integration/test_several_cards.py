"""Models that several cards share, or that leave weights in RAM, against the same model on one device.

Without a GPU, the cards are CPU devices that queue their work as a GPU does. With one, they are parts of it.
"""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import draft_heads
from support.agreement import Gap, tolerance
from support.hollow_models import write_hollow
from support.quantised_folders import DENSE, SPARSE, write_quantised
from support.random_families import FAMILY_MODELS
from support.random_models import MODELS, write_folder, write_gguf
from support.random_qwen4 import Qwen4
from support.server import DEVICE, ROOT, STOKER, Server, run_stoker

PROMPT = random.Random(1).choices(range(1, 500), k=150)
FEW_TOKENS = {str(token): 12 for token in range(260, 266)}
SMALL = ("--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--max-model-len", 512)
TENSOR = ("--split-mode", "tensor")
LAYER = ("--split-mode", "layer")


def on_cards(model, count, *flags):
    sizes = (*SMALL, "--kv-cache-memory-bytes", "16MiB", "--cache-ram", 0)
    if DEVICE != "cpu":
        return Server(model, "--device", ",".join(["cuda:0"] * count), *sizes, *flags)
    cards = ",".join(f"cuda:{card}" for card in range(count))
    program = STOKER.with_name("stoker_failing_gpu")
    return Server(model, "--device", cards, *sizes, *flags, program=program, env={"CUDA_VISIBLE_DEVICES": ""})


def scores(server, prompt=PROMPT, **fields):
    """Of the prompt's tokens and of some that follow."""
    reply = server.complete(prompt, echo=True, logprobs=1, max_tokens=20, logit_bias={288: 100}, **fields)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:], float)


def assert_agree(name, actual, expected):
    model = MODELS.get(name)
    gap = Gap.between(actual, expected, routed=not model or model.experts > 0)
    assert gap.within(tolerance(bool(model and model.quantised)))


def expect_one_devices_scores(name, path, count, mode, *flags):
    with Server(path, *SMALL, *flags) as one, on_cards(path, count, *mode, *flags) as several:
        assert_agree(name, scores(several), scores(one))
        return several.log


@pytest.mark.parametrize("name", MODELS)
def test_every_family_is_split_or_says_why_not(name, tmp_path):
    model = MODELS[name]
    path = write_gguf(model, tmp_path / "m.gguf") if model.quantised else write_folder(model, tmp_path)
    log = expect_one_devices_scores(name, path, 2, TENSOR)
    assert "work on each layer at once" in log or "Tensor parallelism is off: " in log


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_newer_families_are_split_unless_layers_share_their_cache(name, tmp_path):
    log = expect_one_devices_scores(name, FAMILY_MODELS[name].write_folder(tmp_path), 2, TENSOR)
    assert (
        "its layers share keys and values" if name == "gemma4-small" else "work on each layer at once"
    ) in log
    assert "run whole" not in log


@pytest.mark.parametrize("mode", [TENSOR, LAYER])
def test_hyper_connections_and_ngram_tables_run_on_two_cards(mode, tmp_path):
    dense = ("--hf-overrides", '{"indexer_budget": 512}')  # Or rounding would make other groups win.
    log = expect_one_devices_scores("qwen4", Qwen4().write_gguf(tmp_path / "m.gguf"), 2, mode, *dense)
    assert ("work on each layer at once" in log) == (mode == TENSOR)


@pytest.mark.parametrize(("name", "count"), [("qwen3.5", 2), ("qwen3.5-moe", 2), ("qwen3", 4)])
def test_all_blocks_of_a_gguf_are_split(name, count, tmp_path):
    log = expect_one_devices_scores(name, write_gguf(MODELS[name], tmp_path / "m.gguf"), count, TENSOR)
    assert "work on each layer at once" in log
    assert "run whole" not in log


@pytest.mark.parametrize(
    ("scheme", "model"),
    [
        ("awq", DENSE.with_config(num_key_value_heads=2)),
        ("nvfp4", SPARSE.with_config(num_key_value_heads=2)),
        ("fp8_block", SPARSE.with_config(num_key_value_heads=2)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_quantised_safetensors_are_split(scheme, model, tmp_path):
    folder = write_quantised(model, scheme, tmp_path)
    with Server(folder, *SMALL) as one, on_cards(folder, 2, *TENSOR) as several:
        assert Gap.between(scores(several), scores(one), model.experts > 0).within(tolerance(quantised=True))
        assert "work on each layer at once" in several.log


def test_fp8_columns_that_lie_apart_in_a_gguf_are_split(tmp_path):
    path = write_gguf(MODELS["qwen3.5"], tmp_path / "m.gguf")
    log = expect_one_devices_scores("qwen3.5", path, 2, TENSOR, "--quantization", "fp8")
    assert "work on each layer at once" in log
    assert "run whole" not in log


@pytest.fixture(scope="module")
def two_listed(tmp_path_factory):
    """An environment in which the driver lists two cards of 24 GiB."""
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "tests/support/fake_nvml_cards.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("mix", "flags", "answer"),
    [
        ("q4_k_m", "", "wholly on the GPU"),
        ("q8_0", "", "wholly on 2 GPUs, with tensor parallelism:"),
        ("q8_0", "--split-mode layer", "wholly on 2 GPUs:"),
        ("q8_0", "--tensor-parallel-size 1", "MLPs in RAM"),
        ("q4_k_m", "-sm tensor", "wholly on 2 GPUs, with tensor parallelism:"),
    ],
)
def test_a_model_takes_the_cards_that_it_needs(two_listed, mix, flags, answer, tmp_path):
    model = write_hollow(tmp_path / "m.gguf", "qwen35-27b", mix)
    command = [STOKER.with_name("stoker_failing_gpu"), "plan", model, "--ram", "64GiB", *flags.split()]
    assert answer in subprocess.check_output(command, env=os.environ | two_listed, text=True).splitlines()[0]


def test_serve_opens_the_further_cards(two_listed, tmp_path):
    path = write_gguf(MODELS["qwen3"], tmp_path / "m.gguf")
    flags = (*SMALL, *TENSOR, "--kv-cache-memory-bytes", "16MiB", "--device", "auto")
    with Server(path, *flags, env=two_listed, program=STOKER.with_name("stoker_failing_gpu")) as server:
        assert "50 % on cuda:0, 50 % on cuda:1" in server.log


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return draft_heads.write_gguf_with_head(
        MODELS["qwen3.5-narrow"], tmp_path_factory.mktemp("cards") / "m.gguf"
    )


@pytest.mark.parametrize("mode", [TENSOR, LAYER])
@pytest.mark.parametrize("source", ["mtp", "off"])
def test_sampled_replies_have_the_scores_of_a_plain_reading(hybrid, mode, source):
    def sample(seed):
        prompt = PROMPT[: 40 * seed]
        fields = {
            "temperature": 1,
            "seed": seed,
            "logit_bias": FEW_TOKENS,
            "return_tokens_as_token_ids": True,
        }
        reply = server.complete(prompt, max_tokens=60, logprobs=1, ignore_eos=True, **fields)
        logprobs = reply["choices"][0]["logprobs"]
        return prompt + [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]], logprobs

    with on_cards(
        hybrid, 2, *mode, "--speculate", source, *["--speculate-tokens", 3] * (source == "mtp")
    ) as server:
        with ThreadPoolExecutor(3) as pool:
            replies = [sample(1), *pool.map(sample, [1, 2, 3])]
        assert (server.metric("vllm:spec_decode_num_accepted_tokens_total") > 10) == (source == "mtp")
    with Server(hybrid, *SMALL) as one:
        for tokens, logprobs in replies:
            read = one.complete(tokens, echo=True, logprobs=1, max_tokens=0)["choices"][0]["logprobs"]
            assert_agree(
                "qwen3.5-narrow", np.array(logprobs["token_logprobs"]), np.array(read["token_logprobs"][-60:])
            )


def test_the_disk_cache_serves_only_the_same_split(hybrid, tmp_path):
    def ask(*flags):
        with on_cards(hybrid, 2, "--cache-dir", tmp_path, "--cache-ram", "16MiB", *flags) as server:
            server.wait_for_tier("disk")
            reply = server.complete(PROMPT, max_tokens=8, logprobs=1, logit_bias={288: 100})
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, np.array(reply["choices"][0]["logprobs"]["token_logprobs"])

    (cold, expected), (warm, restored) = ask(*TENSOR), ask(*TENSOR)
    assert (cold, warm, ask(*LAYER)[0]) == (0, 144, 0)
    assert_agree("qwen3.5-narrow", restored, expected)


@pytest.mark.skipif(
    DEVICE == "cpu" or "STOKER_CUDA_RIG" in os.environ, reason="`plan` must know the device's sizes"
)
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-mixed"])
def test_mlps_in_ram_change_no_scores(name, tmp_path):
    path = write_gguf(MODELS[name], tmp_path / "m.gguf")
    flags = (*SMALL, "--kv-cache-memory-bytes", "16MiB", "--state-snapshots", 2, "--speculate", "off")
    whole = json.loads(run_stoker("plan", path, *flags, "--json").stdout)["gpus"][0]["bytes"]
    with Server(path, *flags) as one, Server(path, *flags, "--gpu-memory", whole - 4096) as tight:
        assert "layers stay in RAM" in tight.log
        assert_agree(name, scores(tight), scores(one))


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU has experts streamed to it")
@pytest.mark.parametrize("load_mode", ["auto", "read", "mmap"])
def test_experts_in_ram_change_no_scores(load_mode, tmp_path):
    name = "qwen3-moe-q4-q6"
    path = write_gguf(MODELS[name], tmp_path / "m.gguf")
    with Server(path) as one, Server(path, "--cpu-moe", "--load-mode", load_mode) as offloaded:
        # The CPU computes them all, then shares them with the bus, and then leaves them all to it.
        for length in (20, 80, 450):
            prompt = random.Random(length).choices(range(1, 500), k=length)
            assert_agree(name, scores(offloaded, prompt), scores(one, prompt))
