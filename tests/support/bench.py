"""Runs `stoker bench` and gathers all that it gives."""

import json
from dataclasses import dataclass
from pathlib import Path

from support.server import run_stoker

ONE_REQUEST = ("--requests", 1, "--output-len", 4)


@dataclass
class BenchRun:
    status: int
    out: str  # On one line, as paragraphs are wrapped.
    err: str
    report: dict | None


def bench(folder: Path, url: str, *flags: object) -> BenchRun:
    path = folder / "report.json"
    path.unlink(missing_ok=True)
    done = run_stoker("bench", "--url", url, "--json", path, *flags)
    report = json.loads(path.read_text()) if path.exists() else None
    return BenchRun(done.returncode, " ".join(done.stdout.split()), done.stderr, report)
