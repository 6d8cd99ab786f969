#!/usr/bin/env python3
"""Compares Stoker on the CPU, over HTTP, with sentence-transformers and ONNX Runtime in this process.

    bench/embedding_peers.py --threads 8        (needs: tests/oracles/requirements.txt)

All embed the same texts of mixed lengths with MiniLM, by turns. The peers get them sorted by length, so that
they pad little. On a busy machine, use one thread and compare the rates by processor time.
"""

import argparse
import base64
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.server import ROOT, Server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
PEER_BATCH = 8  # Their usual 32 would pad more.

Vectors = NDArray[np.float32]
Embedder = Callable[[list[str]], Vectors]


def mixed_texts(count: int) -> list[str]:
    """From 4 to 128 words of the README, with as many short texts as long ones on a logarithmic scale."""
    words = [word for word in (ROOT / "README.md").read_text().split() if word.isalpha()]
    draw = random.Random(1)
    return [" ".join(draw.choices(words, k=round(2 ** draw.uniform(2, 7)))) for _ in range(count)]


def by_stoker(server: Server) -> Embedder:
    def embed(texts: list[str]) -> Vectors:
        rows = server.post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
        return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows])

    return embed


def by_onnx_runtime(model: SentenceTransformer, threads: int) -> Embedder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> Vectors:
        order = np.argsort([len(text) for text in texts])
        vectors = np.empty((len(texts), session.get_outputs()[0].shape[-1]), np.float32)
        for first in range(0, len(texts), PEER_BATCH):
            batch = order[first : first + PEER_BATCH]
            inputs = dict(model.tokenizer([texts[i] for i in batch], padding=True, return_tensors="np"))
            sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(axis=1)
            vectors[batch] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return embed


def clocks(server: Server) -> NDArray[np.float64]:
    """Wall time, and the processor time of this process and the server together."""
    user, system = Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]
    served = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return np.array([time.perf_counter(), time.process_time() + served])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    model = SentenceTransformer(MODEL, device="cpu")
    texts = mixed_texts(args.texts)
    tokens = sum(map(len, model.tokenizer(texts)["input_ids"]))
    with Server(MODEL, "--device", "cpu", "--threads", args.threads) as server:
        embedders: dict[str, Embedder] = {
            "sentence-transformers": lambda batch: model.encode(batch, batch_size=PEER_BATCH),
            "ONNX Runtime": by_onnx_runtime(model, args.threads),
            "Stoker": by_stoker(server),
        }
        seconds: dict[str, list[NDArray[np.float64]]] = {name: [] for name in embedders}
        vectors = {}
        for _ in range(args.repeats):
            for name, embed in embedders.items():
                start = clocks(server)
                vectors[name] = embed(texts)
                seconds[name].append(clocks(server) - start)
    print(f"{len(texts)} texts with {tokens:,} tokens; the best of {args.repeats}")
    for name, runs in seconds.items():
        by_wall, by_processor = tokens / np.min(runs, axis=0)
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(axis=1).min()
        print(
            f"{name}: {by_wall:,.0f} tok/s, {by_processor:,.0f} by processor time, least cosine {cosine:.6f}"
        )


if __name__ == "__main__":
    main()
