"""`stoker bench` with servers that misbehave, other people's traffic, and files as users write them."""

import itertools
import json
import signal
import socket
import subprocess
import time

import pytest
from support.bench import ONE_REQUEST, bench
from support.mock_llm import MockLlm, event
from support.server import STOKER, wait_until

MEASURED = 5  # An output length that no warm-up request has.
TOKEN = event({"choices": [{"text": "a"}]})


def when_measured(fault, every=1):
    numbers = itertools.count(1)
    return lambda body: fault() if body["max_tokens"] == MEASURED and next(numbers) % every == 0 else None


def dies():
    yield TOKEN
    raise ConnectionError


def sends_only_comments():
    while True:
        yield b": still here\n\n"
        time.sleep(0.05)


FAULTS = {
    "HTTP 500: As planned": lambda: 500,
    "transfer closed": dies,
    "ended before the reply was finished": lambda: iter([TOKEN]),
    "not a JSON object": lambda: iter([TOKEN, b"data: \xff{nonsense\n\n"]),
    "not a stream of completion events": lambda: iter([b"<html>Welcome</html>\n\ndata: [DONE]\n\n"]),
    "reported an error: out of memory": lambda: iter([TOKEN, event({"error": {"message": "out of memory"}})]),
    "far more than the 5 tokens": lambda: itertools.repeat(TOKEN),
    "larger than": lambda: itertools.repeat(b"x" * 65536),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_request_is_counted_and_named(tmp_path, cause):
    with MockLlm(fault=when_measured(FAULTS[cause], every=2)) as mock:
        run = bench(tmp_path, mock.url, "--requests", 6, "--output-len", MEASURED, "--slo", "ttft=1h")
    level = run.report["runs"][0]
    assert (level["completed"], level["failed"], level["total_output_tokens"]) == (3, 3, 3 * MEASURED)
    assert (level["slo_share"], run.report["highest_run_meeting_slo"]) == (0.5, None)
    assert "3 of 6 requests failed" in run.out and cause in run.out


def test_a_stall_ends_the_run_without_a_figure(tmp_path):
    with MockLlm(fault=when_measured(sends_only_comments)) as mock:
        run = bench(tmp_path, mock.url, "--requests", 1000, "--output-len", MEASURED, "--timeout", "1s")
    level = run.report["runs"][0]
    assert (run.status, level["completed"], level["failed"], level["median_ttft_ms"]) == (1, 0, 1000, None)
    assert "timed out" in run.err


def test_a_server_that_is_down_or_mute_is_named(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        down = bench(tmp_path, url)
        ours.listen()
        mute = bench(tmp_path, url, "--timeout", "100ms")
    for run in (down, mute):
        assert (run.status, run.out, run.report) == (1, "", None)
        assert f"No reply from {url}" in run.err


def test_a_server_that_fails_everything_is_named(tmp_path):
    with MockLlm(fault=lambda _: 500) as mock:
        run = bench(tmp_path, mock.url)
    assert (run.status, run.report["runs"]) == (1, [])
    assert "HTTP 500" in run.err


@pytest.mark.parametrize("route", ["/metrics", "/slots"])
def test_a_busy_server_is_refused(tmp_path, route):
    with MockLlm(routes=(route, "/v1/completions"), running=2) as mock:
        run = bench(tmp_path, mock.url, "--idle-wait", "200ms")
    assert (run.status, run.report["runs"], mock.requests) == (1, [], [])
    assert "busy with other traffic" in run.err


def test_traffic_during_every_round_is_refused(tmp_path):
    with MockLlm(fault=when_measured(lambda: mock.count(generated=20))) as mock:
        run = bench(tmp_path, mock.url, "--requests", 2, "--output-len", MEASURED)
    assert (run.status, run.report["runs"]) == (1, [])
    assert "voided 3 rounds" in run.err


def test_ctrl_c_keeps_what_was_measured(tmp_path):
    path = tmp_path / "report.json"
    with MockLlm() as mock:
        flags = ["--requests", "100000", "--output-len", "5", "--json", path]
        with subprocess.Popen(
            [STOKER, "bench", "--url", mock.url, *flags], stdout=subprocess.PIPE
        ) as process:
            wait_until(lambda: len(mock.requests) > 20)
            process.send_signal(signal.SIGINT)
            out = process.communicate(timeout=60)[0].decode()
    level = json.loads(path.read_text())["runs"][0]
    assert (process.returncode, level["cut_short"], level["failed"]) == (130, True, 0)
    assert level["completed"] > 10 and "cut short" in out


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--concurrency", "1,x"], 2, "--concurrency"),
        (["--concurrency", "8", "--requests", "4"], 2, "cannot keep 8 users busy"),
        (["--slo", "ttft=500"], 2, "needs a unit"),
        (["--language", "xx"], 2, "en, fr"),
        (["--input-len", "5000"], 1, "context of 4,096"),
        (["--csv", "/no/such/folder/a.csv"], 1, "cannot be written"),
        (["--prompts", "/no/such/file"], 1, "cannot be read"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags, status, cause):
    with MockLlm() as mock:
        run = bench(tmp_path, mock.url, *flags)
    assert run.status == status and cause in run.err


TOOL_CHAT = [{"role": "user", "content": "Où ?"}, {"role": "tool", "content": "ici", "tool_call_id": "1"}]
SHAREGPT = [
    {"conversations": []},
    {"conversations": [{"from": "Human", "value": "Où ?"}, {"from": "gpt", "value": "Ici."}]},
]
PROMPT_FILES = {
    "a.txt": ("[INST] one\nOù ?\n", ["[INST] one", "Où ?"]),
    "a.jsonl": (
        f'{{"prompt": "one", "max_tokens": 9.0}}\n{json.dumps({"messages": TOOL_CHAT})}\n',
        ["one", TOOL_CHAT],
    ),
    "a.json": (json.dumps(SHAREGPT, indent=1), [TOOL_CHAT[:1]]),
}


def without_salt(request):
    if "prompt" in request:
        return request["prompt"].partition("\n")[2]
    first, *rest = request["messages"]
    return [first | {"content": first["content"].partition("\n")[2]}, *rest]


@pytest.mark.parametrize("name", PROMPT_FILES)
@pytest.mark.parametrize("from_windows", [False, True])
def test_a_prompt_file_reaches_the_server(tmp_path, name, from_windows):
    text, expected = PROMPT_FILES[name]
    if from_windows:
        text = "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")
    (tmp_path / name).write_bytes(text.encode())
    with MockLlm() as mock:
        bench(tmp_path, mock.url, "--prompts", tmp_path / name, "--output-len", MEASURED, "--repeats", 2)
    sent = [request for request in mock.requests if request["max_tokens"] == MEASURED]
    assert list(map(without_salt, sent)) == expected * 2
    assert sent[0] != sent[len(expected)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt": "a"}\r\n\r\n{"prompt": }', "line 3: this is not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2: expected an object"),
        (b'{"messages": [{"content": "a"}]}', "line 1: a message lacks its `role`"),
        (b'{"messages": [{"role": "user", "x": %s}]}' % (b"[" * 100_000 + b"]" * 100_000), "nests deeper"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3"),
        (b'[{"prompt": "a"}, {"conversations": 1}]', "entry 2"),
        (b'[{"conversations": [{"from": "humain", "value": "a"}]}]', "entry 1: `from` is 'humain'"),
        (b'[{"prompt": 1e999}]', "not valid JSON"),
        (b"one\ncaf\xe9\n", "line 2: this is not UTF-8"),
        (b" \n\n", "holds no prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_file_is_named_with_its_line(tmp_path, content, cause):
    (tmp_path / "prompts").write_bytes(content)
    with MockLlm() as mock:
        run = bench(tmp_path, mock.url, "--prompts", tmp_path / "prompts", *ONE_REQUEST)
    assert (run.status, mock.requests) == (1, [])
    assert cause in run.err
