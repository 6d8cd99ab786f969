"""Runs tests/probes/chat_probe.cpp."""

import json
import subprocess

from support.server import STOKER

PROBE = STOKER.with_name("chat_probe")


class Refused(Exception):
    """Stoker's own error, with its message."""


class ChatProbe:
    def __init__(self) -> None:
        self._process = subprocess.Popen([PROBE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> "ChatProbe":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def ask(self, action: str, **order: object):
        self._process.stdin.write(json.dumps({"action": action} | order).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the probe ended with status {self._process.wait()}"
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["result"]

    def render(self, template: str, messages: list[dict] = (), **options: object) -> str:
        return self.ask("render", template=template, messages=messages, **options)["text"]

    def parse(self, text: str | list[str], **setting: object) -> "Reply":
        return Reply(**self.ask("parse", chunks=[text] if isinstance(text, str) else text, **setting))


class Reply:
    """The parser's pieces, put together as a client would."""

    def __init__(self, pieces: list[list[str]], made_whole_calls: bool):
        self.pieces = pieces
        self.made_whole_calls = made_whole_calls
        self.reasoning = "".join(text for kind, text, _ in pieces if kind == "reasoning")
        self.content = "".join(text for kind, text, _ in pieces if kind == "content")
        self.raw_calls: list[dict] = []
        for kind, text, call_id in pieces:
            if kind == "start":
                self.raw_calls.append({"name": text, "id": call_id, "arguments": "", "is_whole": False})
            elif kind == "arguments":
                self.raw_calls[-1]["arguments"] += text
            elif kind == "end":
                self.raw_calls[-1]["is_whole"] = True

    @property
    def calls(self) -> list[tuple[str, dict]]:
        assert all(call["is_whole"] for call in self.raw_calls), self.pieces
        return [(call["name"], json.loads(call["arguments"])) for call in self.raw_calls]
