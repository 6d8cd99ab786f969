"""200 clients on a server that is too small for them, for SOAK_SECONDS. Each test judges the same run."""

import asyncio
import itertools
import json
import os
import random
import re
import string
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import pytest
from soak.crowd import CHAT, Case, Crowd
from soak.wire import connect, text_of
from support.random_models import MODELS, write_gguf
from support.server import DEVICE, SANITIZED, Server, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
MODEL = MODELS[os.environ.get("SOAK_MODEL", "llama2")]
CLIENTS, SEQUENCES, OPEN_REQUESTS = 200, 16, 96
CONTEXT = 2048  # The pool holds one request of this length, and no more.
QUICK = 2  # Seconds. It includes the wait for the one thread that runs all clients.
MIB = 1 << 20
measures = pytest.mark.skipif(SANITIZED, reason="a sanitizer adds time, and keeps freed memory")


def random_request(rng: random.Random, openings: list[str]) -> tuple[str, dict]:
    """Many prompts start alike, so that they share pages."""
    own_length, reply_length = rng.choice([8, 8, 40, 200, 700]), rng.choice([8, 8, 30, 100, 250])
    prompt = rng.choice(openings) + "".join(rng.choices(string.ascii_lowercase + " ", k=own_length))
    fields = {
        "max_tokens": reply_length,
        "ignore_eos": True,
        "temperature": 1,
        "seed": rng.randrange(1 << 30),
    }
    path = rng.choice(["/v1/completions", CHAT, "/v1/messages"])
    if path == "/v1/completions":
        return path, fields | {"prompt": prompt}
    return path, fields | {"messages": [{"role": "user", "content": prompt}]}


def case_of(server: Server, path: str, fields: dict) -> Case:
    return Case(path, fields, text_of(json.dumps(server.post(path, **fields)).encode()))


def resident_bytes(server: Server) -> int:
    return (
        int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) * 1024
    )


def open_sockets(server: Server) -> int:
    links = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return sum(link.is_socket() for link in links)


def is_idle(server: Server) -> bool:
    return server.metric("vllm:num_requests_running") == server.metric("vllm:num_requests_waiting") == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(MODEL, tmp_path_factory.mktemp("soak") / "model.gguf")


@pytest.fixture(scope="module")
def cases(model):
    """The right texts come from another server, which has room and gets one request at a time."""
    rng = random.Random(0)
    openings = ["".join(rng.choices(string.ascii_lowercase, k=length)) for length in (0, 0, 30, 100, 400)]
    with Server(model, "--threads", 1) as server:
        found = [case_of(server, *random_request(rng, openings)) for _ in range(400)]
    assert len({case.right_text for case in found}) == len(found)
    return found


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    config = MODEL.config
    attention_layers = config["num_hidden_layers"] // config.get("full_attention_interval", 1)
    pool = CONTEXT * attention_layers * config["num_key_value_heads"] * MODEL.head_dim * 4
    flags = {
        "--threads": 1,
        "--max-model-len": CONTEXT,
        "--max-num-seqs": SEQUENCES,
        "--max-num-queued-reqs": OPEN_REQUESTS,
        "--kv-cache-memory-bytes": pool,
        "--cache-ram": 2 * pool,
        "--cache-dir": tmp_path_factory.mktemp("cache"),
        "--cache-disk": 8 * pool,
    }
    if "full_attention_interval" in config:  # Snapshots are large, and share RAM and disk with the pages.
        flags |= {"--state-snapshots": 8, "--cache-ram": "24MiB", "--cache-disk": "96MiB"}
    with Server(model, *itertools.chain(*flags.items())) as running:
        yield running
        running.process.terminate()
        assert running.process.wait(60) == 0, running.log


@dataclass
class Run:
    crowd: Crowd
    memory: list[int]  # Once a second.
    sockets_before: int


@pytest.fixture(scope="module")
def run(server, cases):
    assert is_idle(server)
    result = Run(Crowd(server.port, cases), [], open_sockets(server))

    async def watch_memory():
        for _ in range(int(SECONDS)):
            result.memory.append(resident_bytes(server))
            await asyncio.sleep(1)

    async def both():
        await asyncio.gather(result.crowd.run(CLIENTS, SECONDS), watch_memory())

    asyncio.run(both())
    assert server.process.poll() is None, server.log
    return result


def check_texts(crowd: Crowd) -> None:
    """A GPU rounds differently from batch to batch, which changes a token now and then."""
    print(f"{len(crowd.answer_times):,} texts, of which {len(crowd.differing):,} differ")
    assert len(crowd.differing) <= (0 if DEVICE == "cpu" else len(crowd.answer_times) / 2)
    assert not set(crowd.differing) & {case.right_text for case in crowd.cases}


def test_no_request_is_lost_or_gets_a_wrong_text(run):
    print(f"turns of each habit: {dict(run.crowd.done)}")
    assert not run.crowd.faults, f"{len(run.crowd.faults)} faults, first {run.crowd.faults[:5]}"
    assert len(run.crowd.done) == 5
    check_texts(run.crowd)


def test_the_pool_was_too_small_and_every_tier_took_part(server, run):
    pauses = server.metric("vllm:num_preemptions_total")
    hits = re.findall(r"^stoker:cache_hit_tokens_total.* (\S+)$", server.http.get("/metrics").text, re.M)
    print(f"{pauses:,.0f} pauses; tokens found in each tier: {hits}")
    assert pauses > 0
    assert hits and all(float(tokens) > 0 for tokens in hits)


def test_overload_is_refused_with_a_time_to_try_again(run):
    assert run.crowd.refusals
    assert all(int(head.fields["retry-after"]) > 0 for head, _ in run.crowd.refusals)


@measures
def test_refusals_are_quick_and_answers_never_stop(run):
    waits = [seconds for _, seconds in run.crowd.refusals]
    busy = [moment for moment in run.crowd.answer_times if moment < run.crowd.answer_times[0] + SECONDS - 1]
    silence = max(later - earlier for earlier, later in itertools.pairwise(busy))
    print(f"{len(waits):,} refusals: median {median(waits):.4f} s, worst {max(waits):.3f} s")
    print(f"at most {silence:.2f} s between two answers")
    assert max(waits) < QUICK
    assert silence < 5 * QUICK


@measures
def test_memory_stays_flat(run):
    quarter = len(run.memory) // 4
    early, late = median(run.memory[quarter : 2 * quarter]), median(run.memory[-quarter:])
    print(f"resident: {early / MIB:.1f} MiB in the second quarter, {late / MIB:.1f} MiB in the last")
    assert late - early < 4 * MIB


def test_all_pages_and_sockets_are_free_at_the_end(server, run):
    wait_until(lambda: is_idle(server))
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    wait_until(lambda: open_sockets(server) <= run.sockets_before)
    # The accounts could be wrong too, so one request takes every page.
    assert f'kv_cache_size_tokens="{CONTEXT}"' in server.http.get("/metrics").text
    assert server.complete([7] * (CONTEXT - 1), max_tokens=1)["usage"]["total_tokens"] == CONTEXT


def bytes_in_the_kernel(port: int) -> list[int]:
    """What each connection of the server has written and its client has not yet taken."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return [int(row[4].split(":")[0], 16) for row in rows if row[1].endswith(f":{port:04X}")]


def test_readers_that_have_stopped_hold_up_nobody(server, cases, run):
    """There are more of them than the engine has places, and their replies overflow the sockets."""
    longest = [case for case in cases if case.path == CHAT and case.fields["max_tokens"] == 250]
    stalled = list(itertools.islice(itertools.cycle(longest), 2 * SEQUENCES))
    crowd = Crowd(server.port, cases)

    async def stall_and_go_on():
        async with AsyncExitStack() as stack:
            waiting = []
            for case in stalled:
                connection = await stack.enter_async_context(connect(server.port, narrow=True))
                connection.writer.write(case.request(stream=True, logprobs=True, top_logprobs=20))
                waiting.append((case, connection, await connection.read_head()))
            # These calls block the clients' thread, so nothing is read meanwhile.
            for case in cases[:20]:
                crowd.note_answer(case, case_of(server, case.path, case.fields).right_text)
            wait_until(lambda: is_idle(server), timeout=100)
            held = max(bytes_in_the_kernel(server.port))
            for case, connection, head in waiting:
                body = await connection.read_body(head)
                assert len(body) > 2 * held
                crowd.note_answer(case, text_of(body))

    asyncio.run(stall_and_go_on())
    check_texts(crowd)
