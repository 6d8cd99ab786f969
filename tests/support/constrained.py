"""Draws constrained replies at temperature 1, and has `jsonschema` judge them."""

import json

import jsonschema
from support.agents import BOUNDED_SCHEMAS, FORECAST_SCHEMA, calls_of, openai_tools
from support.server import Server

BATCH = 50


def schema_format(schema: dict) -> dict:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def sample(server: Server, count: int, **fields: object) -> list[dict]:
    fields = {"temperature": 1, "reasoning_effort": "none", "max_tokens": 2000} | fields
    question = "Give me the forecast for Oslo, in JSON."
    batches = [
        server.chat(question, n=min(BATCH, count - first), seed=first, **fields)["choices"]
        for first in range(0, count, BATCH)
    ]
    return [choice for batch in batches for choice in batch]


def check_answers(server: Server, count: int) -> None:
    choices = sample(server, count, response_format=schema_format(FORECAST_SCHEMA))
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), FORECAST_SCHEMA)
    assert len({choice["message"]["content"] for choice in choices}) > count / 2


def check_forced_calls(server: Server, count: int, **fields: object) -> set[str]:
    """The names of the tools that were called."""
    names = set()
    fields = {"tools": openai_tools(BOUNDED_SCHEMAS), "tool_choice": "required"} | fields
    for choice in sample(server, count, **fields):
        assert choice["finish_reason"] == "tool_calls", choice
        for name, arguments in calls_of(choice["message"]):
            jsonschema.validate(arguments, BOUNDED_SCHEMAS[name])
            names.add(name)
    return names
