"""200 constrained replies of the real model in each format. They take minutes on a CPU."""

import json

import pytest
from support.agents import CALL_FORMATS
from support.constrained import check_answers, check_forced_calls, sample
from support.server import REAL_MODEL, Server

SAMPLES = 200


def test_answers_under_a_schema():
    with Server(REAL_MODEL) as server:
        check_answers(server, SAMPLES)


def test_any_object():
    with Server(REAL_MODEL) as server:
        choices = sample(server, SAMPLES, response_format={"type": "json_object"}, max_tokens=100)
    ended = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(ended) > SAMPLES / 4
    assert all(isinstance(json.loads(text), dict) for text in ended)


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_forced_calls(call_format: str):
    with Server(REAL_MODEL, "--tool-call-parser", call_format) as server:
        assert check_forced_calls(server, SAMPLES, parallel_tool_calls=False)
