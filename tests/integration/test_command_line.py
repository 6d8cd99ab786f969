"""`stoker serve` and `stoker chat` from launch to exit."""

import os
import pty
import re
import signal
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support.scripted_model import ScriptedModel
from support.server import DEVICE, REAL_MODEL, ROOT, STOKER, Server, run_stoker, wait_until
from support.surface import flags_in, help_pages

ENDLESS = {"prompt": "go", "max_tokens": 100_000, "ignore_eos": True}


def failure(*args: object, status: int) -> str:
    result = run_stoker(*args)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    return result.stderr[result.stderr.index("error: ") :]


def test_the_version_names_the_commit_the_instruction_set_and_the_cuda_state():
    pattern = r"stoker [\d.]+\nCommit: (\w+)(-dirty)?\nCPU: (AVX.*|portable)\nCUDA: .+\n"
    commit = re.fullmatch(pattern, run_stoker("--version").stdout)[1]
    if (ROOT / ".git").exists():
        subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, check=True)
    else:
        assert commit == "unknown"


def test_each_subcommand_has_examples_that_use_its_real_flags():
    assert "serve" in failure(status=2)
    pages = dict(help_pages())
    assert {("serve",), ("bench", "compare")} < pages.keys()
    for command, page in list(pages.items())[1:]:
        for example in page.split("\nExample:\n")[1].strip().splitlines():
            _, found, arguments = f"{example} ".partition(" ".join(["stoker", *command, ""]))
            assert found, example
            assert set(re.findall(r"(?<!\S)-[-\w]+", arguments.partition("-- ")[0])) <= flags_in(page)


def test_a_long_help_is_grouped_by_topic():
    for command, page in help_pages():
        sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", page, re.MULTILINE))
        assert len(flags_in(sections["Options"])) <= 4, command
        if command == ("serve",):
            assert {"--host", "--api-key"} <= flags_in(sections["Network and access"])


@pytest.fixture(scope="module")
def complete() -> Callable[..., set[str]]:
    """What bash offers for the last of some words."""
    script = run_stoker("completion", "bash").stdout
    script += (
        'COMP_WORDS=(stoker "$@") COMP_CWORD=$#; _stoker stoker "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"\n'
    )
    script += 'echo "${COMPREPLY[@]}"'
    return lambda *words: set(subprocess.check_output(["bash", "-c", script, "-", *words], text=True).split())


def test_completion_offers_exactly_the_flags_in_each_help(complete):
    for command, page in help_pages():
        assert complete(*command, "--") == {flag for flag in flags_in(page) if flag.startswith("--")}


@pytest.mark.parametrize(
    ("words", "offers"),
    [
        (["se"], {"serve"}),
        (["bench", ""], {"compare"}),
        (["cache", ""], {"list", "clear"}),
        (["cache", "list", ""], set()),
        (["serve", "m", "--kv-cache-dtype", ""], {"auto", "q8", "q4"}),
        (["serve", "m", "--load-mode", "=", "m"], {"mmap", "mlock"}),
        (["serve", "m", "--load-guard", "="], {"on", "off"}),
        (["tune", "m", "--goal", "c"], {"chat", "capacity"}),
        (["serve", "m", "--port", "-"], set()),
        (["guard", "--", "llama-server", "--"], set()),
    ],
)
def test_completion_knows_subcommands_and_choices(complete, words: list[str], offers: set[str]):
    assert complete(*words) == offers


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["m", "--prot", "1"], "--prot"),
        (["m", "--port", "70000"], "--port: '70000' is not a whole number from 0 to 65535"),
        (["m", "--device", "tpu"], "auto, cpu, cuda"),
        (["m", "--kv-cache-memory-bytes", "lots"], "512MiB"),
        (["m", "--api-key", ""], "--api-key"),
        (["m", "--tool-call-parser", "hermit"], "hermes"),
        (["m", "--reasoning-parser", "deep"], "deepseek_r1"),
        (["m", "--config", "absent.toml"], "absent.toml"),
    ],
)
def test_bad_flags(args: list[str], complaint: str):
    assert complaint in failure("serve", *args, status=2)


def test_bad_models(tiny_model: Path, tmp_path: Path):
    whole = tiny_model.read_bytes()
    files = {
        "cut short": whole[: len(whole) // 2],
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n",
        "GGUF": b"<html>Not found</html>" * 10,
        "mamba": whole.replace(b"llama", b"mamba"),
    }
    for complaint, content in files.items():
        (tmp_path / "model.gguf").write_bytes(content)
        assert complaint in failure("serve", tmp_path / "model.gguf", "--port", 0, status=1)
    assert "absent.gguf" in failure("serve", tmp_path / "absent.gguf", "--port", 0, status=1)
    assert "absent.jinja" in failure(
        "chat", tiny_model, "-p", "a", "--chat-template", "absent.jinja", status=1
    )


def test_a_busy_port(tiny_model: Path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in failure("serve", tiny_model, "--port", port, status=1)


def test_a_config_file_as_windows_saves_it_and_flags_that_win(tiny_model: Path, tmp_path: Path):
    lines = ["# Mine", "", 'served-model-name = "from file"', "max_model_len = 99", 'api-key = ["a", "b"]']
    config = tmp_path / "stoker.toml"
    config.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    with Server(tiny_model, "--config", config, "--max-model-len", 64, env={"STOKER_API_KEY": "c"}) as server:
        (model,) = server.http.get("/v1/models", headers={"x-api-key": "b"}).json()["data"]
        assert (model["id"], model["max_model_len"]) == ("from file", 64)
        assert server.http.get("/v1/models", headers={"x-api-key": "c"}).status_code == 401


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("prot = 1", "line 3: 'prot' is not a known key"),
        ("port = 1e9", "line 3: port: '1000000000' is not a whole number"),
        ("port = [1, 2]", "line 3: 'port' takes one value"),
        ("host = localhost", "line 3: "),
        ("[server]", "line 3: 'server'"),
        ("api_key = false", "line 3: 'api-key' must be text"),
        ("max_num_seqs = 2", "line 3: 'max-num-seqs' is set twice"),
    ],
)
def test_a_bad_config_file_is_named_with_its_line(tmp_path: Path, line: str, complaint: str):
    config = tmp_path / "stoker.toml"
    config.write_text(f'model = "m"\nmax-num-seqs = 1\n{line}\n')
    assert f"stoker.toml, {complaint}" in failure("serve", "--config", config, status=2)


def test_the_port_opens_before_the_model_and_early_requests_wait(tiny_model: Path, tmp_path: Path):
    # Loading cannot end until something writes the template into this pipe.
    template = tmp_path / "template.jinja"
    os.mkfifo(template)
    with Server(tiny_model, "--chat-template", template, wait=False) as server, ThreadPoolExecutor() as pool:
        early = pool.submit(server.chat, "hi", max_tokens=2)
        assert [server.http.get("/health").status_code for _ in range(20)] == [503] * 20
        assert not early.done()
        template.write_text("{{ messages[0].content }}")
        assert early.result()["usage"]["completion_tokens"] == 2
        assert server.http.get("/health").status_code == 200


def test_sigterm_lets_running_requests_finish(tiny_model: Path):
    with Server(tiny_model) as server, server.connect() as idle:
        with server.stream("/v1/completions", **ENDLESS | {"max_tokens": 1000}) as events:
            next(events)
            server.process.terminate()
            assert idle.recv(1) == b""
            with pytest.raises(httpx.TransportError):
                server.complete("too late")
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(10) == 0


def test_sigterm_ends_what_is_left_after_the_timeout(tiny_model: Path):
    with Server(tiny_model, "--shutdown-timeout", "100ms") as server, server.connect() as stalled:
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\n")
        with server.stream("/v1/completions", **ENDLESS) as events:
            next(events)
            server.process.terminate()
            assert "stopped" in list(events)[-1]["error"]["message"]
        assert server.process.wait(10) == 0


def test_a_second_signal_ends_the_server_at_once(tiny_model: Path):
    with Server(tiny_model) as server, server.send("/v1/completions", **ENDLESS):
        wait_until(lambda: server.metric("vllm:num_requests_running"))
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 130


def server_with_failing_device(model: Path) -> tuple[Server, str]:
    """A server whose device fails on SIGUSR1, and how its message will start."""
    flags = ("--device", "cuda", "--kv-cache-memory-bytes", "16MiB", "--max-num-seqs", 2, "--cache-ram", 0)
    if DEVICE == "cpu":
        return Server(model, *flags, program=STOKER.with_name("stoker_failing_gpu")), "the device has failed"
    return Server(model, *flags, env={"LD_PRELOAD": str(STOKER.with_name("libgpu_trap.so"))}), "CUDA failed"


def test_a_device_that_fails_while_idle_ends_the_server_with_1(tiny_model: Path):
    server, cause = server_with_failing_device(tiny_model)
    with server:
        assert server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGUSR1)
        assert server.process.wait(30) == 1
        assert f"error: The engine has failed: {cause}" in server.log


def test_a_device_that_fails_ends_every_request_with_its_message_and_the_server_with_1(tiny_model: Path):
    chat = {"messages": [{"role": "user", "content": "go"}]} | ENDLESS
    server, cause = server_with_failing_device(tiny_model)
    with (
        server,
        server.stream("/v1/completions", **ENDLESS) as openai_events,
        server.stream("/v1/messages", **chat) as anthropic_events,
        ThreadPoolExecutor() as pool,
    ):
        queued = pool.submit(server.http.post, "/v1/chat/completions", json=chat)
        wait_until(
            lambda: (
                server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 3
            )
        )
        server.process.send_signal(signal.SIGUSR1)
        assert queued.result().status_code == 500
        for ending in (list(openai_events)[-1], list(anthropic_events)[-1], queued.result().json()):
            assert ending["error"]["message"].startswith(cause)
        assert server.process.wait(10) == 1
        assert f"error: The engine has failed: {cause}" in server.log


@pytest.mark.parametrize(
    ("flags", "warns"),
    [(["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False), ([], False)],
)
def test_listening_beyond_loopback_without_a_key_gives_a_warning(flags: list[str], warns: bool):
    # With no model, the port closes again at once.
    log = run_stoker("serve", "absent.gguf", "--port", 0, *flags).stderr
    assert "Listening on" in log
    assert ("Anyone who can reach this port" in log) == warns


def test_chat_answers_a_prompt_and_a_pipe():
    chat = ("chat", REAL_MODEL, "--device", DEVICE, "--temperature", 0, "--max-tokens", 12)
    typed = run_stoker(*chat, "-p", "What is the capital of France?")
    assert "Paris" in typed.stdout
    assert run_stoker(*chat, stdin="\ufeffWhat is the capital of France?\r\n\r\n").stdout == typed.stdout
    assert "no prompt" in failure(*chat, status=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_chat_says_when_piped_text_is_not_utf8(tiny_model: Path, encoding: str):
    command = [STOKER, "chat", tiny_model, "--device", DEVICE, "--max-tokens", "1"]
    result = subprocess.run(command, input="Où ?".encode(encoding), capture_output=True, check=True)
    assert (b"is not UTF-8" in result.stderr) == (encoding != "utf-8-sig")


def test_chat_cannot_switch_stages_by_hand():
    assert "/stages/next" in failure("chat", "m", "--progressive-manual", status=2)


def test_chat_keeps_thinking_out_of_a_pipe(tmp_path: Path):
    model = ScriptedModel(tmp_path / "thinker.gguf", {"x": ["unused"]}, "{{ messages[0].content }}<think>")
    babble = ("--temperature", 100, "--max-tokens", 9, "--seed", 1)
    result = run_stoker("chat", model.path, "--device", DEVICE, "-p", "Hi", *babble)
    assert (result.returncode, result.stdout) == (0, "\n")
    assert len(result.stderr.partition("[The reply was cut")[0]) > 2


def test_chat_in_a_terminal_remembers_earlier_turns():
    keyboard, terminal = pty.openpty()
    flags = ["--device", DEVICE, "--temperature", "0", "--max-tokens", "16"]
    with subprocess.Popen(
        [STOKER, "chat", REAL_MODEL, *flags], stdin=terminal, stdout=subprocess.PIPE
    ) as chat:
        os.write(keyboard, b"What is the capital of France?\nAnd of Italy?\n\x04")
        replies = chat.communicate(timeout=120)[0].decode()
    os.close(keyboard)
    os.close(terminal)
    assert chat.returncode == 0
    assert "Paris" in replies
    assert "Rome" in replies
