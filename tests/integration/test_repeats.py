"""The same request gives the same bits every time: when it is alone, or with --deterministic."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.draft_heads import write_gguf_with_head
from support.hollow_models import write_hollow
from support.random_families import FAMILY_MODELS
from support.random_models import MODELS, write_gguf
from support.random_qwen4 import Qwen4
from support.server import DEVICE, ROOT, Server, run_stoker

# So few that the optional snapshots of a prompt are not always taken.
FEW_STATES = ("--max-num-seqs", 1, "--state-snapshots", 2)


def assert_repeats(server):
    for length in (9, 250):
        prompt = random.Random(length).choices(range(1, 250), k=length)
        first, *others = (
            server.complete(prompt, max_tokens=40, logprobs=2, ignore_eos=True, cache_salt=str(salt))[
                "choices"
            ]
            for salt in range(4)
        )
        assert others == [first] * 3


@pytest.mark.parametrize(
    ("name", "flags"), [("qwen3", ()), ("qwen3-moe", ()), ("qwen3.5", ()), ("qwen3.5-moe", FEW_STATES)]
)
def test_a_request_repeats_under_other_salts(name, flags, tmp_path):
    with Server(write_gguf(MODELS[name], tmp_path / "m.gguf"), *flags) as server:
        assert_repeats(server)


# Only at this size does a product reuse its shared memory while the next kernel already loads its states.
@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU's kernels overlap")
def test_a_request_repeats_at_a_published_width(tmp_path):
    path = tmp_path / "m.gguf"
    script = ROOT / "bench" / "shape_gguf.py"
    subprocess.run([sys.executable, script, "qwen35-27b", "q4_k_m", path, "--layers=4"], check=True)
    with Server(path, "--max-num-seqs", 4) as server:
        assert_repeats(server)


def write_model(name, folder):
    if name == "qwen4":
        return Qwen4().write_folder(folder)
    if name in FAMILY_MODELS:
        return FAMILY_MODELS[name].write_folder(folder)
    return (write_gguf_with_head if MODELS[name].hybrid else write_gguf)(MODELS[name], folder / "m.gguf")


@pytest.mark.parametrize(
    "name",
    ["qwen3-q4-q6", "qwen3-moe-q4-q6", "qwen3.5-mixed", "qwen3.5-moe", "gemma4-small", "gpt-oss", "qwen4"],
)
def test_deterministic_replies_depend_on_no_crowd_cache_draft_or_step(name, tmp_path):
    path = write_model(name, tmp_path)
    prompts = [random.Random(length).choices(range(1, 250), k=length) for length in (3, 40, 130, 505, 600)]

    def ask(server, prompt, salt):
        reply = server.complete(prompt, max_tokens=24, logprobs=2, ignore_eos=True, cache_salt=salt)
        return reply["choices"]

    with Server(path, "--deterministic", "--speculate", "off") as server:
        alone = [ask(server, prompt, "a") for prompt in prompts]
        assert [ask(server, prompt, "a") for prompt in prompts] == alone
    flags = ("--speculate-tokens", 3, "--max-num-batched-tokens", 77)
    with Server(path, "--deterministic", *flags) as server, ThreadPoolExecutor(20) as pool:
        crowd = pool.map(ask, [server] * 20, prompts * 4, sorted("abcd" * 5))
        assert list(crowd) == alone * 4


@pytest.mark.parametrize("shape", ["qwen35-27b", "qwen35moe-35b"])
def test_deterministic_moves_whole_layers_out_of_a_small_card(shape, tmp_path):
    path = write_hollow(tmp_path / "m.gguf", shape, "q4_k_m")
    plan = run_stoker("plan", path, "--gpu-memory", "12GiB", "--ram", "64GiB", "--deterministic")
    assert "layers on the CPU" in plan.stdout.splitlines()[0]


def test_deterministic_shares_a_disk_cache_only_with_itself(tmp_path):
    path = write_model("qwen3", tmp_path)
    prompt = random.Random(1).choices(range(1, 250), k=100)

    def cached_tokens(*flags):
        with Server(path, "--cache-dir", tmp_path / "cache", *flags) as server:
            server.wait_for_tier("disk")
            return server.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(), cached_tokens("--deterministic"), cached_tokens("--deterministic")] == [0, 0, 96]


def test_deterministic_keeps_no_experts_in_ram(tmp_path):
    path = write_model("qwen3-moe", tmp_path)
    refused = run_stoker("plan", path, "--gpu-memory", "8GiB", "--deterministic", "--cpu-moe")
    assert refused.returncode != 0
    assert "--deterministic cannot keep experts in RAM" in refused.stderr
