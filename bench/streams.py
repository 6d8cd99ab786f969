#!/usr/bin/env python3
"""Measures over HTTP how much one user's work holds up another's.

    bench/streams.py qwen35-27b-q4_k_m.gguf --device cuda --speculate off
    bench/streams.py llama-8b-q4_k_m.gguf --device cuda --speculate off --indexing

A stream runs while another user's long prompt is read, and a short prompt comes during a long one. With
--indexing, the stream runs while a second model, in the shape of bge-large, embeds passages.
Make the models with shape_gguf.py.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from embeddings import BGE_LARGE, indexing_speed
from support.random_encoders import write_folder
from support.server import Server

Result = TypeVar("Result")

SHORT_PROMPT = 64
TOKENS_BEFORE_OTHER_WORK = 16


def new_prompt(length: int) -> list[int]:
    return random.choices(range(300, 4000), k=length)


def first_token_seconds(server: Server, prompt_length: int) -> float:
    prompt = new_prompt(prompt_length)
    start = time.perf_counter()
    server.complete(prompt, max_tokens=1)
    return time.perf_counter() - start


def stream_beside(server: Server, work: Callable[[], Result]) -> tuple[str, Result]:
    """Describes the gaps between a stream's tokens while `work` runs, and returns the work's result too."""
    request = {"prompt": new_prompt(SHORT_PROMPT), "max_tokens": 100_000, "ignore_eos": True}
    with server.stream("/v1/completions", **request) as events, ThreadPoolExecutor(1) as other_user:
        for _ in range(TOKENS_BEFORE_OTHER_WORK):
            next(events)
        arrivals = [time.perf_counter()]
        result = other_user.submit(work)
        for _ in events:
            arrivals.append(time.perf_counter())
            if result.done():
                break
        else:
            raise RuntimeError("The stream ended before the other user's work.")
    gaps = [1e3 * (later - earlier) for earlier, later in itertools.pairwise(arrivals)]
    return f"longest gap {max(gaps):.0f} ms, median {statistics.median(gaps):.1f} ms", result.result()


def measure_long_prompt(server: Server, length: int, repeats: int) -> None:
    alone = first_token_seconds(server, length)
    print(f"{length:,} tokens alone: first token after {alone:.2f} s")
    for _ in range(repeats):
        gaps, first_token = stream_beside(server, lambda: first_token_seconds(server, length))
        print(f"Beside a stream: first token after {first_token:.2f} s; the stream's {gaps}")
    with ThreadPoolExecutor(1) as other_user:
        long = other_user.submit(first_token_seconds, server, length)
        time.sleep(alone / 10)
        short = first_token_seconds(server, SHORT_PROMPT)
        print(
            f"Beside a short prompt: first token after {long.result():.2f} s; the short one's {short:.2f} s"
        )


def measure_indexing(server: Server, passages: int, repeats: int) -> None:
    indexing_speed(server, passages // 8)  # To warm up.
    print(f"Indexing alone: {indexing_speed(server, passages):,.0f} tok/s")
    gaps, _ = stream_beside(server, lambda: time.sleep(0.3))
    print(f"A stream alone: {gaps}")
    for _ in range(repeats):
        gaps, speed = stream_beside(server, lambda: indexing_speed(server, passages))
        print(f"Together: {speed:,.0f} tok/s; the stream's {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=16000, help="tokens of the long prompt")
    parser.add_argument("--indexing", action="store_true")
    parser.add_argument("--encoder", help="in place of bge-large's shape")
    parser.add_argument("--passages", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()

    if not args.indexing:
        with Server(args.model, *flags) as server:
            return measure_long_prompt(server, args.prompt, args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        encoder = args.encoder or write_folder(BGE_LARGE, Path(folder))
        with Server(args.model, encoder, *flags) as server:
            return measure_indexing(server, args.passages, args.repeats)


if __name__ == "__main__":
    main()
