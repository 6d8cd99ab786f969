"""GGUF files made or read by llama.cpp's compiled programs.

STOKER_LLAMA_CPP names its source tree. Its programs are sought in build/bin there, then on the PATH.
"""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from llama_cpp_converter import TREE, convert, convert_random_model, convertible_folder, convertible_qwen4
from servers import running
from support import agreement
from support.agreement import Gap, tolerance
from support.random_models import MODELS
from transformers_oracle import load, oracle_scores

PROMPT_LENGTH = 600

pytestmark = pytest.mark.skipif("STOKER_LLAMA_CPP" not in os.environ, reason="STOKER_LLAMA_CPP is not set")


def tool(name: str) -> str:
    return shutil.which(name, path=TREE / "build/bin") or name


def run_tool(name: str, *arguments: object) -> None:
    subprocess.run([tool(name), *map(str, arguments)], check=True, capture_output=True)


def load_with_weights_of(folder: Path, path: Path) -> transformers.PreTrainedModel:
    """The Llama in `folder` with a GGUF's weights, so that the loss from quantising is on both sides."""
    model = load(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).swapaxes(1, 2)
        parameter.data = values.reshape(parameter.shape)
    return model


@pytest.fixture(scope="module")
def real_gguf(tmp_path_factory):
    return convert(agreement.real_model_folder(), tmp_path_factory.mktemp("gguf") / "real.gguf")


@pytest.mark.parametrize(
    "mix", ["F16", "Q8_0", "Q4_K_M", "Q5_K_M", "Q4_1", "Q3_K_M", "Q2_K", "IQ4_XS", "IQ3_S"]
)
def test_the_real_model_agrees_quantised_and_split(mix, real_gguf, tmp_path):
    run_tool("llama-quantize", real_gguf, tmp_path / "whole.gguf", mix)
    run_tool("llama-gguf-split", "--split-max-tensors", 100, tmp_path / "whole.gguf", tmp_path / "part")
    folder = agreement.real_model_folder()
    prompt = agreement.real_prompt(folder)[:PROMPT_LENGTH]
    expected = oracle_scores(load_with_weights_of(folder, tmp_path / "whole.gguf"), prompt)
    scores = agreement.served_scores(tmp_path / "part-00001-of-00003.gguf", prompt)
    assert Gap.between(scores, expected).within(
        agreement.REAL_TOLERANCE if mix == "F16" else agreement.REAL_QUANTISED_TOLERANCE
    )


def llama_server_continuation(path: Path, prompt: list[int]) -> tuple[list[int], np.ndarray]:
    """Sampled tokens, and their log-probabilities before sampling."""
    launch = [tool("llama-server"), "-m", str(path), "-c", "4352", "-t", "1", "-dev", "none"]
    with running(launch) as (_, client):
        # Early tokens are letters and signs, so that the reply is UTF-8 and has an entry for each token.
        bias = [[token, 100] for token in range(40, 100)]
        body = {"prompt": prompt, "n_predict": 100, "n_probs": 1, "seed": 1, "logit_bias": bias}
        steps = client.post("/completion", json=body).raise_for_status().json()["completion_probabilities"]
    return [step["id"] for step in steps], np.array([step["logprob"] for step in steps])


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen4"])
def test_a_converted_hybrid_agrees_with_transformers_and_llama_server(name, tmp_path):
    folder = (
        convertible_qwen4(tmp_path / "folder")
        if name == "qwen4"
        else convertible_folder(MODELS[name], tmp_path / "folder")
    )
    oracle, routed = load(folder), name != "qwen3.5"
    path = convert_random_model(folder, tmp_path / "m.gguf")
    generated, peer_scores = llama_server_continuation(path, agreement.random_prompt())
    prompt = agreement.random_prompt() + generated
    scores = agreement.served_scores(path, prompt)
    assert Gap.between(scores, oracle_scores(oracle, prompt), routed).within(tolerance(quantised=False))
    own_scores = scores[-agreement.DECODE_STEPS - len(generated) : -agreement.DECODE_STEPS]
    assert Gap.between(own_scores, peer_scores, routed).within(tolerance(quantised=False))
