"""One server with several models: routing, the shared plan, taking turns and unloading."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from support import random_encoders
from support.mock_hub import REPOSITORY, MockHub
from support.random_models import MODELS, write_folder
from support.server import DEVICE, ROOT, STOKER, Server, run_stoker, wait_until

# The samples start quickest, but they are narrower than any model that a GPU is tested with.
FOLDER = ROOT / "tests" / "compatibility" / "0.1" if DEVICE == "cpu" else STOKER.parent / "several-models"
PLAIN, HYBRID = FOLDER / "model.gguf", FOLDER / "hybrid.gguf"
PROMPT = list(range(10, 80))
ENDLESS = {"prompt": PROMPT, "max_tokens": 100_000, "ignore_eos": True}

# Room for one model at a time. A KV cache takes RAM only as it fills.
ONE_AT_A_TIME = ("--kv-cache-memory-bytes", "2GiB", "--ram" if DEVICE == "cpu" else "--gpu-memory", "4GiB")


@pytest.fixture(scope="module", autouse=True)
def write_models() -> None:
    FOLDER.mkdir(exist_ok=True)
    for path, shape in ((PLAIN, "llama-tiny"), (HYBRID, "qwen35-tiny")):
        if not path.exists():
            subprocess.run(
                [sys.executable, ROOT / "bench" / "shape_gguf.py", shape, "q8_0", path], check=True
            )


def serve(*models: Path | dict, flags: tuple = (), top: str = "", folder: Path, **options) -> Server:
    """A server whose config file lists these models, as a, b and so on."""
    lines = [top]
    for name, model in zip("abcd", models, strict=False):
        settings = {"served-model-name": name} | (model if isinstance(model, dict) else {"model": model})
        lines += [
            "[[models]]",
            *(f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items()),
        ]
    (folder / "stoker.toml").write_text("\n".join(lines))
    return Server(f"--config={folder / 'stoker.toml'}", *flags, **options)


def metric(server: Server, name: str) -> dict[str, float]:
    found = re.findall(
        rf'^{name}\{{.*model_name="(.*)"\}} (\S+)$', server.http.get("/metrics").text, re.MULTILINE
    )
    return {model: float(value) for model, value in found}


def ask(server: Server, model: object) -> tuple[list[float], int]:
    """The log-probabilities of a greedy reply, and how much of its prompt was cached."""
    reply = server.complete(PROMPT, model=str(model), max_tokens=8, ignore_eos=True, logprobs=0)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    return scores, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(server: Server, **fields: object) -> tuple[int, str]:
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 1} | fields)
    return response.status_code, response.json()["error"]["message"]


@pytest.fixture(scope="module")
def pair() -> Iterator[Server]:
    with Server(PLAIN, HYBRID) as server:
        yield server


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU's results are the same in every batch")
def test_each_model_answers_as_it_does_alone_while_the_other_works(pair: Server):
    alone = {}
    for model in (PLAIN, HYBRID):
        with Server(model) as server:
            alone[model] = ask(server, "any name")[0]
    assert alone[PLAIN] != alone[HYBRID]
    models = [PLAIN, HYBRID] * 5
    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(lambda model: ask(pair, model)[0], models)) == [alone[model] for model in models]


def test_models_that_fit_stay_loaded_and_are_counted_apart(pair: Server):
    before = metric(pair, "vllm:generation_tokens_total")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda model: ask(pair, model), [PLAIN, HYBRID, HYBRID, HYBRID] * 4))
    after = metric(pair, "vllm:generation_tokens_total")
    assert [after[str(model)] - before[str(model)] for model in (PLAIN, HYBRID)] == [32, 96]
    assert metric(pair, "stoker:model_loads_total") == {str(PLAIN): 1, str(HYBRID): 1}
    types = re.findall(r"^# TYPE (\S+)", pair.http.get("/metrics").text, re.MULTILINE)
    assert len(types) == len(set(types))
    assert re.search(
        rf'route=/v1/completions status=200 \S+ model="{re.escape(str(HYBRID))}" prompt', pair.log
    )


def test_the_sdk_lists_and_finds_them(pair: Server):
    client = openai.OpenAI(base_url=f"{pair.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [str(PLAIN), str(HYBRID)]
    assert client.models.retrieve(str(HYBRID)).id == str(HYBRID)
    assert client.completions.create(model=str(HYBRID), prompt=PROMPT, max_tokens=1).model == str(HYBRID)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")


def test_no_other_name_or_path_reaches_a_model(pair: Server, tiny_model: Path):
    for name in ("gpt-4", "", str(tiny_model), "x" * 100_000):
        status, message = refusal(pair, model=name)
        assert status == 404
        assert message.endswith(f"{PLAIN}, {HYBRID}.")
        assert len(message) < 1000
    assert refusal(pair)[0] == refusal(pair, model=7)[0] == 400
    chat = {"model": "claude", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    assert pair.http.post("/v1/messages", json=chat).json()["error"]["type"] == "not_found_error"


def test_a_model_has_settings_of_its_own_over_those_of_all(tmp_path: Path):
    own = {"model": PLAIN, "max_model_len": 96, "max-tokens": 3}
    with serve(PLAIN, own, top="max-model-len = 128\nmax-tokens = 5", folder=tmp_path) as server:
        assert [model["max_model_len"] for model in server.http.get("/v1/models").json()["data"]] == [128, 96]
        replies = [server.complete(PROMPT, model=name, ignore_eos=True) for name in "ab"]
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [5, 3]


@pytest.mark.parametrize(
    ("args", "config", "complaint"),
    [
        (["m", "m"], "", "Two models are named m"),
        (["m", "n", "--served-model-name", "x"], "", "Two models are named x"),
        (["org/m", "org/n", "--revision", "v2"], "", "org/name@REVISION"),
        (["m", "n", "--progressive"], "", "one model that stays loaded"),
        (["m", "--progressive", "--idle-unload", "1m"], "", "one model that stays loaded"),
        ([], '[[models]]\nmodel = "m"\nport = 1', "line 3: 'port' is for the whole server"),
        ([], '[[models]]\nmodel = "m"\ngpu-memory = "1GiB"', "'gpu-memory' is for the whole server"),
        ([], '[[models]]\nmodel = "m"\ntemperatur = 1', "line 3: 'temperatur' is not a known key"),
        ([], "[[models]]\ntemperature = 1", "lacks its 'model'"),
        ([], 'model = "m"\n[[models]]\nmodel = "n"', "either 'model' or [[models]]"),
    ],
)
def test_lists_that_make_no_sense_are_refused(args: list[str], config: str, complaint: str, tmp_path: Path):
    (tmp_path / "stoker.toml").write_text(config)
    result = run_stoker("serve", *args, "--port", 0, "--config", tmp_path / "stoker.toml")
    assert result.returncode == 2
    assert complaint in result.stderr


def test_one_plan_keeps_all_within_the_machine(tiny_model: Path):
    def plan(*flags: str) -> list[dict]:
        result = run_stoker("plan", tiny_model, PLAIN, HYBRID, "--json", "--ram", "16GiB", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    on_cpu = plan("--device", "cpu")
    assert all(model["loads_at_start"] for model in on_cpu)
    assert sum(model["ram_bytes"] for model in on_cpu) <= 0.8 * 16 * 2**30

    on_gpu = plan("--gpu-memory", "8GiB")
    assert all(model["loads_at_start"] for model in on_gpu)
    contexts = 2 * 528 * 2**20  # Each plan counts the driver's, of which there is only one.
    assert 6 * 2**30 < sum(model["gpus"][0]["bytes"] for model in on_gpu) - contexts <= 8 * 2**30

    crowded = plan("--gpu-memory", "8GiB", "--kv-cache-memory-bytes", "2.5GiB")
    assert sorted(model["loads_at_start"] for model in crowded) == [False, True, True]


def check_caches_survive_swaps(server: Server, names: str) -> None:
    first = {name: ask(server, name) for name in names}
    again = {name: ask(server, name) for name in names}
    assert [cached for _, cached in first.values()] == [0] * len(names)
    assert [cached for _, cached in again.values()] == [64] * len(names)
    for name in names:
        assert again[name][0][0] == pytest.approx(first[name][0][0], abs=0 if DEVICE == "cpu" else 0.05)
    assert sum(metric(server, "stoker:model_loaded").values()) == 1
    assert metric(server, "vllm:generation_tokens_total") == dict.fromkeys(names, 16)


def test_every_kind_of_cache_survives_a_swap(tmp_path: Path):
    windows = write_folder(MODELS["qwen2-window"], tmp_path / "windows")
    with serve(PLAIN, HYBRID, windows, flags=ONE_AT_A_TIME, folder=tmp_path) as server:
        check_caches_survive_swaps(server, "abc")


@pytest.mark.skipif(DEVICE != "cpu", reason="a real card is in use")
def test_models_take_turns_on_a_stand_in_for_a_card_until_it_fails(tmp_path: Path):
    flags = ("--device", "cuda", "--kv-cache-memory-bytes", "200MiB", "--max-num-seqs", 2)
    program = STOKER.with_name("stoker_failing_gpu")
    with serve(PLAIN, HYBRID, flags=flags, folder=tmp_path, program=program) as server:
        check_caches_survive_swaps(server, "ab")
        server.process.send_signal(signal.SIGUSR1)
        assert server.process.wait(30) == 1


def test_an_open_request_keeps_its_model_and_turns_go_by_arrival(tiny_model: Path, tmp_path: Path):
    with (
        serve(tiny_model, PLAIN, flags=ONE_AT_A_TIME, folder=tmp_path) as server,
        ThreadPoolExecutor() as pool,
    ):
        waiting = lambda: metric(server, "vllm:num_requests_waiting")  # noqa: E731
        with server.stream("/v1/completions", model="a", **ENDLESS) as events:
            next(events)
            # One who hangs up while waiting holds nobody up.
            with server.send("/v1/completions", model="b", prompt=PROMPT):
                wait_until(lambda: waiting()["b"] == 1)
            wait_until(lambda: waiting()["b"] == 0)
            ask(server, "a")

            other = pool.submit(ask, server, "b")
            wait_until(lambda: waiting()["b"] == 1)
            later = pool.submit(ask, server, "a")
            wait_until(lambda: waiting()["a"] == 1)
            for _ in range(20):
                assert "error" not in next(events)
            assert not other.done()
            assert not later.done()
        other.result()
        later.result()
        assert metric(server, "stoker:model_loads_total") == {"a": 2, "b": 1}


def test_a_crowd_that_wants_both_gets_all_its_answers(tmp_path: Path):
    with serve(PLAIN, HYBRID, flags=ONE_AT_A_TIME, folder=tmp_path) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: ask(server, name), "abbab" * 6))
        assert metric(server, "vllm:generation_tokens_total") == {"a": 12 * 8, "b": 18 * 8}


def test_a_stop_answers_those_who_wait_for_a_turn(tiny_model: Path, tmp_path: Path):
    flags = (*ONE_AT_A_TIME, "--shutdown-timeout", "0.1")
    with serve(tiny_model, PLAIN, flags=flags, folder=tmp_path) as server, ThreadPoolExecutor() as pool:
        with server.stream("/v1/completions", model="a", **ENDLESS) as events:
            next(events)
            waiter = pool.submit(refusal, server, model="b")
            wait_until(lambda: metric(server, "vllm:num_requests_waiting")["b"] == 1)
            server.process.terminate()
            assert waiter.result() == (503, "The server is stopping.")
        assert server.process.wait(30) == 0


def test_a_key_finds_and_clears_only_its_own_parked_cache(tmp_path: Path):
    flags = (*ONE_AT_A_TIME, "--api-key", "first", "--api-key", "second")
    with serve(PLAIN, HYBRID, flags=flags, folder=tmp_path) as server:

        def cached(key: str, model: str) -> int:
            server.http.headers["Authorization"] = f"Bearer {key}"
            return ask(server, model)[1]

        assert [cached("first", "a"), cached("first", "b"), cached("second", "a"), cached("first", "b")] == [
            0,
            0,
            0,
            64,
        ]
        server.post("/reset_prefix_cache")
        assert [cached("first", "b"), cached("first", "a"), cached("second", "a")] == [0, 0, 64]


def test_models_share_a_cache_folder_and_a_reset_empties_it(tmp_path: Path):
    flags = ("--cache-dir", tmp_path / "cache", "--cache-disk", "64MiB")
    for expected in (0, 64):
        with serve(PLAIN, HYBRID, flags=flags, folder=tmp_path) as server:
            server.wait_for_tier("disk")
            if (
                DEVICE == "cpu" or expected == 0
            ):  # A GPU may compute so short a prompt sooner than it reads it.
                assert [ask(server, name)[1] for name in "ab"] == [expected] * 2
    with serve(PLAIN, HYBRID, flags=(*flags, "--idle-unload", "0"), folder=tmp_path) as server:
        wait_until(lambda: server.log.count("Unloaded") == 2)
        assert list((tmp_path / "cache").rglob("*.kv"))
        server.post("/reset_prefix_cache")
        assert not list((tmp_path / "cache").rglob("*.kv"))


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU waits for the disk cache")
def test_a_model_that_fills_the_disk_leaves_the_little_that_another_has(tmp_path: Path):
    other = {"model": shutil.copy(PLAIN, tmp_path / "other.gguf"), "kv-cache-dtype": "q8"}
    flags = ("--cache-dir", tmp_path / "cache", "--cache-disk", "128KiB")
    with serve(PLAIN, other, flags=flags, folder=tmp_path) as server:
        ask(server, "b")
    with serve(PLAIN, other, flags=flags, folder=tmp_path) as server:
        for first in range(10):
            server.complete([first, *PROMPT], model="a", max_tokens=1)
    with serve(PLAIN, other, flags=flags, folder=tmp_path) as server:
        assert ask(server, "b")[1] == 64
    assert sum(file.stat().st_blocks * 512 for file in (tmp_path / "cache").rglob("*.kv")) == 128 * 2**10


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_lone_busy_model_has_a_whole_tier_until_another_needs_half(tier: str, tmp_path: Path):
    plan = json.loads(run_stoker("plan", PLAIN, "--json", "--device", "cpu").stdout)
    page_bytes = (
        16
        * next(part["bytes"] for part in plan["ram_parts"] if part["name"] == "KV cache")
        // plan["kv_tokens"]
    )
    entry_bytes = page_bytes if tier == "ram" else (page_bytes // 4096 + 1) * 4096
    flags = (
        "--kv-cache-memory-bytes",
        16 * page_bytes,
        "--max-model-len",
        128,
        "--max-num-batched-tokens",
        32,
    )
    flags += ("--max-num-seqs", 2, f"--cache-{tier}", 128 * entry_bytes)
    flags += ("--cache-dir", tmp_path / "cache") if tier == "disk" else ()
    other = shutil.copy(PLAIN, tmp_path / "other.gguf")
    with serve(
        PLAIN,
        {"model": other, "kv-cache-dtype": "q8" if tier == "disk" else "auto"},
        flags=flags,
        folder=tmp_path,
    ) as server:

        def pages(name: str) -> float:
            line = rf'^stoker:cache_bytes\{{tier="{tier}".*model_name="{name}"\}} (\S+)$'
            return float(re.findall(line, server.http.get("/metrics").text, re.MULTILINE)[0]) / page_bytes

        def converse(name: str, number: int) -> tuple[list[float], int]:
            reply = server.complete([number, *PROMPT], model=name, max_tokens=2, ignore_eos=True, logprobs=0)
            return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]

        server.wait_for_tier(tier)
        cold = [converse("a", number)[0] for number in range(50)]
        wait_until(lambda: pages("a") > 115)
        for number in range(50):
            converse("b", number)
        wait_until(lambda: 56 <= pages("a") <= 72)
        assert pages("b") > 25
        for number in range(49, 43, -1):  # Most of these have left the pool.
            scores, cached = converse("a", number)
            assert scores == pytest.approx(cold[number], abs=0 if DEVICE == "cpu" else 0.05)
            assert (
                cached == 64 or DEVICE != "cpu"
            )  # A GPU may compute so short a prompt sooner than it reads it.
        assert "warning" not in server.log


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU's results are the same in every batch")
@pytest.mark.parametrize("has_disk", [False, True])
def test_answers_stay_the_same_while_the_tiers_change_hands(has_disk: bool, tmp_path: Path):
    flags = ("--kv-cache-memory-bytes", "256KiB", "--max-model-len", 128, "--max-num-seqs", 2)
    flags += ("--state-snapshots", 2, "--cache-ram", "1MiB")
    flags += ("--cache-dir", tmp_path / "cache", "--cache-disk", "2MiB") if has_disk else ()
    draw = random.Random(1)
    # Each model in turn is the busiest.
    asks = [
        (draw.choice(names), draw.randrange(40)) for names in ("a", "bbba", "cccb", "aaac") for _ in range(50)
    ]
    with serve(PLAIN, HYBRID, PLAIN, flags=flags, folder=tmp_path) as server, ThreadPoolExecutor(4) as users:

        def score(name: str, number: int) -> list[float]:
            reply = server.complete([number, *PROMPT], model=name, max_tokens=1, logprobs=0)
            return reply["choices"][0]["logprobs"]["token_logprobs"]

        first = {}
        for asked, scores in zip(asks, users.map(score, *zip(*asks, strict=True)), strict=True):
            assert first.setdefault(asked, scores) == scores
        page = server.http.get("/metrics").text
        ram = re.findall(r'^stoker:cache_capacity_bytes\{tier="ram".*\} (\S+)$', page, re.MULTILINE)
        assert 0.8 * 2**20 < sum(map(float, ram)) <= 2**20
        assert server.tier_metric("hit_tokens_total", "ram") > 0
        assert "warning" not in server.log
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/*/*")) <= 2 * 2**20


def gpu_memory_in_use() -> int:
    if DEVICE == "cpu":
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query, text=True).split()[0]) * 2**20


def test_an_idle_model_is_unloaded_and_comes_back_with_its_cache():
    before = gpu_memory_in_use()
    with Server(PLAIN, "--idle-unload", "0.1s") as server:
        for turn in range(3):
            assert ask(server, "any name")[1] == (64 if turn else 0)
            loads = metric(server, "stoker:model_loads_total")[str(PLAIN)]
            wait_until(lambda loads=loads: server.log.count("Unloaded") == loads)
        assert gpu_memory_in_use() - before < 2**30  # The driver's context stays, but not 2 GiB of KV cache.
        for page in ("/health", "/v1/models", "/props"):
            assert server.http.get(page).status_code == 200
        assert metric(server, "stoker:model_loaded") == {str(PLAIN): 0}


def test_a_model_that_cannot_be_opened_harms_no_other(tmp_path: Path):
    (tmp_path / "cut.gguf").write_bytes(PLAIN.read_bytes()[:1000])
    with serve(tmp_path / "cut.gguf", PLAIN, folder=tmp_path) as server:
        assert "a failed to load" in server.log
        assert refusal(server, model="a") == (503, "The model a failed to load. The server's log says why.")
        assert [ask(server, name)[1] for name in ("b", "any name")] == [0, 64]
        assert server.http.get("/health").json()["status"] == "degraded"
    assert run_stoker("serve", tmp_path / "cut.gguf", tmp_path / "absent.gguf", "--port", 0).returncode == 1


def test_a_model_that_breaks_while_it_is_away_is_not_tried_again_and_again(tmp_path: Path):
    copy = Path(shutil.copy(HYBRID, tmp_path))
    with serve(PLAIN, copy, flags=ONE_AT_A_TIME, folder=tmp_path) as server:
        os.truncate(copy, 1000)
        for _ in range(3):
            assert refusal(server, model="b")[0] == 503
            ask(server, "a")
        assert metric(server, "stoker:model_loads_total") == {"a": 2, "b": 0}


def test_with_no_model_named_all_downloads_are_offered_and_nothing_is_fetched(tmp_path: Path, monkeypatch):
    hub = MockHub()
    hub.files = {
        "m-Q4_K_M.gguf": PLAIN.read_bytes(),
        "m-Q8_0.gguf": HYBRID.read_bytes(),
        "m-F16.gguf": b"absent",
    }
    monkeypatch.setenv("HF_ENDPOINT", hub.url())
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    try:
        assert "no model has been downloaded" in run_stoker("serve", "--port", 0).stderr
        names = [f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q8_0"]
        assert run_stoker("pull", *names).returncode == 0
        (next(tmp_path.glob("*/snapshots/*")) / "m-Q2_K.gguf").write_bytes(b"damaged")
        hub.visits.clear()
        with Server("--log-level=info") as server:
            assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == names
            assert run_stoker("rm", names[0]).returncode == 0  # The server has its files open.
            ask(server, REPOSITORY)
            assert metric(server, "stoker:model_loaded") == {names[0]: 1, names[1]: 0}
            assert refusal(server, model=f"{REPOSITORY}:F16")[0] == 404
        assert not hub.visits
    finally:
        hub.close()


@pytest.mark.parametrize("idles", [False, True])
def test_any_name_reaches_the_only_model_for_each_route(idles: bool, tmp_path: Path):
    embedder, reranker = (
        random_encoders.write_folder(random_encoders.ENCODERS[name], tmp_path / name)
        for name in ("bert-mean", "qwen3-reranker")
    )
    flags = ("--max-model-len", 4096, "--cache-ram", "64MiB", "--cache-dir", tmp_path / "cache")
    flags += ("--idle-unload", 0) if idles else ()
    with serve(embedder, PLAIN, reranker, flags=flags, folder=tmp_path) as server:
        for name in ("a", "b", "c", "gpt-4"):
            assert server.post("/v1/embeddings", model=name, input="the cat")["model"] == "a"
            assert server.complete(PROMPT, model=name, max_tokens=1)["model"] == "b"
            assert len(server.post("/rerank", model=name, query="cat", documents=["the cat"])["results"]) == 1
        server.post("/reset_prefix_cache")
        assert server.http.get("/props").json()["model_alias"] == "b"
        assert [model["generates_text"] for model in server.http.get("/v1/models").json()["data"]] == [
            False,
            True,
            False,
        ]
        assert server.http.get("/health").json() == {"status": "ok"}
