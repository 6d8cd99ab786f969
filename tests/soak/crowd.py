"""Clients that use and misuse one server at the same time, and keep a record of how they were treated."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from soak.wire import Connection, Head, connect, post, text_of

PATIENCE = 180  # Seconds, after which a request counts as lost.
CHAT = "/v1/chat/completions"
MALFORMED = [
    (b"\x16\x03\x01\x02\x00\x01\r\n\r\n", 400),
    (b"GET /absent HTTP/1.1\r\n\r\n", 404),
    (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405),
    (b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
    (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
    (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
    (b"GET /health HTTP/1.1\r\nPadding: " + b"x" * 70_000 + b"\r\n\r\n", 431),
    (post(CHAT, b'{"messages": [{"role": "user", "content": "cut'), 400),
    (post(CHAT, b'{"messages": 7}'), 400),
    (post(CHAT, b"[" * 10_000), 400),
    (post("/v1/messages", b'{"max_tokens": "\xff"}'), 400),
    (post("/v1/completions", b'{"prompt": [99999999]}'), 400),
    (post("/v1/completions", json.dumps({"prompt": [1] * 20_000}).encode()), 400),
]


@dataclass(frozen=True)
class Case:
    path: str
    fields: dict
    right_text: str

    def request(self, **more: object) -> bytes:
        return post(self.path, json.dumps(self.fields | more).encode())


class Crowd:
    def __init__(self, port: int, cases: list[Case]):
        self.port, self.cases = port, cases
        self.done: Counter[str] = Counter()
        self.faults: list[str] = []
        self.answer_times: list[float] = []  # When each text was complete.
        self.differing: list[str] = []  # Texts other than the right one.
        self.refusals: list[tuple[Head, float]] = []  # With the seconds that each took.

    async def run(self, clients: int, seconds: float) -> None:
        end = time.monotonic() + seconds
        await asyncio.gather(*(self._client(random.Random(seed), end) for seed in range(clients)))

    def note_answer(self, case: Case, text: str) -> None:
        self.answer_times.append(time.monotonic())
        if text != case.right_text:
            self.differing.append(text)

    async def _client(self, rng: random.Random, end: float) -> None:
        habits = {self.ask: 12, self.read_slowly: 1, self.cancel: 4, self.stay_half_open: 1, self.garble: 2}
        await asyncio.sleep(rng.random())
        while time.monotonic() < end:
            [habit] = rng.choices(list(habits), list(habits.values()))
            try:
                await asyncio.wait_for(habit(rng), PATIENCE)
                self.done[habit.__name__] += 1
            except (AssertionError, OSError, EOFError, ValueError) as fault:
                self.faults.append(f"{habit.__name__}: {fault!r}")
                await asyncio.sleep(1)

    async def _insist(self, connection: Connection, request: bytes) -> Head:
        """Sends the request until the server has room for it."""
        while True:
            start = time.monotonic()
            connection.writer.write(request)
            head = await connection.read_head()
            if head.status not in (429, 503):
                return head
            self.refusals.append((head, time.monotonic() - start))
            await connection.read_body(head)
            await asyncio.sleep(float(head.fields.get("retry-after", 1)))

    async def _expect(self, connection: Connection, case: Case, pause: float = 0, **more: object) -> None:
        head = await self._insist(connection, case.request(**more))
        body = await connection.read_body(head, pause)
        assert head.status == 200, body
        self.note_answer(case, text_of(body))

    async def ask(self, rng: random.Random) -> None:
        async with connect(self.port) as connection:
            for case in rng.sample(self.cases, rng.randint(1, 2)):
                await self._expect(connection, case, stream=rng.random() < 0.5)

    async def read_slowly(self, rng: random.Random) -> None:
        case = rng.choice([case for case in self.cases if case.path == CHAT])
        async with connect(self.port, narrow=True) as connection:
            await self._expect(connection, case, pause=0.05, stream=True, logprobs=True, top_logprobs=20)

    async def cancel(self, rng: random.Random) -> None:
        """Leaves while queued, in prefill, or in the middle of the reply."""
        async with connect(self.port) as connection:
            connection.writer.write(rng.choice(self.cases).request(stream=rng.random() < 0.7, max_tokens=500))
            with suppress(TimeoutError):
                patience = rng.choice([0.001, 0.1, 1, 10])
                await asyncio.wait_for(connection.reader.readexactly(rng.randint(500, 3000)), patience)
            if rng.random() < 0.5:
                connection.reset_on_close()

    async def stay_half_open(self, rng: random.Random) -> None:
        request = rng.choice(self.cases).request()
        async with connect(self.port) as connection:
            match rng.choice(["silent", "cut", "cut and shut", "cut and shut", "endless headers"]):
                case "silent":
                    await asyncio.sleep(rng.uniform(0, 10))
                case "cut":
                    connection.writer.write(request[: rng.randrange(len(request))])
                    await asyncio.sleep(rng.uniform(0, 10))
                case "cut and shut":
                    connection.writer.write(request[: rng.randrange(len(request))])
                    connection.writer.write_eof()
                    assert not (await connection.reader.read()).startswith(b"HTTP/1.1 200")
                case "endless headers":
                    connection.writer.write(request[:40])
                    assert (await connection.read_head()).status == 408

    async def garble(self, rng: random.Random) -> None:
        request, status = rng.choice(MALFORMED)
        async with connect(self.port) as connection:
            head = await self._insist(connection, request)
            assert head.status == status, f"{head.status} for {request[:100]!r}"
            assert json.loads(await connection.read_body(head))["error"]["message"]
