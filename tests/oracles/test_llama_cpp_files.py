"""GGUF files made by llama.cpp's own tools.

STOKER_LLAMA_CPP names its source tree. Its programs are sought in build/bin there, then on the PATH.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from servers import running
from support import agreement
from support.agreement import Gap, tolerance
from support.random_models import MODELS, RandomModel, write_folder
from support.random_weights import Type, Weight, random_weight
from support.server import Server
from transformers_oracle import load, oracle_scores

TREE = Path(os.environ.get("STOKER_LLAMA_CPP", ""))
PROMPT_LENGTH = 600

pytestmark = pytest.mark.skipif("STOKER_LLAMA_CPP" not in os.environ, reason="STOKER_LLAMA_CPP is not set")


def convert(folder: Path, path: Path) -> Path:
    subprocess.run(
        [sys.executable, TREE / "convert_hf_to_gguf.py", folder, "--outtype", "bf16", "--outfile", path],
        check=True,
    )
    return path


def with_drafting_layer(model: RandomModel) -> dict[str, Weight]:
    """A copy of the last layer, where published hybrids have theirs for multi-token prediction."""
    weights, width = model.weights(), model.config["hidden_size"]
    last = f"model.layers.{model.config['num_hidden_layers'] - 1}."
    weights |= {
        name.replace(last, "mtp.layers.0."): w for name, w in weights.items() if name.startswith(last)
    }
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = weights["model.norm.weight"]
    return weights | {"mtp.fc.weight": random_weight("fc", (width, 2 * width), Type.BF16, 0.1)}


def convertible_folder(model: RandomModel, folder: Path) -> Path:
    """The converter accepts only tokenizers that it knows, so the model borrows the real one."""
    model = model.with_config(vocab_size=49152)
    write_folder(model, folder, with_drafting_layer(model) if model.hybrid else None)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(agreement.real_model_folder() / file, folder / file)
    return folder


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


def test_the_converted_real_model_chats_as_its_folder(real_gguf):
    messages = [{"role": "user", "content": "Grüße!  In 1984, what was the capital of France? 🦙\n"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(agreement.real_model_folder())
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    choices = []
    for model in (real_gguf, agreement.real_model_folder()):
        with Server(model) as server:
            assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == ids
            choices.append(server.chat(messages, max_tokens=16)["choices"])
    assert choices[0] == choices[1]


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


@pytest.mark.parametrize("name", ["llama3", "llama-linear", "qwen2", "qwen2-yarn", "qwen3-yarn"])
def test_a_converted_family_agrees(name, tmp_path):
    folder = convertible_folder(MODELS[name], tmp_path / "folder")
    prompt = agreement.random_prompt()[:PROMPT_LENGTH]
    scores = agreement.served_scores(convert(folder, tmp_path / "m.gguf"), prompt)
    assert Gap.between(scores, oracle_scores(load(folder), prompt)).within(tolerance(quantised=False))


def llama_server_continuation(path: Path, prompt: list[int]) -> tuple[list[int], np.ndarray]:
    """Sampled tokens, and their log-probabilities before sampling."""
    launch = [tool("llama-server"), "-m", str(path), "-c", "4352", "-t", "1", "-dev", "none"]
    with running(launch) as (_, client):
        # Early tokens are letters and signs, so that the reply is UTF-8 and has an entry for each token.
        bias = [[token, 100] for token in range(40, 100)]
        body = {"prompt": prompt, "n_predict": 100, "n_probs": 1, "seed": 1, "logit_bias": bias}
        steps = client.post("/completion", json=body).raise_for_status().json()["completion_probabilities"]
    return [step["id"] for step in steps], np.array([step["logprob"] for step in steps])


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_a_converted_hybrid_agrees_with_transformers_and_llama_server(name, tmp_path):
    folder = convertible_folder(MODELS[name], tmp_path / "folder")
    oracle, routed = load(folder), MODELS[name].experts > 0
    # For the type with experts, transformers forces Qwen's tokenizer. The converter goes by `architectures`.
    config = folder / "config.json"
    config.write_text(config.read_text().replace("qwen3_5_moe_text", "qwen3_5_text"))
    path = convert(folder, tmp_path / "m.gguf")
    generated, peer_scores = llama_server_continuation(path, agreement.random_prompt())
    prompt = agreement.random_prompt() + generated
    scores = agreement.served_scores(path, prompt)
    assert Gap.between(scores, oracle_scores(oracle, prompt), routed).within(tolerance(quantised=False))
    own_scores = scores[-agreement.DECODE_STEPS - len(generated) : -agreement.DECODE_STEPS]
    assert Gap.between(own_scores, peer_scores, routed).within(tolerance(quantised=False))
