"""deploy/ on a local Ray cluster.

All of it is on loopback but one port in each replica, which Ray always opens on every address.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest
import yaml
from servers import free_port
from support.server import REAL_MODEL, ROOT, STOKER, is_healthy, read_events, wait_until

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
PATIENCE = 180


class Fleet:
    def __init__(self, driver: subprocess.Popen, http: httpx.Client):
        self.driver = psutil.Process(driver.pid)
        self.http = http

    def servers(self) -> list[psutil.Process]:
        def is_server(process: psutil.Process) -> bool:
            return is_alive(process) and process.name() == STOKER.name

        return list(filter(is_server, self.driver.children(recursive=True)))

    def wait_for_one_other_than(self, old: psutil.Process) -> None:
        wait_until(lambda: self.servers() not in ([], [old]) and is_healthy(self.http.base_url), PATIENCE)

    def complete(self, prompt: str, session: str = "") -> dict:
        body = {"prompt": prompt, "max_tokens": 2, "temperature": 0}
        return self.http.post("/v1/completions", json=body, headers={"X-Session-Id": session}).json()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_quick_config(path: Path, port: int) -> None:
    config = yaml.safe_load((ROOT / "deploy/ray_serve.yaml").read_text())
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    application["args"]["command"] = [str(STOKER), "serve", REAL_MODEL, "--device", "cpu", "--threads", 1]
    (deployment,) = application["deployments"]
    deployment["ray_actor_options"]["num_cpus"] = 0
    deployment["autoscaling_config"] |= {"max_replicas": 2, "target_ongoing_requests": 2}
    deployment["autoscaling_config"] |= {"upscale_delay_s": 2, "downscale_delay_s": 5}
    deployment["autoscaling_config"] |= {"look_back_period_s": 2, "metrics_interval_s": 0.5}
    path.write_text(yaml.safe_dump(config))


def loopback_environment(home: Path) -> dict[str, str]:
    """Under which Ray makes a cluster of its own, and reaches out to nobody."""
    # Without this file Ray asks the clouds' metadata services where it runs, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes 127.0.0.1 the node's address.
    }


@pytest.fixture(scope="module")
def fleet() -> Iterator[Fleet]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    # The paths of Ray's sockets must be short.
    with (
        TemporaryDirectory() as folder,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
    ):
        home = Path(folder)
        write_quick_config(home / "config.yaml", port)
        command = [Path(sys.executable).with_name("serve"), "run", home / "config.yaml"]
        driver = subprocess.Popen(command, cwd=ROOT / "deploy", env=loopback_environment(home))
        fleet = Fleet(driver, http)
        try:
            wait_until(lambda: driver.poll() is not None or is_healthy(url), timeout=600)
            assert driver.poll() is None
            yield fleet
        finally:
            started = [fleet.driver, *fleet.driver.children(recursive=True)] if driver.poll() is None else []
            driver.send_signal(signal.SIGINT)
            for process in psutil.wait_procs(started, timeout=60)[1]:
                process.kill()


def test_a_reply_streams_and_a_client_that_leaves_frees_its_slot(fleet: Fleet):
    assert "Paris" in fleet.complete("The capital of France is")["choices"][0]["text"]
    with fleet.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        events = read_events(response)
        assert all(next(events)["choices"][0]["finish_reason"] is None for _ in range(5))
    wait_until(
        lambda: (
            f'finished_reason="abort",engine="0",model_name="{REAL_MODEL}"}} 1'
            in fleet.http.get("/metrics").text
        )
    )


def test_errors_and_the_guard_against_other_origins_come_through(fleet: Fleet):
    response = fleet.http.post("/v1/completions", json={"prompt": "a", "top_p": 2})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "top_p")
    assert fleet.http.get("/v1/models", headers={"Origin": "https://elsewhere.example"}).status_code == 403


def test_a_server_that_dies_is_replaced(fleet: Fleet):
    (server,) = fleet.servers()
    server.kill()
    fleet.wait_for_one_other_than(server)
    assert fleet.complete("Again")["usage"]["completion_tokens"] == 2


def test_a_replica_that_is_killed_leaves_no_server_behind(fleet: Fleet):
    (server,) = fleet.servers()
    server.parent().kill()
    wait_until(lambda: not is_alive(server))
    fleet.wait_for_one_other_than(server)


def test_load_adds_a_replica_sessions_keep_their_cache_and_quiet_removes_it(fleet: Fleet):
    with ExitStack() as stack:
        responses = [
            stack.enter_context(fleet.http.stream("POST", "/v1/completions", json=ENDLESS)) for _ in range(4)
        ]
        streams = list(map(read_events, responses))
        assert all(map(next, streams))
        # A replica that has generated nothing is the new one.
        idle = f'vllm:generation_tokens_total{{engine="0",model_name="{REAL_MODEL}"}} 0\n'
        wait_until(lambda: idle in fleet.http.get("/metrics").text, PATIENCE)
        assert len(fleet.servers()) == 2

        for session in "abcdefgh":
            usages = [fleet.complete(f"{session} " * 20, session)["usage"] for _ in range(2)]
            assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 16]
    wait_until(lambda: len(fleet.servers()) == 1, PATIENCE)
    assert is_healthy(fleet.http.base_url)
