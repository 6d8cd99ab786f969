#!/usr/bin/env python3
"""Finds the counts of prompt tokens, and of users, whose throughput is furthest below a smaller count's.

    bench/cliffs.py llama-8b.gguf --device cuda --cache-ram 0

Kernels change their shapes after round numbers, so it measures those up to 1,024, and the count after each.
Other flags go to engine_bench.
"""

import argparse
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tables import BENCH, output_of

MOST = 1024


@dataclass(frozen=True)
class Sweep:
    count_field: str
    rate_field: str
    case: str
    edges: list[int]

    def cases(self) -> list[str]:
        return [self.case.format(count) for edge in self.edges for count in (edge, edge + 1)] + [
            self.case.format(MOST)
        ]


SWEEPS = {
    "prompts": Sweep("prompt", "prefill_tok_s", "{},0,1", [*range(8, 256, 8), *range(256, MOST, 16)]),
    # Contexts are short, so that attention hides no cliff. Many users take long, so those steps are coarse.
    "users": Sweep(
        "users", "decode_tok_s", "16,12,{}", [*range(8, 256, 8), *range(256, 320, 16), *range(320, MOST, 64)]
    ),
}


def shares_of_best(rates: dict[int, float]) -> dict[int, float]:
    """Each count's rate, over the best of any count up to it."""
    return {count: rates[count] / max(rates[other] for other in rates if other <= count) for count in rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--engine-bench", type=Path, default=BENCH.parent / "build/engine_bench")
    parser.add_argument("--only", choices=SWEEPS)
    parser.add_argument("--repeat", type=int, default=3, help="runs of each count, whose median is taken")
    args, flags = parser.parse_known_args()
    command = [args.engine_bench, args.model, "--max-num-seqs", MOST, "--repeat", args.repeat, *flags]
    for name in [args.only] if args.only else SWEEPS:
        sweep = SWEEPS[name]
        runs = defaultdict(list)
        for run in map(json.loads, output_of(*command, "--case", *sweep.cases()).splitlines()):
            runs[run[sweep.count_field]].append(run[sweep.rate_field])
        rates = {count: statistics.median(found) for count, found in runs.items()}
        print(f"{name}, tok/s:", ", ".join(f"{count}: {rate:.0f}" for count, rate in rates.items()))
        worst = sorted(shares_of_best(rates).items(), key=lambda entry: entry[1])[:6]
        print(f"{name}, worst:", ", ".join(f"{share:.1%} at {count}" for count, share in worst))


if __name__ == "__main__":
    main()
