"""The prefix cache on a hybrid model, whose recurrent state is reused from snapshots."""

import random
import re

import pytest
from support.agents import openai_tools
from support.chats import public_template
from support.clients import anthropic_client
from support.random_models import END_TOKEN, MODELS, write_gguf
from support.server import DEVICE, Server, run_stoker, wait_until

PAGE = 16
FEW_STATES = ("--max-num-seqs", 1, "--state-snapshots", 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(MODELS["qwen3.5"], tmp_path_factory.mktemp("hybrid") / "hybrid.gguf")


@pytest.fixture(scope="module")
def server(model):
    with Server(model) as server:
        yield server


@pytest.fixture(scope="module")
def qwen(model):
    template = public_template("qwen3.5").replace("<|im_end|>", END_TOKEN)
    with Server(model, "--chat-template", template) as server:
        yield server


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 250), k=count)


def words(seed, count):
    return " ".join(random.Random(seed).choices(["ferry", "kettle", "nine", "cat", "leaves"], k=count))


def outcome(reply):
    """The output, and how many tokens came from the cache."""
    choice = reply["choices"][0]
    # A GPU's sums depend on how the prompt is cut into steps.
    output = choice if DEVICE == "cpu" else choice["finish_reason"]
    return output, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def ask(server, prompt, **fields):
    return outcome(server.complete(prompt, max_tokens=4, logprobs=3, ignore_eos=True, **fields))


def reused(server, prompt):
    """Also requires the output of a cold run."""
    output, cached = ask(server, prompt)
    assert ask(server, prompt, cache_salt=str(prompt[-30:])) == (output, 0)
    return cached


def serve(model, folder, *args):
    server = Server(model, "--cache-dir", folder, "--cache-ram", 0, *args)
    server.wait_for_tier("disk")
    return server


def test_another_last_line_reuses_a_long_prompt_up_to_the_fork(server):
    ask(server, tokens(0, 1500) + tokens(1, 20))
    assert reused(server, tokens(0, 1500) + tokens(2, 20)) >= 1500 - 64
    assert reused(server, tokens(0, 1500) + tokens(3, 20)) >= 1488 - PAGE


def test_a_fork_in_a_long_history_costs_at_most_the_spacing(server):
    ask(server, tokens(4, 3000))
    assert reused(server, tokens(4, 2200) + tokens(5, 30)) == 2048


def test_a_shared_prefix_of_480_tokens_hits_once_its_fork_has_been_seen(server):
    for seed in (7, 8):
        ask(server, tokens(6, 480) + tokens(seed, 200))
    assert reused(server, tokens(6, 480) + tokens(9, 200)) == 480


def test_samples_of_one_prompt_compute_it_once(server):
    before = server.metric("vllm:prefix_cache_hits_total")
    server.complete(tokens(10, 805), n=4, max_tokens=2, temperature=1)
    assert server.metric("vllm:prefix_cache_hits_total") - before == 3 * 800


def test_each_of_twenty_turns_computes_at_most_the_last_reply_the_new_message_and_a_page(qwen):
    messages = [{"role": "system", "content": words(0, 20)}]
    settings = {"max_tokens": 24, "ignore_eos": True, "logprobs": True}
    before_reply = 0
    for turn in range(20):
        messages.append({"role": "user", "content": words(turn, 3 + turn)})
        output, cached = outcome(qwen.chat(messages, **settings))
        assert cached >= before_reply - PAGE
        history = qwen.post("/tokenize", messages=messages, add_generation_prompt=False)["tokens"]
        assert "Hmm" not in qwen.text_of(history)
        before_reply = len(history)
        messages.append({"role": "assistant", "content": words(-turn, 6), "reasoning_content": "Hmm."})
    assert outcome(qwen.chat(messages[:-1], cache_salt="cold", **settings)) == (output, 0)


def test_the_system_prompt_and_tools_hit_in_the_second_conversation(qwen):
    tools = [
        {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
        for tool in openai_tools()
    ]
    client = anthropic_client(qwen)
    request = {"model": "hybrid", "system": words(1, 50), "tools": tools}
    empty = client.messages.count_tokens(messages=[{"role": "user", "content": "?"}], **request)
    for question in ("Why " + words(2, 80), "How " + words(3, 80)):
        reply = client.messages.create(
            messages=[{"role": "user", "content": question}], max_tokens=1, **request
        )
    assert reply.usage.cache_read_input_tokens > empty.input_tokens - 64


def test_ram_gives_the_output_of_a_cold_run_within_its_limit(model):
    limit = 32 * 2**20
    with Server(model, *FEW_STATES, "--cache-ram", limit) as server:
        wait_until(lambda: server.tier_metric("capacity_states", "ram") > 0)
        first, _ = ask(server, tokens(0, 100))
        for seed in range(1, 5):
            ask(server, tokens(seed, 100))
        assert ask(server, tokens(0, 100)) == (first, 96)
        assert server.tier_metric("hit_snapshots_total", "ram") == 1
        assert 0 < server.tier_metric("bytes", "ram") <= server.tier_metric("capacity_bytes", "ram") <= limit


def test_a_restart_finds_snapshots_and_a_broken_one_is_a_miss(model, tmp_path):
    with serve(model, tmp_path) as server:
        cold, _ = ask(server, tokens(0, 100))
    assert "96 tokens and 1 snapshot in" in run_stoker("cache", "list", tmp_path).stdout
    with serve(model, tmp_path) as server:
        assert ask(server, tokens(0, 100)) == (cold, 96)
        assert server.tier_metric("hit_snapshots_total", "disk") == 1

    (snapshot,) = tmp_path.glob("*/*.state")
    snapshot.write_bytes(snapshot.read_bytes()[:200].ljust(snapshot.stat().st_size, b"\1"))
    with serve(model, tmp_path) as server:
        assert ask(server, tokens(0, 100)) == (cold, 0)
        assert "dropped a snapshot: its file fails the checksum" in server.log
        assert server.post("/reset_prefix_cache") == {"success": True}
        assert not list(tmp_path.iterdir())
        wait_until(lambda: server.metric("stoker:cache_states") == 0)


def test_the_disk_limit_holds_for_pages_and_snapshots_together(model, tmp_path):
    limit = 4 * 2**20
    with serve(model, tmp_path, "--cache-disk", limit) as server:
        for seed in range(12):
            ask(server, tokens(seed, 200))
    assert list(tmp_path.glob("*/*.state"))
    assert limit * 0.6 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= limit


@pytest.mark.parametrize("flag", ["--cache-ram", "--cache-disk"])
def test_a_tier_that_holds_no_snapshot_is_refused(model, tmp_path, flag):
    result = run_stoker("serve", model, "--port", 0, "--cache-dir", tmp_path, flag, "128KiB")
    assert result.returncode != 0
    assert re.search(f"{flag} is 131,072 bytes, but .*one page and one snapshot", result.stderr)
