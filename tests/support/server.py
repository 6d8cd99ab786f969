"""Runs the built program as a user would. Needs only httpx."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
STOKER = Path(os.environ.get("STOKER_BINARY", ROOT / "build" / "stoker"))
SANITIZED = STOKER.parent.name in ("asan", "tsan")
DEVICE = os.environ.get("STOKER_TEST_DEVICE", "cpu")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_stoker(*args: object, stdin: str = "", timeout: float = 120) -> subprocess.CompletedProcess[str]:
    command = [STOKER, *map(str, args)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)


def wait_until(condition: Callable[[], object], timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.01)


def is_healthy(url: object) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


def read_events(response: httpx.Response) -> Iterator[dict]:
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.read()
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


class Server:
    """`stoker serve MODEL ARGS...` on a free loopback port. Use it in a `with` block.

    A flag in `args` wins over the port and the device that are set here.
    """

    def __init__(
        self,
        model: object,
        *args: object,
        env: dict[str, str] | None = None,
        wait: bool = True,
        program: Path | None = None,
    ):
        # On a GPU the default pool would take all memory, and leave none for the next server.
        pool = [] if DEVICE == "cpu" else ["--kv-cache-memory-bytes", "2GiB"]
        command = [program or STOKER, "serve", model, "--port", 0, "--device", DEVICE, *pool, *args]
        self._log = tempfile.NamedTemporaryFile(prefix="stoker-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stderr=self._log, env=os.environ | (env or {})
        )
        self.http = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None))
        try:
            self.url = self._wait_for_log(r"Listening on (\S+)")[1]
            self.port = int(self.url.rpartition(":")[2])
            self.http.base_url = self.url
            if wait:
                self._wait_for_log("Ready after")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def post(self, path: str, **body: object) -> dict:
        """The reply to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt: object, **fields: object) -> dict:
        """A completion, greedy unless `fields` say otherwise."""
        return self.post("/v1/completions", **{"prompt": prompt, "temperature": 0} | fields)

    def chat(self, messages: str | list[dict], **fields: object) -> dict:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.post("/v1/chat/completions", **{"messages": messages, "temperature": 0} | fields)

    @contextmanager
    def stream(self, path: str, **body: object) -> Iterator[Iterator[dict]]:
        """The events of a streamed request. To leave the block early hangs up."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            yield read_events(response)

    def text_of(self, tokens: list[int]) -> str:
        return self.post("/detokenize", tokens=tokens)["prompt"]

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def send(self, path: str, **body: object) -> socket.socket:
        """Sends a request and reads nothing."""
        content = json.dumps(body).encode()
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name: str) -> float:
        """The sum over all labels."""
        values = re.findall(rf"^{name}\{{.*\}} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def tier_metric(self, name: str, tier: str) -> float:
        """The first model's."""
        return self._tier_metrics(name, tier)[0]

    def wait_for_tier(self, tier: str) -> None:
        """A GPU answers before its cache in RAM or on disk is open, and then finds nothing there."""
        wait_until(lambda: min(self._tier_metrics("capacity_bytes", tier)) > 0)

    def _tier_metrics(self, name: str, tier: str) -> list[float]:
        line = rf'^stoker:cache_{name}\{{tier="{tier}".*\}} (\S+)$'
        return list(map(float, re.findall(line, self.http.get("/metrics").text, re.MULTILINE)))

    def _wait_for_log(self, pattern: str) -> re.Match[str]:
        # Long enough for a download.
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log), timeout=600)
        match = re.search(pattern, self.log)
        assert match, f"stoker ended with status {self.process.returncode}:\n{self.log}"
        return match
