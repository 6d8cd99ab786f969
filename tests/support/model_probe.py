"""Runs tests/probes/model_probe.cpp."""

import json
import subprocess
from pathlib import Path

from support.server import STOKER

PROBE = STOKER.with_name("model_probe")


def probe(action: str, model: Path | str, env: dict[str, str] | None = None) -> subprocess.CompletedProcess:
    return subprocess.run([PROBE, action, model], capture_output=True, env=env, timeout=60, check=False)


def output_of(action: str, model: Path | str, env: dict[str, str] | None = None) -> bytes:
    result = probe(action, model, env)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def spec_of(model: Path | str, env: dict[str, str] | None = None) -> dict:
    return json.loads(output_of("spec", model, env))


def refusal_of(model: Path | str, env: dict[str, str] | None = None) -> str:
    result = probe("spec", model, env)
    assert result.returncode == 1, result.stderr.decode()
    return result.stderr.decode()
