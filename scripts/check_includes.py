#!/usr/bin/env python3
"""Check that includes under src/ follow the folder table in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TABLE_ROW = re.compile(r"^\| `(\w+)/` \|.*\|([^|]*)\|$", re.MULTILINE)
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)')
CUDA_HEADER = re.compile(r"(cuda|cublas|nvml)[^/]*$")
CUDA_FOLDER = "device/cuda/"
CUDA_ENTRANCE = "device/cuda/cuda.h"


def read_table() -> dict[str, set[str]]:
    rows = dict(TABLE_ROW.findall((ROOT / "docs/architecture.md").read_text(encoding="utf-8")))
    return {
        folder: set(rows) - {folder} if "everything" in uses else set(re.findall(r"\w+", uses))
        for folder, uses in rows.items()
    }


def reachable(table: dict[str, set[str]], folder: str) -> set[str]:
    return {folder}.union(*(reachable(table, used) for used in table[folder]))


def violations(path: Path, table: dict[str, set[str]]) -> Iterator[str]:
    name = path.relative_to(ROOT / "src").as_posix()
    folder = name.split("/")[0]
    if folder not in table:
        yield f"src/{name}: the table has no row for {folder}/"
        return
    allowed = reachable(table, folder)
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if not (match := INCLUDE.match(line)):
            continue
        bracket, header = match.groups()
        is_cuda = CUDA_HEADER.match(header) or (header.startswith(CUDA_FOLDER) and header != CUDA_ENTRANCE)
        if is_cuda and not name.startswith(CUDA_FOLDER):
            yield f"src/{name}:{number}: {header} may be used only in {CUDA_FOLDER}"
        elif bracket == '"' and header.split("/")[0] not in allowed:
            yield f"src/{name}:{number}: {folder}/ may not use {header}"


def main() -> int:
    table = read_table()
    sources = sorted(
        path for path in (ROOT / "src").rglob("*") if path.suffix in {".h", ".cpp", ".cuh", ".cu"}
    )
    found = [violation for path in sources for violation in violations(path, table)]
    print("\n".join(found) or f"{len(sources)} files follow the folder table")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
