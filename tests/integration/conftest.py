"""Models and servers that several test files share. A test leaves a shared server idle."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from support.agents import write_agent_model
from support.chat_probe import ChatProbe
from support.scripted_model import ScriptedModel
from support.server import REAL_MODEL, ROOT, Server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Four layers of random weights, with a context of 131,072 tokens."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    script = ROOT / "bench" / "shape_gguf.py"
    subprocess.run([sys.executable, script, "llama-tiny", "q8_0", path], check=True)
    return path


@pytest.fixture(scope="session")
def tiny(tiny_model: Path) -> Iterator[Server]:
    with Server(tiny_model) as server:
        yield server


@pytest.fixture(scope="session")
def real() -> Iterator[Server]:
    with Server(REAL_MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def chat_probe() -> Iterator[ChatProbe]:
    with ChatProbe() as probe:
        yield probe


@pytest.fixture(scope="session")
def agent_script(tmp_path_factory: pytest.TempPathFactory) -> ScriptedModel:
    """Recites thoughts and tool calls on cue."""
    return write_agent_model(tmp_path_factory.mktemp("models") / "agent.gguf")


@pytest.fixture(scope="session")
def agent(agent_script: ScriptedModel) -> Iterator[Server]:
    with Server(agent_script.path) as server:
        yield server
