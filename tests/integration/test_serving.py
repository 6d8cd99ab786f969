"""Many users on one server: batching, pauses, cancellations, overload, and text that arrives whole."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.scripted_model import ScriptedModel
from support.server import DEVICE, REAL_MODEL, Server, wait_until

ENDLESS = {"prompt": "go", "max_tokens": 100_000, "ignore_eos": True}
SCRIPTS = {
    "split character": ["cost ", b"\xe2", b"\x82", b"\xac", " only"],
    "stray bytes": ["bad ", b"\xff", b"\xc3", " end"],
    "stop": ["Yes", " ST", "ILL", " so ST", "OP", " never"],
}

exact_on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU promises identical output")


@pytest.fixture(scope="module")
def script(tmp_path_factory: pytest.TempPathFactory) -> ScriptedModel:
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return ScriptedModel(tmp_path_factory.mktemp("models") / "scripted.gguf", SCRIPTS, template)


@pytest.fixture(scope="module")
def scripted(script: ScriptedModel) -> Iterator[Server]:
    with Server(script.path) as server:
        yield server


def streamed_texts(server: Server, **body: object) -> list[str]:
    with server.stream("/v1/completions", **body) as events:
        return [event["choices"][0]["text"] for event in events]


def wait_for_idle(server: Server) -> None:
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(map(server.metric, gauges)))


def test_ten_requests_stream_together(tiny: Server):
    with ExitStack() as stack:
        streams = [stack.enter_context(tiny.stream("/v1/completions", **ENDLESS)) for _ in range(10)]
        for _ in range(3):
            assert all(next(stream)["choices"][0]["finish_reason"] is None for stream in streams)
        assert tiny.metric("vllm:num_requests_running") == 10
    wait_for_idle(tiny)


@exact_on_cpu
def test_greedy_output_is_identical_alone_batched_chunked_cached_and_after_a_pause(real: Server):
    prompt = (
        "Once upon a time, in a small village at the foot of a great mountain, there lived an old baker who"
    )
    request = {"prompt": prompt, "max_tokens": 28, "logprobs": 1}

    def outputs(reply: dict) -> list[tuple]:
        return [(choice["text"], choice["logprobs"]) for choice in reply["choices"]]

    alone = outputs(real.complete(**request, cache_salt="alone"))
    cached = real.complete(**request, cache_salt="alone")
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert outputs(cached) == alone
    assert outputs(real.complete(**request, n=8, cache_salt="batch")) == alone * 8

    # Six pages of 16 tokens hold two prompts but not two replies, and a step holds a third of a prompt.
    pool = 6 * real_page_bytes()
    flags = ("--max-num-batched-tokens", 8, "--max-num-seqs", 2, "--max-model-len", 64)
    with Server(REAL_MODEL, *flags, "--kv-cache-memory-bytes", pool) as tight, ThreadPoolExecutor(2) as users:
        replies = users.map(lambda salt: outputs(tight.complete(**request, cache_salt=salt)), "ab")
        assert list(replies) == [alone, alone]
        assert tight.metric("vllm:num_preemptions_total") > 0


def real_page_bytes() -> int:
    layers, kv_heads, head_dim, page_tokens = 30, 3, 64, 16
    return layers * 2 * kv_heads * head_dim * page_tokens * 2


@exact_on_cpu
def test_two_chats_that_outgrow_the_pool_both_finish_unchanged(tiny: Server, tiny_model: Path):
    request = {"prompt": ["first chat", "second chat"], "max_tokens": 200, "ignore_eos": True}
    with Server(tiny_model, "--kv-cache-memory-bytes", "512KiB") as tight:
        assert tight.complete(**request)["choices"] == tiny.complete(**request)["choices"]
        assert tight.metric("vllm:num_preemptions_total") > 0


def test_a_character_split_over_tokens_arrives_whole(scripted: Server, script: ScriptedModel):
    assert streamed_texts(scripted, prompt="x", **script.cue("split character")) == [
        "cost ",
        "€",
        " only",
        "",
    ]


@pytest.mark.parametrize(
    ("name", "max_tokens", "text"),
    [("split character", 3, "cost \ufffd"), ("stray bytes", 9, "bad \ufffd\ufffd end")],
)
def test_broken_utf8_gives_a_normal_reply(scripted: Server, script: ScriptedModel, name, max_tokens, text):
    request = {"prompt": "x", "max_tokens": max_tokens, "logprobs": 1} | script.cue(name)
    assert scripted.complete(**request)["choices"][0]["text"] == text
    assert "".join(streamed_texts(scripted, **request)) == text


def test_no_part_of_a_stop_string_is_streamed(scripted: Server, script: ScriptedModel):
    request = {"prompt": "x", "stop": ["STOP"]} | script.cue("stop")
    assert streamed_texts(scripted, **request) == ["Yes", " ", "STILL", " so ", ""]
    reply = scripted.complete(**request)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("Yes STILL so ", "stop")
    assert reply["usage"]["completion_tokens"] == 5
    assert scripted.complete(**request, max_tokens=4)["choices"][0]["text"] == "Yes STILL so ST"


def test_a_template_that_writes_bos_gets_no_second_one(scripted: Server):
    assert scripted.chat("hi", return_token_ids=True)["prompt_token_ids"].count(1) == 1


def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(scripted: Server):
    response = scripted.http.post("/v1/completions", json={"prompt": [5] * 40000, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", "prompt")
    assert "40000" in error["message"]
    assert "32768" in error["message"]


def test_the_end_of_the_context_ends_a_reply(tiny_model: Path):
    with Server(tiny_model, "--max-model-len", 32) as server:
        reply = server.complete([5] * 30, max_tokens=32000, ignore_eos=True)
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (32, "length")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt", ["decoding", [300] * 100_000], ids=["decoding", "in prefill"])
def test_a_client_that_leaves_frees_its_slot_and_pages(tiny: Server, stream: bool, prompt: object):
    with tiny.send("/v1/completions", **ENDLESS | {"prompt": prompt, "stream": stream}):
        wait_until(lambda: tiny.metric("vllm:kv_cache_usage_perc") > 0)
    wait_for_idle(tiny)


def test_a_full_queue_refuses_and_a_client_that_leaves_it_makes_room(tiny_model: Path):
    with Server(tiny_model, "--max-num-seqs", 1, "--max-num-queued-reqs", 2) as server:
        with server.stream("/v1/completions", **ENDLESS) as running:
            next(running)
            with server.send("/v1/completions", **ENDLESS):
                wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
                refused = server.http.post("/v1/completions", json={"prompt": "x"})
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
                assert "--max-num-queued-reqs" in refused.json()["error"]["message"]
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 0)
            assert server.post("/tokenize", prompt="x")["count"] > 0
            next(running)
        assert server.complete("x", max_tokens=2)["usage"]["completion_tokens"] == 2


def test_a_place_that_comes_free_goes_to_the_request_that_came_first(tiny_model: Path):
    def status_of(connection: socket.socket) -> int:
        return int(connection.recv(12, socket.MSG_WAITALL).split()[1])

    def the_first_wins() -> bool:
        wait_for_idle(server)
        with server.send("/v1/completions", **ENDLESS, stream=True) as holder:
            assert status_of(holder) == 200
            with server.send("/v1/completions", **ENDLESS, stream=True) as first:
                server.http.get("/health")  # By its answer the server has seen the first.
                holder.close()
                with server.send("/v1/completions", **ENDLESS, stream=True) as second:
                    return (status_of(first), status_of(second)) == (200, 503)

    with Server(tiny_model, "--max-num-queued-reqs", 1) as server:
        wait_until(the_first_wins)  # On a busy machine, the first may be refused before the place is free.


def test_a_client_that_reads_nothing_holds_up_nobody(tiny: Server):
    before = tiny.metric("vllm:generation_tokens_total")
    with tiny.send("/v1/completions", **ENDLESS, n=32, logprobs=20, stream=True) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # At some 700 bytes a token, this is more than the sockets' buffers hold.
        wait_until(lambda: tiny.metric("vllm:generation_tokens_total") - before > 8000, timeout=120)
        assert tiny.complete("x", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
        assert deaf.recv(12) == b"HTTP/1.1 200"
    wait_for_idle(tiny)


def test_hundreds_of_connections_are_served_at_once(scripted: Server, script: ScriptedModel):
    with ExitStack() as stack:
        request = {"prompt": "x", "stream": True} | script.cue("stop")
        connections = [stack.enter_context(scripted.send("/v1/completions", **request)) for _ in range(500)]
        for connection in connections:
            received = b""
            while not received.endswith(b"0\r\n\r\n"):
                received += (piece := connection.recv(65536))
                assert piece
            assert b" never" in received
