"""Hub names become local files, against a mock hub."""

import json
import re
import shutil
import subprocess
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import pytest
from support.mock_hub import RENAMED_REPOSITORY, REPOSITORY, MockHub
from support.model_probe import PROBE, output_of, probe, refusal_of, spec_of
from support.quantised_folders import DENSE, write_quantised
from support.random_models import MODELS, write_folder, write_gguf
from support.random_weights import random_bytes
from support.server import STOKER, Server

WEIGHTS = random_bytes("weights", 200_000).tobytes()


@pytest.fixture
def hub():
    mock = MockHub()
    mock.files = {"m-Q4_K_M.gguf": WEIGHTS}
    yield mock
    mock.close()


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url() + "/", "HF_HOME": str(tmp_path / "home")}


@pytest.fixture
def folder_files(tmp_path):
    return {path.name: path.read_bytes() for path in write_folder(MODELS["llama2"], tmp_path / "m").iterdir()}


def resolve(name: str, env: dict[str, str]) -> Path:
    return Path(output_of("resolve", name, env).decode().strip())


def start_stalled_download(hub: MockHub, env: dict[str, str]) -> subprocess.Popen:
    hub.storage_open.clear()
    process = subprocess.Popen([PROBE, "resolve", REPOSITORY], env=env, stdout=subprocess.DEVNULL)
    deadline = time.monotonic() + 30
    while [path.stat().st_size for path in Path(env["HF_HOME"]).rglob("*.incomplete")] != [len(WEIGHTS) // 2]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return process


def test_only_needed_files_come_and_huggingface_hub_accepts_the_cache(hub, env, folder_files):
    hub.files |= folder_files | {
        "consolidated.safetensors": b"x",
        "pytorch_model.bin": b"x",
        "README.md": b"x",
    }
    folder = resolve(REPOSITORY, env)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == folder_files
    assert spec_of(REPOSITORY, env)["family"] == "llama"
    assert len(hub.downloads()) == 3

    cache = Path(env["HF_HOME"]) / "hub"
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(REPOSITORY, len(folder_files))]
    assert huggingface_hub.try_to_load_from_cache(REPOSITORY, "config.json", cache) == str(
        folder / "config.json"
    )


def test_what_huggingface_hub_downloaded_is_used(hub, env):
    cache = Path(env["HF_HOME"]) / "hub"
    path = huggingface_hub.hf_hub_download(
        REPOSITORY, "m-Q4_K_M.gguf", cache_dir=cache, endpoint=hub.url(), token=False
    )
    hub.visits.clear()
    assert resolve(REPOSITORY, env) == resolve(REPOSITORY, env | {"HF_HUB_OFFLINE": "1"}) == Path(path)
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("variant", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":F16", ["m #1.f16.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_variant_picks_its_files(hub, env, variant, files):
    names = [
        "m-Q4_K_M.gguf",
        "m-BF16.gguf",
        "m #1.f16.gguf",
        "mmproj-F16.gguf",
        "../../x-Q4_K_M.gguf",
        *files,
    ]
    hub.files = {name: name.encode() for name in names}
    assert resolve(REPOSITORY + variant, env).read_text() == files[0]
    assert [visit.path[1:] for visit in hub.downloads()] == files


@pytest.mark.parametrize(
    ("variant", "meant", "others"),
    [
        (":Q6_K", "m-Q6_K-mtp.gguf", ["m-Q6_K_L-mtp.gguf", "m-Q8_0-mtp.gguf"]),
        (":Q6_K", "m-Q6_K.gguf", ["m-Q6_K-mtp.gguf", "m-MTP-Q6_K.gguf"]),
        (":Q6_K", "m-MTP-Q6_K.gguf", ["mtp-m-Q6_K.gguf"]),
        (":Q8_0", "Q8_0/m.gguf", ["Q4_0/m.gguf", "Q8_0/mmproj.gguf"]),
        (":BF16", "m-BF16.gguf", ["m-BF16-Q4_0.gguf", "m-mmproj-BF16.gguf"]),
        ("", "m-Q4_K_M-imatrix.gguf", ["m-Q8_0.gguf", "dspark-m-Q4_K_M.gguf", "m-EAGLE3-Q4_K_M.gguf"]),
        ("", "m-Q8_0.gguf", ["MTP/mtp-m-Q4_K_M.gguf", "m.imatrix.gguf"]),
        (":mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf", ["m-Q8_0.gguf"]),
    ],
)
def test_a_variant_is_found_anywhere_in_a_name_and_never_among_drafts(hub, env, variant, meant, others):
    hub.files = {name: name.encode() for name in [meant, *others]}
    assert resolve(REPOSITORY + variant, env).read_text() == meant


@pytest.mark.parametrize(
    ("variant", "near"),
    [
        ("BF16", "m-BF16-Q4_0.gguf"),
        ("Q6_K", "m-Q6_K_L.gguf"),
        ("Q4_K", "m-IQ4_K.gguf"),
        ("Q8_0", "mtp-m-Q8_0.gguf"),
    ],
)
def test_a_near_name_is_not_the_variant(hub, env, variant, near):
    hub.files[near] = b"x"
    assert f"no GGUF file for {variant}" in refusal_of(f"{REPOSITORY}:{variant}", env)


def test_what_is_not_there_is_refused_with_the_way_out(hub, env):
    hub.files["m-UD-Q4_K_M.gguf"] = b"x"
    assert "no GGUF file for Q9" in refusal_of(f"{REPOSITORY}:Q9", env)
    assert "ends: m-Q4_K_M, m-UD-Q4_K_M." in refusal_of(f"{REPOSITORY}:Q4_K_M", env)
    assert "names no variant" in refusal_of(f"{REPOSITORY}:", env)
    assert "Check the spelling" in refusal_of("org/typo", env)
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"x"}
    assert "no safetensors or GGUF weights" in refusal_of(REPOSITORY, env)
    hub.visits.clear()
    assert "No such file" in refusal_of("models/typo.gguf", env)
    assert "HF_HUB_OFFLINE" in refusal_of(REPOSITORY, env | {"HF_HUB_OFFLINE": "true"})
    assert not hub.visits


@pytest.mark.parametrize("stored", [False, True])
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, env, stored):
    hub.gate_token = "hf_made_up"
    assert "gated" in refusal_of(REPOSITORY, env)
    if stored:
        Path(env["HF_HOME"]).mkdir(exist_ok=True)
        (Path(env["HF_HOME"]) / "token").write_text("hf_made_up\r\n", encoding="utf-8-sig")
    else:
        env["HF_TOKEN"] = "hf_made_up"
    hub.visits.clear()
    assert resolve(RENAMED_REPOSITORY, env).read_bytes() == WEIGHTS
    seen = {(visit.server, visit.authorization) for visit in hub.visits}
    assert seen == {("hub", "Bearer hf_made_up"), ("storage", None)}


def test_a_broken_connection_resumes(hub, env):
    hub.cut_after = 80_000
    assert resolve(REPOSITORY, env).read_bytes() == WEIGHTS
    assert [visit.range for visit in hub.downloads()] == [
        f"bytes={start}-199999" for start in (0, 80000, 160000)
    ]


@pytest.mark.parametrize("trouble", ["none", "no ranges", "damaged part"])
def test_a_killed_download_resumes(hub, env, trouble):
    with start_stalled_download(hub, env) as process:
        process.kill()
    hub.storage_open.set()
    hub.storage_ignores_ranges = trouble == "no ranges"
    if trouble == "damaged part":
        next(Path(env["HF_HOME"]).rglob("*.incomplete")).write_bytes(bytes(len(WEIGHTS) // 2))
    assert "HF_HUB_OFFLINE" in refusal_of(REPOSITORY, env | {"HF_HUB_OFFLINE": "1"})
    assert b"resuming after" in probe("resolve", REPOSITORY, env).stderr
    assert hub.downloads()[1].range == "bytes=100000-199999"
    assert len(hub.downloads()) == (3 if trouble == "damaged part" else 2)
    assert resolve(REPOSITORY, env | {"HF_HUB_OFFLINE": "1"}).read_bytes() == WEIGHTS


def test_two_processes_download_once(hub, env):
    with (
        start_stalled_download(hub, env) as first,
        subprocess.Popen([PROBE, "resolve", REPOSITORY], env=env, stderr=subprocess.PIPE) as second,
    ):
        line = second.stderr.readline()
        hub.storage_open.set()
        second.communicate()
    assert b"waiting for another process" in line
    assert (first.returncode, second.returncode, len(hub.downloads())) == (0, 0, 1)


def test_a_wrong_checksum_never_reaches_the_cache(hub, env):
    hub.storage_corrupts = True
    assert "wrong checksum" in refusal_of(REPOSITORY, env)
    hub.storage_corrupts = False
    assert resolve(REPOSITORY, env).read_bytes() == WEIGHTS


def test_a_new_commit_reuses_blobs_and_older_variants_stay_usable(hub, env):
    hub.files["m-Q8_0.gguf"] = b"finer"
    older = resolve(f"{REPOSITORY}:Q8_0", env)
    resolve(REPOSITORY, env)
    hub.commit = "2" * 40
    assert resolve(REPOSITORY, env).parent.name == hub.commit
    assert len(hub.downloads()) == 2
    assert resolve(f"{REPOSITORY}:Q8_0", env | {"HF_HUB_OFFLINE": "1"}) == older


def test_the_cache_stands_in_for_an_unreachable_hub(hub, env, tmp_path):
    env["HF_HUB_CACHE"] = str(tmp_path / "elsewhere")
    path = resolve(REPOSITORY, env)
    assert path.is_relative_to(tmp_path / "elsewhere")
    hub.close()
    assert resolve(REPOSITORY, env) == path
    assert "Check the network" in refusal_of(f"{REPOSITORY}:Q8_0", env)


def repository_folder(env: dict[str, str]) -> Path:
    return Path(env["HF_HOME"]) / "hub" / f"models--{REPOSITORY.replace('/', '--')}"


@pytest.mark.parametrize("hub_is_down", [False, True])
def test_without_the_hub_a_name_means_what_it_does_with_it(hub, env, folder_files, hub_is_down):
    hub.files |= folder_files | {"m-UD-Q8_0.gguf": b"dynamic", "m-Q8_0.gguf": b"plain"}
    cached = [resolve(f"{REPOSITORY}:{variant}", env) for variant in ("Q4_K_M", "UD-Q8_0")]
    if hub_is_down:
        hub.close()
    else:
        env["HF_HUB_OFFLINE"] = "1"
    assert [resolve(f"{REPOSITORY}:{variant}", env) for variant in ("q4_k_m", "m-UD-Q8_0.gguf")] == cached
    for name in (REPOSITORY, f"{REPOSITORY}:Q8_0", f"{REPOSITORY}:m-Q8_0"):
        assert probe("resolve", name, env).returncode == 1


@pytest.mark.parametrize(
    ("file", "variant", "is_served"),
    [
        ("m-Q2_K.gguf", "", False),
        ("m-Q2_K.gguf", ":Q2_K", True),
        ("m.gguf", "", True),
        ("mtp-m-Q2_K.gguf", ":Q2_K", False),
    ],
)
def test_a_file_that_another_client_cached_must_be_named_offline(hub, env, file, variant, is_served):
    hub.files[file] = b"x"
    huggingface_hub.hf_hub_download(
        REPOSITORY, file, cache_dir=repository_folder(env).parent, endpoint=hub.url(), token=False
    )
    result = probe("resolve", REPOSITORY + variant, env | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode == 0) == is_served


def test_another_branch_never_stands_in_for_main(hub, env):
    main = resolve(REPOSITORY, env).parent
    branch = main.with_name("2" * 40)
    shutil.copytree(main, branch, symlinks=True)
    (repository_folder(env) / "refs/experiment").write_text(branch.name)
    shutil.rmtree(main)
    assert "on the main branch" in refusal_of(REPOSITORY, env | {"HF_HUB_OFFLINE": "1"})


def test_a_failed_download_does_not_fall_back_on_what_the_name_used_to_mean(hub, env):
    hub.files = {"m-Q2_K.gguf": b"coarse"}
    resolve(REPOSITORY, env)
    hub.files["m-Q4_K_M.gguf"], hub.commit, hub.storage_corrupts = WEIGHTS, "2" * 40, True
    assert "wrong checksum" in refusal_of(REPOSITORY, env)


def test_a_rate_limit_is_waited_out_on_every_kind_of_request(hub, env):
    past = formatdate(time.time() - 5, usegmt=True)
    hub.busy = {"listing": [{"RateLimit": '"api";r=0;t=2'}], "HEAD": [{"Retry-After": past}], "GET": [{}]}
    result = probe("resolve", REPOSITORY, env)
    assert Path(result.stdout.decode().strip()).read_bytes() == WEIGHTS
    assert re.findall(r"Trying again in (\d+) s", result.stderr.decode()) == ["2", "1", "1"]


def test_a_long_rate_limit_is_named_or_answered_from_the_cache(hub, env):
    hub.busy = {"listing": [{"Retry-After": 86400}]}
    assert "too many requests" in refusal_of(REPOSITORY, env)
    path = resolve(REPOSITORY, env)
    hub.busy = {"listing": [{"Retry-After": 300}]}
    assert resolve(REPOSITORY, env) == path


def test_storage_that_gives_only_short_ranges_is_no_trouble(hub, env):
    hub.storage_needs_ranges, hub.most_per_reply = True, 30_000
    result = probe("resolve", REPOSITORY, env)
    assert Path(result.stdout.decode().strip()).read_bytes() == WEIGHTS
    assert b"warning" not in result.stderr
    assert hub.sent_bytes == len(WEIGHTS)


def edited(content: bytes, **changes) -> bytes:
    return json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("cause", "flags", "change"),
    [
        ("RAM", ["--ram", "16MiB", "--load-mode", "read"], lambda files: {}),
        (
            'org/model is a "owl" model',
            [],
            lambda files: {"config.json": edited(files["config.json"], model_type="owl")},
        ),
        (
            "Lowercase",
            [],
            lambda files: {
                "tokenizer.json": edited(files["tokenizer.json"], normalizer={"type": "Lowercase"})
            },
        ),
        ("hadamard_packing.json", [], lambda files: {"hadamard_packing.json": b"{}"}),
    ],
)
def test_serve_refuses_a_model_before_it_downloads_the_weights(hub, env, tmp_path, cause, flags, change):
    files = {path.name: path.read_bytes() for path in write_folder(MODELS["qwen2"], tmp_path / "m").iterdir()}
    hub.files = files | change(files)
    command = [STOKER, "serve", REPOSITORY, "--port", "0", "--device", "cpu", *flags]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode in (1, 78)
    assert cause in result.stderr
    assert hub.sent_bytes < len(files["model.safetensors"]) / 10


@pytest.mark.parametrize("act_order", [False, True])
def test_a_quantised_folder_is_judged_by_its_headers(hub, env, tmp_path, act_order):
    folder = write_quantised(DENSE.with_config(vocab_size=8192), "gptq", tmp_path / "m", desc_act=act_order)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"quantize_config.json": b"{}"}
    command = [STOKER, "plan", REPOSITORY, "--device", "cpu"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode != 0, "desc_act" in result.stderr) == (act_order, act_order)
    assert hub.sent_bytes < len(hub.files["model.safetensors"]) / 10


@pytest.mark.parametrize("command", ["stages", "tune"])
def test_other_commands_check_the_family_before_they_download(hub, env, tmp_path, command):
    files = {path.name: path.read_bytes() for path in write_folder(MODELS["qwen2"], tmp_path / "m").iterdir()}
    hub.files = files | {"config.json": edited(files["config.json"], model_type="owl")}
    result = subprocess.run(
        [STOKER, command, REPOSITORY],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert 'is a "owl" model' in result.stderr
    assert hub.sent_bytes < len(files["model.safetensors"]) / 10


def test_an_address_is_quoted_without_its_password(env):
    message = refusal_of("https://me:hunter2@huggingface.co/org/model", env | {"HF_HUB_OFFLINE": "1"})
    assert "me:***@" in message
    assert "HF_TOKEN" in message


def test_serve_reads_headers_over_a_poor_connection_and_only_before_a_download(hub, env, tmp_path):
    hub.files = {"m-Q4_K_M.gguf": write_gguf(MODELS["llama2"], tmp_path / "m.gguf").read_bytes()}
    hub.cut_after = 250_000
    for is_cached in (False, True):
        hub.visits.clear()
        with Server(REPOSITORY, env=env | {"HF_HUB_OFFLINE": "0"}) as server:
            assert "is the file m-Q4_K_M.gguf" in server.log
        assert (len(hub.visits) == 1) == is_cached
    assert not list(repository_folder(env).glob("stoker-*"))


def test_an_unwritable_cache_is_named(env, tmp_path):
    (tmp_path / "home").write_text("a file in the folder's place")
    assert "Set HF_HOME" in refusal_of(REPOSITORY, env)


@pytest.mark.parametrize("action", ["resolve", "spec"])
@pytest.mark.parametrize("name", ["a/../../../../../../out.gguf", "{folder}/out.gguf"])
def test_a_file_name_cannot_leave_the_cache(hub, env, tmp_path, name, action):
    hub.files = {name.format(folder=tmp_path): WEIGHTS}
    assert "has no safetensors or GGUF weights" in probe(action, REPOSITORY, env).stderr.decode()
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize(
    ("part", "message"), [("commit", "no list of a model's files"), ("etag", "no usable ETag")]
)
def test_neither_can_the_name_of_a_commit_or_a_blob(hub, env, tmp_path, part, message):
    setattr(hub, part, "../../../../out" if part == "commit" else lambda _: "../../../../out")
    assert message in probe("resolve", REPOSITORY, env).stderr.decode()
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


def test_nor_that_of_a_shard(hub, env, tmp_path):
    shard = "../../../../../out.safetensors"
    index = json.dumps({"weight_map": {"t": shard}}).encode()
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": index, shard: WEIGHTS}
    assert "in its own folder" in probe("resolve", REPOSITORY, env).stderr.decode()
    assert not hub.downloads()
