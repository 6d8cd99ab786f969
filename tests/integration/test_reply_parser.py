"""Generated text into reasoning, content and tool calls."""

import json
import random

import pytest
from support.chat_probe import Refused
from support.chats import TOOLS, public_template, random_text, tool

EDIT = {"path": "a.py", "text": '  x = "</tool_call>}]"\n'}
CALLS = [("edit", EDIT), ("wait", {})]


def xml_call(name: str, **values: str) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def hermes_call(name: str, **arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# CALLS in each format.
WRITTEN = {
    "hermes": hermes_call("edit", **EDIT) + "\n" + hermes_call("wait"),
    "qwen3_coder": xml_call("edit", **EDIT) + "\n" + xml_call("wait"),
    "llama3_json": "; ".join(json.dumps({"name": name, "parameters": value}) for name, value in CALLS),
    "mistral": "[TOOL_CALLS]" + json.dumps([{"name": name, "arguments": value} for name, value in CALLS]),
    "mistral-args": "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(value)}" for name, value in CALLS),
}
each_format = pytest.mark.parametrize("form", WRITTEN)


@pytest.fixture
def parse(chat_probe):
    def run(form: str, text: str | list[str], **setting: object):
        parser, _, variant = form.partition("-")
        defaults = {
            "tool_call_parser": parser,
            "template": "<think>" + "[ARGS]" * bool(variant),
            "tools": TOOLS,
        }
        return chat_probe.parse(text, **defaults | setting)

    return run


@each_format
def test_parallel_calls_after_reasoning(parse, form):
    reply = parse(form, "<think>\nLet me see.\n</think>\n\n" + WRITTEN[form] + "\n")
    assert (reply.reasoning, reply.content, reply.calls) == ("Let me see.", "", CALLS)
    assert reply.made_whole_calls


@each_format
def test_any_split_gives_the_same_pieces_as_the_whole(parse, form):
    rng = random.Random(form)
    scraps = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<function=",
        "[TOOL_CALLS]",
        "<|python_tag|>",
    ]
    scraps += [
        "[CALL_ID]abcdefghi",
        "\n</parameter>",
        "<parameter=line>",
        '{"name": "wait"',
        '"id": "abcdefghi"',
    ]
    with_calls = 0
    for _ in range(300):
        text = rng.choice(["", "", "<think>\nHm\n</think>\n\n", "<think>Hm", "Sure. "]) + WRITTEN[form]
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = (
                text[:at] + rng.choice([rng.choice(scraps), random_text(rng)]) + text[at + rng.randrange(3) :]
            )
        text = text[: rng.choice([None, None, rng.randrange(len(text))])]
        setting = {
            "prompt": rng.choice(["", "", "", "<think>\n"]),
            "tool_choice": rng.choice(["auto"] * 3 + ["required"]),
        }
        whole = parse(form, text, **setting)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40)))
        for chunks in (list(text), [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
            assert parse(form, chunks, **setting).pieces == whole.pieces, chunks
        assert all(isinstance(json.loads(c["arguments"]), dict) for c in whole.raw_calls if c["is_whole"])
        with_calls += whole.made_whole_calls
    assert with_calls > 30


@each_format
def test_a_call_that_is_cut_short_is_never_whole(parse, form):
    text = WRITTEN[form]
    for end in range(text.index("a.py"), text.index("x = ") + 15):
        reply = parse(form, text[:end])
        assert [(call["name"], call["is_whole"]) for call in reply.raw_calls] == [("edit", False)]
        assert (reply.content, reply.made_whole_calls) == ("", False)


@pytest.mark.parametrize("form", [form for form in WRITTEN if form != "mistral"])
def test_arguments_stream_as_they_come(parse, form):
    reply = parse(form, WRITTEN[form].partition("= ")[0], before_finish=True)
    assert reply.raw_calls[0]["arguments"] == '{"path": "a.py", "text": "  x '


@pytest.mark.parametrize("form", [form for form in WRITTEN if form != "llama3_json"])
@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_inside_the_thinking_block_is_returned(parse, form, ending):
    reply = parse(form, "<think>\nI will edit.\n" + WRITTEN[form] + ending)
    assert (reply.reasoning, reply.content, reply.calls) == ("I will edit.", "", CALLS)


def test_a_call_that_is_repeated_after_the_thinking_block_counts_once(parse):
    first, second = hermes_call("edit", path="1"), hermes_call("edit", path="2")
    reply = parse("hermes", f"<think>{first}</think>{first}{second}{second}")
    assert [arguments["path"] for _, arguments in reply.calls] == ["1", "2", "2"]


@pytest.mark.parametrize(
    "text", ["  indented\n", "\n\nblank lines\n\n", "", " ", "a</parameter>b", "12", '"q"']
)
def test_only_the_framing_newlines_of_a_string_go(parse, text):
    assert parse("qwen3_coder", xml_call("edit", text=text)).calls == [("edit", {"text": text})]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "integer"}, " 42 ", {"x": 42}),
        ({"type": "integer"}, "", {}),
        ({"type": "integer"}, "many", {"x": "many"}),
        ({"type": "number"}, "-1.5e3", {"x": -1500.0}),
        ({"type": "boolean"}, "True", {"x": True}),
        ({"type": "array"}, '[1, "a"]', {"x": [1, "a"]}),
        ({"type": ["string", "null"]}, "None", {"x": None}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", {"x": "5"}),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", {"x": 5}),
        ({"enum": ["1", "2"]}, "1", {"x": "1"}),
        ({"enum": [1, 2]}, "1", {"x": 1}),
        ({"$ref": "#/properties/text"}, "1", {"x": "1"}),
        ({"$ref": "#/properties/x"}, "1", {"x": 1}),
        ({"$ref": 3, "anyOf": None}, "text", {"x": "text"}),
    ],
)
def test_an_xml_value_is_converted_by_its_schema(parse, schema, text, expected):
    reply = parse("qwen3_coder", xml_call("f", x=text), tools=[tool("f", x=schema, text={"type": "string"})])
    assert reply.raw_calls[0]["arguments"] == json.dumps(expected).replace("-1500.0", text)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"text": "a\\n"}, "name": "edit"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": "{\\"text\\": \\"a\\\\n\\"}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"text": "a\n"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"text": "a\\n"}}'),
        ("qwen3_coder", "<function=edit><parameter=text>a\n\n</parameter></function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=edit>\n<parameter=text>\na\n\n</function>\n</tool_call>"),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "edit", "parameters": {"text": "a\\n"}}'),
        ("mistral", '[TOOL_CALLS] edit{"text": "a\\n"}'),
    ],
)
def test_slips_that_models_make_are_understood(parse, form, text):
    reply = parse(form, text)
    assert (reply.content, reply.calls) == ("", [("edit", {"text": "a\n"})])


def test_broken_arguments_are_passed_on_but_make_no_whole_call(parse):
    reply = parse("hermes", '<tool_call>{"name": "edit", "arguments": {file_path: 1}}</tool_call>')
    assert (reply.raw_calls[0]["arguments"], reply.made_whole_calls) == ("{file_path: 1}", False)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", " Write <tool_call> and </tool_call> around it, or <think>. <tool_"),
        ("hermes", '<tool_call>\n{"no": "name"}\n</tool_call>\n'),
        ("qwen3_coder", "In <function=other> it is <tool_call>\n<function=\n"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"name": "edit", "age": 3}'),
        ("mistral", "[1] [TOOL] \n"),
    ],
)
def test_what_is_no_call_stays_text(parse, form, text):
    assert parse(form, text).pieces == [["content", text, ""]]


def test_text_around_calls_is_kept(parse):
    reply = parse("hermes", "Before.\n" + WRITTEN["hermes"] + "\nAfter.")
    assert (reply.content, reply.calls) == ("Before.\nAfter.", CALLS)


def test_the_request_can_forbid_calls_or_all_but_one(parse):
    text = WRITTEN["hermes"]
    assert (
        parse("hermes", text, tool_choice="none").content == parse("hermes", text, tools=[]).content == text
    )
    assert parse("hermes", text, parallel_calls=False).calls == CALLS[:1]


@pytest.mark.parametrize(
    ("setting", "reasoning", "content"),
    [
        ({"prompt": "assistant\n<think>\n"}, "a", "b"),
        ({"prompt": "assistant\n", "begun": "<think>So"}, "a", "b"),
        ({"prompt": "user\n<think>\nassistant\n"}, "", "a\n</think>\n\nb"),
        ({"prompt": "<think>\n\n</think>\n\n"}, "", "a\n</think>\n\nb"),
        ({"prompt": "<think>\n", "reasoning_parser": "none"}, "", "a\n</think>\n\nb"),
        ({"prompt": "<think>\n", "template": "", "reasoning_parser": "deepseek_r1"}, "a", "b"),
    ],
)
def test_the_prompt_may_open_the_thinking_block(parse, setting, reasoning, content):
    reply = parse("hermes", "a\n</think>\n\nb", **setting)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_deepseeks_template_opens_the_thinking_block(chat_probe):
    source = public_template("deepseek")
    prompt = chat_probe.render(source, [{"role": "user", "content": "?"}], kwargs={"enable_thinking": True})
    reply = chat_probe.parse("Hm.\n</think>\n\nYes.", template=source, prompt=prompt)
    assert (reply.reasoning, reply.content) == ("Hm.", "Yes.")


def test_an_unknown_parser_is_refused_with_the_known_names(parse):
    with pytest.raises(Refused, match=r"--tool-call-parser pythonic .* hermes, llama3_json"):
        parse("pythonic", "")


@each_format
@pytest.mark.parametrize(
    "unit", [" ", '<tool_call>{"a":["', '[TOOL_CALLS][{"a":[', "<function=", '{"name": "']
)
def test_long_runs_of_false_starts_are_read_to_the_end(parse, form, unit):
    """Quadratic time would take minutes here."""
    reply = parse(form, [unit * 4] * 10000 + ["end"])
    assert reply.content.endswith("end")
