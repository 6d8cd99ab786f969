"""Two replicas behind vllm-router, as docs/scaling.md sets them up."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from servers import free_port
from support.agents import ask
from support.server import REAL_MODEL, Server, is_healthy, read_events, wait_until

OPENINGS = ["Bees dance to show the way to flowers. " * 8, "Glaciers carve valleys as they creep. " * 8]


@pytest.fixture
def replicas() -> Iterator[list[Server]]:
    with ExitStack() as stack:
        yield [stack.enter_context(Server(REAL_MODEL, "--threads", 1)) for _ in range(2)]


@pytest.fixture
def policy() -> str:
    return "cache_aware"


@pytest.fixture
def router(replicas: list[Server], policy: str) -> Iterator[httpx.Client]:
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", policy]
    command += ["--host", "127.0.0.1", "--port", port, "--cb-failure-threshold", 2]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    url = f"http://127.0.0.1:{port}"
    with (
        subprocess.Popen(list(map(str, command)), env={}) as process,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        try:
            wait_until(lambda: is_healthy(url), timeout=120)
            yield client
        finally:
            process.kill()


def take_turn(router: httpx.Client, messages: list[dict], text: str) -> dict:
    """Adds a question and its answer to `messages`, and returns the reply's usage."""
    messages.append({"role": "user", "content": text})
    response = router.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4})
    reply = response.raise_for_status().json()
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return reply["usage"]


def answered(replicas: list[Server]) -> list[float]:
    return [replica.metric("vllm:request_success_total") for replica in replicas]


def test_each_conversation_stays_with_its_replica_and_hits_the_cache(router, replicas: list[Server]):
    chats = [[], []]
    # A request that stays open makes the router give the second conversation to the other replica.
    endless = {"messages": ask(OPENINGS[0]), "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with router.stream("POST", "/v1/chat/completions", json=endless) as response:
        events = read_events(response)
        assert any(event["choices"][0]["delta"].get("content") for event in events)
        first = [replica.metric("vllm:num_requests_running") for replica in replicas].index(1)
        usages = [take_turn(router, chat, text) for chat, text in zip(chats, OPENINGS, strict=True)]
    wait_until(lambda: sum(answered(replicas)) == 3)

    homes = [first, 1 - first]
    for index in (1, 0, 0, 1, 0, 1):
        expected = answered(replicas)
        expected[homes[index]] += 1
        history = usages[index]["prompt_tokens"]
        usages[index] = take_turn(router, chats[index], "Go on.")
        assert answered(replicas) == expected
        assert usages[index]["prompt_tokens_details"]["cached_tokens"] > history - 16


def test_new_requests_succeed_after_a_replica_is_killed(router: httpx.Client, replicas: list[Server]):
    chat = []
    take_turn(router, chat, OPENINGS[0])
    home = replicas.pop(answered(replicas).index(1))
    home.process.kill()
    home.process.wait()

    for number in range(4):
        usage = take_turn(router, chat, "Go on.")
        take_turn(router, [], f"{number}: a new conversation")
    assert answered(replicas) == [8]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 64


@pytest.mark.parametrize("policy", ["consistent_hash"])
def test_a_session_header_keeps_anthropics_requests_with_their_cache(router, replicas: list[Server]):
    for session in map(str, range(16)):
        body = {"system": session, "messages": ask("Hello there, who are you?"), "max_tokens": 1}
        replies = [router.post("/v1/messages", json=body, headers={"X-Session-Id": session}) for _ in "ab"]
        assert [reply.json()["usage"]["cache_read_input_tokens"] for reply in replies] == [0, 16]
    assert all(answered(replicas))
