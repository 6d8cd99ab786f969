"""Chat templates against `apply_chat_template` itself."""

import random

import jinja2
import pytest
import transformers
from support import agreement
from support.chat_probe import ChatProbe, Refused
from support.chats import TEMPLATES, public_template, random_chat


@pytest.fixture(scope="module")
def tokenizer():
    folder = agreement.real_model_folder()
    return transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("name", [*TEMPLATES, "real"])
def test_random_chats_render_as_in_transformers(tokenizer, name):
    source = tokenizer.chat_template if name == "real" else public_template(name)
    rng, rendered = random.Random(name), 0
    with ChatProbe() as probe:
        for _ in range(500):
            chat = random_chat(rng)
            last = chat["messages"][-1]
            if rng.random() < 0.2:
                last["tool_calls"] = None
            if rng.random() < 0.5 and "reasoning_content" in last:
                last["reasoning"] = last.pop("reasoning_content")
            if last["role"] == "assistant" and not chat["add_generation_prompt"]:
                chat["continue_final_message"] = "</think>" not in last["content"]
            options = {key: value for key, value in chat.items() if key not in ("messages", "kwargs")}
            try:
                expected = tokenizer.apply_chat_template(
                    chat["messages"], chat_template=source, tokenize=False, **options, **chat["kwargs"]
                )
            except (jinja2.TemplateError, TypeError):
                with pytest.raises(Refused):
                    probe.render(source, **chat)
            else:
                assert probe.render(source, **chat) == expected
                rendered += 1
    assert rendered >= 250
