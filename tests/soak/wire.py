"""HTTP on bare sockets, so that a client can misbehave at any byte, and 200 of them cost little."""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass


def post(path: str, body: bytes) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class Head:
    status: int
    fields: dict[str, str]


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def read_head(self) -> Head:
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        return Head(int(first.split()[1]), dict(line.lower().split(": ", 1) for line in lines))

    async def read_body(self, head: Head, pause: float = 0) -> bytes:
        if "content-length" in head.fields:
            return await self.reader.readexactly(int(head.fields["content-length"]))
        body = bytearray()
        while size := int(await self.reader.readline(), 16):
            body += (await self.reader.readexactly(size + 2))[:-2]
            if pause:
                await asyncio.sleep(pause)
        await self.reader.readexactly(2)
        return bytes(body)

    def reset_on_close(self) -> None:
        self.writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )


@asynccontextmanager
async def connect(port: int, narrow: bool = False) -> AsyncIterator[Connection]:
    """The buffers of a `narrow` connection are so small that the server soon has to hold what is not read."""
    with socket.socket() as bare:
        bare.setblocking(False)
        if narrow:
            bare.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        await asyncio.get_running_loop().sock_connect(bare, ("127.0.0.1", port))
        reader, writer = await asyncio.open_connection(sock=bare.dup(), limit=2048 if narrow else 1 << 16)
    try:
        yield Connection(reader, writer)
    finally:
        writer.transport.abort()


def text_of(body: bytes) -> str:
    """Of a reply or a whole stream, from any of the three routes."""
    if body.startswith(b"{"):
        return _text_in(json.loads(body))
    assert b"data: [DONE]" in body or b"message_stop" in body, f"a stream ends with {body[-200:]!r}"
    return "".join(
        _text_in(json.loads(line[6:])) for line in body.split(b"\n") if line.startswith(b"data: {")
    )


def _text_in(message: dict) -> str:
    for choice in message.get("choices", []):
        return choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
    return "".join(block.get("text", "") for block in message.get("content") or [message.get("delta", {})])
