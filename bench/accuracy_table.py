#!/usr/bin/env python3
"""Compare the accuracy of Stoker and llama.cpp on the same GGUF files, and print a Markdown table.

The reference is llama.cpp on the unquantised model. The text is cut into sequences of 512 tokens, and
the second half of each is scored, as llama-perplexity does. --device and --kv-cache-dtype are for Stoker,
and llama.cpp gets the matching type of cache.

    accuracy_table.py --llama PATH/llama-perplexity --text FILE --reference BF16.gguf MODEL.gguf...
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from tables import output_of, print_header, print_row

LENGTH = 512
FIRST_SCORED = LENGTH // 2
SCORED = LENGTH - 1 - FIRST_SCORED
LEAST_LOGPROB = -16  # The reference file holds nothing finer.


@dataclass(frozen=True)
class Accuracy:
    perplexity: float
    divergence: float


class Reference:
    """The file that llama-perplexity writes for --kl-divergence-base."""

    def __init__(self, path: Path) -> None:
        self.path = path
        length, self.vocab, count = map(int, np.fromfile(path, np.int32, 3, offset=8))
        if length != LENGTH:
            sys.exit(f"error: {path} holds sequences of {length} tokens, not {LENGTH}.")
        self.tokens = np.fromfile(path, np.int32, count * LENGTH, offset=20).reshape(count, LENGTH)
        row = np.dtype([("step", "f4"), ("least", "f4"), ("levels", "u2", self.vocab + self.vocab % 2)])
        self.rows = np.memmap(path, row, "r", 20 + self.tokens.nbytes, (count, SCORED))

    def logprobs(self, sequence: int) -> np.ndarray:
        rows = self.rows[sequence]
        return np.asarray(rows["levels"][:, : self.vocab] * rows["step"][:, None] + rows["least"][:, None])


def measure_llama(program: Path, model: Path, reference: Reference, kv_type: str) -> Accuracy:
    flags = ["-c", LENGTH, "-b", LENGTH, "--kl-divergence", "--kl-divergence-base", reference.path]
    if kv_type != "auto":
        flags += ["-fa", "on", "-ctk", f"{kv_type}_0", "-ctv", f"{kv_type}_0"]
    report = output_of(program, "-m", model, *flags).decode()
    found = [re.search(rf"Mean +{name} *: *(\S+)", report) for name in (r"PPL\(Q\)", "KLD")]
    figures = [float(match[1]) for match in found if match]
    if len(figures) != len(found):
        sys.exit(f"error: {program} printed no perplexity or no KL divergence:\n{report[-2000:]}")
    return Accuracy(*figures)


def measure_stoker(program: Path, model: Path, reference: Reference, device: str, kv_type: str) -> Accuracy:
    inputs = reference.tokens[:, :-1].copy()
    fields = gguf.GGUFReader(model).fields
    if (adds := fields.get("tokenizer.ggml.add_bos_token")) and adds.contents():
        inputs[:, 0] = fields["tokenizer.ggml.bos_token_id"].contents()
    output = output_of(program, model, LENGTH - 1, SCORED, device, kv_type, given=inputs.tobytes())
    losses, divergences = [], []
    for sequence, logits in enumerate(np.frombuffer(output, np.float32).reshape(-1, SCORED, reference.vocab)):
        ours = logits - logits.max(axis=1, keepdims=True)
        ours -= np.log(np.exp(ours).sum(axis=1, keepdims=True))
        theirs = reference.logprobs(sequence)
        losses.append(-ours[np.arange(SCORED), reference.tokens[sequence, FIRST_SCORED + 1 :]])
        divergences.append((np.exp(theirs) * (theirs - ours) * (theirs > LEAST_LOGPROB)).sum(axis=1))
    return Accuracy(float(np.exp(np.mean(losses))), float(np.mean(divergences)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*", metavar="MODEL")
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's llama-perplexity")
    parser.add_argument("--stoker", type=Path, default=Path(__file__).parents[1] / "build/logits_probe")
    parser.add_argument("--reference", type=Path, required=True, help="the unquantised GGUF")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "q8", "q4"], default="auto")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument(
        "--keep", type=Path, help="a file for the reference's results, used again if it exists"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = args.keep or Path(folder) / "reference"
        if not path.exists():
            flags = ["-c", LENGTH, "-b", LENGTH, "--chunks", args.sequences, "--kl-divergence-base", path]
            output_of(args.llama, "-m", args.reference, "-f", args.text, *flags)
        reference = Reference(path)
        print_header("Model", "Perplexity, llama.cpp", "Stoker", "Ratio", "KL, llama.cpp", "Stoker", "Ratio")
        for model in args.models:
            theirs = measure_llama(args.llama, model, reference, args.kv_cache_dtype)
            ours = measure_stoker(args.stoker, model, reference, args.device, args.kv_cache_dtype)
            print_row(
                model.stem,
                *(
                    f"{x:.3f}"
                    for x in (theirs.perplexity, ours.perplexity, ours.perplexity / theirs.perplexity)
                ),
                *(f"{x:.5f}" for x in (theirs.divergence, ours.divergence)),
                f"{ours.divergence / theirs.divergence:.2f}" if theirs.divergence > 0 else "",
            )


if __name__ == "__main__":
    main()
