"""Runs llama.cpp's convert_hf_to_gguf.py, which `make test-oracles` unpacks into its virtual environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import agreement
from support.draft_heads import weights_with_head
from support.random_models import RandomModel, write_folder
from support.random_qwen4 import Qwen4

TREE = Path(os.environ.get("STOKER_LLAMA_CPP") or Path(sys.prefix, "llama.cpp"))
CONVERTER = TREE / "convert_hf_to_gguf.py"

# For these values of model_type, transformers would replace a borrowed tokenizer with the family's own. The
# converter goes by `architectures`, so it can be shown a related type that has no such rule.
STAND_IN_TYPES = {"qwen2": "llama", "qwen3_5_moe_text": "qwen3_5_text"}
# This one would rename its layers with attention, and the converter would then not mark them as sparse.
STAND_IN_TYPES["qwen4_exp_text"] = "qwen3_5_text"

needs_converter = pytest.mark.skipif(not CONVERTER.exists(), reason=f"there is no {CONVERTER}")


def convert(folder: Path, path: Path, *flags: str) -> Path:
    subprocess.run(
        [sys.executable, CONVERTER, folder, "--outtype", "bf16", "--outfile", path, *flags], check=True
    )
    return path


def convertible_folder(model: RandomModel, folder: Path) -> Path:
    model = model.with_config(vocab_size=49152)
    return borrow_tokenizer(write_folder(model, folder, weights_with_head(model) if model.hybrid else None))


def convertible_qwen4(folder: Path) -> Path:
    """llama.cpp needs the model as wide as its n-gram embedding."""
    return borrow_tokenizer(Qwen4(width=128, vocabulary=49152).write_folder(folder))


def borrow_tokenizer(folder: Path) -> Path:
    """The converter accepts only tokenizers that it knows, so the model borrows the real one."""
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(agreement.real_model_folder() / file, folder / file)
    return folder


def convert_random_model(folder: Path, path: Path, *flags: str) -> Path:
    """Leaves the folder as it was."""
    file = folder / "config.json"
    config = json.loads(file.read_text())
    shown_type = STAND_IN_TYPES.get(config["model_type"], config["model_type"])
    file.write_text(json.dumps(config | {"model_type": shown_type}))
    convert(folder, path, *flags)
    file.write_text(json.dumps(config))
    return path
