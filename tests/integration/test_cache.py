"""The prefix cache in RAM and on disk, with its faults."""

import os
import random
import re
import resource
import shlex
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
from shape_folder import scales
from support.quantised_folders import DENSE, quantised_tensors, write_quantised
from support.random_models import write_folder
from support.server import DEVICE, STOKER, Server, run_stoker, wait_until

PAGE_BYTES = 32 * 1024  # Of the tiny model.
PAGES = 20
CACHED = 16 * PAGES
SMALL_POOL = ("--kv-cache-memory-bytes", (PAGES + 2) * PAGE_BYTES)


def prompt(seed, pages=PAGES):
    return random.Random(seed).choices(range(300, 4000), k=16 * pages + 5)


def ask(server, seed, **fields):
    """The output, and how many tokens came from the cache."""
    reply = server.complete(prompt(seed), max_tokens=4, logprobs=3, ignore_eos=True, **fields)
    choice = reply["choices"][0]
    # A GPU's sums depend on how the prompt is cut into steps.
    output = (choice["text"], choice["logprobs"]) if DEVICE == "cpu" else choice["finish_reason"]
    return output, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def serve(model, folder, *args, **options):
    server = Server(model, "--cache-dir", folder, "--cache-ram", 0, *args, **options)
    server.wait_for_tier("disk")
    return server


def page_files(folder):
    """From a sequence's end to its start."""
    return sorted(folder.glob("*/*.kv"), key=lambda path: path.stat().st_mtime_ns)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def cold(tiny):
    return [ask(tiny, seed, cache_salt="cold")[0] for seed in range(3)]


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache") / "made by stoker"
    with serve(tiny_model, folder) as server:
        ask(server, 0)
    return folder


@pytest.fixture
def filled(original, tmp_path):
    """A folder that holds the prompt of seed 0."""
    return Path(shutil.copytree(original, tmp_path / "cache"))


@pytest.mark.parametrize("kv_type", ["auto", "q8", "q4"])
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_restore_gives_the_output_of_a_cold_run(tiny_model, tmp_path, tier, kv_type):
    flags = (
        ["--cache-ram", "8MiB"] if tier == "ram" else ["--cache-ram", 2 * PAGE_BYTES, "--cache-dir", tmp_path]
    )
    if tier == "disk" and DEVICE != "cpu":
        pytest.skip("a GPU does not wait for so little RAM to drain")
    with Server(tiny_model, *SMALL_POOL, "--kv-cache-dtype", kv_type, *flags) as server:
        server.wait_for_tier(tier)
        first, cached = ask(server, 0)
        assert cached == 0
        for seed in range(1, 6):  # The pool holds nearly four prompts in q4.
            ask(server, seed)
        assert ask(server, 0) == (first, CACHED)
        assert server.tier_metric("hit_tokens_total", tier) == CACHED
        assert 0 < server.tier_metric("bytes", tier) <= server.tier_metric("capacity_bytes", tier)
        assert ask(server, 0, cache_salt="another tenant") == (first, 0)


def test_q8_nearly_doubles_the_pool(tiny_model):
    with Server(tiny_model, "--kv-cache-memory-bytes", 17 * PAGE_BYTES, "--kv-cache-dtype", "q8") as server:
        assert 'num_gpu_blocks="32"' in server.http.get("/metrics").text


def test_a_restart_finds_the_prompt_unless_the_salt_differs(tiny_model, filled, cold):
    with serve(tiny_model, filled) as server:
        assert ask(server, 0, cache_salt="another tenant") == (cold[0], 0)
        assert ask(server, 0) == (cold[0], CACHED)


def test_sigterm_flushes_the_pool_and_ram(tiny_model, tmp_path, cold):
    flags = (*SMALL_POOL, "--max-num-batched-tokens", 32, "--cache-ram", "512MiB")
    with serve(tiny_model, tmp_path, *flags) as server:
        for seed in range(3):
            ask(server, seed)
        assert not page_files(tmp_path)
    assert server.process.returncode == 0
    with serve(tiny_model, tmp_path, *flags) as server:
        assert [ask(server, seed) for seed in range(3)] == [(output, CACHED) for output in cold]


def test_files_are_private(original):
    assert {stat.S_IMODE(path.stat().st_mode) for path in [original, *original.rglob("*")]} == {0o700, 0o600}


def flip_a_weight(reader):
    reader.tensors[len(reader.tensors) // 2].data.reshape(-1).view("uint8")[100] ^= 1


def change_positions(reader):
    field = reader.fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] *= 2


@pytest.mark.parametrize("change", [flip_a_weight, change_positions, "q8", None])
def test_only_the_same_weights_and_settings_match(tiny_model, filled, tmp_path, change):
    model = shutil.copy(tiny_model, tmp_path)
    if callable(change):
        reader = gguf.GGUFReader(model, "r+")
        change(reader)
        reader.data.flush()
    with serve(model, filled, "--kv-cache-dtype", "q8" if change == "q8" else "auto") as server:
        assert ask(server, 0)[1] == (0 if change else CACHED)


def test_other_scales_and_rounding_to_fp8_do_not_match(tmp_path):
    def cached_tokens(model, *flags):
        with serve(model, tmp_path / "cache", *flags) as server:
            return server.complete([7] * 40, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    tensors = quantised_tensors(DENSE, "nvfp4_modelopt")
    folder = write_quantised(DENSE, "nvfp4_modelopt", tmp_path / "nvfp4", tensors)
    assert [cached_tokens(folder), cached_tokens(folder)] == [0, 32]
    tensors["model.layers.0.mlp.up_proj.weight_scale_2"] = scales("F32", (), 1e-3)
    assert cached_tokens(write_quantised(DENSE, "nvfp4_modelopt", folder, tensors)) == 0
    floats = write_folder(DENSE, tmp_path / "floats")
    assert [cached_tokens(floats), cached_tokens(floats, "--quantization", "fp8")] == [0, 0]


def flip_byte(offset):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return damage


DAMAGES = {
    "flipped content": flip_byte(-1),
    "flipped version": flip_byte(12),
    "cut short": lambda path: os.truncate(path, 1000),
    "deleted": Path.unlink,
    "swapped": lambda path: shutil.copy(page_files(path.parents[1])[0], path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny_model, filled, cold, damage):
    eighth_page = page_files(filled)[-8]
    with serve(tiny_model, filled) as server:
        DAMAGES[damage](eighth_page)
        assert ask(server, 0) == (cold[0], 7 * 16)
        assert "will be computed again" in server.log
    with serve(tiny_model, filled) as server:
        assert ask(server, 0) == (cold[0], CACHED)


def test_a_folder_that_is_deleted_comes_back(tiny_model, filled, cold):
    with serve(tiny_model, filled) as server:
        shutil.rmtree(filled)
        assert ask(server, 0) == (cold[0], 0)
    assert len(page_files(filled)) == PAGES


def test_kill_9_during_writes_leaves_a_usable_folder(tiny_model, tmp_path, cold):
    with serve(tiny_model, tmp_path) as server:
        ask(server, 0)
        wait_until(lambda: len(page_files(tmp_path)) == PAGES)
        server.complete([prompt(seed) for seed in range(1, 9)], max_tokens=1)
        server.process.send_signal(signal.SIGKILL)
    os.truncate(page_files(tmp_path)[0], 104)  # Whether or not the signal has hit a write.
    with serve(tiny_model, tmp_path) as server:
        assert "wrong length" in server.log
        assert ask(server, 0) == (cold[0], CACHED - 16)
        assert [ask(server, seed)[0] for seed in (1, 2)] == cold[1:]


def test_a_disk_that_takes_no_more_is_a_miss(tiny_model, filled, cold):
    with serve(tiny_model, filled) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (PAGE_BYTES // 2,) * 2)
        assert ask(server, 1) == (cold[1], 0)
        wait_until(lambda: "cannot write a page" in server.log)
        assert ask(server, 0) == (cold[0], CACHED)
    assert server.process.returncode == 0
    assert len(page_files(filled)) == PAGES


@pytest.fixture
def bound_by_permissions(tmp_path, monkeypatch):
    """Servers give up root's right to write anywhere."""
    if os.geteuid() == 0:
        wrapper = tmp_path / "stoker"
        dropped = "--bounding-set -dac_override --inh-caps -dac_override"
        wrapper.write_text(f'#!/bin/sh\nexec setpriv {dropped} {shlex.quote(str(STOKER))} "$@"\n')
        wrapper.chmod(0o700)
        monkeypatch.setattr("support.server.STOKER", wrapper)


@pytest.mark.usefixtures("bound_by_permissions")
def test_a_read_only_folder_is_still_read_and_a_reset_says_why_it_stays(tiny_model, filled, cold):
    for folder in [filled, *filled.iterdir()]:
        folder.chmod(0o500)
    with serve(tiny_model, filled) as server:
        assert [ask(server, seed) for seed in (1, 0)] == [(cold[1], 0), (cold[0], CACHED)]
        wait_until(lambda: "cannot write a page: Permission denied" in server.log)
        response = server.http.post("/reset_prefix_cache")
        assert response.status_code == 500
        assert "Permission denied" in response.text


def test_limits_hold_for_one_long_prompt_and_count_other_models(tiny_model, filled):
    ram, disk = 5 * PAGE_BYTES, 10 * PAGE_BYTES
    flags = ("--cache-ram", ram, "--cache-disk", disk, "--kv-cache-dtype", "q8")
    with serve(tiny_model, filled, *SMALL_POOL, *flags) as server:
        assert bytes_in(filled) <= disk
        for seed in range(3):
            ask(server, seed)
            assert server.tier_metric("bytes", "ram") <= ram
    assert disk * 0.8 < bytes_in(filled) <= disk
    assert len(list(filled.iterdir())) == 1


def test_a_reset_needs_the_key_and_clears_every_tier_while_requests_run(tiny_model, filled, cold):
    flags = ("--api-key", "key", "--public-metrics", "--kv-cache-memory-bytes", "64MiB")
    with serve(tiny_model, filled, *flags) as server:
        assert server.http.post("/reset_prefix_cache").status_code == 401
        server.http.headers["Authorization"] = "Bearer key"
        ask(server, 1)
        with server.stream("/v1/completions", prompt=prompt(2), max_tokens=30000, ignore_eos=True) as events:
            next(events)
            assert server.http.post("/reset_prefix_cache").json() == {"success": True}
            assert not list(filled.iterdir())
            assert server.tier_metric("bytes", "disk") == 0
            next(events)
        wait_until(lambda: server.metric("stoker:cache_bytes") == 0)
        assert [ask(server, seed) for seed in range(3)] == [(output, 0) for output in cold]


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU does not wait for the disk")
def test_interleaved_conversations_of_four_times_the_pool_compute_no_history_again(tiny_model, tmp_path):
    flags = ("--kv-cache-memory-bytes", 36 * PAGE_BYTES, "--cache-ram", 50 * PAGE_BYTES)
    with serve(tiny_model, tmp_path, *flags) as server, ThreadPoolExecutor(16) as users:

        def talk(user):
            replies = [server.complete(prompt(user, pages), max_tokens=1) for pages in (2, 4, 6, 8)]
            return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

        assert list(users.map(talk, range(16))) == [[0, 32, 64, 96]] * 16


def test_a_second_user_of_the_folder_is_told(tiny_model, filled):
    with serve(tiny_model, filled):
        for command in [
            ("serve", tiny_model, "--port", 0, "--cache-dir", filled),
            ("cache", "clear", filled),
        ]:
            result = run_stoker(*command)
            assert result.returncode == 1
            assert "in use by another Stoker process" in result.stderr
        assert f"{CACHED} tokens" in run_stoker("cache", "list", filled).stdout


def test_list_and_clear_see_only_stokers_files(filled, tmp_path):
    shelf = next(filled.iterdir())
    elsewhere = shutil.copytree(shelf, tmp_path / "elsewhere")
    (filled / ("stoker-kv1-" + "0" * 32)).symlink_to(elsewhere)
    others = [filled / "notes.txt", filled / ("0" * 64 + ".kv"), shelf / "mine.kv"]
    for path in others:
        path.write_text("mine")

    assert re.search(rf"{CACHED} .* tiny\.gguf; KV auto", run_stoker("cache", "list", filled).stdout)
    assert run_stoker("cache", "clear", filled).stdout.startswith(f"Removed {CACHED} tokens")
    assert run_stoker("cache", "list", filled).stdout.splitlines()[-1].startswith("0 tokens")
    assert all(path.exists() for path in others)
    assert len(list(elsewhere.iterdir())) == PAGES + 1


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--cache-disk", "1GiB"], 2, "--cache-dir"),
        (["--cache-dir", ""], 2, "empty"),
        (["--cache-dir", __file__], 1, "Not a directory"),
        (["--cache-dir", "TMP", "--cache-disk", "8"], 1, "--cache-disk is 8 bytes"),
        (["--cache-ram", "8"], 1, "--cache-ram is 8 bytes"),
        (["--kv-cache-dtype", "fp4"], 2, "auto, q8"),
    ],
)
def test_bad_settings_are_named(tiny_model, tmp_path, args, status, message):
    result = run_stoker(
        "serve", tiny_model, "--port", 0, *(tmp_path if arg == "TMP" else arg for arg in args)
    )
    assert result.returncode == status
    assert message in result.stderr


def test_a_missing_folder_is_not_made_by_the_cache_command(tmp_path):
    result = run_stoker("cache", "clear", tmp_path / "typo")
    assert result.returncode == 1
    assert "No such file" in result.stderr
    assert not (tmp_path / "typo").exists()
