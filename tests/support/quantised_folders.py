"""The random models of random_models.py with their projections in the schemes of bench/shape_folder.py."""

import json
import math
from pathlib import Path

import numpy as np
import shape_folder
from shape_folder import SCHEMES, Parts, Tensor, repeated
from support.agreement import QUANTISED_TOLERANCE, Gap
from support.model_probe import output_of
from support.random_models import MODELS, RandomModel, tensor_list, write_folder
from support.random_weights import Type, from_values
from support.server import DEVICE

DENSE = MODELS["llama3"]
SPARSE = MODELS["qwen3-moe"].with_config(moe_intermediate_size=128)


def tolerance_of(scheme: str) -> Gap:
    """A GPU may round activations to FP8. Doing that in transformers moves DENSE by up to Gap(0.10, 0.56)."""
    return Gap(0.15, 1) if DEVICE == "cuda" and "fp8" in scheme else QUANTISED_TOLERANCE


def quantised_tensors(model: RandomModel, *schemes: str) -> Parts:
    """The layers take the schemes in turn."""
    weights, tensors = model.weights(), {}
    for name, shape, deviation in tensor_list(model):
        if name.endswith("_proj.weight"):
            scheme = SCHEMES[schemes[int(name.split(".")[2]) % len(schemes)]]
            tensors |= shape_folder.quantised(name.removesuffix(".weight"), scheme, *shape, deviation)
        else:
            tensors[name] = Tensor(weights[name].type.name, shape, repeated(weights[name].stored))
    return tensors


def write_quantised(
    model: RandomModel, scheme: str, folder: Path, tensors: Parts | None = None, **options
) -> Path:
    """`options` add to the scheme's quantization_config."""
    config = model.config | {"quantization_config": SCHEMES[scheme].config | options}
    write_folder(RandomModel(model.name, config, model.types), folder)
    shape_folder.write_safetensors(folder / "model.safetensors", tensors or quantised_tensors(model, scheme))
    return folder


def decoded_by_stoker(model: Path) -> dict[str, np.ndarray]:
    numbers, tensors = np.frombuffer(output_of("decode", model), np.float32), {}
    for name, shape in json.loads(output_of("shapes", model)):
        own, numbers = np.split(numbers, [math.prod(shape)])
        tensors[name] = own.reshape(shape)
    return tensors


def write_float_twin(model: RandomModel, values: dict[str, np.ndarray], folder: Path) -> Path:
    return write_folder(model, folder, {name: from_values(array, Type.F32) for name, array in values.items()})
