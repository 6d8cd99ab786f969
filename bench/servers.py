"""Starts a server for a script to measure."""

import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@contextmanager
def running(command: list[str]) -> Iterator[tuple[int, httpx.Client]]:
    """The server's process id, and a client for it."""
    port = free_port()
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False
        ) as client,
    ):
        try:
            while not is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{shlex.join(command)} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield server.pid, client
        finally:
            server.kill()
