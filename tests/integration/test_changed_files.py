"""A model's file changes under a running server."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from support.random_models import MODELS, write_gguf
from support.server import DEVICE, Server, wait_until

REQUEST = {"prompt": list(range(1, 100)), "max_tokens": 4, "temperature": 0, "logprobs": 0}

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has its own copy of the weights")


def overwrite(path: Path, other: Path) -> None:
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def overwrite_and_keep_the_date(path: Path, other: Path) -> None:
    before = path.stat()
    overwrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path: Path, _: Path) -> None:
    os.truncate(path, 100)


def rename_over(path: Path, other: Path) -> None:
    path.chmod(0o400)
    other.rename(path)


def write_pair(name: str, folder: Path) -> tuple[Path, Path]:
    """Two files that differ only in their weights."""
    model = MODELS[name]
    return write_gguf(model, folder / "m.gguf"), write_gguf(
        replace(model, name="other"), folder / "other.gguf"
    )


def answer(server: Server, **fields) -> list:
    return server.post("/v1/completions", **REQUEST, **fields)["choices"]


@pytest.mark.parametrize("change", [overwrite, overwrite_and_keep_the_date, truncate])
def test_a_server_that_runs_from_the_file_stops_and_says_why(change, tmp_path):
    path, other = write_pair("qwen3", tmp_path)
    with Server(path, "--load-mode", "mmap") as server:
        endless = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}
        with server.stream("/v1/completions", **endless) as events:
            next(events)
            change(path, other)
            assert "m.gguf was" in list(events)[-1]["error"]["message"]
        assert server.process.wait(30) == 1
        assert "m.gguf was" in server.log


def test_an_idle_server_notices_too(tmp_path):
    path, other = write_pair("qwen3", tmp_path)
    with Server(path, "--load-mode", "mmap") as server:
        overwrite(path, other)
        assert server.process.wait(30) == 1
        assert "m.gguf was modified" in server.log


@pytest.mark.parametrize(
    ("name", "mode", "change"),
    [("qwen3", "mmap", rename_over), ("qwen3", "read", truncate), ("qwen3.5-moe", "read", overwrite)],
)
def test_a_server_whose_weights_are_untouched_goes_on(name, mode, change, tmp_path):
    path, other = write_pair(name, tmp_path)
    with Server(path, "--load-mode", mode) as server:
        before = answer(server, cache_salt="before")
        change(path, other)
        assert answer(server, cache_salt="after") == before


def test_a_file_that_changes_during_the_start_ends_it(tmp_path):
    path, other = write_pair("qwen3", tmp_path)
    with Server(path, "--load-mode", "read", "--load-bandwidth", "500KB", wait=False) as server:
        wait_until(lambda: "Loading" in server.log)
        overwrite(path, other)
        assert server.process.wait(30) == 1
        assert "m.gguf was modified" in server.log


def test_the_disk_cache_gets_nothing_from_a_changed_file(tmp_path):
    path, other = write_pair("qwen3", tmp_path)
    original = Path(shutil.copy(path, tmp_path / "original.gguf"))
    flags = ["--load-mode", "mmap", "--cache-dir", tmp_path / "cache"]
    with Server(path, *flags) as server:
        server.wait_for_tier("disk")
        right = answer(server, cache_salt="untouched")
        overwrite(path, other)
        with suppress(httpx.TransportError):  # It may have stopped already.
            assert server.http.post("/v1/completions", json=REQUEST).status_code >= 500
    overwrite(path, original)
    with Server(path, *flags) as server:
        server.wait_for_tier("disk")
        assert answer(server) == right


def test_weights_that_were_copied_are_not_cached_under_the_fingerprint_of_a_newer_file(tiny_model, tmp_path):
    path = Path(shutil.copy(tiny_model, tmp_path))
    Path(f"{path}.stages.json").write_text(
        '{"version": 1, "layers": 4, "first_late_layer": 1, "late_layers": 2}'
    )
    # The weights are hashed once the last stage is in use.
    with Server(
        path, "--load-mode", "read", "--progressive-manual", "--cache-dir", tmp_path / "cache"
    ) as server:
        wait_until(lambda: "Stage 3 has arrived" in server.log)
        truncate(path, path)
        for _ in range(2):
            server.post("/stages/next")
        wait_until(lambda: "The disk cache is off: the model file tiny.gguf was cut short" in server.log)
        assert answer(server)
    assert not list((tmp_path / "cache").rglob("*.kv"))
