"""What the scripts that print Markdown tables share."""

import subprocess
import sys


def output_of(*command: object, given: bytes = b"", with_stderr: bool = False) -> bytes:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, input=given, check=True, capture_output=True)
    except OSError as error:
        sys.exit(f"error: cannot run {words[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {' '.join(words)} failed:\n{error.stderr[-2000:].decode(errors='replace')}")
    return result.stdout + result.stderr if with_stderr else result.stdout


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
