"""The chat templates and vocabularies that llama.cpp keeps of the real models."""

import random
from pathlib import Path

import jinja2
import pytest
from llama_cpp_converter import TREE, needs_converter
from support.chat_probe import ChatProbe, Refused
from support.chats import TOOLS, jinja2_render, random_chat
from support.token_formats import chunks
from support.tokenizer_probe import encode

pytestmark = needs_converter

FILES = {"gemma": "google-gemma-4-31B-it", "harmony": "openai-gpt-oss-120b", "atem": "muse-glimmer"}
each_format = pytest.mark.parametrize("form", FILES)
VOCABULARY_SEPARATOR = "\n__ggml_vocab_test__\n"
QUESTION = {"role": "user", "content": "Go."}
CALLS = [("edit", {"line": 2, "path": "a b", "text": '"{\n'}), ("search", {"exact": True, "words": ["x"]})]
FREE_KEYS = {"a b": "x", "paths": {"/p/a,b": [1, {"$ref": 2}], "1": 2}}


def template(name: str) -> str:
    return (TREE / "models/templates" / f"{FILES.get(name, name)}.jinja").read_text()


def turn_with(calls: list[tuple[str, dict]], **fields) -> dict:
    listed = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": args}}
        for name, args in calls
    ]
    return {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": listed} | fields


@pytest.fixture(scope="module")
def probe():
    with ChatProbe() as opened:
        yield opened


@each_format
def test_random_chats_render_as_in_jinja2(probe, form):
    rng, rendered = random.Random(form), 0
    for _ in range(150):
        chat = random_chat(rng)
        for message in chat["messages"]:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
        try:
            expected = jinja2_render(template(form), **chat)
        except (jinja2.TemplateError, TypeError):
            with pytest.raises(Refused):
                probe.render(template(form), **chat)
        else:
            assert probe.render(template(form), **chat) == expected
            rendered += 1
    assert rendered >= 50


@each_format
def test_the_calls_that_a_template_writes_are_read_back(probe, form):
    setting = {"tools": TOOLS, "from_api": True, "kwargs": {"enable_thinking": True}}
    prompt = probe.render(template(form), [QUESTION], **setting)
    calls = CALLS[:1] if form == "harmony" else CALLS
    whole = probe.render(template(form), [QUESTION, turn_with(calls)], add_generation_prompt=False, **setting)
    assert whole.startswith(prompt)
    reply = probe.parse(
        chunks(whole.removeprefix(prompt)), template=template(form), tools=TOOLS, prompt=prompt
    )
    assert (reply.reasoning, reply.content, reply.calls) == ("Hm.", "", calls)


def test_gemma_keys_are_free_text(probe):
    tools = [{"type": "function", "function": {"name": "f"}}]
    setting = {"tools": tools, "from_api": True, "add_generation_prompt": False}
    whole = probe.render(template("gemma"), [QUESTION, turn_with([("f", FREE_KEYS)])], **setting)
    reply = probe.parse(chunks(whole[whole.index("<|tool_call>") :]), template=template("gemma"), tools=tools)
    assert reply.calls == [("f", FREE_KEYS)]


@each_format
def test_a_history_with_text_and_parallel_calls_loses_nothing(probe, form):
    results = [{"role": "tool", "tool_call_id": name, "content": f"Result of {name}."} for name, _ in CALLS]
    history = [QUESTION, turn_with(CALLS, content="Let me see."), *results]
    prompt = probe.render(template(form), history, tools=TOOLS, from_api=True)
    assert "<tool_call>" not in prompt
    assert all(text in prompt for text in ("Hm.", "a b", "Result of edit.", "Result of search."))
    assert prompt.rindex("exact") > prompt.index("Go.")
    assert prompt.endswith("<tool_response|>" if form == "gemma" else "<|start|>assistant")


@pytest.mark.parametrize("form", ["gemma", "harmony"])
def test_results_go_to_their_calls_wherever_they_stand(probe, form):
    first, second = ({"role": "tool", "tool_call_id": name, "content": f"Of {name}."} for name, _ in CALLS)
    note = {"role": "user", "content": "Also."}
    prompts = {
        probe.render(template(form), [QUESTION, turn_with(CALLS), *rest], tools=TOOLS, from_api=True)
        for rest in (
            [first, second, note],
            [second, first, note],
            [first, note, second],
            [note, first, second],
        )
    }
    assert len(prompts) == 1
    assert "Of edit." in probe.render(template(form), [QUESTION, first], tools=TOOLS, from_api=True)


@each_format
@pytest.mark.parametrize("choices", [{"enum": [1, 2]}, {"oneOf": [{"type": "integer"}]}])
@pytest.mark.parametrize("default", [1, None])
def test_a_default_need_not_be_text(probe, form, choices, default):
    parameters = {
        "type": "object",
        "properties": {"level": {"type": "integer", "default": default} | choices},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert "level" in probe.render(template(form), [QUESTION], tools=tools, from_api=True)


def test_an_answer_may_explain_harmony(probe):
    answer = {"role": "assistant", "content": "Write <|channel|>final<|message|> first."}
    assert "first." in probe.render(template("harmony"), [QUESTION, answer, QUESTION], from_api=True)


@pytest.mark.parametrize(
    ("name", "is_known"),
    [
        *(
            (name, True)
            for name in (*FILES, "Qwen3.5-4B", "ibm-granite-granite-4.0", "meta-llama-Llama-3.3-70B-Instruct")
        ),
        *(
            (name, False)
            for name in (
                "GLM-4.6",
                "MiniMax-M3",
                "Kimi-K2-Instruct",
                "ByteDance-Seed-OSS",
                "meetkai-functionary-medium-v3.1",
            )
        ),
    ],
)
def test_only_our_formats_are_taken_for_known(probe, name, is_known):
    assert probe.ask("describe", template=template(name)) == {
        "shows_tools": True,
        "are_calls_known": is_known,
    }


@pytest.mark.parametrize("name", ["deepseek-coder", "gemma-4", "refact", "starcoder"])
def test_a_real_vocabulary_gives_the_recorded_ids(name):
    model = TREE / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{model}.inp").read_bytes().decode()
    texts = texts.removesuffix(VOCABULARY_SEPARATOR).split(VOCABULARY_SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{model}.out").read_text().splitlines()]
    assert encode(model, texts) == expected
