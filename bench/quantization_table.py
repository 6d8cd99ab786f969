#!/usr/bin/env python3
"""Quantise a trained model with compressed-tensors, and print a Markdown table of KL divergences.

Each scheme's folder runs in Stoker on the CPU. The reference is transformers in 32-bit floats, on the weights
that compressed-tensors decodes from that folder. Both are compared with transformers on the unquantised
model, over the second half of sequences of 512 tokens.

    quantization_table.py HuggingFaceTB/SmolLM2-135M-Instruct --text FILE    (in .venv-oracles)
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tables import output_of, print_header, print_row

LENGTH = 512
SCORED = LENGTH // 2
Tensors = dict[str, torch.Tensor]

# Name -> the preset, the format, and changes to the preset. SmolLM2's rows are no multiple of 128.
SCHEMES: dict[str, tuple[str, str, dict[str, object]]] = {
    "int8, by row": ("W8A8", "int-quantized", {}),
    "FP8, by row": ("FP8_DYNAMIC", "float-quantized", {}),
    "NVFP4": ("NVFP4A16", "nvfp4-pack-quantized", {}),
    "int4, groups of 64, asymmetric": ("W4A16_ASYM", "pack-quantized", {"group_size": 64}),
    "MXFP4": ("MXFP4A16", "mxfp4-pack-quantized", {}),
}


def calibrate(weight: torch.Tensor, args: QuantizationArgs) -> Tensors:
    """By each group's least and largest weight."""
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    whole = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), args, global_scale=whole)
    parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    return parts if whole is None else parts | {"weight_global_scale": whole}


def write_quantised(original: Path, folder: Path, form: str, scheme: QuantizationScheme) -> Tensors:
    """Returns the decoded weights."""
    compressor = BaseCompressor.get_value_from_registry(form)
    stored: Tensors = {}
    decoded: Tensors = {}
    for name, weight in load_file(original / "model.safetensors").items():
        parts = {"weight": weight}
        if name.endswith("_proj.weight"):
            parts = compressor.compress(calibrate(weight, scheme.weights), scheme)
            decoded[name] = compressor.decompress(parts, scheme)["weight"]
        stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    save_file(stored, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    groups = {"group_0": scheme.model_dump(mode="json")}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": groups,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(original / "tokenizer.json", folder / "tokenizer.json")
    return decoded


def divergence(expected: torch.Tensor, logits: torch.Tensor) -> float:
    pair = (logits.log_softmax(-1).flatten(0, 1), expected.log_softmax(-1).flatten(0, 1))
    return float(torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hugging Face repo id, with its weights in one file")
    parser.add_argument("--stoker", type=Path, default=Path(__file__).parents[1] / "build/logits_probe")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--sequences", type=int, default=4)
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    original = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    ids = transformers.AutoTokenizer.from_pretrained(original)(args.text.read_text()).input_ids
    if len(ids) < args.sequences * LENGTH:
        parser.error(f"{args.text} has {len(ids)} tokens, and {args.sequences * LENGTH} are needed")
    tokens = torch.tensor(ids[: args.sequences * LENGTH]).view(-1, LENGTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    expected = model(tokens, logits_to_keep=SCORED).logits

    print_header("Scheme", "KL, transformers", "KL, Stoker", "Ratio")
    for name, (preset, form, changes) in SCHEMES.items():
        scheme = preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        with tempfile.TemporaryDirectory() as folder:
            model.load_state_dict(write_quantised(original, Path(folder), form, scheme), strict=False)
            output = output_of(args.stoker, folder, LENGTH, SCORED, given=tokens.int().numpy().tobytes())
        theirs = divergence(expected, model(tokens, logits_to_keep=SCORED).logits)
        ours = divergence(expected, torch.tensor(np.frombuffer(output, np.float32)).view_as(expected))
        print_row(name, f"{theirs:.5f}", f"{ours:.5f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
