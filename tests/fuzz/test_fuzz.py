"""Runs each libFuzzer target for FUZZ_SECONDS. Its corpus and its findings stay in build/asan/corpus."""

import os
import re
import subprocess

import pytest
from fuzz.seeds import SEEDS
from support.server import ROOT

BUILD = ROOT / "build" / "asan"
SECONDS = int(os.environ.get("FUZZ_SECONDS", 180))
# Past these, an input counts as a hang or as memory without bound. The product's own limits are well below.
LIMITS = ["-timeout=120", "-rss_limit_mb=4096", "-malloc_limit_mb=1024"]
PREFER_QUICK_INPUTS = "-entropic_scale_per_exec_time=1"  # Or those that run up to a limit take all the time.


@pytest.mark.parametrize("target", SEEDS)
def test_the_fuzzer_finds_nothing(target, tmp_path):
    corpus = BUILD / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[target]()):
        (tmp_path / str(index)).write_bytes(seed)
    options = [f"-max_total_time={SECONDS}", f"-artifact_prefix={corpus}-", *LIMITS, PREFER_QUICK_INPUTS]
    command = [BUILD / "fuzz", f"--target={target}", *options, corpus, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-8000:]
    inputs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr).groups()
    print(f"{target}: {int(inputs):,} inputs, {int(edges):,} edges")
