"""`stoker bench` against a real llama-server. STOKER_LLAMA_CPP names its tree, built in build/."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.bench import bench
from support.server import ROOT, is_healthy, wait_until

LLAMA_SERVER = Path(os.environ.get("STOKER_LLAMA_CPP", ""), "build/bin/llama-server")

pytestmark = pytest.mark.skipif("STOKER_LLAMA_CPP" not in os.environ, reason="STOKER_LLAMA_CPP is not set")


@contextmanager
def llama_server(folder, flags):
    model = folder / "tiny.gguf"
    subprocess.run([sys.executable, ROOT / "bench/shape_gguf.py", "llama-tiny", "q8_0", model], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LLAMA_SERVER, "-m", model, "-t", "1", "--port", str(port), *flags.split()]
    with subprocess.Popen(command) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_until(lambda: is_healthy(url))
            yield url
        finally:
            process.kill()


@pytest.mark.parametrize(("slots", "kind"), [(1, "one_at_a_time"), (4, "queues")])
def test_too_few_slots_are_diagnosed(tmp_path, slots, kind):
    with llama_server(tmp_path, f"-np {slots} -c 4096 --metrics") as url:
        report = bench(tmp_path, url, "--concurrency", "1,10", "--input-len", 64).report
    assert (report["server"]["engine"], report["server"]["slots"]) == ("llama-server", slots)
    assert (report["diagnosis"]["kind"], report["diagnosis"]["limit"]) == (kind, slots)
    assert [(run["total_input_tokens"], run["total_output_tokens"]) for run in report["runs"]] == [
        (3 * 64, 3 * 128),
        (30 * 64, 30 * 128),
    ]
    assert report["notes"] == []


@pytest.mark.parametrize("cache_mib", [0, 256])
def test_eviction_shows_its_ram_cache(tmp_path, cache_mib):
    with llama_server(tmp_path, f"-np 1 -c 2048 --cache-ram {cache_mib}") as url:
        prefill = bench(tmp_path, url, "--only", "prefill", "--prefill-len", 1024).report["prefill"]
    assert prefill["cold_confirmed"]
    evicted = prefill["after_eviction"]
    assert (evicted["total_cached_tokens"] > evicted["total_input_tokens"] / 2) == (cache_mib > 0)
