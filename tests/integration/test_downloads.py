"""`stoker pull`, `list` and `rm`, against a mock hub and huggingface_hub's own view of the cache."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir  # Before a test changes HF_ENDPOINT.
from support import random_encoders
from support.mock_hub import REPOSITORY, MockHub
from support.random_models import MODELS, write_folder
from support.server import ROOT, run_stoker

SAMPLES = ROOT / "tests" / "compatibility" / "0.1"


@pytest.fixture
def cache(tmp_path: Path) -> Path:
    return tmp_path / "home" / "hub"


@pytest.fixture
def hub(cache: Path, monkeypatch: pytest.MonkeyPatch):
    mock = MockHub()
    mock.files = {
        "m-Q4_K_M.gguf": (SAMPLES / "model.gguf").read_bytes(),
        "m-Q8_0.gguf": (SAMPLES / "hybrid.gguf").read_bytes(),
        "README.md": b"Read me.",
    }
    monkeypatch.setenv("HF_ENDPOINT", mock.url())
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield mock
    mock.close()


def succeed(*args: str) -> str:
    result = run_stoker(*args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def listed() -> list[str]:
    return [line.split()[0] for line in succeed("list").splitlines()[1:]]


def files_by_huggingface_hub(cache: Path) -> set[str]:
    scan = scan_cache_dir(cache)
    assert not scan.warnings
    return {file.file_name for repo in scan.repos for commit in repo.revisions for file in commit.files}


def test_models_are_pulled_listed_and_removed_one_by_one(hub, cache, tmp_path):
    folder = write_folder(MODELS["llama2"], tmp_path / "m")
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "No model has been downloaded" in succeed("list")
    succeed("pull", REPOSITORY, f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:q8_0")
    assert listed() == [REPOSITORY, f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q8_0"]

    hub.visits.clear()
    assert f"Removed {REPOSITORY}:Q8_0" in succeed("rm", f"{REPOSITORY}:q8_0")
    succeed("rm", REPOSITORY)
    assert files_by_huggingface_hub(cache) == {"m-Q4_K_M.gguf"}
    succeed("rm", f"hf.co/{REPOSITORY}:m-Q4_K_M.gguf")
    assert not list(cache.glob("models--*"))
    assert not hub.visits


def test_rm_keeps_what_other_programs_and_revisions_need(hub, cache):
    for name in ("README.md", "m-Q8_0.gguf"):
        hf_hub_download(REPOSITORY, name, cache_dir=cache, endpoint=hub.url(), token=False)
    hub.commit, hub.revision = "2" * 40, "v2"
    succeed("pull", f"{REPOSITORY}@v2:Q8_0")
    assert listed() == [f"{REPOSITORY}:Q8_0", f"{REPOSITORY}@v2:Q8_0"]
    assert "freed 0 B" in succeed("rm", f"{REPOSITORY}:Q8_0")
    assert listed() == [f"{REPOSITORY}@v2:Q8_0"]
    succeed("rm", f"{REPOSITORY}@v2:Q8_0")
    assert files_by_huggingface_hub(cache) == {"README.md"}


@pytest.mark.parametrize("at_once", [False, True])
def test_a_draft_head_goes_with_the_last_quantisation_that_it_serves(hub, cache, at_once):
    head = "MTP/mtp-m-Q8_0.gguf"
    hub.files[head] = b"A head."
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", head):
        hf_hub_download(REPOSITORY, name, cache_dir=cache, endpoint=hub.url(), token=False)
    names = [f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q8_0"]
    assert listed() == names
    if not at_once:
        succeed("rm", names.pop())
        assert files_by_huggingface_hub(cache) == {"m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"}
    succeed("rm", *names)
    assert not list(cache.glob("models--*"))


def test_rm_spares_a_folder_that_a_snapshot_links_to(hub, cache, tmp_path):
    own = write_folder(MODELS["llama2"], tmp_path / "own")
    before = sorted(own.iterdir())
    repository = cache / "models--org--model"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(hub.commit)
    (repository / "snapshots" / hub.commit).symlink_to(own)
    assert "freed 0 B" in succeed("rm", REPOSITORY)
    assert sorted(own.iterdir()) == before
    assert not repository.exists()


def test_rm_lets_go_of_a_file_in_the_store_for_all_repositories(hub, cache):
    succeed("pull", REPOSITORY)
    (blob,) = cache.glob("models--*/blobs/*")
    stored = cache / "blobs" / "ab" / ("ab" * 32)
    stored.parent.mkdir(parents=True)
    blob.symlink_to(Path("../..") / blob.rename(stored).relative_to(cache))
    assert "hf cache prune" in succeed("rm", REPOSITORY)
    assert stored.exists()
    assert not list(cache.glob("models--*"))


def test_an_interrupted_download_is_shown_and_can_be_removed(hub, cache):
    succeed("pull", REPOSITORY)
    (cache / "models--org--model" / "blobs" / "abc.incomplete").write_bytes(bytes(2048))
    assert "2.0 KiB  incomplete" in succeed("list")
    assert "incomplete download" in succeed("rm", REPOSITORY)
    assert listed() == [f"{REPOSITORY}:Q4_K_M"]


@pytest.mark.parametrize("wrong", ["org/other", f"{REPOSITORY}:Q8_0", "../model", "/tmp"])
def test_one_wrong_name_removes_nothing(hub, wrong):
    succeed("pull", REPOSITORY)
    result = run_stoker("rm", REPOSITORY, wrong)
    assert result.returncode == 1
    assert wrong in result.stderr
    assert listed() == [f"{REPOSITORY}:Q4_K_M"]


def publish_encoder(hub: MockHub, name: str, folder: Path) -> None:
    random_encoders.write_folder(random_encoders.ENCODERS[name], folder)
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("name", ["bert-score", "qwen3-reranker"])
def test_a_reranker_is_planned_before_its_download_as_after(hub, name, tmp_path):
    publish_encoder(hub, name, tmp_path / "m")
    remote, local = (succeed("plan", model, "--device", "cpu") for model in (REPOSITORY, tmp_path / "m"))
    assert remote.splitlines()[0] == local.splitlines()[0]


def test_pull_adds_the_pooling_files_that_transformers_left_out(hub, cache, tmp_path):
    publish_encoder(hub, "bert-cls", tmp_path / "m")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        file = hf_hub_download(REPOSITORY, name, cache_dir=cache, endpoint=hub.url(), token=False)
    assert "`stoker pull`" in run_stoker("plan", Path(file).parent).stderr
    succeed("pull", REPOSITORY)
    succeed("plan", Path(file).parent)


def test_pull_takes_no_path(hub):
    result = run_stoker("pull", SAMPLES / "model.gguf")
    assert result.returncode == 2
    assert "is a path" in result.stderr
