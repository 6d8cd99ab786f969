"""The Qwen4 family against transformers and llama.cpp. As a script, rewrites the record of transformers:

PYTHONPATH=tests python tests/oracles/test_qwen4_oracles.py
"""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from llama_cpp_converter import convert_random_model, convertible_qwen4, needs_converter
from support import agreement, draft_heads, random_qwen4
from support.agreement import Gap, tolerance
from support.random_qwen4 import PROMPT, Qwen4
from transformers.modeling_layers import MtpModel
from transformers_oracle import load, oracle_scores

GROUP = random_qwen4.SETTINGS["indexer_compress_ratio"]


@torch.inference_mode()
def oracle_groups(folder: Path) -> list[list[int]]:
    """As random_qwen4.selected_groups. The indexer lists tokens, with those of the unfinished group last."""
    model, chosen = load(folder), []
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.indexer.register_forward_hook(
                lambda _, __, tokens: chosen.extend(tokens[0].tolist())
            )
    model(torch.tensor([PROMPT]), use_cache=False)
    return [sorted({token // GROUP for token in row[: 1 - GROUP] if token >= 0}) for row in chosen]


@torch.inference_mode()
def oracle_draft_logits(folder: Path) -> np.ndarray:
    """As draft_heads.draft_logits. The head takes the streams as they enter the last mixer, its own too."""
    model, streams = load(folder), []
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = ["indexed_attention"]
    head = MtpModel.from_pretrained(model)
    for mixer in (model.model.hyper_connection_mixer, head.layers[0].hyper_connection_mixer):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    tokens = torch.tensor([draft_heads.TOKENS])
    model.model(tokens[:, :-1], use_cache=False)
    hidden, rows = streams[-1], []
    for _ in range(draft_heads.DEPTH):
        positions = torch.arange(hidden.shape[1])[None]
        last = head.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:])[:, -1:]
        rows.append(model.lm_head(last)[0, 0])
        hidden = torch.cat([hidden, streams[-1][:, -1:]], dim=1)
        tokens = torch.cat([tokens, rows[-1].argmax().view(1, 1)], dim=1)
    return torch.stack(rows).numpy()


def make_records(folder: Path) -> dict[str, list]:
    halved = Qwen4().write_folder(folder / "halved", indexer_budget=16)
    whole = Qwen4().write_folder(folder / "whole")
    return {
        "scores": oracle_scores(load(whole), PROMPT).round(4).tolist(),
        "scores with half the budget": oracle_scores(load(halved), PROMPT).round(4).tolist(),
        "groups": oracle_groups(whole)[::7],
        "draft logits": draft_heads.recorded_part(oracle_draft_logits(whole)).astype(float).round(4).tolist(),
    }


def test_the_record_is_that_of_transformers(tmp_path):
    records = make_records(tmp_path)
    assert records.pop("groups") == random_qwen4.recorded("groups")
    for name, numbers in records.items():
        np.testing.assert_allclose(random_qwen4.recorded(name), numbers, atol=1e-3)


def test_every_token_selects_the_same_groups(tmp_path):
    folder = Qwen4().write_folder(tmp_path)
    pairs = list(zip(random_qwen4.selected_groups(folder), oracle_groups(folder), strict=True))
    # The cache holds halves, so a near tie may swap one group.
    assert all(len(own) == len(theirs) and len(set(own) - set(theirs)) <= 1 for own, theirs in pairs)
    assert sum(own != theirs for own, theirs in pairs) <= 0.02 * len(pairs)


@needs_converter
def test_a_converted_file_agrees(tmp_path):
    path = convert_random_model(
        convertible_qwen4(tmp_path / "folder"), tmp_path / "m.gguf", "--outtype", "f32"
    )
    assert "blk.0.hc_attn_down_inject.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    expected = oracle_scores(load(tmp_path / "folder"), PROMPT)
    assert Gap.between(agreement.served_scores(path, PROMPT), expected, True).within(tolerance(False))
    logits = oracle_draft_logits(tmp_path / "folder")
    np.testing.assert_allclose(draft_heads.draft_logits(path), logits, atol=draft_heads.TOLERANCE)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = [f'"{name}": {json.dumps(record)}' for name, record in make_records(Path(folder)).items()]
    random_qwen4.RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
