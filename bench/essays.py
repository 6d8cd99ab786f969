#!/usr/bin/env python3
"""Counts the greedy essays that come out the same as when each is written alone, without drafts.

    bench/essays.py HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --deterministic

They are written again from the cache, and then all at once, and then in all three ways with drafts. An essay
counts as the same to the bit if the log-probabilities of its tokens are the same too.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.server import Server

SUBJECTS = (
    "rivers bridges bread clocks glaciers libraries moths chess volcanoes maps sleep trains coral salt "
    "telescopes gardens"
)
TASK = "Write a long essay for curious readers, with an introduction, three examples and a conclusion, on"


def write_essays(server: Server, tokens: int) -> dict[str, list[Any]]:
    """The essays, by the way in which they were written."""
    subjects = SUBJECTS.split()

    def write(subject: str, salt: str) -> Any:
        prompt = f"{subject.title()}\n\n{TASK} {subject}.\n\n"
        reply = server.complete(prompt, max_tokens=tokens, ignore_eos=True, logprobs=1, cache_salt=salt)
        return reply["choices"][0]

    with ThreadPoolExecutor(len(subjects)) as crowd:
        return {
            "alone": [write(subject, "alone") for subject in subjects],
            "from the cache": [write(subject, "alone") for subject in subjects],
            "in a crowd": list(crowd.map(write, subjects, ["crowd"] * len(subjects))),
        }


def report(originals: list[Any], again: dict[str, list[Any]]) -> None:
    for way, essays in again.items():
        pairs = list(zip(originals, essays, strict=True))
        texts = sum(first["text"] == second["text"] for first, second in pairs)
        bits = sum(first == second for first, second in pairs)
        print(f"  {way}: {texts} of {len(pairs)} are the same, {bits} to the bit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=300)
    args, flags = parser.parse_known_args()

    with Server(args.model, *flags, "--speculate", "off") as server:
        essays = write_essays(server, args.tokens)
    originals = essays.pop("alone")
    print("Without drafts")
    report(originals, essays)

    with Server(args.model, *flags, "--speculate-tokens", 3) as server:
        essays = write_essays(server, args.tokens)
        drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    print(f"With {drafted:,.0f} draft tokens, of which {accepted:,.0f} were accepted")
    report(originals, essays)


if __name__ == "__main__":
    main()
