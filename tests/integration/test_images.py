"""Models that read images: agreement with transformers, the APIs, the cache, limits and `stoker chat`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image
from support.agreement import SERVE_FLAGS, Gap
from support.chats import TEMPLATE_FOLDER
from support.mock_hub import MockHub
from support.pictures import anthropic_part, chat_part, house, picture, responses_part, saved, showing
from support.random_vision import (
    QWEN,
    REAL_QUESTION,
    REAL_VISION_MODEL,
    SCORED_CONTENT,
    VISION_MODELS,
    recorded,
    scored_reply,
    served_record,
    token_id,
)
from support.server import DEVICE, STOKER, Server, run_stoker
from support.terminal import Terminal

CHAT = "/v1/chat/completions"
ENCODED = "stoker:images_encoded_total"
TOLERANCE = {"cpu": Gap(0.01, 0.08), "cuda": Gap(0.03, 0.2)}[DEVICE]
LATER = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And now?"}]
QWEN_TEMPLATE = TEMPLATE_FOLDER / "Qwen3.5-4B.jinja"
DAMAGED = saved(picture(64, 64))[:200]


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    return QWEN.write_folder(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def server(folder) -> Iterator[Server]:
    with Server(folder, "--limit-mm-per-prompt", '{"image": 20, "video": 0}') as running:
        yield running


def assert_same(scores: np.ndarray, others: np.ndarray) -> None:
    np.testing.assert_allclose(scores, others, atol=0 if DEVICE == "cpu" else TOLERANCE.worst)


def cached(usage: dict) -> int:
    return usage["prompt_tokens_details"]["cached_tokens"]


def refusal(server: Server, messages: list[dict]) -> str:
    response = server.http.post(CHAT, json={"messages": messages, "max_tokens": 1})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_agrees_with_transformers(name, form, tmp_path):
    model = VISION_MODELS[name]
    if form == "gguf":
        model.write_mmproj(tmp_path / "mmproj-F16.gguf")
    path = model.write_folder(tmp_path) if form == "folder" else model.write_gguf(tmp_path / "m-BF16.gguf")
    scores, tokens = served_record(path, *SERVE_FLAGS)
    assert tokens == recorded(name)["prompt_tokens"]
    assert Gap.between(scores, np.array(recorded(name)["scores"])).within(TOLERANCE)


def test_the_agreement_would_notice_a_mirrored_image(server):
    *others, last, question = SCORED_CONTENT
    scores, _ = scored_reply(
        server, showing(*others, last.transpose(Image.Transpose.FLIP_LEFT_RIGHT), question)
    )
    assert not Gap.between(scores, np.array(recorded("qwen3.5-narrow")["scores"])).within(TOLERANCE)


def test_a_trained_model_describes_a_picture_as_transformers_does():
    record = recorded(REAL_VISION_MODEL)
    with Server(REAL_VISION_MODEL) as real:
        reply = real.chat(showing(house(), REAL_QUESTION), max_tokens=record["reply_tokens"])
    assert reply["usage"]["prompt_tokens"] == record["prompt_tokens"]
    assert reply["choices"][0]["message"]["content"].strip() == record["reply"].strip()


def test_small_steps_and_draft_tokens_change_nothing(server, tmp_path):
    messages = showing(*SCORED_CONTENT)
    mmproj = QWEN.write_mmproj(tmp_path / "encoder.gguf")
    model = QWEN.write_gguf(tmp_path / "m.gguf", with_head=True)
    drafting = [
        "--speculate",
        "mtp",
        "--speculate-tokens",
        3,
        "--max-num-batched-tokens",
        7,
        "--max-num-seqs",
        2,
    ]
    replies = []
    for flags in (["--speculate", "off"], drafting):
        with Server(model, "--mmproj", mmproj, *flags) as each:
            replies.append(scored_reply(each, messages, max_tokens=16)[0])
            drafts = each.metric("vllm:spec_decode_num_draft_tokens_total")
    assert drafts > 0
    assert_same(*replies)


def test_all_three_apis_show_the_model_the_same(server):
    image = picture(200, 100, "apis")
    settings = {"model": "m", "temperature": 0}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chat = client.chat.completions.create(messages=showing("Look:", image, "Well?"), max_tokens=6, **settings)
    before = server.metric(ENCODED)
    response = client.responses.create(
        input=showing("Look:", image, "Well?", part=responses_part), max_output_tokens=6, **settings
    )
    claude = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    messages = showing("Look:", image, "Well?", part=anthropic_part)
    message = claude.create(model="m", messages=messages, max_tokens=6, extra_body={"temperature": 0})
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert (
        chat.usage.prompt_tokens
        == response.usage.input_tokens
        == claude.count_tokens(model="m", messages=messages).input_tokens
    )
    later = client.responses.create(
        input="More.", previous_response_id=response.id, max_output_tokens=1, **settings
    )
    assert later.usage.input_tokens > response.usage.input_tokens
    assert server.metric(ENCODED) == before


@pytest.mark.skipif(not QWEN_TEMPLATE.exists(), reason=f"there is no {QWEN_TEMPLATE}")
def test_a_tools_screenshot_reaches_the_model_through_qwens_template(folder):
    shot, ask = picture(128, 64, "shot"), {"role": "user", "content": "Look."}
    call = {"id": "c", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    chat = [
        ask,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [chat_part("Here:"), chat_part(shot)]},
    ]
    claude = [
        ask,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shoot", "input": {}}]},
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "c",
                    "content": [anthropic_part("Here:"), anthropic_part(shot)],
                }
            ],
        },
    ]
    items = [
        ask,
        {"type": "function_call", "call_id": "c", "name": "shoot", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [responses_part("Here:"), responses_part(shot)],
        },
    ]
    with Server(folder, "--chat-template", QWEN_TEMPLATE) as qwen:
        prompt = qwen.post("/apply-template", messages=chat)["prompt"]
        assert "<tool_response>\nHere:<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>" in prompt
        tokens = qwen.chat(chat, max_tokens=1)["usage"]["prompt_tokens"]
        assert qwen.post("/v1/responses", input=items, max_output_tokens=1)["usage"]["input_tokens"] == tokens
        thinking = {"type": "adaptive"}
        assert (
            qwen.post("/v1/messages/count_tokens", messages=claude, thinking=thinking)["input_tokens"]
            == tokens
        )
        assert qwen.metric(ENCODED) == 1


@pytest.mark.skipif(not QWEN_TEMPLATE.exists(), reason=f"there is no {QWEN_TEMPLATE}")
def test_an_image_between_a_call_and_its_result_stays_with_its_text(folder):
    call = {"id": "c", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call]},
        *showing("<small>", picture(64, 64), "</small>"),
        {"role": "tool", "tool_call_id": "c", "content": [chat_part(picture(192, 192))]},
    ]
    with Server(folder, "--chat-template", QWEN_TEMPLATE) as qwen:
        prompt = qwen.post("/detokenize", tokens=qwen.post("/tokenize", messages=chat)["tokens"])["content"]
    assert f"<small><|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>" in prompt


def test_an_image_in_the_history_is_encoded_once_and_two_images_share_nothing(server):
    first = picture(256, 192, "history")
    second = first.copy()
    second.putpixel((255, 191), (0, 0, 0))
    before = server.metric(ENCODED)
    scores, usage = scored_reply(server, showing(first, "What is it?"), n=2)
    assert (
        cached(scored_reply(server, showing(first, "What is it?") + LATER)[1]) >= usage["prompt_tokens"] - 32
    )
    scored_reply(server, [{"role": "system", "content": "Now be brief."}, *showing(first, "What is it?")])
    assert server.metric(ENCODED) == before + 1
    others, usage = scored_reply(server, showing(second, "What is it?"))
    assert cached(usage) == 0 and (others != scores).any()
    assert cached(scored_reply(server, showing(first, "What is it?"), cache_salt="own")[1]) == 0
    assert server.metric(ENCODED) == before + 3


def test_the_disk_cache_knows_images_and_their_encoder(tmp_path):
    model, messages = QWEN.write_gguf(tmp_path / "m.gguf"), showing(picture(256, 192), "What is it?") + LATER

    def run(encoder, chat) -> tuple[np.ndarray, int, float]:
        mmproj = encoder.write_mmproj(tmp_path / "encoder.gguf")
        with Server(model, "--mmproj", mmproj, "--cache-dir", tmp_path / "cache") as each:
            each.wait_for_tier("disk")
            scores, usage = scored_reply(each, chat)
            return scores, cached(usage), each.metric(ENCODED)

    scores, *counts = run(QWEN, messages)
    assert counts == [0, 1]
    again, found, encoded = run(QWEN, messages)
    assert found > 48 and encoded == 0
    assert_same(scores, again)
    assert run(QWEN, showing(picture(256, 192, 1), "What is it?") + LATER)[1:] == (0, 1)
    assert run(replace(QWEN, seed="retrained"), messages)[1:] == (0, 1)


def test_text_is_served_the_same_with_and_without_the_encoder(server, folder):
    chat = [{"role": "user", "content": "Only <|image_pad|> text here."}]
    with Server(folder, "--limit-mm-per-prompt", 0) as plain:
        assert_same(scored_reply(plain, chat)[0], scored_reply(server, chat)[0])
        assert "reads only text" in refusal(plain, showing(picture(8, 8)))
        assert [each.http.get("/props").json()["modalities"]["vision"] for each in (plain, server)] == [
            False,
            True,
        ]


def test_a_users_text_cannot_pass_for_an_image(server):
    tokens = server.post("/tokenize", messages=showing("<|image_pad|>", picture(64, 64)))["tokens"]
    assert tokens.count(token_id("<|image_pad|>")) == 4


@pytest.mark.parametrize(
    ("image", "complaint"),
    [
        (DAMAGED, "is a damaged PNG file"),
        (saved(picture(8, 8), "GIF"), "is not a PNG, JPEG or WebP file"),
        (saved(picture(402, 2)), "over 200 times"),
        (saved(Image.new("1", (8001, 8000))), "at most 64,000,000"),
    ],
    ids=["damaged", "gif", "narrow", "huge"],
)
def test_a_bad_image_is_refused_while_it_is_new_and_then_left_out(server, image, complaint):
    message = refusal(server, showing("Look:", image))
    assert message.startswith("Could not process image: 'messages[0].content[1]'") and complaint in message
    assert (
        server.chat(showing(image, picture(64, 64)) + LATER, max_tokens=1)["usage"]["completion_tokens"] == 1
    )


def test_no_url_is_fetched_and_no_path_is_opened(server, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(saved(picture(8, 8)))
    hub = MockHub()
    try:
        for url in (f"{hub.url()}/a.png", path.as_uri(), str(path)):
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            assert "fetches no URL and opens no file" in refusal(server, messages)
            assert "is not inline data" in server.post("/apply-template", messages=messages + LATER)["prompt"]
        assert hub.visits == []
    finally:
        hub.close()


def test_limits_come_before_decoding(server):
    # Decoding would find these damaged.
    assert "has 21 images, and --limit-mm-per-prompt allows 20" in refusal(server, showing(*[DAMAGED] * 21))
    large = saved(Image.new("1", (8000, 8000)))[:100]
    assert "1,024,000,000 pixels in all" in refusal(server, showing(*[large] * 16))


def test_truncation_drops_turns_with_too_many_images(server):
    turns = [*showing(picture(64, 64), part=responses_part), {"role": "assistant", "content": "I see."}] * 21
    body = {"input": turns + LATER[1:], "max_output_tokens": 1}
    assert server.http.post("/v1/responses", json=body).json()["error"]["code"] == "context_length_exceeded"
    assert server.post("/v1/responses", truncation="auto", **body)["usage"]["output_tokens"] == 1


def test_decoding_stays_within_the_memory_for_requests(folder):
    with Server(folder, "--max-request-memory", "128MiB", "--max-model-len", 100) as tight:
        assert "--max-request-memory" in refusal(tight, showing(Image.new("1", (6000, 6000))))
        assert "prompt is too long" in refusal(
            tight, showing(*[saved(Image.new("1", (6000, 6000)))[:100]] * 3)
        )


def test_streams_go_on_beside_the_encoder_and_a_hang_up_stops_it(folder):
    with Server(folder, "--image-max-tokens", 8000 if DEVICE == "cpu" else 64) as large:
        waiting = large.send(CHAT, messages=showing(Image.new("1", (3000, 2700))), max_tokens=1, stream=True)
        assert waiting.recv(12) == b"HTTP/1.1 200"
        assert large.chat("Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert DEVICE != "cpu" or large.metric(ENCODED) == 0
        waiting.close()
        large.chat(showing(picture(64, 64)), max_tokens=1)
        assert DEVICE != "cpu" or large.metric(ENCODED) == 1


def test_a_template_without_images_is_an_error_and_one_that_needs_parts_gets_them(folder):
    texts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with Server(folder, "--chat-template", texts) as blind:
        assert "Use a template that shows images" in refusal(blind, showing(picture(64, 64), "Well?"))
        assert blind.post("/apply-template", messages=[{"role": "user", "content": "Hi"}])["prompt"] == "Hi"


def test_chat_sends_files(server, folder, tmp_path):
    path = tmp_path / "my photo.jpg"
    path.write_bytes(saved(picture(200, 100, "chat"), "JPEG"))
    expected = server.chat(showing(path.read_bytes(), "What is it?"), max_tokens=6)["choices"][0]["message"][
        "content"
    ]
    flags = ["--temperature", 0, "--max-tokens", 6]
    answers = [
        run_stoker("chat", *model, "--image", path, "-p", "What is it?", *flags)
        for model in ([folder, "--device", DEVICE], ["--url", server.url])
    ]
    assert answers[0].stdout == answers[1].stdout and set(answers[0].stdout) & set(expected), answers[
        0
    ].stderr
    assert (
        "is not a PNG" in run_stoker("chat", folder, "--image", folder / "config.json", "-p", "Well?").stderr
    )

    path.write_bytes(saved(picture(200, 100, "terminal")))
    before = server.metric(ENCODED)
    with Terminal(STOKER, "chat", "--url", server.url, *flags) as terminal:
        for keys, answer in [
            ("/image absent.png", "cannot read absent.png"),
            (f"/image '{path}'", "next message"),
            ("Well?", "tok/s"),
        ]:
            terminal.read_until("> ")
            terminal.type(keys + "\r")
            terminal.read_until(answer)
    assert server.metric(ENCODED) == before + 1


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU waits for the host in the middle of a step")
def test_the_encoder_shares_a_card_with_steps_that_wait_for_experts_in_ram(tmp_path):
    model = VISION_MODELS["qwen3.5-moe"].write_folder(tmp_path)
    with Server(model, "--cpu-moe", "--vision-device", "gpu", "--image-max-tokens", 2048) as shared:
        with shared.stream("/v1/completions", prompt="go", max_tokens=8000, ignore_eos=True) as events:
            next(events)
            for side in (64, 200, 700, 1400):
                shared.chat(showing(picture(side, side)), max_tokens=1)
        assert shared.metric(ENCODED) == 4
