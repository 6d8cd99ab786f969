#!/usr/bin/env python3
"""Compare Stoker's CPU speed with llama.cpp's and ik_llama.cpp's, and print a Markdown table.

The engines take turns, so that a change in the machine's load hits all alike. Each figure is the
median of the rounds, in tokens per second. Make the models with shape_gguf.py.

    cpu_table.py --llama PATH/llama-batched-bench --ik PATH/llama-batched-bench MODEL.gguf...
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tables import output_of, print_header, print_row

STOKER = "Stoker"
Speeds = dict[str, float]  # By the name of the work.


@dataclass(frozen=True)
class Work:
    model: Path
    threads: int
    prompt: int
    output: int
    users: list[int]

    def name_speeds(self, results: list[tuple[float, float]]) -> Speeds:
        """Take (prefill, decode) for each number of users. Prefill is that of the first."""
        speeds = {f"Prefill of {self.prompt:,}": results[0][0]}
        for users, (_, decode) in zip(self.users, results, strict=True):
            speeds[f"Decode, {users} user{'s' * (users > 1)}"] = decode
        return speeds


def run_stoker(program: Path, work: Work) -> Speeds:
    cases = [f"{work.prompt},{work.output},{users}" for users in work.users]
    lines = output_of(program, work.model, "--threads", work.threads, "--case", *cases).splitlines()
    return work.name_speeds([(row["prefill_tok_s"], row["decode_tok_s"]) for row in map(json.loads, lines)])


def run_peer(program: Path, flags: list[str], work: Work) -> Speeds:
    settings = {
        "-m": work.model,
        "-t": work.threads,
        "-c": max(work.users) * (work.prompt + work.output + 256),
        "-npp": work.prompt,
        "-ntg": work.output,
        "-npl": ",".join(map(str, work.users)),
    }
    lines = (
        output_of(program, *flags, *(word for pair in settings.items() for word in pair))
        .decode()
        .splitlines()
    )
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|"))
    prefill, decode = header.index("S_PP t/s"), header.index("S_TG t/s")
    return work.name_speeds([(float(row[prefill]), float(row[decode])) for row in rows])


def compare(engines: dict[str, Callable[[Work], Speeds]], work: Work, rounds: int) -> None:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for engine, run in engines.items():
            for name, speed in run(work).items():
                samples[name][engine].append(speed)
    for name, by_engine in samples.items():
        medians = {engine: statistics.median(speeds) for engine, speeds in by_engine.items()}
        ratio = medians[STOKER] / max(speed for engine, speed in medians.items() if engine != STOKER)
        print_row(work.model.stem, name, *(f"{speed:.1f}" for speed in medians.values()), f"{ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-batched-bench")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--stoker", type=Path, default=Path(__file__).parents[1] / "build/engine_bench")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256, help="tokens per user")
    parser.add_argument("--output", type=int, default=32, help="tokens per user")
    parser.add_argument("--users", type=lambda text: [int(n) for n in text.split(",")], default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    engines: dict[str, Callable[[Work], Speeds]] = {}
    if args.llama:
        engines["llama.cpp"] = partial(run_peer, args.llama, [])
    if args.ik:
        engines["ik_llama.cpp"] = partial(run_peer, args.ik, ["-rtr"])
    if not engines:
        parser.error("give --llama, --ik or both")
    engines[STOKER] = partial(run_stoker, args.stoker)

    print_header("Model", "Work", *engines, "Ratio")
    for model in args.models:
        compare(engines, Work(model, args.threads, args.prompt, args.output, args.users), args.rounds)


if __name__ == "__main__":
    main()
