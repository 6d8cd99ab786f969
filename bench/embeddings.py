#!/usr/bin/env python3
"""Measures /v1/embeddings over HTTP: the tokens a second of indexing, and the time of one short query.

    bench/embeddings.py --device cuda
    bench/embeddings.py --model sentence-transformers/all-MiniLM-L6-v2 --passages 64

The default model has random weights in the shape of bge-large.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.random_encoders import RandomEncoder, write_folder
from support.server import Server

BGE_LARGE = RandomEncoder("bert", "cls", width=1024, heads=16, hidden=4096, layers=24)
PASSAGES_PER_REQUEST = 32
CLIENTS = 4
QUERIES = 201


def embed(connection: HTTPConnection, tokens_each: int, texts: int) -> int:
    """Returns the number of tokens. Two of each text's are special."""
    body = {"input": ["the " * (tokens_each - 2)] * texts, "encoding_format": "base64"}
    connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return int(reply["usage"]["total_tokens"])


def connect(server: Server) -> closing[HTTPConnection]:
    """The standard library's client, since httpx would add about as much time as a query takes."""
    return closing(HTTPConnection("127.0.0.1", server.port))


def indexing_speed(server: Server, passages: int) -> float:
    def index(requests: int) -> int:
        with connect(server) as connection:
            return sum(embed(connection, 256, PASSAGES_PER_REQUEST) for _ in range(requests))

    requests_each = max(1, passages // PASSAGES_PER_REQUEST // CLIENTS)
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        tokens = sum(clients.map(index, [requests_each] * CLIENTS))
    return tokens / (time.perf_counter() - start)


def query_seconds(connection: HTTPConnection) -> float:
    start = time.perf_counter()
    embed(connection, 32, 1)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--passages", type=int, default=4096)
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_folder(BGE_LARGE, Path(folder))
        with Server(model, "--device", args.device, *flags) as server:
            indexing_speed(server, args.passages // 8)  # To warm up.
            print(f"Passages of 256 tokens: {indexing_speed(server, args.passages):,.0f} tok/s")
            with connect(server) as connection:
                median = statistics.median(query_seconds(connection) for _ in range(QUERIES))
            print(f"One query of 32 tokens: {median * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
