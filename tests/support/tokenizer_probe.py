"""Runs tests/probes/tokenizer_probe.cpp, and writes the files that it reads."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from support.server import STOKER

PROBE = STOKER.with_name("tokenizer_probe")


def run_probe(model: Path, requests: Iterable[dict]) -> subprocess.CompletedProcess[bytes]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    return subprocess.run([PROBE, model], input=lines.encode(), capture_output=True, timeout=120, check=False)


def ask(model: Path, requests: Iterable[dict]) -> list:
    result = run_probe(model, requests)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def encode(model: Path, texts: Iterable[str], framed: bool = False) -> list[list[int]]:
    return ask(model, ({"encode": text, "from_request": [], "add_special_tokens": framed} for text in texts))


def write_folder(folder: Path, tokenizer: tokenizers.Tokenizer, eos: str) -> Path:
    """A Hugging Face folder with no weights to speak of."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    (folder / "config.json").write_text("{}")
    safetensors.numpy.save_file({"unused": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return folder
