"""`stoker tune` on the real llama.cpp. STOKER_LLAMA_CPP names its tree, built in build/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import ROOT
from support.tune import Workshop

PROGRAMS = Path(os.environ.get("STOKER_LLAMA_CPP", ""), "build/bin").absolute()
SMALL = """
model = "tiny.gguf"
goal = "prefill"
repeats = 2
workload = { users = 2, input_tokens = 16, output_tokens = 8, prefill_tokens = 256 }
"""

pytestmark = pytest.mark.skipif("STOKER_LLAMA_CPP" not in os.environ, reason="STOKER_LLAMA_CPP is not set")


@pytest.fixture
def shop(tmp_path):
    shape = [ROOT / "bench/shape_gguf.py", "llama-tiny", "q8_0", tmp_path / "tiny.gguf", "--layers", "1"]
    subprocess.run([sys.executable, *shape], check=True)
    workshop = Workshop(tmp_path)
    yield workshop
    workshop.close()


def test_llama_server_tells_its_pool_and_the_planner_spares_a_start(shop):
    base = "[base]\n-t = 1\n-np = 2\n-kvu = true\n-c = 2048\n"
    vary = "[vary]\n-c = [2_000_000_000]"
    shop.run(SMALL + base + vary, "--engine", "llama-server", "--program", PROGRAMS / "llama-server")
    baseline, too_large, _ = shop.result["trials"]
    assert (baseline["figures"]["capacity"], baseline["slots"]) == (pytest.approx(2048), 2)
    assert baseline["quality"]["greedy"][0]["logprobs"]
    assert too_large["status"] == "skipped"


def test_the_best_of_llama_bench_goes_to_the_server(shop):
    settings = '[base]\n-t = 1\n-fa = "on"\n-ub = 1\n[vary]\n-ub = [256]'
    shop.run(SMALL + settings, "--engine", "llama-bench", "--program", PROGRAMS / "llama-bench")
    assert [(row["measured_by"], row["status"]) for row in shop.rows] == (
        [("llama-bench", "ok")] * 3 + [("server", "ok")] * 2
    )
    assert '"flash_attn": false' not in (shop.folder / shop.rows[0]["log"]).read_text()
