"""A folder in which to run `stoker tune` on tunable_server.py, and to see which processes are left."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from support.server import ROOT, STOKER

QUICK = """
engine = "command"
command = ["./my-server", "--port", "{port}"]
goal = "throughput"
strategy = "one-at-a-time"
repeats = 2
max_loss_percent = 100
workload = { users = 4, input_tokens = 16, output_tokens = 9, prefill_tokens = 128 }
"""


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Workshop:
    def __init__(self, folder: Path):
        self.folder = folder
        self.out = folder / "tune-sweep"
        # The lock for the whole machine lies in TMPDIR.
        self.env = os.environ | {"TMPDIR": str(folder), "PYTHONPATH": str(ROOT / "tests")}
        self.script("my-server", f'exec {sys.executable} -S -m support.tunable_server "$@"')
        self._tuners: list[subprocess.Popen] = []

    def script(self, name: str, text: str) -> None:
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)

    def start(self, sweep: str | None, *args: object, **streams: object) -> subprocess.Popen:
        if sweep is not None:
            (self.folder / "sweep.toml").write_text(sweep)
        command = [STOKER, "tune", *([] if sweep is None else ["sweep.toml"]), *map(str, args)]
        streams = streams or {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._tuners.append(subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **streams))
        return self._tuners[-1]

    def run(self, sweep: str | None, *args: object, status: int = 0) -> str:
        """Both outputs."""
        tuner = self.start(sweep, *args)
        output = "".join(tuner.communicate(timeout=180))
        assert tuner.returncode == status, output
        return output

    @property
    def result(self) -> dict:
        return json.loads((self.out / "result.json").read_text())

    @property
    def rows(self) -> list[dict]:
        return list(csv.DictReader((self.out / "trials.csv").read_text().splitlines()))

    @property
    def starts(self) -> list[dict]:
        path = self.folder / "starts.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def living(self) -> list[dict]:
        return [start for start in self.starts if any(map(is_alive, start["pids"]))]

    def close(self) -> None:
        for tuner in self._tuners:
            tuner.terminate()
            tuner.wait()
        for start in self.living():
            for pid in filter(is_alive, start["pids"]):
                os.kill(pid, signal.SIGKILL)
