"""Replies in the formats of Gemma 4, gpt-oss (Harmony) and Muse-Glimmer (ATEM), whose markers are tokens."""

import json
import re

CONTROL = re.compile(r'(<\|[a-z_"]+\|?>|<[a-z_]+\|>)')

# Just enough of each family's template to be recognised, and to show the effort and the tools.
_MESSAGES = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATES = {
    "gemma": "{# <|tool_call> #}" + _MESSAGES,
    "harmony": "{# <|channel|> <|message|> <|call|> #}Reasoning: {{ reasoning_effort }}\n" + _MESSAGES,
    "atem": "{# <atem:invoke <|message|> <|eom|> #}Reasoning: {{ reasoning_strength }}\n" + _MESSAGES,
}


def chunks(text: str, size: int = 1) -> list[str | dict]:
    """For the probe: control tokens whole, and the text between them in pieces of this size."""
    pieces: list[str | dict] = []
    for part in CONTROL.split(text):
        is_token = CONTROL.fullmatch(part)
        pieces += (
            [{"hidden": part}] if is_token else [part[at : at + size] for at in range(0, len(part), size)]
        )
    return pieces


def gemma_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def atem_body(name: str, arguments: dict) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    elements = "".join(
        f'<atem:parameter name="{key}">{text}</atem:parameter>\n' for key, text in texts.items()
    )
    invoke = f'<atem:invoke name="{name}">\n{elements}</atem:invoke>'
    return f"<atem:function_calls>\n{invoke}\n</atem:function_calls>"


def write_reply(form: str, thought: str = "", answer: str = "", calls: list[tuple[str, dict]] = ()) -> str:
    if form == "gemma":
        written = "".join(f"<|tool_call>call:{name}{gemma_value(args)}<tool_call|>" for name, args in calls)
        return (thought and f"<|channel>thought\n{thought}\n<channel|>") + answer + written
    if form == "harmony":
        messages = [thought and f"<|channel|>analysis<|message|>{thought}"]
        messages.append(answer and f"<|channel|>{'commentary' if calls else 'final'}<|message|>{answer}")
        for name, args in calls:
            messages.append(
                f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(args)}"
            )
        return "<|end|><|start|>assistant".join(filter(None, messages))
    messages = [thought and f" to=self<|message|>{thought}", answer and f" to=user<|message|>{answer}"]
    messages += [f" to={name}<|message|>{atem_body(name, args)}" for name, args in calls]
    return "<|eom|><|start|>assistant".join(filter(None, messages))
