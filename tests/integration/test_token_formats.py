"""Thinking and calls as Gemma 4, gpt-oss and Muse-Glimmer write them: parsed, forced, and in every API."""

import json
import random
from collections.abc import Iterator

import jsonschema
import pytest
from support.agents import SCHEMAS as AGENT_SCHEMAS
from support.agents import ask, closed, openai_tools
from support.chats import TOOLS, random_text
from support.scripted_model import Control, ScriptedModel
from support.server import Server
from support.token_formats import CONTROL, TEMPLATES, chunks, write_reply
from test_replies_in_every_api import Ask, chat, messages, responses
from test_reply_grammar import ALL_TOOLS, SCHEMAS

each_format = pytest.mark.parametrize("form", TEMPLATES)
EDIT = ("edit", {"path": "a.py", "text": 'x = "<b>" \\ {\n', "line": 3})
SEARCH = ("search", {"exact": False, "words": ["a", 'b"]'], "near": {"x": -1.5}, "unit": "12"})
NEXT = "<|end|><|start|>assistant"


def parse(chat_probe, form: str, text: str, **setting):
    """The same however the text is cut."""
    setting = {"template": TEMPLATES[form], "tools": TOOLS} | setting
    replies = [chat_probe.parse(chunks(text, size), **setting) for size in (1, 7, 10_000)]
    assert replies[0].pieces == replies[1].pieces == replies[2].pieces
    return replies[0]


@each_format
@pytest.mark.parametrize("calls", [[], [EDIT], [SEARCH, ("wait", {})]], ids=len)
@pytest.mark.parametrize(("thought", "answer"), [("", "Done."), ("Hm, `x`.", "Sure."), ("Hm.", "")])
def test_a_reply_is_taken_apart(chat_probe, form, thought, answer, calls):
    reply = parse(chat_probe, form, write_reply(form, thought, answer, calls))
    assert (reply.reasoning, reply.content, reply.calls) == (thought, answer, calls)


@each_format
def test_random_strings_survive(chat_probe, form):
    rng = random.Random(form)
    for _ in range(60):
        calls = [("edit", {"path": random_text(rng), "text": random_text(rng)})]
        assert parse(chat_probe, form, write_reply(form, calls=calls)).calls == calls


@each_format
def test_a_call_that_is_cut_anywhere_is_never_run_with_other_arguments(chat_probe, form):
    pieces = chunks(write_reply(form, "Hm.", calls=[EDIT]))
    for end in range(len(pieces)):
        reply = chat_probe.parse(pieces[:end], template=TEMPLATES[form], tools=TOOLS, is_cut=True)
        assert not reply.made_whole_calls or reply.calls == [EDIT]


@each_format
def test_a_mangled_reply_parses_alike_in_any_chunks_and_whole_calls_are_json(chat_probe, form):
    rng = random.Random(form)
    whole = [
        piece if isinstance(piece, str) else piece["hidden"]
        for piece in chunks(write_reply(form, "Hm.", "So.", [EDIT, SEARCH]), 3)
    ]
    for _ in range(100):
        pieces = list(whole)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(pieces))
            pieces[at : at + rng.randrange(3)] = rng.choices(whole, k=rng.randrange(3))
        for call in parse(chat_probe, form, "".join(pieces)).raw_calls:
            assert not call["is_whole"] or isinstance(json.loads(call["arguments"]), dict)


@each_format
def test_strings_stream(chat_probe, form):
    text = write_reply(form, calls=[("edit", {"text": "first half, second half"})])
    pieces = chunks(text[: text.index(", second")])
    reply = chat_probe.parse(pieces, template=TEMPLATES[form], tools=TOOLS, before_finish=True)
    assert reply.raw_calls[0]["arguments"] == '{"text": "first half'


@each_format
def test_a_stop_string_cuts_only_the_answer(chat_probe, form):
    reply = parse(chat_probe, form, write_reply(form, "One. Two.", "Three. Four."), stop=["."])
    assert (reply.reasoning, reply.content) == ("One. Two.", "Three")


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("harmony", " to=functions.wait<|channel|>commentary json<|message|>{}", ("", "", [("wait", {})])),
        ("harmony", "<|channel|>analysis to=functions.wait<|message|>", ("", "", [("wait", {})])),
        (
            "harmony",
            f"<|channel|>analysis to=python code<|message|>1+1{NEXT}<|channel|>final<|message|>2",
            ("1+1", "2", []),
        ),
        (
            "harmony",
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B",
            ("A\nB", "", []),
        ),
        ("harmony", "<|channel|>analysis<|message|>A<|channel|>final<|message|>B", ("A", "B", [])),
        ("harmony", "<|channel|>commentary to=assistant<|channel|>analysis<|message|>A", ("A", "", [])),
        ("harmony", "No header.", ("", "No header.", [])),
        ("atem", "<|message|>Plain.", ("", "Plain.", [])),
        ("atem", " to", ("", " to", [])),
        ("gemma", "<|channel>thought\n<channel|>Hi.<|channel>thought\n<channel|>", ("", "Hi.", [])),
        ("gemma", "Write `<|channel>thought` first.", ("", "Write `<|channel>thought` first.", [])),
        (
            "gemma",
            '<|tool_call>call:edit{path:<|"|><|channel>thought\nx<channel|><|"|>,line:4}<tool_call|>',
            ("", "", [("edit", {"path": "<|channel>thought\nx<channel|>", "line": 4})]),
        ),
        ("gemma", "Hi. <|channel>thought\nWait.<channel|>Bye.", ("Wait.", "Hi. Bye.", [])),
        (
            "gemma",
            "<|channel>thought\nOne.<channel|>Hi.<|channel>thought\nTwo.<channel|><|tool_call>call:wait{}<tool_call|>",
            ("One.Two.", "Hi.", [("wait", {})]),
        ),
        ("gemma", "<|channel>thought\n```\nopen<channel|>Hi.", ("```\nopen", "Hi.", [])),
        ("gemma", "<|channel>thought\nHm.<|tool_call>call:wait{}<tool_call|>", ("Hm.", "", [("wait", {})])),
        (
            "gemma",
            '<|tool_call>call:edit{"path": "}", line:<|"|>4<|"|><tool_call|>',
            ("", "", [("edit", {"path": "}", "line": 4})]),
        ),
    ],
)
def test_other_spellings_and_slips(chat_probe, form, text, expected):
    reply = parse(chat_probe, form, text)
    assert (reply.reasoning, reply.content, reply.calls) == expected


def test_a_marker_that_is_only_spelled_out_is_text(chat_probe):
    text = "It ends with <|end|><|start|>assistant<|channel|>final<|message|>."
    reply = chat_probe.parse([*chunks("<|channel|>analysis<|message|>"), text], template=TEMPLATES["harmony"])
    assert (reply.reasoning, reply.content) == (text, "")


def test_a_body_that_is_no_json_is_a_broken_call(chat_probe):
    reply = parse(chat_probe, "harmony", "<|channel|>commentary to=functions.edit<|message|>print(1)")
    assert [call["name"] for call in reply.raw_calls] == ["edit"] and not reply.made_whole_calls


def drawn(chat_probe, form: str, count: int, **demands):
    setting = {"template": TEMPLATES[form]} | demands
    for seed in range(count):
        reply = chat_probe.parse(chunks(chat_probe.ask("sample", seed=seed, **setting), 3), **setting)
        for name, arguments in reply.calls:
            jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)
        yield reply


@each_format
def test_forced_calls_are_valid(chat_probe, form):
    replies = list(drawn(chat_probe, form, 90, tools=ALL_TOOLS, tool_choice="required"))
    assert all(reply.made_whole_calls and reply.content == "" for reply in replies)
    assert {name for reply in replies for name, _ in reply.calls} == set(SCHEMAS)
    assert any(reply.reasoning for reply in replies)


@each_format
def test_a_forced_answer_is_valid(chat_probe, form):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 1}
    for reply in drawn(chat_probe, form, 20, answer_schema=schema):
        jsonschema.validate(json.loads(reply.content), schema)


def test_gemma_is_forced_to_write_in_its_own_notation(chat_probe):
    text = chat_probe.ask(
        "sample", template=TEMPLATES["gemma"], prompt="<channel|>", tools=TOOLS, tool_choice="edit"
    )
    assert text.startswith("<|tool_call>call:edit{") and 'path:<|"|>' in text


@pytest.mark.parametrize(
    ("form", "head"),
    [
        ("gemma", "<|tool_call>call:NAME{"),
        ("harmony", "<|channel|>commentary to=functions.NAME<|message|>"),
        ("atem", " to=NAME<|message|>"),
    ],
)
@pytest.mark.parametrize("name", ["search", "route", "bounded"])
def test_a_strict_call_is_guided(chat_probe, form, head, name):
    for reply in drawn(chat_probe, form, 6, tools=ALL_TOOLS, strict=[name], free=head.replace("NAME", name)):
        assert [called for called, _ in reply.calls] == [name]


WEATHER = ("weather", {"city": "Oslo"})


@pytest.fixture(scope="module", params=TEMPLATES)
def reciter(request, tmp_path_factory) -> Iterator[tuple[str, ScriptedModel, Server]]:
    form = request.param
    # These end a reply by their spelling alone, and Harmony's <|end|> must not.
    end = {
        "gemma": ("<turn|>", "<|tool_response>"),
        "harmony": ("<|return|>", "<|call|>"),
        "atem": ("<|eot|>",) * 2,
    }[form]
    texts = {
        "answer": write_reply(form, "Hm.", "Sunny.") + end[0] + "Too far.",
        "call": write_reply(form, "Hm.", "Wait.", [WEATHER]) + end[1] + "Too far.",
    }
    scripts = {
        name: [Control(part) if CONTROL.fullmatch(part) else part for part in CONTROL.split(text) if part]
        for name, text in texts.items()
    }
    model = ScriptedModel(tmp_path_factory.mktemp(form) / "m.gguf", scripts, TEMPLATES[form])
    with Server(model.path) as server:
        yield form, model, server


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", [chat, messages, responses])
def test_every_api_gets_thinking_answer_and_calls(reciter, api, streams):
    _, model, server = reciter
    assert api(server, Ask(model.cue("answer")), streams) == ("Hm.", "Sunny.", [])
    assert api(server, Ask(model.cue("call"), AGENT_SCHEMAS), streams) == ("Hm.", "Wait.", [WEATHER])


def test_a_client_that_wants_control_tokens_still_gets_its_calls(reciter):
    _, model, server = reciter
    asked = Ask(model.cue("call") | {"skip_special_tokens": False}, AGENT_SCHEMAS)
    assert chat(server, asked, streams=False) == ("Hm.", "Wait.", [WEATHER])


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_an_effort_becomes_one_that_the_model_knows(reciter, asked, given):
    form, _, server = reciter
    if form == "gemma":
        pytest.skip("Gemma 4 has only a switch")
    reply = server.http.post("/apply-template", json={"messages": ask("Hi"), "reasoning_effort": asked})
    assert reply.json()["prompt"].startswith(f"Reasoning: {given}\n")


@each_format
def test_a_budget_ends_the_thinking(chat_probe, form):
    thinking = write_reply(form, "x" * 30).removesuffix("\n<channel|>")
    setting = {"template": TEMPLATES[form], "thinking_budget": 5}
    reply = parse(chat_probe, form, chat_probe.ask("sample", free=thinking, **setting), tools=[])
    assert 0 < len(reply.reasoning) <= 5 and reply.reasoning + reply.content == "x" * 30


def test_tools_are_refused_where_their_calls_would_come_back_as_text(tiny_model):
    template = "{{ tools | tojson }} Write <<CALL name>>. {{ messages[-1].content }}"
    tools = openai_tools({"wait": closed({"type": "object"})})
    body = {"messages": ask("Hi"), "max_tokens": 1, "tools": tools}
    with Server(tiny_model, "--chat-template", template) as server:
        refusal = server.http.post("/v1/chat/completions", json=body)
        assert refusal.status_code == 400 and refusal.json()["error"]["param"] == "tools"
        assert "--tool-call-parser" in refusal.text
        for choice in ("none", "required"):
            assert (
                server.http.post("/v1/chat/completions", json=body | {"tool_choice": choice}).status_code
                == 200
            )
    with Server(tiny_model, "--chat-template", template, "--tool-call-parser", "hermes") as server:
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200
