"""Stoker under Ray Serve. Each replica runs one `stoker serve` on loopback, and relays requests to it."""

import asyncio
import socket
import subprocess
from contextlib import suppress
from typing import Any, cast

import httpx
from ray import serve
from ray.serve import Deployment
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

# These describe one connection, and so are not relayed.
HOP_HEADERS = {b"connection", b"keep-alive", b"transfer-encoding", b"expect"}


def end_to_end(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in HOP_HEADERS]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Relay(Response):
    """Stoker's answer, piece by piece. Ray cancels this when the client leaves, and so Stoker stops too."""

    def __init__(self, client: httpx.AsyncClient, request: httpx.Request) -> None:
        super().__init__()
        self._client = client
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._client.send(self._request, stream=True)
        try:
            headers = end_to_end(answer.headers.raw)
            await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
            async for piece in answer.aiter_raw():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            await answer.aclose()


@serve.deployment
class Stoker:
    # Ray awaits this, and sends no request before it has returned.
    async def __init__(self, command: list[str]) -> None:  # type: ignore[misc]
        port = free_port()
        self._url = httpx.URL(f"http://127.0.0.1:{port}")
        self._client = httpx.AsyncClient(timeout=None, limits=httpx.Limits(), trust_env=False)
        # With setpriv, a replica that is killed leaves no server behind to hold the GPU.
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig=TERM", *command, "--host=127.0.0.1", f"--port={port}"],
            stdin=subprocess.DEVNULL,
        )
        while True:
            with suppress(httpx.HTTPError):
                await self.check_health()
                return
            await asyncio.sleep(0.1)

    async def check_health(self) -> None:
        """Ray replaces the replica if this raises."""
        if (status := self._process.poll()) is not None:
            raise RuntimeError(f"stoker ended with status {status}. The replica's .err log says why.")
        (await self._client.get(self._url.join("/health"))).raise_for_status()

    async def __call__(self, request: Request) -> Response:
        path = "/" + request.scope["path"].removeprefix(request.scope["root_path"]).lstrip("/")
        url = self._url.copy_with(path=path)
        headers = end_to_end(request.headers.raw)
        return Relay(
            self._client, httpx.Request(request.method, url, headers=headers, content=await request.body())
        )

    # Ray awaits this once the open requests have ended. Stoker then writes its cache to disk.
    async def __del__(self) -> None:
        self._process.terminate()
        await asyncio.to_thread(self._process.wait)


def build(args: dict[str, Any]) -> serve.Application:
    """The entry point that ray_serve.yaml names."""
    command = [str(word) for word in args["command"]]
    return cast(Deployment, Stoker).bind(command)
