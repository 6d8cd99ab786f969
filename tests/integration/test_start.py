"""The exact start, the progressive start with its faults, and `stoker stages`."""

import json
import math
import os
import pty
import random
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
from support.server import DEVICE, STOKER, Server, run_stoker, wait_until

TEXT = "The kettle is on, and the ferry leaves at nine.\nNobody has seen the café's cat.\n" * 3
GOOD_FILE = {"version": 1, "layers": 4, "first_late_layer": 1, "late_layers": 2}


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """The flags that name a stage file for the tiny model."""
    path = tmp_path_factory.mktemp("stages") / "stages.json"
    path.write_text(json.dumps(GOOD_FILE))
    return ("--stage-file", path)


def prompt(user, length):
    return random.Random(user).choices(range(300, 4000), k=length)


def scores_of(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def same(scores):
    return scores if DEVICE == "cpu" else pytest.approx(scores, abs=0.05)


def ask(server, user, length, **fields):
    """The forced token keeps a near tie from parting two servers."""
    return server.complete(prompt(user, length), max_tokens=3, logprobs=0, logit_bias={400: 100}, **fields)


def test_reading_keeps_to_the_bandwidth_while_early_requests_wait(tiny_model):
    size = sum(tensor.n_bytes for tensor in gguf.GGUFReader(tiny_model).tensors)
    start = time.monotonic()
    with Server(tiny_model, "--load-bandwidth", f"{size}/s", wait=False) as server:
        assert server.http.get("/health").status_code == 503
        assert "load_stage" not in ask(server, 0, 5, full_model=True)
        assert time.monotonic() - start >= 1
        assert re.search(r"The start took \S+ s: headers .* weights .* waiting for storage", server.log)
        assert server.metric("stoker:load_stage") == 3
        assert server.http.post("/stages/next").status_code == 409


def test_a_terminal_shows_progress(tiny_model):
    screen, terminal = pty.openpty()
    command = [STOKER, "chat", tiny_model, "--load-bandwidth", "8MB", "-p", "Hi", "--max-tokens", "1"]
    command += ["--device", "cpu"]  # So small a file is read while a GPU is still being opened.
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert re.search(r"\r\x1b\[K *\d+%, .* at .*/s", shown)


@pytest.mark.parametrize("flag", ["--progressive", "--progressive-manual"])
def test_without_a_stage_file_no_layer_is_skipped(tiny_model, tiny, flag):
    with Server(tiny_model, flag) as server:
        assert re.search("no stage file .*`stoker stages`", server.log)
        reply = ask(server, 0, 50)
        assert "load_stage" not in reply
        assert scores_of(reply) == same(scores_of(ask(tiny, 0, 50)))
        assert server.http.post("/stages/next").status_code == 409


def test_conversations_cross_both_stage_changes_and_end_as_on_a_whole_model(tiny_model, tiny, staged):
    with Server(tiny_model, *staged, "--progressive-manual") as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server, 9, 20, full_model=True)
        endless = {"max_tokens": 100000, "ignore_eos": True, "logprobs": 0}
        with server.stream("/v1/completions", prompt=prompt(8, 20), **endless) as events:
            assert next(events)["load_stage"] == 1
            for stage in (1, 2):
                assert server.http.get("/health").json() == {"status": "ok", "load_stage": stage}
                assert server.metric("stoker:load_stage") == stage
                assert server.metric("stoker:load_residual_bytes") > 0
                for user in range(3):
                    reply = ask(server, user, 100 * stage)
                    assert reply["load_stage"] == stage
                    assert scores_of(reply) != scores_of(ask(tiny, user, 100 * stage))
                assert not waiting.done()
                assert server.http.post("/stages/next").json()["stage"] == stage + 1
            tokens = server.metric("vllm:generation_tokens_total")
            assert all(next(events)["load_stage"] == 1 for _ in range(int(tokens) + 10))

        assert scores_of(waiting.result()) == same(scores_of(ask(tiny, 9, 20)))
        for user in range(3):
            reply = ask(server, user, 300)
            assert "load_stage" not in reply
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
            assert scores_of(reply) == same(scores_of(ask(tiny, user, 300)))
        wait_until(lambda: server.metric("stoker:load_residual_bytes") == 0)
        assert server.http.get("/health").json() == {"status": "ok"}
        assert "whole already" in server.http.post("/stages/next").text


def test_every_format_names_the_stage_and_a_switch_needs_the_key_and_may_clear_the_cache(tiny_model, staged):
    with Server(tiny_model, *staged, "--progressive-manual", "--api-key", "key") as server:
        assert server.http.post("/stages/next").status_code == 401
        server.http.headers["Authorization"] = "Bearer key"
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert server.post(path, **chat)["load_stage"] == 1
            with server.stream(path, **chat) as events:
                assert any(event.get("load_stage") == 1 for event in events)
            assert server.http.post(path, json=chat | {"full_model": "yes"}).status_code == 400

        ask(server, 0, 100)
        assert server.http.post("/stages/next", json={"keep_cache": "no"}).status_code == 400
        assert server.post("/stages/next", keep_cache=False)["stage"] == 2
        assert ask(server, 0, 100)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_nothing_inexact_reaches_the_disk(tiny_model, tiny, staged, tmp_path):
    flags = ("--cache-dir", tmp_path, "--cache-ram", 0, *staged, "--progressive-manual")
    with Server(tiny_model, *flags) as server:
        ask(server, 0, 100)
    assert not list(tmp_path.rglob("*.kv"))
    with Server(tiny_model, *flags) as server:
        ask(server, 0, 100)
        for _ in range(2):
            server.post("/stages/next")
        server.wait_for_tier("disk")
    with Server(tiny_model, *flags[:4]) as server:
        server.wait_for_tier("disk")
        reply = ask(server, 0, 100)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    assert scores_of(reply) == same(scores_of(ask(tiny, 0, 100)))


def offset_in_layer(model, layer):
    """Slow, so it must be called before a server starts to read."""
    tensors = gguf.GGUFReader(model).tensors
    return min(tensor.data_offset for tensor in tensors if tensor.name.startswith(f"blk.{layer}.ffn_down"))


def test_a_later_stage_is_never_read_from_a_file_that_has_changed(tiny_model, staged, tmp_path):
    model = shutil.copy(tiny_model, tmp_path)
    cut = offset_in_layer(model, 2)
    with Server(model, *staged, "--progressive", "--load-bandwidth", "700KB") as server:
        os.truncate(model, cut)
        with open(model, "ab") as file:
            file.write(bytes(Path(tiny_model).stat().st_size - cut))
        refused = server.http.post("/v1/completions", json={"prompt": [5], "full_model": True})
        assert refused.status_code == 500
        assert "tiny.gguf was" in refused.text
        health = server.http.get("/health").json()
        assert health["status"] == "degraded"
        assert "tiny.gguf was" in health["load_error"]
        assert ask(server, 0, 50)["load_stage"] == health["load_stage"] < 3


def test_a_read_error_in_an_exact_start_is_a_message(tiny_model, tmp_path):
    model = shutil.copy(tiny_model, tmp_path)
    cut = offset_in_layer(model, 3)
    with Server(model, "--load-bandwidth", "1.5MB", wait=False) as server:
        wait_until(lambda: "Loading" in server.log)
        os.truncate(model, cut)
        assert server.process.wait(30) == 1
        is_noticed_before_the_read = DEVICE != "cpu" and "tiny.gguf was cut short" in server.log
        assert "cannot read tiny.gguf at byte" in server.log or is_noticed_before_the_read


def run_stages(model, text, *args):
    Path(f"{model}.txt").write_bytes(text)
    return run_stoker("stages", model, "--device", DEVICE, "--text", f"{model}.txt", *args)


def test_stages_prints_what_a_server_scores_and_its_file_is_obeyed(tiny_model, tmp_path):
    model = shutil.copy(tiny_model, tmp_path)
    printed = run_stages(model, TEXT.encode()).stdout
    assert run_stages(model, TEXT.replace("\n", "\r\n").encode("utf-8-sig")).stdout == printed
    rows = re.findall(r"(?m)^\d +(\d to \d|nothing) +(\S+)$", printed)
    assert [lacking for lacking, _ in rows] == ["1 to 2", "2 to 2", "nothing"]

    with Server(model, "--progressive-manual") as server:
        assert f"layers 1 to 2, as {model}.stages.json says" in server.log
        for _, perplexity in rows:
            scores = scores_of(server.complete(TEXT, echo=True, max_tokens=0, logprobs=0))[1:]
            assert math.exp(-sum(scores) / len(scores)) == pytest.approx(float(perplexity), rel=1e-3)
            server.http.post("/stages/next")


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        (b"", [], "too little text"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (TEXT.encode("latin-1"), [], "not UTF-8"),
        (b"Some text.", ["--late-layers", 3], "from 2 to 2"),
        (b"Some text.", ["--stage-file", "/proc/stages.json"], "cannot be written"),
    ],
)
def test_stages_names_bad_input(tiny_model, tmp_path, text, args, message):
    result = run_stages(shutil.copy(tiny_model, tmp_path), text, *args)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        ([], [], "not a JSON object"),
        (GOOD_FILE | {"version": 2}, [], "has version 2"),
        (GOOD_FILE | {"layers": 32}, [], "a model of 32 layers"),
        (GOOD_FILE | {"first_late_layer": 2}, [], "of the layers 1 to 2"),
        (GOOD_FILE | {"late_layers": -1}, [], "late_layers"),
        (GOOD_FILE, ["--load-bandwidth", "500"], "too slow"),
        (GOOD_FILE, ["--max-num-batched-tokens", 8], "16 or more"),
    ],
)
def test_a_progressive_start_names_bad_settings(tiny_model, tmp_path, content, args, message):
    path = tmp_path / "stages.json"
    path.write_text(json.dumps(content))
    result = run_stoker("serve", tiny_model, "--port", 0, "--progressive", "--stage-file", path, *args)
    assert result.returncode in (1, 2)
    assert message in result.stderr


def test_chat_says_when_a_partial_model_has_answered(tiny_model, staged):
    flags = (
        "--device",
        DEVICE,
        "--max-tokens",
        2,
        "--chat-template",
        "{{ messages[0].content }}",
        "-p",
        "Hi",
    )
    early = run_stoker("chat", tiny_model, *flags, *staged, "--progressive", "--load-bandwidth", "1MB")
    assert "still loading" in early.stderr
    assert "still loading" not in run_stoker("chat", tiny_model, *flags).stderr
