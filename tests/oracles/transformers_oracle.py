"""The scores that transformers gives in 32-bit floats. As a script, rewrites the records of all models,
or of those named:

PYTHONPATH=tests python tests/oracles/transformers_oracle.py [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from support import agreement
from support.random_models import MODELS, write_folder
from support.server import REAL_MODEL


def load(folder: Path) -> transformers.PreTrainedModel:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.inference_mode()
def oracle_scores(model: transformers.PreTrainedModel, prompt: list[int]) -> np.ndarray:
    tokens = torch.tensor(prompt + [agreement.FORCED_TOKEN] * agreement.DECODE_STEPS)
    logits = model(tokens[None, :-1], use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none").double().numpy()


def scores_of(name: str) -> np.ndarray:
    if name == REAL_MODEL:
        real = agreement.real_model_folder()
        return oracle_scores(load(real), agreement.real_prompt(real))
    with tempfile.TemporaryDirectory() as folder:
        return oracle_scores(load(write_folder(MODELS[name], Path(folder))), agreement.random_prompt())


def main() -> None:
    names = [*MODELS, REAL_MODEL]
    records = json.loads(agreement.RECORDS.read_text())
    for name in sys.argv[1:] or names:
        records[name] = agreement.recorded_part(scores_of(name)).round(4).tolist()
    lines = [f'"{name}": {json.dumps(records[name])}' for name in names]
    agreement.RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
