"""Gemma 4, gpt-oss, Muse-Glimmer and Qwen3-Next against transformers. As a script, rewrites the records:

PYTHONPATH=tests python tests/oracles/test_family_oracles.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from llama_cpp_converter import convert, needs_converter
from support import agreement
from support.agreement import Gap, tolerance
from support.random_families import (
    FAMILY_MODELS,
    PROMPT,
    RECORDS,
    pack_experts,
    recorded_part,
    recorded_scores,
)
from transformers_oracle import oracle_scores

SMALL_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def load_family(folder: Path) -> transformers.PreTrainedModel:
    """Muse-Glimmer comes only with a vision tower, which text does not touch."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForCausalLM
    if config.model_type == "muse_glimmer":
        kind = transformers.AutoModelForImageTextToText
        config.vision_config = type(config.vision_config)(**SMALL_VISION)
    model, report = kind.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert all("vision" in name for names in report.values() for name in names), report
    return model


def scores_of(name: str, folder: Path) -> np.ndarray:
    return recorded_part(oracle_scores(load_family(FAMILY_MODELS[name].write_folder(folder)), PROMPT))


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_the_record_is_that_of_transformers(name, tmp_path):
    np.testing.assert_allclose(recorded_scores(name), scores_of(name, tmp_path), atol=1e-3)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small", "gpt-oss"])
def test_a_folder_that_transformers_has_saved_agrees(name, tmp_path):
    folder = FAMILY_MODELS[name].write_folder(tmp_path)
    load_family(folder).save_pretrained(folder)
    scores = recorded_part(agreement.served_scores(folder, PROMPT))
    assert Gap.between(scores, recorded_scores(name), FAMILY_MODELS[name].is_routed).within(tolerance(False))


def write_gemma_tokenizer(size: int, folder: Path) -> None:
    """The converter wants one with SentencePiece's spelling, and does not look further."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\u2581a"]
    tokens += [f"t{number}" for number in range(size - len(tokens))]
    ids = {text: number for number, text in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, [("\u2581", "a")], unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GemmaTokenizer"}))


def convertible_family(name: str, folder: Path) -> Path:
    if name.startswith("gemma4"):
        write_gemma_tokenizer(512, FAMILY_MODELS[name].write_folder(folder))
        return folder
    FAMILY_MODELS[name].with_config(vocab_size=49152).write_folder(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(agreement.real_model_folder() / file, folder / file)
    return folder


@needs_converter
@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, "") for name in FAMILY_MODELS] + [("gemma4-small", "--fuse-qkv"), ("gpt-oss", "--fuse-qkv")],
)
def test_a_converted_file_agrees(name, flags, tmp_path):
    folder = convertible_family(name, tmp_path / "folder")
    path = convert(folder, tmp_path / "m.gguf", *flags.split())
    prompt = PROMPT[:300]
    scores, expected = agreement.served_scores(path, prompt), oracle_scores(load_family(folder), prompt)
    assert Gap.between(scores, expected, FAMILY_MODELS[name].is_routed).within(tolerance(quantised=False))


@needs_converter
def test_a_file_converted_from_mxfp4_agrees(tmp_path):
    folder, prompt = convertible_family("gpt-oss", tmp_path / "folder"), PROMPT[:300]
    expected = oracle_scores(load_family(folder), prompt)
    scores = agreement.served_scores(convert(pack_experts(folder), tmp_path / "m.gguf"), prompt)
    assert Gap.between(scores, expected, routed=True).within(tolerance(quantised=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        records = {name: scores_of(name, Path(folder, name)).round(4).tolist() for name in FAMILY_MODELS}
    lines = [f'"{name}": {json.dumps(record)}' for name, record in records.items()]
    RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
