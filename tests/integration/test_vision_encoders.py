"""Finding a model's mmproj file, and planning for its encoder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.mock_hub import REPOSITORY, MockHub
from support.pictures import picture, showing
from support.random_vision import QWEN, VISION_MODELS
from support.server import ROOT, Server, run_stoker

RUNS = "The vision encoder runs"


def plan_of(model: object, *flags: object) -> str:
    result = run_stoker("plan", model, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    return " ".join(result.stdout.split())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", mock.url())
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home/hub"))
    yield mock
    mock.close()


def cached_names(tmp_path: Path) -> set[str]:
    return {path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*")}


def test_a_hub_name_brings_the_encoder_along(hub, tmp_path):
    mmproj = QWEN.write_mmproj(tmp_path / "a").read_bytes()
    hub.files = {"Owl-Q4_K_M.gguf": QWEN.write_gguf(tmp_path / "b").read_bytes()}
    hub.files |= {
        f"mmproj-{tag}.gguf": mmproj if tag == "F16" else b"other" for tag in ("F16", "F32", "Q8_0")
    }
    assert RUNS in plan_of(REPOSITORY)
    with Server(REPOSITORY, "--no-mmproj"):
        assert cached_names(tmp_path) == {"Owl-Q4_K_M.gguf"}
    assert run_stoker("pull", REPOSITORY).returncode == 0
    assert cached_names(tmp_path) == {"Owl-Q4_K_M.gguf", "mmproj-F16.gguf"}
    with Server(REPOSITORY, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert server.chat(showing(picture(64, 64)), max_tokens=1)["usage"]["completion_tokens"] == 1


def test_an_encoder_of_another_kind_is_not_downloaded(hub, tmp_path):
    mmproj = QWEN.write_mmproj(tmp_path / "a", {"projector_type": "pixtral"})
    hub.files = {
        "m.gguf": QWEN.write_gguf(tmp_path / "b").read_bytes(),
        "mmproj-F16.gguf": mmproj.read_bytes(),
    }
    with Server(REPOSITORY) as server:
        assert '"pixtral" projector' in server.log
    assert cached_names(tmp_path) == {"m.gguf"}


def test_a_folder_that_was_cached_without_its_processor_still_starts_offline(hub, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in QWEN.write_folder(tmp_path / "folder").iterdir()}
    assert "up to 48 tokens" in plan_of(REPOSITORY)
    assert run_stoker("pull", REPOSITORY).returncode == 0
    next(tmp_path.glob("home/hub/*/snapshots/*/preprocessor_config.json")).unlink()
    with Server(REPOSITORY, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert RUNS in server.log


@pytest.mark.parametrize(
    ("name", "other_model", "is_taken"),
    [
        ("mmproj-F16.gguf", "Owl-7B-Q8_0.gguf", True),
        ("mmproj-model-f16.gguf", None, True),
        ("mmproj-F16.gguf", "Lark-7B-Q8_0.gguf", False),
        ("mmproj-Owl-7B-f16.gguf", "Lark-7B-Q8_0.gguf", True),
        ("Owl-7B.mmproj-Q8_0.gguf", "Lark-7B-Q8_0.gguf", True),
        ("mmproj-Lark-7B-f16.gguf", None, False),
    ],
)
def test_a_file_beside_the_model_is_taken_only_if_it_must_be_the_models(
    name, other_model, is_taken, tmp_path
):
    QWEN.write_mmproj(tmp_path / name)
    if other_model:
        (tmp_path / other_model).touch()
    plan = plan_of(QWEN.write_gguf(tmp_path / "Owl-7B-Q4_K_M.gguf"))
    assert (RUNS if is_taken else "Name one with --mmproj") in plan


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"vision.projection_dim": 4096}, "is for a model of width 4096"),
        ({"projector_type": "idefics3"}, 'is a "idefics3" projector'),
        ({"vision.n_wa_pattern": 8}, "sets clip.vision.n_wa_pattern"),
        ({"vision.block_count": 1}, "has tensor v.blk.1."),
        ({"vision.attention.head_count": 7}, "do not fit each other"),
    ],
)
def test_a_misfit_is_an_error_if_it_was_named_and_a_note_if_it_was_found(changes, complaint, tmp_path):
    model, mmproj = QWEN.write_gguf(tmp_path / "m.gguf"), QWEN.write_mmproj(tmp_path / "mmproj.gguf", changes)
    named = run_stoker("plan", model, "-mm", mmproj)
    assert named.returncode != 0 and complaint in named.stderr
    assert complaint in plan_of(model)


def test_the_processor_may_lie_in_the_file_that_transformers_5_writes(tmp_path):
    folder = VISION_MODELS["llama3"].write_folder(tmp_path)
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    assert "up to 40 tokens" in plan_of(folder)
    (folder / "processor_config.json").write_text(
        json.dumps({"image_processor": processor | {"do_image_splitting": False}})
    )
    assert "up to 4 tokens" in plan_of(folder)


@pytest.fixture(scope="module")
def large(tmp_path_factory) -> Path:
    """The headers of Qwen3.8-27B and its encoder."""
    folder = tmp_path_factory.mktemp("large")
    for arguments in (["q4_k_m", folder / "m.gguf"], ["f16", folder / "mmproj-F16.gguf", "--mmproj"]):
        subprocess.run(
            [sys.executable, ROOT / "bench/shape_gguf.py", "qwen35-27b", *arguments, "--sparse"], check=True
        )
    return folder / "m.gguf"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu-memory 80GiB", "on the GPU, and an image takes up to 16,384"),
        ("--gpu-memory 28GiB", "on the GPU, and an image takes up to 2,048"),
        ("--gpu-memory 12GiB", "on the CPU, and an image takes up to 2,048"),
        ("--gpu-memory 12GiB --mmproj-offload", "on the GPU"),
        (
            "--gpu-memory 80GiB --no-mmproj-offload --image-max-tokens 500",
            "on the CPU, and an image takes up to 500",
        ),
        ("--device cpu", "on the CPU, and an image takes up to 4,096"),
    ],
)
def test_the_encoder_takes_only_the_room_that_text_can_spare(large, flags, expected):
    assert expected in plan_of(large, "--ram", "64GiB", *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--limit-mm-per-prompt 0",
        '--limit-mm-per-prompt {"image":0}',
        "--limit-mm-per-prompt image=0,video=0",
        "--limit-mm-per-prompt.image 0",
        "--language-model-only",
        "--no-mmproj",
    ],
)
def test_without_images_the_encoder_takes_no_memory(large, flags, tmp_path):
    (tmp_path / "m.gguf").symlink_to(large)
    machine = ["--ram", "64GiB", "--gpu-memory", "80GiB", "--json"]
    alone = json.loads(plan_of(tmp_path / "m.gguf", *machine))["gpus"]
    assert (
        json.loads(plan_of(large, *machine, *flags.split()))["gpus"]
        == alone
        != json.loads(plan_of(large, *machine))["gpus"]
    )
