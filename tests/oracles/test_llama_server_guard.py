"""What `stoker guard` expects, against what llama-server logs. STOKER_LLAMA_CPP names its tree."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from servers import running
from support.server import ROOT, run_stoker

SERVER = str(Path(os.environ.get("STOKER_LLAMA_CPP", "")) / "build/bin/llama-server")
MIB = 2**20

pytestmark = pytest.mark.skipif("STOKER_LLAMA_CPP" not in os.environ, reason="STOKER_LLAMA_CPP is not set")


@pytest.fixture(scope="module", params=["qwen3moe-tiny", "qwen35-tiny"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "model.gguf"
    subprocess.run([sys.executable, ROOT / "bench/shape_gguf.py", request.param, "q4_k_m", path], check=True)
    return path


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-c 5000", {}),
        ("-c 5000 -np 3 --no_mmap", {}),
        ("-c 5000 -np 3 -kvu --mlock --mmap -nr", {}),
        ("-c 1 --ctx-size 9000 -ctk q8_0 -ctv q4_0 -ndio", {"LLAMA_ARG_CTX_SIZE": "2"}),
        ("-cmoe", {"LLAMA_ARG_CTX_SIZE": "4096", "LLAMA_ARG_MLOCK": "1"}),
        ("-c 4096", {"LLAMA_ARG_NO_MMAP": "0"}),
        ("-c 4096", {"LLAMA_ARG_MLOCK": "1", "LLAMA_ARG_LOAD_MODE": "mmap"}),
    ],
)
def test_sizes_and_load_mode(model, tmp_path, monkeypatch, flags, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    log_path = tmp_path / "log"
    launch = [SERVER, "-m", str(model), "-dev", "none", "-v", "--log-file", str(log_path), *flags.split()]
    report = json.loads(run_stoker("guard", "--json", "--", *launch).stdout)
    parts = {part["name"]: part["bytes"] / MIB for part in report["ram_parts"]}
    with running(launch):
        pass
    # --fit loads it once without weights.
    _, mode, log = re.split(r"load_mode = ([\w+]+)", log_path.read_text(errors="replace"))[-3:]

    def logged(buffer: str):
        return pytest.approx(sum(map(float, re.findall(rf"{buffer} buffer size = +([\d.]+)", log))), abs=0.02)

    assert parts["KV cache"] == logged("KV")
    assert parts.get("Recurrent states", 0) == logged("RS")
    if mode == "mmap":
        assert parts.get("Repacked weights", 0) == logged("REPACK model")
        assert parts["Mapped file"] == logged("Mapped model")
    else:
        assert parts["Weights"] == logged("model")
