"""Measures what a JSON schema costs the user who asks for it, and the other users of a running server.

    bench/schema_cost.py http://127.0.0.1:8000

Each round runs the same requests twice, with and without the schema on one of them, in alternating order. A
rate is a reply's tokens over its whole time, so compiling the schema counts. The marks are 10 % for its own
user, measured alone, and 3 % for the others.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
        "biography": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["name", "age", "role", "tags", "biography"],
    "additionalProperties": False,
}
# So many people that no reply ends before its length limit.
SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/person"}, "minItems": 100, "$defs": {"person": PERSON}}


def rate_of_reply(client: httpx.Client, tokens: int, seed: int, *, constrained: bool) -> float:
    body: dict[str, object] = {
        "messages": [{"role": "user", "content": "List many people, as JSON."}],
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 1,
        "seed": seed,
    }
    if constrained:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    start = time.perf_counter()
    response = client.post("/v1/chat/completions", json=body)
    seconds = time.perf_counter() - start
    if response.is_error or response.json()["usage"]["completion_tokens"] != tokens:
        raise SystemExit(f"The server did not give {tokens} tokens: {response.text[:300]}")
    return tokens / seconds


def measure(client: httpx.Client, others: int, tokens: int, seed: int, *, constrained: bool) -> float:
    """The other users' mean rate, or with none, that of the one who may have the schema."""
    with ThreadPoolExecutor(others + 1) as pool:
        own, *rest = pool.map(
            lambda user: rate_of_reply(client, tokens, seed + user, constrained=constrained and user == 0),
            range(others + 1),
        )
    return statistics.mean(rest) if rest else own


def report(client: httpx.Client, label: str, others: int, tokens: int, rounds: int) -> None:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for number in range(rounds):
        for constrained in (False, True) if number % 2 else (True, False):
            rates[constrained].append(measure(client, others, tokens, number, constrained=constrained))
    costs = [100 * (1 - bound / free) for free, bound in zip(rates[False], rates[True], strict=True)]
    low, middle, high = statistics.quantiles(costs)
    print(
        f"{label}: {statistics.median(rates[False]):.1f} tok/s without the schema, "
        f"{statistics.median(rates[True]):.1f} with it. "
        f"Cost {middle:.1f} % (median of {rounds} rounds; quartiles {low:.1f} and {high:.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the server, with or without /v1")
    parser.add_argument("--others", type=int, default=9, help="users beside the one with the schema")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--api-key", default="unused")
    args = parser.parse_args()
    if args.others < 1 or args.tokens < 1 or args.rounds < 2:
        parser.error("--others and --tokens must be at least 1, and --rounds at least 2")

    with httpx.Client(
        base_url=args.url.rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {args.api_key}"},
        limits=httpx.Limits(max_connections=None),
        timeout=600,
        trust_env=False,
    ) as client:
        try:
            measure(client, args.others, 4, 0, constrained=True)  # Warms the server up.
            report(client, "Its own user", 0, args.tokens, args.rounds)
            report(client, f"{args.others} other users", args.others, args.tokens, args.rounds)
        except httpx.TransportError as error:
            raise SystemExit(f"Cannot reach {args.url}: {error}") from error


if __name__ == "__main__":
    main()
