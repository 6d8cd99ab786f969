"""Measures `stoker bench` itself against a server that sends each token at a known time.

Usage: python3 bench/client_bench.py [build/stoker]. Needs two idle cores: one for each side.
"""

import heapq
import itertools
import json
import multiprocessing
import os
import resource
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
MODELS = b'{"data": [{"id": "metronome", "max_model_len": 8192}]}'


def chunk(text: str, finish_reason: str | None = None, **more: Any) -> bytes:
    """As long as a real server's, so that parsing costs as much."""
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
    body = {
        "id": "cmpl-" + "0" * 32,
        "object": "text_completion",
        "created": 1700000000,
        "model": "metronome",
    }
    data = f"data: {json.dumps(body | {'choices': [choice]} | more)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


class Metronome:
    """Sends a first token after `first` seconds and another every `gap`, one write each."""

    def __init__(self, listener: socket.socket, first: float, gap: float) -> None:
        self.listener, self.first, self.gap = listener, first, gap
        self.poll = select.epoll()
        self.clients: dict[int, tuple[socket.socket, bytearray]] = {}
        self.due: list[tuple[float, int, int, int]] = []  # Time, descriptor, tokens left, tokens in all.

    def serve(self) -> None:
        token = chunk(" word")
        self.poll.register(self.listener, select.EPOLLIN)
        while True:  # Spins, since a sleep would overshoot by as much as is being measured.
            for descriptor, _ in self.poll.poll(0):
                self.receive(descriptor)
            now = time.monotonic()
            while self.due and self.due[0][0] <= now:
                when, descriptor, left, count = heapq.heappop(self.due)
                if left > 1:
                    os.write(descriptor, token)
                    heapq.heappush(self.due, (when + self.gap, descriptor, left - 1, count))
                else:
                    os.write(
                        descriptor, chunk(".", "length", usage={"completion_tokens": count}) + b"0\r\n\r\n"
                    )

    def receive(self, descriptor: int) -> None:
        if descriptor == self.listener.fileno():
            client = self.listener.accept()[0]
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.clients[client.fileno()] = client, bytearray()
            self.poll.register(client, select.EPOLLIN)
            return
        client, request = self.clients[descriptor]
        if not (data := client.recv(1 << 16)):
            self.clients.pop(descriptor)[0].close()
            return
        request += data
        if not request.endswith(b"}" if request.startswith(b"POST") else b"\r\n\r\n"):
            return
        if request.startswith(b"POST /v1/completions"):
            count = json.loads(request.partition(b"\r\n\r\n")[2])["max_tokens"]
            heapq.heappush(self.due, (time.monotonic() + self.first, descriptor, count, count))
            client.sendall(STREAM_HEAD)
        else:  # Other routes get this too, and so count as absent.
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(MODELS), MODELS))
        request.clear()


def measure(stoker: str, first: float, gap: float, users: int, tokens: int) -> tuple[dict[str, Any], float]:
    """The level's figures, and the client's CPU seconds."""
    server_core, client_core = itertools.islice(sorted(os.sched_getaffinity(0)), 2)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=4096) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        server = multiprocessing.get_context("fork").Process(
            target=lambda: Metronome(listener, first, gap).serve()
        )
        server.start()
        try:
            os.sched_setaffinity(server.pid or 0, {server_core})
            report = Path(folder, "report.json")
            flags = f"--concurrency {users} --input-len 16 --output-len {tokens} --json {report}"
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            command = ["taskset", "-c", str(client_core), stoker, "bench", "--url", url, *flags.split()]
            subprocess.run(command, check=True, capture_output=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        finally:
            server.kill()
            server.join()
        cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return json.loads(report.read_text())["runs"][0], cpu_seconds


def main() -> int:
    stoker = sys.argv[1] if len(sys.argv) > 1 else "build/stoker"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    missed = False
    print("streams  TTFT ms (true)  TPOT ms (true)  ITL ms  events/s  client's CPU per event")
    for users, first, gap, tokens in ((1, 0.05, 0.005, 64), (32, 0.1, 0.01, 64), (1000, 1.0, 0.019, 200)):
        run, cpu_seconds = measure(stoker, first, gap, users, tokens)
        ttft, tpot, itl = (run[f"median_{name}_ms"] for name in ("ttft", "tpot", "itl"))
        print(
            f"{users:7}  {ttft:7.2f} ({first * 1e3:4.0f})  {tpot:7.3f} ({gap * 1e3:4.0f})  {itl:6.3f}"
            f"  {users * 1000 / tpot:8,.0f}  {cpu_seconds / run['total_output_tokens'] * 1e6:.1f} µs"
        )
        errors = (ttft / first, tpot / gap, itl / gap)
        missed |= run["failed"] > 0 or any(abs(ratio / 1000 - 1) > 0.03 for ratio in errors)
    print("A median is off by more than 3 %." if missed else "All medians are within 3 %.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
