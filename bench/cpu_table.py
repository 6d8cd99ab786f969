#!/usr/bin/env python3
"""Compare Stoker's CPU speed with llama.cpp's and ik_llama.cpp's, and print a Markdown table.

The engines take turns on one file of random weights per type. Each figure is the best of the rounds, in
tokens per second, since other work on the machine only adds time. Ratios are to the faster peer.

    cpu_table.py --llama PATH/llama-batched-bench --ik PATH/llama-batched-bench q4_k_m q8_0 bf16
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tables import BENCH, output_of, print_header, print_row, write_model

Speeds = list[float]  # In the order of Case.works().


@dataclass(frozen=True)
class Case:
    prompt: int
    output: int
    users: int

    def works(self) -> list[str]:
        if self.users > 1:
            return [f"Decode, {self.users} users"]
        return [f"Prefill of {self.prompt:,}", "Decode, 1 user"]

    def speeds(self, prefill: float, decode: float) -> Speeds:
        return [decode] if self.users > 1 else [prefill, decode]


Engine = Callable[[Path, list[Case], int], Speeds]


def case(text: str) -> Case:
    numbers = [int(number) for number in text.split(",")]
    if min(numbers) < 1:
        raise ValueError(text)
    return Case(*numbers)


def run_stoker(program: Path, isa: str, model: Path, cases: list[Case], threads: int) -> Speeds:
    words = [f"{each.prompt},{each.output},{each.users}" for each in cases]
    lines = output_of("env", f"STOKER_CPU_ISA={isa}", program, model, "--threads", threads, "--case", *words)
    return [
        speed
        for each, row in zip(cases, map(json.loads, lines.splitlines()), strict=True)
        for speed in each.speeds(row["prefill_tok_s"], row["decode_tok_s"])
    ]


def peer_row(*command: object) -> dict[str, str]:
    """Return the one row of llama-batched-bench's table, which ik_llama.cpp prints on standard error."""
    for _ in range(3):  # llama.cpp may exit before its logging thread has written the last line.
        lines = output_of(*command, with_stderr=True).decode(errors="replace").splitlines()
        table = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")]
        if len(table) == 3:
            return dict(zip(table[0], table[2], strict=True))
    sys.exit(f"error: {command[0]} printed no result:\n" + "\n".join(lines[-20:]))


def run_peer(command: list[object], model: Path, cases: list[Case], threads: int) -> Speeds:
    speeds = []
    for each in cases:
        context = each.users * (each.prompt + each.output + 256)
        sizes = ["-c", context, "-npp", each.prompt, "-ntg", each.output, "-npl", each.users]
        row = peer_row(*command, "-m", model, "-t", threads, *sizes)
        speeds += each.speeds(float(row["S_PP t/s"]), float(row["S_TG t/s"]))
    return speeds


def best_speeds(engines: list[Engine], model: Path, args: argparse.Namespace) -> list[list[float]]:
    """Return, for each work, the speed of each engine."""
    rounds = [[run(model, args.case, args.threads) for run in engines] for _ in range(args.rounds)]
    return [
        [max(speeds[engine][work] for speeds in rounds) for engine in range(len(engines))]
        for work in range(len(rounds[0][0]))
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="+", metavar="TYPE", help="as shape_gguf.py names them")
    parser.add_argument("--shape", default="llama-1b", help="as shape_gguf.py names them")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick run")
    parser.add_argument("--keep", type=Path, help="a folder for the models, used again if they exist")
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-batched-bench")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--stoker", type=Path, default=BENCH.parent / "build/engine_bench")
    parser.add_argument("--also-isa", metavar="NAME", help="run Stoker with this STOKER_CPU_ISA too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--case", type=case, action="append", help="PROMPT,OUTPUT,USERS; may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not args.llama and not args.ik:
        parser.error("give --llama, --ik or both")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.case = args.case or [Case(256, 32, 1), Case(256, 32, 10)]
    return args


def main() -> None:
    args = parse_arguments()
    engines: dict[str, Engine] = {}
    if args.llama:
        engines["llama.cpp"] = partial(run_peer, [args.llama])
    if args.ik:
        engines["ik_llama.cpp"] = partial(run_peer, [args.ik, "-rtr"])
    peers = len(engines)
    engines["Stoker"] = partial(run_stoker, args.stoker, "")
    if args.also_isa:
        engines[f"Stoker with {args.also_isa}"] = partial(run_stoker, args.stoker, args.also_isa)

    print(f"{' / '.join(engines)}, in tok/s:\n")
    print_header("Type", *(cell for each in args.case for work in each.works() for cell in (work, "Ratio")))
    for mix in args.types:
        with tempfile.TemporaryDirectory() as scratch:
            model = write_model(args.keep or Path(scratch), args.shape, mix, args.layers)
            cells = []
            for speeds in best_speeds(list(engines.values()), model, args):
                cells.append(" / ".join(f"{speed:.1f}" for speed in speeds))
                cells.append(" / ".join(f"{ours / max(speeds[:peers]):.2f}" for ours in speeds[peers:]))
        print_row(mix.upper(), *cells)


if __name__ == "__main__":
    main()
