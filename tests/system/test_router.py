"""Two replicas behind vllm-router, as docs/scaling.md sets them up."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support.server import REAL_MODEL, Server, free_port, is_healthy, read_events, wait_until

OPENINGS = ["Bees dance to show the way to flowers. " * 8, "Glaciers carve valleys as they creep. " * 8]


@pytest.fixture
def replicas() -> Iterator[list[Server]]:
    with ExitStack() as stack:
        yield [stack.enter_context(Server(REAL_MODEL, "--threads", 1)) for _ in range(2)]


@pytest.fixture
def router(replicas: list[Server]) -> Iterator[httpx.Client]:
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "cache_aware"]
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


def take_turn(router: httpx.Client, messages: list[dict], text: str, path="/v1/chat/completions") -> dict:
    """Adds a question and its answer to `messages`, and returns the reply's usage."""
    messages.append({"role": "user", "content": text})
    response = router.post(path, json={"model": REAL_MODEL, "messages": messages, "max_tokens": 4})
    assert response.status_code == 200, response.text
    reply = response.json()
    answer = reply["choices"][0]["message"] if "choices" in reply else reply
    messages.append({"role": "assistant", "content": answer["content"]})
    return reply["usage"]


def answered(replicas: list[Server]) -> list[float]:
    return [replica.metric("vllm:request_success_total") for replica in replicas]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_each_conversation_stays_with_its_replica_and_hits_the_cache(router, replicas: list[Server], path):
    chats = [[], []]
    # A request that stays open makes the router give the second conversation to the other replica.
    opening = [{"role": "user", "content": OPENINGS[0]}]
    endless = {"messages": opening, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with router.stream("POST", path, json=endless) as response:
        events = read_events(response)
        assert next(events)
        homes = [[replica.metric("vllm:num_requests_running") for replica in replicas].index(1)]
        homes.append(1 - homes[0])
        usages = [take_turn(router, chat, text, path) for chat, text in zip(chats, OPENINGS, strict=True)]
    wait_until(lambda: sum(answered(replicas)) == 3)

    for index in (1, 0, 0, 1, 0, 1):
        expected = answered(replicas)
        expected[homes[index]] += 1
        history, _ = prompt_and_cached(usages[index])
        usages[index] = take_turn(router, chats[index], "Go on.", path)
        assert answered(replicas) == expected
        assert prompt_and_cached(usages[index])[1] > history - 16


def prompt_and_cached(usage: dict) -> tuple[int, int]:
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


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
    assert prompt_and_cached(usage)[1] > 64
