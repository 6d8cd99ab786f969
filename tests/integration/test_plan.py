"""`stoker plan`, and that `serve` obeys it."""

import json
import re
from pathlib import Path

import gguf
import pytest
from peak_memory import load_stoker, peak_resident_bytes
from shapes import Type
from support.hollow_models import write_hollow
from support.mock_hub import REPOSITORY, MockHub
from support.random_models import MODELS, write_folder, write_gguf
from support.server import SANITIZED, Server, run_stoker
from support.surface import SAMPLES

MIB, GIB = 2**20, 2**30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """15 GiB, and 128 KiB of KV for a token."""
    return write_hollow(tmp_path_factory.mktemp("plan") / "large.gguf", "llama-8b", "bf16")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """17 GiB, with 128 experts in each of 48 layers."""
    return write_hollow(tmp_path_factory.mktemp("plan") / "mixture.gguf", "qwen3moe-30b")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    mock = MockHub()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("HF_ENDPOINT", mock.url())
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield mock
    mock.close()


def plan(model: object, flags: str = "--device cpu --ram 64GiB") -> dict:
    result = run_stoker("plan", model, "--json", *flags.split())
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (78 if report["verdict"] == "refuse" else 0)
    return report


def weights(parts: list[dict]) -> int:
    return sum(part["bytes"] for part in parts if part["name"] in ("Weights", "Mapped weights"))


def test_a_hybrid_shares_its_room_between_states_and_kv(tmp_path):
    drafting = {"settings": {"nextn_predict_layers": 1}, "layers": 65}
    models = [
        write_hollow(tmp_path / f"{i}.gguf", "qwen35-27b", **extra) for i, extra in enumerate([{}, drafting])
    ]
    large, small = (plan(models[0], f"--gpu-memory {size}GiB --ram 64GiB") for size in (79, 24))
    assert large["max_num_seqs"] >= 64
    assert large["states"] >= 2 * large["max_num_seqs"]
    assert large["max_model_len"] == 262144
    assert round(small["state_bytes"] / MIB) == 154
    assert small["max_num_seqs"] >= 4
    assert small["kv_tokens"] >= 32768
    assert weights(small["gpus"][0]["parts"]) == weights(large["gpus"][0]["parts"])
    assert plan(models[0], "--device cpu --ram 64GiB --max-num-seqs 3 --state-snapshots 4")["states"] == 7
    assert weights(plan(models[1])["ram_parts"]) == pytest.approx(
        weights(plan(models[0])["ram_parts"]), rel=0.005
    )


@pytest.mark.parametrize(
    ("flags", "pins"),
    [("--ram 64GiB", True), ("--ram 64GiB --load-mode mmap", False), ("--ram 20GiB --cache-ram 0", False)],
)
def test_streamed_experts_are_pinned_only_where_ram_is_plentiful(mixture, flags, pins):
    report = plan(mixture, f"--gpu-memory 12GiB {flags}")
    assert report["verdict"] == "ok"
    assert any("are pinned" in note for note in report["notes"]) == pins


def test_a_draft_head_gives_way_to_the_longest_context(tmp_path):
    model = write_hollow(tmp_path / "hybrid.gguf", "qwen35-27b", mtp=True)
    flags = "--gpu-memory 12GiB,12GiB --ram 32GiB --n-gpu-layers 99 --max-model-len"
    refusal = plan(model, f"{flags} 256K")
    assert refusal == plan(model, f"{flags} 256K --speculate off")
    longest = re.search(r"fit, for ([\d,]+) tokens", refusal["notes"][-1])[1].replace(",", "")
    fitting = plan(model, f"{flags} {longest}")
    assert fitting["verdict"] == "ok"
    assert any(note.startswith("The draft head is left out") for note in fitting["notes"])


def test_the_table(large):
    table = run_stoker("plan", large, "--device", "cpu", "--ram", "64GiB", "--max-model-len", 32768).stdout
    assert re.search(r"Weights +15.0 GiB +█{7}░{23} +23 %", table)
    assert "131,072 tokens, or 4 full conversations of 32,768 tokens" in table
    assert "6.7 tok/s for each 100 GB/s" in table


def test_this_machines_decode_ceiling_is_measured(tiny_model):
    assert plan(tiny_model, "--device cpu")["max_decode_tokens_per_second"] > 0


def test_a_gpu_that_is_not_here(large):
    report = plan(large, "--gpu-memory 24GiB --ram 32GiB")
    assert report["verdict"] == "ok"
    assert 23 * GIB - 16 * MIB < report["gpus"][0]["bytes"] <= 23 * GIB
    assert plan(large, "--gpu-memory 12GiB --n-gpu-layers 99")["verdict"] == "refuse"


def test_a_dense_model_that_is_too_large_leaves_mlps_in_ram(large):
    report = plan(large, "--gpu-memory 12GiB --ram 32GiB --load-mode mmap")
    assert (report["verdict"], report["kv_tokens"]) == ("ok", 32768)
    assert any(re.search(r"the MLPs of \d+ of 32 layers stay in RAM", note) for note in report["notes"])
    assert 10.4 * GIB < report["gpus"][0]["bytes"] <= 11 * GIB
    assert round(weights(report["ram_parts"] + report["gpus"][0]["parts"]) / GIB, 1) == 15.0


def test_mlps_that_ram_cannot_hold_twice_are_only_mapped(large):
    def parts(ram):
        return {part["name"] for part in plan(large, f"--gpu-memory 12GiB --ram {ram}")["ram_parts"]}

    assert "Streamed weights" in parts("32GiB") - parts("16GiB")
    assert "Mapped weights" in parts("16GiB")


def test_a_small_card_gives_up_some_context_before_whole_layers(large):
    report = plan(large, "--gpu-memory 8GiB --ram 64GiB")
    assert 16384 <= report["kv_tokens"] < 32768
    assert any("layers stay in RAM" in note for note in report["notes"])


def test_whole_layers_move_only_where_attention_has_no_room(large):
    report = plan(large, "--gpu-memory 6GiB --ram 32GiB")
    assert any(re.search(r"layers are split: \d+ on the CPU", note) for note in report["notes"])


@pytest.mark.parametrize("sizes", ["12GiB,12GiB", "16GiB,8GiB", "8GiB,8GiB,8GiB,8GiB"])
def test_cards_that_hold_a_model_together_split_its_tensors(sizes, tmp_path):
    model = write_hollow(tmp_path / "m.gguf", "qwen35-27b")
    both = [plan(model, f"--gpu-memory {sizes} --ram 32GiB {flags}") for flags in ("", "--split-mode layer")]
    assert ["tensor parallelism" in " ".join(report["notes"]) for report in both] == [True, False]
    assert not any("run whole" in note for note in both[0]["notes"])
    assert both[0]["max_model_len"] >= 0.75 * min(32768, both[1]["max_model_len"])
    assert both[0]["decode_bytes_per_token"] < 0.75 * both[1]["decode_bytes_per_token"]


def test_two_cards_of_12_gib_hold_an_agents_context(tmp_path):
    model = write_hollow(tmp_path / "m.gguf", "qwen35-27b")
    assert plan(model, "--gpu-memory 12GiB,12GiB --ram 32GiB")["max_model_len"] >= 32768


@pytest.mark.parametrize(("shape", "least"), [("qwen35-27b", 3072), ("qwen3moe-30b", 24576)])
def test_tensor_parallelism_is_not_bought_with_a_useless_context(shape, least, tmp_path):
    model = write_hollow(tmp_path / "m.gguf", shape)
    for mib in range(9000, 12500, 100):
        report = plan(model, f"--gpu-memory {mib}MiB,{mib}MiB --ram 64GiB")
        is_parallel = "tensor parallelism" in " ".join(report["notes"])
        assert not is_parallel or report["max_model_len"] >= least, mib


@pytest.mark.parametrize("flags", ["--gpu-memory 6GiB,6GiB", "--gpu-memory 24GiB,24GiB --n-gpu-layers 30"])
def test_weights_in_ram_turn_tensor_parallelism_off_with_a_warning(large, flags):
    report = plan(large, f"{flags} --ram 32GiB --tensor-parallel-size 2")
    assert report["verdict"] == "warn"
    assert report["notes"][-1].startswith("Tensor parallelism is off: it needs all weights on the cards")


def test_as_many_experts_as_fit_stay_on_the_gpu(mixture):
    report = plan(mixture, "--gpu-memory 12GiB --ram 32GiB")
    assert (report["verdict"], report["kv_tokens"]) == ("ok", 32768)
    assert 11 * GIB - 40 * MIB < report["gpus"][0]["bytes"] <= 11 * GIB
    assert any(re.search("32,768 tokens.* of 6,144 experts", note) for note in report["notes"])
    assert abs(weights(report["ram_parts"] + report["gpus"][0]["parts"]) / mixture.stat().st_size - 1) < 0.03

    shorter = plan(mixture, "--gpu-memory 12GiB --ram 32GiB --max-model-len 8192")
    assert weights(shorter["ram_parts"]) < weights(report["ram_parts"]) - 2 * GIB


@pytest.mark.parametrize(("flag", "experts"), [("--n-cpu-moe 30", "3,840"), ("--cpu-moe", "6,144")])
def test_experts_placed_by_hand(mixture, flag, experts):
    report = plan(mixture, f"--gpu-memory 12GiB --ram 32GiB {flag}")
    assert any(note.startswith(f"As asked, {experts} of 6,144") for note in report["notes"])
    assert plan(mixture, f"--gpu-memory 12GiB --ram 8GiB --load-mode mlock {flag}")["verdict"] == "refuse"


@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "cuda:0,cuda:0"])
def test_each_card_has_its_own_budget(large, device):
    cards = plan(large, f"--device {device} --gpu-memory 17GiB,10GiB --ram 32GiB")["gpus"]
    assert [card["capacity_bytes"] for card in cards] == [16 * GIB, 9 * GIB]
    assert all(0.8 < card["bytes"] / card["capacity_bytes"] <= 1 for card in cards)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device cuda:0,", "a list such as cuda:0,cuda:1"),
        ("--device cuda:-1", "a list such as cuda:0,cuda:1"),
        ("--device cpu,cuda:0", "a list such as cuda:0,cuda:1"),
        ("--device cuda --gpu-memory 11GiB,5GiB", "2 sizes, but --device names one card"),
        ("--gpu-memory 11,5GiB", "Did you mean 11GiB?"),
        ("--load-mode lazy", "auto, mmap, read, mlock"),
    ],
)
def test_a_bad_placement_is_named(large, flags, cause):
    result = run_stoker("plan", large, *flags.split())
    assert (result.returncode in (1, 2), cause in result.stderr) == (True, True)


def test_a_progressive_start_is_not_split(large):
    report = plan(large, "--gpu-memory 12GiB --ram 32GiB --progressive")
    assert report["verdict"] == "refuse"
    assert any("whole model on one device" in note for note in report["notes"])


def test_a_model_larger_than_ram_is_mapped(large):
    report = plan(large, "--device cpu --ram 8GiB")
    assert (report["verdict"], report["ram_least_bytes"] < GIB) == ("warn", True)
    assert any("--load-mode" in note for note in report["notes"])


@pytest.mark.parametrize("mode", ["mmap", "read", "mlock"])
def test_serve_obeys_the_load_mode(tmp_path, mode):
    if mode == "mlock" and SANITIZED:
        pytest.skip("a sanitizer makes mlock do nothing")
    model = write_gguf(MODELS["qwen3-moe"], tmp_path / "m.gguf")
    with Server(model, "--device", "cpu", "--load-mode", mode) as server:
        assert server.complete([1, 2, 3], max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert ("Mapped weights" in server.log) == (mode == "mmap")
        assert bool(re.search(r"VmLck:\s+[1-9]", status)) == (mode == "mlock")


def test_it_takes_the_flags_and_the_config_file_of_serve(large, tmp_path):
    config = tmp_path / "stoker.toml"
    config.write_text('port = 80\napi-key = ["k"]\nmax-model-len = 1000\n')
    assert plan(large, f"--config {config} --host 0.0.0.0 --device cpu --ram 64GiB")["max_model_len"] == 1000


def test_a_context_is_cut_with_a_word_and_a_given_one_never(large):
    cut = plan(large, "--device cpu --ram 24GiB")
    assert (cut["verdict"], cut["max_model_len"] < 131072) == ("ok", True)
    assert any("131,072" in note and f"{cut['max_model_len']:,}" in note for note in cut["notes"])
    given = plan(large, "--device cpu --ram 24GiB --max-model-len 131072 --load-mode read")
    assert (given["verdict"], given["max_model_len"]) == ("refuse", 131072)


def test_the_ram_cache_warns_and_never_refuses(large):
    assert plan(large, "--device cpu --ram 32GiB --cache-ram 32GiB")["verdict"] == "warn"


def test_serve_refuses_before_it_reads_a_weight(large):
    result = run_stoker(
        "serve", large, "--port", 0, "--device", "cpu", "--ram", "16GiB", "--load-mode", "read"
    )
    assert result.returncode == 78
    assert re.search(r"15\.\d GiB of RAM, 9\d % of 16.0 GiB.*LOAD_GUARD=off", result.stderr)


def test_the_override_turns_the_refusal_into_a_warning(tiny_model):
    flags = ["--device", "cpu", "--ram", "64MiB", "--kv-cache-memory-bytes", "64MiB"]
    with Server(tiny_model, *flags, env={"LOAD_GUARD": "off"}) as server:
        assert re.search("warning.*the load guard is off", server.log)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_the_suggested_kv_size_survives_its_worst_batch(tiny_model):
    ram = 128 * MIB
    flags = f"--device cpu --ram {ram} --max-model-len 512"
    flags += f" --kv-cache-memory-bytes {plan(tiny_model, flags)['max_kv_bytes']}"
    report = plan(tiny_model, flags)
    assert report["verdict"] == "ok"
    with Server(tiny_model, *flags.split()) as server:
        load_stoker(server.http, report, fill_pool=True)
        assert all(note in server.log for note in report["notes"])
        assert report["ram_bytes"] - 32 * MIB < peak_resident_bytes(server.process.pid) < ram


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_a_hub_name_costs_only_its_headers(hub, tmp_path, obeys_ranges):
    path = tmp_path / "m.gguf"
    factors = [("rope_freqs.weight", (32,), Type.F32)]
    write_hollow(path, "llama-tiny", "f32", extra=factors, header_padding=600_000)
    gguf.GGUFReader(path, "r+").tensors[-1].data[:] = 1
    hub.files = {"m-Q4_K_M.gguf": path.read_bytes()}
    hub.storage_ignores_ranges = not obeys_ranges
    assert plan(REPOSITORY) == plan(path)

    ranges = [re.fullmatch(r"bytes=(\d+)-(\d+)", visit.range) for visit in hub.downloads()]
    assert sum(int(asked[2]) + 1 - int(asked[1]) for asked in ranges) == MIB + 128
    assert not (tmp_path / "home").exists()
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--gpu-memory 24GiB", "It fits wholly on the GPU: 15.0 GiB of weights, and a context of "),
        ("--gpu-memory 12GiB,12GiB", "It fits wholly on 2 GPUs"),
        ("--gpu-memory 6GiB", r"It fits with \d+ of 32 layers on the CPU"),
        ("--gpu-memory 12GiB", r"It fits with \d+ of 32 MLPs in RAM"),
        ("--device cpu --load-mode read --ram 8GiB", "It does not fit. This load needs at least"),
        ("--gpu-memory 8GiB -ngl 99", "The model does not fit: it needs"),
    ],
)
def test_the_answer_comes_first(large, flags, answer):
    assert re.match(answer, run_stoker("plan", large, "--ram", "64GiB", *flags.split()).stdout)


def test_a_repository_gets_a_table_of_its_quantisations(hub, tmp_path):
    for name, kind in [("F32", "f32"), ("Q4_K_M", "q4_k_m")]:
        hub.files[f"m-{name}.gguf"] = write_hollow(tmp_path / name, "llama-tiny", kind).read_bytes()
    hub.files |= {"m-Q2_K.gguf": b"<html>" * 10, "mmproj-F16.gguf": b""}
    run = run_stoker("plan", REPOSITORY, "--device", "cpu", "--ram", "8GiB")
    rows = [re.split("  +", line) for line in run.stdout.partition("\n\n")[0].splitlines()[1:]]
    assert [(row[0], row[3][:3]) for row in rows] == [
        ("m-Q4_K_M", "yes"),
        ("m-F32", "yes"),
        ("m-Q2_K", "no:"),
    ]
    assert rows[0][2] == f"{plan(REPOSITORY, '--device cpu --ram 8GiB')['max_model_len']:,}"


@pytest.mark.parametrize(
    ("name", "revision"),
    [
        ("hf.co/{}:F32", "main"),
        ("https://huggingface.co/{}/", "main"),
        ("https://huggingface.co/{}/resolve/v2/m-F32.gguf?download=true", "v2"),
        ("{}@refs/pr/1:F32", "refs/pr/1"),
        ("hf.co/{} --revision v2", "v2"),
    ],
)
def test_addresses_and_revisions_on_the_hub(hub, tmp_path, name, revision):
    path = write_hollow(tmp_path / "m.gguf", "llama-tiny", "f32")
    hub.files, hub.revision = {"m-F32.gguf": path.read_bytes()}, revision
    model, _, flags = name.format(REPOSITORY).partition(" ")
    assert plan(model, f"--device cpu --ram 64GiB {flags}") == plan(path)


def test_a_revision_is_cached_apart_from_the_main_branch(hub, tmp_path, monkeypatch):
    hub.files, hub.revision = {"m.gguf": (SAMPLES / "model.gguf").read_bytes()}, "v2"
    with Server(f"{REPOSITORY}@v2"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert plan(f"{REPOSITORY}@v2") == plan(f"{REPOSITORY}@{hub.commit}") == plan(SAMPLES / "model.gguf")
    assert "no complete copy" in run_stoker("plan", REPOSITORY).stderr
    assert "not the name of a branch" in run_stoker("plan", f"{REPOSITORY}@../x").stderr


def test_a_sharded_folder_on_the_hub(hub, tmp_path):
    folder = write_folder(MODELS["llama2"], tmp_path / "m")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert plan(REPOSITORY) == plan(folder)


@pytest.mark.parametrize(("cut_after", "requests"), [(None, 1), (100_000, 3)])
def test_a_bad_file_on_the_hub_is_named_after_its_first_range(hub, cut_after, requests):
    hub.files, hub.cut_after = {"m.gguf": b"<html>" * MIB}, cut_after
    result = run_stoker("plan", REPOSITORY)
    assert (result.returncode, len(hub.downloads())) == (1, requests)
    assert "is not a GGUF file" in result.stderr
