#!/usr/bin/env python3
"""Compare predicted peak memory with what a server really takes under its worst batch.

Each --case is one start of the server, with those flags. On the CPU all of the KV cache is filled, so give
a small one.

    peak_memory.py model.gguf --device cuda --case= --case="--max-num-seqs 32"
    peak_memory.py model.gguf --llama-server PATH --case="-c 4096 --load-mode none"
"""

import argparse
import json
import random
import re
import shlex
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from servers import running

STOKER = str(Path(__file__).resolve().parent.parent / "build" / "stoker")
MIB = 2**20
REPLY_TOKENS = 8
LONGEST_PROMPT = 32768


def peak_resident_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def gpu_bytes_in_use() -> int:
    """Of all processes on all cards, since containers hide who holds what. Keep the cards otherwise idle."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * MIB


@contextmanager
def gpu_readings(enabled: bool) -> Iterator[list[int]]:
    readings = [gpu_bytes_in_use()] if enabled else []
    done = threading.Event()

    def watch() -> None:
        while enabled and not done.wait(0.1):
            readings.append(gpu_bytes_in_use())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield readings
        finally:
            done.set()


def send_together(client: httpx.Client, lengths: list[int], reply_tokens: int = REPLY_TOKENS) -> None:
    """Prompts that share no prefix, with the sampling settings that need the most memory."""

    def complete(length: int) -> None:
        body = {
            "prompt": random.choices(range(300, 4000), k=max(1, length - reply_tokens)),
            "max_tokens": reply_tokens,
            "ignore_eos": True,
            "top_p": 0.9,
            "presence_penalty": 0.1,
            "logprobs": 5,
        }
        client.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(len(lengths)) as pool:
        list(pool.map(complete, lengths))


def load_stoker(client: httpx.Client, plan: dict[str, Any], fill_pool: bool) -> None:
    """The longest prompt, then every slot at once. Only in RAM does the pool grow as it is filled."""
    longest = min(plan["max_model_len"], LONGEST_PROMPT)
    slots = plan["max_num_seqs"]
    send_together(client, [longest])
    tokens = plan["kv_tokens"] if fill_pool else 4 * plan["max_num_batched_tokens"]
    length = min(longest, max(tokens // slots, 2 * REPLY_TOKENS))
    send_together(client, [length] * max(slots, tokens // length), reply_tokens=min(length // 2, 32))


def load_llama_server(client: httpx.Client, plan: dict[str, Any]) -> None:
    slots = plan["max_num_seqs"]
    send_together(client, [min(plan["kv_tokens"] // slots, LONGEST_PROMPT) - REPLY_TOKENS] * slots)


def measure(args: argparse.Namespace, flags: list[str]) -> Iterator[tuple[str, int, int]]:
    """(Which memory, predicted bytes, measured bytes.)"""
    if args.llama_server:
        server = [args.llama_server, "-m", args.model, "--cache-ram", "0", *flags]
        planner = [args.stoker, "guard", "--json", "--", *server]
    else:
        settings = [args.model, "--device", args.device, *flags]
        server, planner = [args.stoker, "serve", *settings], [args.stoker, "plan", "--json", *settings]
    plan = json.loads(subprocess.check_output(planner))
    with gpu_readings(bool(plan["gpus"])) as readings, running(server) as (pid, client):
        if args.llama_server:
            load_llama_server(client, plan)
        else:
            load_stoker(client, plan, fill_pool=not plan["gpus"])
        yield "RAM", plan["ram_bytes"], peak_resident_bytes(pid)
    if readings:
        yield "GPU", sum(gpu["bytes"] for gpu in plan["gpus"]), max(readings) - readings[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--case", action="append", type=shlex.split, required=True, metavar="FLAGS")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for stoker serve")
    parser.add_argument("--llama-server", metavar="PATH", help="measure this against stoker guard instead")
    parser.add_argument("--stoker", metavar="PATH", default=STOKER)
    args = parser.parse_args()

    print("| Model | Flags | Memory | Predicted MiB | Measured MiB | Error |\n" + "| --- " * 6 + "|")
    for flags in args.case:
        for memory, predicted, measured in measure(args, flags):
            sizes = f"{predicted / MIB:,.0f} | {measured / MIB:,.0f} | {predicted / measured - 1:+.1%}"
            print(f"| {Path(args.model).stem} | `{shlex.join(flags)}` | {memory} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
