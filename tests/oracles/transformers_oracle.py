"""The scores that transformers gives in 32-bit floats. As a script, rewrites the records of them:

PYTHONPATH=tests python tests/oracles/transformers_oracle.py
"""

import json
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


def main() -> None:
    scores = {}
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            scores[name] = oracle_scores(load(write_folder(model, Path(folder))), agreement.random_prompt())
    real = agreement.real_model_folder()
    scores[REAL_MODEL] = oracle_scores(load(real), agreement.real_prompt(real))

    lines = [
        f'"{name}": {json.dumps(agreement.recorded_part(s).round(4).tolist())}' for name, s in scores.items()
    ]
    agreement.RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
