"""The records of models that read images, the sizes of images, and the converter's mmproj files."""

import random

import numpy as np
import pytest
from llama_cpp_converter import convert, needs_converter
from PIL import Image
from support.agreement import FLOAT_TOLERANCE, Gap
from support.pictures import showing
from support.random_vision import QWEN, REAL_VISION_MODEL, VISION_MODELS, recorded, served_record
from support.server import Server
from vision_oracle import inputs_for, oracle_record, real_record


@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_record_is_what_transformers_gives(name, tmp_path):
    record = oracle_record(VISION_MODELS[name], VISION_MODELS[name].write_folder(tmp_path))
    assert record["prompt_tokens"] == recorded(name)["prompt_tokens"]
    np.testing.assert_allclose(record["scores"], recorded(name)["scores"], atol=2e-3)


def test_the_description_is_what_transformers_gives():
    assert real_record() == recorded(REAL_VISION_MODEL)


@pytest.mark.parametrize("model", [QWEN, VISION_MODELS["llama3"]], ids=["qwen", "idefics3"])
def test_an_image_of_any_size_has_the_processors_tokens(model, tmp_path):
    rng = random.Random(0)
    folder = model.write_folder(tmp_path)
    sizes = [
        (80, 80),
        (112, 48),
        (1, 200),
        (400, 2),
        *((rng.randint(4, 700), rng.randint(4, 700)) for _ in range(60)),
    ]
    with Server(folder) as server:
        for size in sizes:
            contents = [Image.new("RGB", size), "What is it?"]
            expected = inputs_for(model, folder, contents)["input_ids"][0].tolist()
            assert server.post("/tokenize", messages=showing(*contents))["tokens"] == expected, size


@needs_converter
@pytest.mark.parametrize("name", ["qwen3.5-narrow", "llama3"])
def test_a_converted_encoder_agrees(name, tmp_path):
    model = VISION_MODELS[name]
    mmproj = convert(model.write_folder(tmp_path / "folder"), tmp_path / "mmproj-m.gguf", "--mmproj")
    # The converter leaves out Qwen's bounds on pixels.
    bounds = ["--image-min-tokens", 4, "--image-max-tokens", 48] if model.is_qwen else []
    scores, tokens = served_record(model.write_gguf(tmp_path / "m.gguf"), "--mmproj", mmproj, *bounds)
    assert tokens == recorded(name)["prompt_tokens"]
    assert Gap.between(scores, np.array(recorded(name)["scores"])).within(FLOAT_TOLERANCE)
