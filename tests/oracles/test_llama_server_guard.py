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


def write_shape(shape: str, path: Path) -> Path:
    subprocess.run([sys.executable, ROOT / "bench/shape_gguf.py", shape, "q4_k_m", path], check=True)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_shape("qwen3moe-tiny", tmp_path_factory.mktemp("guard") / "moe.gguf")


def expected_and_logged(model: Path, flags: str, log_path: Path) -> tuple[dict[str, float], str]:
    """The guard's parts in MiB, and the server's log."""
    launch = [SERVER, "-m", str(model), "-dev", "none", "-v", "--log-file", str(log_path), *flags.split()]
    report = json.loads(run_stoker("guard", "--json", "--", *launch).stdout)
    with running(launch):
        pass
    return {part["name"]: part["bytes"] / MIB for part in report["ram_parts"]}, log_path.read_text(
        errors="replace"
    )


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
    parts, log = expected_and_logged(model, flags, tmp_path / "log")
    # --fit loads it once without weights.
    _, mode, log = re.split(r"load_mode = ([\w+]+)", log)[-3:]

    def logged(buffer: str):
        return pytest.approx(sum(map(float, re.findall(rf"{buffer} buffer size = +([\d.]+)", log))), abs=0.02)

    assert parts["KV cache"] == logged("KV")
    if mode == "mmap":
        assert parts.get("Repacked weights", 0) == logged("REPACK model")
        assert parts["Mapped file"] == logged("Mapped model")
    else:
        assert parts["Weights"] == logged("model")


@pytest.mark.parametrize("flags", ["-c 5000", "-c 5000 -np 3 -ctk q8_0 -ctv q8_0", "-c 300 -np 1"])
def test_a_hybrids_kv_and_states(flags, tmp_path):
    parts, log = expected_and_logged(write_shape("qwen35-tiny", tmp_path / "m.gguf"), flags, tmp_path / "log")
    for part, buffer in [("KV cache", "KV"), ("Recurrent states", "RS")]:
        logged = re.findall(rf"{buffer} buffer size = +([\d.]+)", log)[-1]
        assert parts[part] == pytest.approx(float(logged), abs=0.02)
