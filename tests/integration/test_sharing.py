"""Users of one server: none can crowd out, stop or watch another."""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support.server import Server, run_stoker, wait_until

ENDLESS = {"prompt": "go", "max_tokens": 100_000, "ignore_eos": True}
KEYS = ("--api-key", "first-secret", "--api-key", "second-secret")


@pytest.fixture(scope="module")
def small(tiny_model: Path) -> Iterator[Server]:
    flags = ("--max-num-seqs", 4, "--max-model-len", 4096, "--max-request-memory", "64MiB")
    with Server(tiny_model, *flags) as server:
        yield server


def is_served(server: Server) -> bool:
    return server.complete("x", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3


def announce_upload(server: Server, size: int) -> tuple[socket.socket, int]:
    connection = server.connect()
    head = f"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {size}\r\n\r\n"
    connection.sendall(head.encode())
    return connection, int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def test_a_small_request_gets_a_slot_beside_thousands_of_choices(tiny_model: Path):
    with Server(tiny_model, "--max-num-seqs", 8) as server, ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(server.send("/v1/completions", **ENDLESS | {"prompt": ["a"] * 8, "n": 128}))
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 5 * 1024 - 8)
        assert is_served(server)
        assert server.metric("vllm:request_success_total") == 1


def test_uploads_that_fill_the_memory_leave_room_for_small_requests(small: Server):
    with ExitStack() as stack:
        uploads = [announce_upload(small, 13 << 20) for _ in range(6)]
        for connection, _ in uploads:
            stack.enter_context(connection)
        assert [status for _, status in uploads] == [100] * 4 + [503] * 2
        refused = small.http.post("/v1/completions", json={"prompt": [5] * 4000, "n": 128, "max_tokens": 1})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert is_served(small)

    def has_room() -> bool:
        connection, status = announce_upload(small, 30 << 20)
        connection.close()
        return status == 100

    wait_until(has_room)


def test_a_reply_that_outgrows_the_memory_is_refused_and_can_be_streamed(tiny_model: Path):
    request = {"prompt": "go", "n": 8, "max_tokens": 40, "logprobs": 20, "ignore_eos": True}
    with Server(tiny_model, "--max-request-memory", "1MiB") as server:
        response = server.http.post("/v1/completions", json=request)
        assert response.status_code == 400
        assert "--max-request-memory" in response.json()["error"]["message"]
        with server.stream("/v1/completions", **request) as events:
            assert sum(event["choices"][0]["finish_reason"] == "length" for event in events) == 8


def test_following_a_schema_counts_towards_the_memory(tiny_model: Path):
    numbers = [{"type": "integer", "minimum": 1000 * i + 17, "maximum": 1000 * i + 500} for i in range(20)]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"anyOf": numbers}}}
    request = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 1, "n": 128}
    with Server(tiny_model, "--max-request-memory", "1MiB") as server:
        refused = server.http.post("/v1/chat/completions", json=request | {"response_format": schema})
        assert (refused.status_code, "schema" in refused.text) == (503, True)
        assert server.http.post("/v1/chat/completions", json=request).status_code == 200


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/messages"])
def test_a_prompt_far_past_the_context_is_refused_by_its_start(small: Server, path: str):
    def refusal(text: str) -> str:
        body = {"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        response = small.http.post(path, json=body)
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "as estimated from its start" in refusal("0 1, " * 200_000)
    assert " tokens > 4095 maximum." in refusal("0 1, " * 1500)


def test_a_body_that_would_take_too_much_to_read_is_refused_unread(small: Server):
    response = small.http.post("/tokenize", content=b"[" * 100 + b"{}," * 500_000)
    assert response.status_code == 400
    assert "could take more than 1.0 GiB" in response.json()["error"]["message"]


def test_clients_of_llama_server_find_its_routes(small: Server):
    props = small.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 4)
    assert small.http.get("/v1/health").json() == small.http.get("/health").json()
    assert small.http.get("/models").json() == small.http.get("/v1/models").json()
    assert small.post("/completions", prompt="x", max_tokens=1)["object"] == "text_completion"
    messages = [{"role": "user", "content": "x"}]
    assert small.post("/chat/completions", messages=messages, max_tokens=1)["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("variable", "config"), [("", ""), (" \n", ""), ("real", "api-key = []"), ("real", 'api-key = ["a", ""]')]
)
def test_an_empty_key_is_an_error(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, variable: str, config: str
):
    monkeypatch.setenv("STOKER_API_KEY", variable)
    (tmp_path / "serve.toml").write_text(config)
    result = run_stoker("serve", tmp_path / "model.gguf", "--port", 0, "--config", tmp_path / "serve.toml")
    assert (result.returncode, "The key is empty" in result.stderr) == (2, True)


def post_as(server: Server, key: str, path: str, **body: object) -> httpx.Response:
    return server.http.post(path, json=body, headers={"x-api-key": f"{key}-secret"})


def cached_for(server: Server, key: str) -> int:
    reply = post_as(
        server, key, "/v1/completions", prompt=list(range(300, 365)), max_tokens=1, cache_salt="team"
    )
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def serve_from_disk(model: Path, folder: Path, *flags: object) -> Server:
    server = Server(model, *flags, "--cache-dir", folder, "--public-metrics")
    server.wait_for_tier("disk")
    return server


def test_each_key_has_its_own_cache_and_resets_only_that_also_after_a_restart(
    tiny_model: Path, tmp_path: Path
):
    with serve_from_disk(tiny_model, tmp_path, *KEYS) as server:
        assert [cached_for(server, key) for key in ("first", "first", "second", "second")] == [0, 64, 0, 64]
        assert post_as(server, "first", "/reset_prefix_cache").status_code == 200
        assert [cached_for(server, key) for key in ("first", "second")] == [0, 64]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        "secret" in str(path.relative_to(tmp_path)) or b"-secret" in path.read_bytes() for path in files
    )

    with serve_from_disk(tiny_model, tmp_path, *KEYS, "--api-key", "third-secret") as server:
        assert post_as(server, "second", "/reset_prefix_cache").status_code == 200
        assert sum(path.exists() for path in files) < len(files)
        assert [cached_for(server, key) for key in ("first", "second", "third")] == [64, 0, 0]


def test_the_cache_of_a_server_without_keys_serves_one_key(tiny_model: Path, tmp_path: Path):
    for flags, cached in (((), 0), (KEYS[:2] * 2, 64)):
        with serve_from_disk(tiny_model, tmp_path, *flags) as server:
            assert cached_for(server, "first") == cached


def test_one_key_takes_neither_all_slots_nor_the_whole_queue(tiny_model: Path):
    def send_endless() -> socket.socket:
        content = json.dumps(ENDLESS | {"stream": True})
        head = f"POST /v1/completions HTTP/1.1\r\nx-api-key: first-secret\r\nContent-Length: {len(content)}"
        connection = server.connect()
        connection.sendall(f"{head}\r\n\r\n{content}".encode())
        return connection

    with (
        Server(tiny_model, *KEYS, "--max-num-seqs", 2, "--max-num-queued-reqs", 8) as server,
        ExitStack() as stack,
    ):
        statuses = [stack.enter_context(send_endless()).recv(12, socket.MSG_WAITALL)[-3:] for _ in range(8)]
        assert statuses == [b"200"] * 7 + [b"503"]
        assert post_as(server, "second", "/v1/completions", prompt="x", max_tokens=3).status_code == 200
