#!/usr/bin/env python3
"""Measures over HTTP what a new screenshot adds to the first token, and to the gaps in another user's stream.

bench/shape_gguf.py qwen35-27b q4_k_m 27b.gguf && bench/shape_gguf.py qwen35-27b f16 mmproj.gguf --mmproj
bench/image_marks.py build/stoker serve 27b.gguf --mmproj mmproj.gguf
"""

import argparse
import base64
import io
import itertools
import json
import random
import statistics
import string
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from PIL import Image, ImageDraw
from servers import running

CHAT = "/v1/chat/completions"
SCREEN = (1920, 1080)
PHOTO = (4032, 3024)


def screenshot(size: tuple[int, int], seed: int) -> str:
    """A PNG full of small text, as a data URL."""
    rng = random.Random(seed)
    line = Image.new("RGB", (size[0], 18), "white")
    ImageDraw.Draw(line).text(
        (0, 0), "".join(rng.choices(string.ascii_letters + " " * 9, k=size[0] // 6)), "navy"
    )
    image = Image.new("RGB", size, "white")
    for top in range(0, size[1], line.height):
        image.paste(line, (-rng.randrange(size[0] // 2), top))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def first_token_seconds(client: httpx.Client, *urls: str) -> float:
    parts: list[object] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    parts.append({"type": "text", "text": "What does the screen show?"})
    body = json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
    start = time.perf_counter()
    client.post(CHAT, content=body, headers={"Content-Type": "application/json"}).raise_for_status()
    return time.perf_counter() - start


def longest_gap_beside(client: httpx.Client, url: str) -> tuple[float, float]:
    """In a stream, while the image is read; and that image's own time to the first token."""
    body = {"prompt": "go", "max_tokens": 10_000, "ignore_eos": True, "stream": True}
    arrivals: list[float] = []
    with ThreadPoolExecutor(1) as pool, client.stream("POST", "/v1/completions", json=body) as stream:
        events = filter(None, stream.iter_lines())
        list(itertools.islice(events, 20))
        other = pool.submit(first_token_seconds, client, url)
        for _ in events:
            arrivals.append(time.perf_counter())
            if other.done():
                break
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals)), other.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    screens = [screenshot(SCREEN, seed) for seed in range(args.repeats + 1)]
    with running(args.command) as (_, client):
        text = statistics.median(first_token_seconds(client) for _ in range(args.repeats))
        added = [first_token_seconds(client, url) - text for url in screens[1:]]
        print(f"First token without an image: {text:.3f} s")
        print(
            f"A new screenshot adds {statistics.median(added):.3f} s; the first added {added[0]:.3f} s",
            flush=True,
        )
        for name, url in (("screenshot", screens[0]), ("photo", screenshot(PHOTO, 0))):
            gap, seconds = longest_gap_beside(client, url)
            print(
                f"Beside a stream, a {name} takes {seconds:.3f} s, and the longest gap is {gap:.3f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
