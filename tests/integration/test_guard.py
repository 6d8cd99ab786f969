"""`stoker guard`, around a script that answers as llama-server does."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from shapes import Type
from support.hollow_models import write_hollow
from support.server import ROOT, STOKER

GIB = 2**30
OLD_HELP = """
-c,    --ctx-size N                     context (default: 4096, 0 = the model's)
-np,   --parallel N                     slots (default: 1)
-a,    --alias STRING                   a name
--mlock                                 lock
-fitt, --fit-target MiB                 a margin, were there a
                                        --fit flag
"""
BARE_HELP = """
-fit,  --fit [on|off]                   fit
-lm,   --load-mode MODE                 how to load
-a,    --alias STRING                   a name
"""
NEW_HELP = (
    BARE_HELP + "--mlock                                 lock\n--mmap, --no-mmap                       map\n"
)
CARD = "  CUDA{}: A card (12288 MiB, 11760 MiB free)\n"
NO_CARD = "Available devices:\n  (none)\n"
ONE_CARD = "Available devices:\n" + CARD.format(0)
TWO_CARDS = ONE_CARD + CARD.format(1)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """15 GiB, and 128 KiB of KV for a token."""
    return write_hollow(tmp_path_factory.mktemp("guard") / "dense.gguf", "llama-8b", "bf16")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """17 GiB."""
    return write_hollow(tmp_path_factory.mktemp("guard") / "moe.gguf", "qwen3moe-30b")


class Guard:
    def __init__(self, folder: Path) -> None:
        self.program = folder / "llama-server"
        self.help, self.devices = NEW_HELP, NO_CARD
        self.env = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "", "HOME": str(folder)}
        self.config = folder / ".config/llama.cpp/config.ini"
        self.config.parent.mkdir(parents=True)

    def run(self, own: str, *arguments: object, **env: str) -> subprocess.CompletedProcess[str]:
        self.program.write_text(
            f'#!/bin/sh\ncase "$1" in\n--help) echo "{self.help}";;\n'
            f'--list-devices) echo "{self.devices}";;\n'
            '*) printf "%s\\n" "$PPID" "$@"; exit 7;;\nesac\n'
        )
        self.program.chmod(0o755)
        command = [STOKER, "guard", *own.split(), "--", self.program, *map(str, arguments)]
        return subprocess.run(command, env=self.env | env, capture_output=True, text=True, check=False)

    def check(self, model: Path, flags: str = "", ram: str = "64GiB", **env: str) -> dict:
        result = self.run(f"--json --ram {ram}", "-m", model, *flags.split(), **env)
        report = json.loads(result.stdout)
        assert result.returncode == (78 if report["verdict"] == "refuse" else 0)
        return report | {"text": "\n".join(report["notes"])}


@pytest.fixture
def guard(tmp_path):
    return Guard(tmp_path)


def in_ram(report: dict, name: str) -> int:
    return sum(part["bytes"] for part in report["ram_parts"] if part["name"] == name)


def test_it_becomes_the_program_with_the_same_arguments(guard, dense):
    arguments = ["-m", str(dense), "-a", "[a,b]", "", "--", "--dry-run", "$HOME *", "-h"]
    result = guard.run("--ram 64GiB", *arguments)
    assert (result.returncode, result.stdout.splitlines()) == (7, [str(os.getpid()), *arguments])
    assert "Verdict: ok" in guard.run("--ram 64GiB --dry-run", *arguments[:4]).stdout


def test_a_refusal_gives_the_numbers_the_safer_mode_and_the_override(guard, dense):
    launch = ["-m", dense, "--mlock", "-c", 4096]
    result = guard.run("--ram 16GiB", *launch)
    assert (result.returncode, result.stdout) == (78, "")
    for words in ("15.5 GiB", "16.0 GiB", "--load-mode mmap", "--load-guard off", "LOAD_GUARD=off"):
        assert words in result.stderr
    for allowed in (
        guard.run("--ram 16GiB --load-guard off", *launch),
        guard.run("--ram 16GiB", *launch, LOAD_GUARD="off"),
    ):
        assert allowed.returncode == 7
        assert "warning" in allowed.stderr


@pytest.mark.parametrize(("ram", "verdict"), [("17GiB", "refuse"), ("17.3GiB", "warn"), ("20GiB", "ok")])
def test_the_thresholds(guard, dense, ram, verdict):
    assert guard.check(dense, "-lm none -c 4096 -cram 0", ram)["verdict"] == verdict


@pytest.mark.parametrize(
    ("help_text", "flags", "env", "is_resident"),
    [
        *[(NEW_HELP, f"--load-mode {mode}", {}, True) for mode in ("none", "mlock", "mmap+mlock", "dio")],
        (NEW_HELP, "", {}, False),
        (NEW_HELP, "--no_mmap", {}, True),
        (NEW_HELP, "--alias --mlock", {}, False),
        (NEW_HELP, "--mlock --mmap", {}, False),
        (OLD_HELP, "--mlock --mmap", {}, True),
        (NEW_HELP, "-lm mlock -lm mmap", {}, False),
        (NEW_HELP, "-lm mmap", {"LLAMA_ARG_LOAD_MODE": "mlock"}, False),
        (NEW_HELP, "", {"LLAMA_ARG_MLOCK": "1"}, True),
        (NEW_HELP, "", {"LLAMA_ARG_MLOCK": "0"}, False),
        (NEW_HELP, "", {"LLAMA_ARG_MMAP": "off"}, True),
        (OLD_HELP, "", {"LLAMA_ARG_NO_MMAP": "1"}, True),
        (NEW_HELP, "", {"LLAMA_ARG_MLOCK": "1", "LLAMA_ARG_LOAD_MODE": "mmap"}, False),
        (OLD_HELP, "", {"LLAMA_ARG_LOAD_MODE": "mlock"}, False),
    ],
)
def test_only_a_resident_load_is_refused(guard, dense, help_text, flags, env, is_resident):
    guard.help = help_text
    verdict = guard.check(dense, f"-c 4096 -cram 0 {flags}", "8GiB", **env)["verdict"]
    assert verdict == ("refuse" if is_resident else "ok")


def test_an_unsure_bound_only_warns(guard, dense):
    assert guard.check(dense, "--mlock --rpc 127.0.0.1:1", "8GiB")["verdict"] == "warn"
    guard.help = BARE_HELP
    assert "may ignore LLAMA_ARG_MLOCK" in guard.check(dense, "", "8GiB", LLAMA_ARG_MLOCK="1")["text"]
    guard.devices = "error: unknown argument"
    assert guard.check(dense, "-lm none -ngl 99", "8GiB")["verdict"] == "warn"
    assert guard.check(dense, "-lm none", "8GiB")["verdict"] == "refuse"


def test_cards_of_the_driver_count_once_the_program_confirms_them(guard, dense, tmp_path):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/mock_nvml.c"], check=True)
    guard.env = {"LD_LIBRARY_PATH": str(tmp_path)}
    report = guard.check(dense, "--mlock", "8GiB")
    assert (report["verdict"], report["gpus"]) == ("warn", [])
    assert "does not confirm" in report["text"]

    guard.devices = ""
    mig = {"MOCK_MIG": "1"}
    for visible, gibibytes in [
        ({}, [23, 11]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-20,5,0"}, [11]),
        (mig, [5, 3]),
        (mig | {"CUDA_VISIBLE_DEVICES": "0"}, [5]),
        (mig | {"CUDA_VISIBLE_DEVICES": "1"}, [11]),
        (mig | {"CUDA_VISIBLE_DEVICES": "MIG-60ab"}, [3]),
        (mig | {"CUDA_VISIBLE_DEVICES": "MIG-GPU-10ab/6/0"}, [3]),
    ]:
        cards = guard.check(dense, "-ngl 99", **visible)["gpus"]
        assert [card["capacity_bytes"] // GIB for card in cards] == gibibytes


def test_ram_keeps_what_the_gpus_do_not_hold(guard, dense):
    flags = "--mlock -c 4096 -cram 0"
    guard.devices = ONE_CARD
    assert guard.check(dense, flags, "10GiB")["verdict"] == "ok"
    for more in ("-ngl 0", "-dev none", "-ot .=CPU"):
        assert guard.check(dense, f"{flags} {more}", "10GiB")["verdict"] == "refuse"
    assert guard.check(dense, flags, "3GiB")["verdict"] == "refuse"
    guard.devices = "Available devices:\n  CUDA0: NVIDIA GB10 (20000 MiB, 19000 MiB free)\n"
    assert guard.check(dense, flags, "16GiB")["verdict"] == "refuse"


def test_layers_follow_the_tensor_split(guard, dense):
    guard.devices = TWO_CARDS
    first, second = (card["parts"][0]["bytes"] for card in guard.check(dense, "-c 512 -ts 1,3")["gpus"])
    assert (round(first / GIB, 1), round(second / GIB, 1)) == (3.7, 10.3)
    assert [card["name"] for card in guard.check(dense, "-sm none -mg 1")["gpus"]] == ["CUDA1"]


def test_the_kv_cache_counts(guard, dense):
    assert guard.check(dense, "--mlock -c 131072", "32GiB")["verdict"] == "refuse"
    assert in_ram(guard.check(dense, "-c 1 --ctx-size 8192", LLAMA_ARG_CTX_SIZE="2"), "KV cache") == GIB
    assert (
        in_ram(guard.check(dense, "-ctk q8_0 -ctv q8_0", LLAMA_ARG_CTX_SIZE="8192"), "KV cache")
        == GIB * 17 // 32
    )
    shortened = guard.check(dense, "--mlock -cram 0", "24GiB")
    assert (shortened["verdict"], "will shorten the context" in shortened["text"]) == ("warn", True)


def test_the_prompt_cache_a_draft_and_a_projector_are_counted(guard, dense, tmp_path):
    report = guard.check(dense, "--mlock -c 4096", "20GiB")
    assert (report["verdict"], in_ram(report, "Prompt cache")) == ("warn", 8 * GIB)
    assert guard.check(dense, "--mlock -c 4096 -cram -1")["verdict"] == "warn"
    other = write_hollow(tmp_path / "other.gguf", "llama-1b", "bf16")
    for flag in ("-md", "--mmproj"):
        assert guard.check(dense, f"--mlock -c 4096 {flag} {other}", "19GiB")["verdict"] == "refuse"


def test_other_architectures_say_what_is_estimated(guard, tmp_path):
    def kv(arch, **arguments):
        report = guard.check(
            write_hollow(tmp_path / "m.gguf", "llama-8b", arch=arch, **arguments), "-c 8192 -np 1"
        )
        return in_ram(report, "KV cache") + in_ram(
            report, "Recurrent states"
        ), "KV cache is an estimate" in report["text"]

    layer = GIB // 32
    assert kv("unheard-of") == (GIB, False)
    assert kv("gpt-oss", settings={"attention.sliding_window": 512}) == (16 * layer + 16 * layer // 8, True)
    assert kv("deepseek2", settings={"attention.key_length_mla": 192}) == (GIB // 2, True)
    recurrent = {
        "settings": {"ssm.state_size": 16, "ssm.inner_size": 64},
        "extra": [("blk.0.ssm_out.weight", (8, 8), Type.F32)],
    }
    assert kv("falcon-h1", **recurrent) == (GIB + 4 * 16 * 64, True)


def test_a_hybrid_has_kv_in_some_layers_and_a_state_for_each_slot(guard, tmp_path):
    model = write_hollow(tmp_path / "m.gguf", "qwen35-27b")
    state = 48 * 4 * (48 * 128 * 128 + 3 * (2 * 16 + 48) * 128)
    report = guard.check(model, "-c 65536 -np 4")
    assert in_ram(report, "KV cache") == 65536 * 64 * 1024
    assert (report["states"], report["state_bytes"]) == (4, state)
    assert in_ram(report, "Recurrent states") == 4 * state
    assert in_ram(report, "Context checkpoints") == 4 * 32 * state
    drafting = guard.check(model, "-c 65536 -np 4 --spec-type ngram-mod,draft-mtp --spec-draft-n-max 2")
    assert in_ram(drafting, "Recurrent states") == 4 * 3 * state

    crowded = guard.check(model, "-c 65536 -np 80 -lm none", ram="32GiB")
    assert crowded["verdict"] == "refuse"
    assert "lower --ctx-checkpoints" in crowded["text"]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-ot exps=CPU", {}),
        ("--override-tensor attn=CUDA0,ffn_.*_exps=CPU", {}),
        ("-ot blk.1.ffn=CPU -ot attn=CUDA0", {}),
        ("-ot attn=CUDA0", {"LLAMA_ARG_OVERRIDE_TENSOR": "exps=CPU"}),
        ("-cmoe", {}),
        ("", {"LLAMA_ARG_N_CPU_MOE": "30"}),
    ],
)
def test_experts_placed_by_hand(guard, moe, flags, env):
    guard.devices = ONE_CARD
    text = guard.check(moe, flags, **env)["text"]
    assert "--fit will not place them" in text
    assert "needs more GPU memory" in text
    assert "needs more GPU memory" not in guard.check(moe, f"{flags} -ub 1024", **env)["text"]


@pytest.mark.parametrize("devices", [ONE_CARD, TWO_CARDS.replace("11760", "8000")])
def test_without_fit_it_gives_the_least_n_cpu_moe_that_fits(guard, moe, devices):
    guard.help, guard.devices = OLD_HELP, devices
    report = guard.check(moe, "-ngl 99")
    assert "--fit" not in report["text"]
    layers = int(re.search(r"fits with --n-cpu-moe (\d+)", report["text"])[1])
    for count, fits in ((layers, True), (layers - 1, False)):
        cards = guard.check(moe, f"-ngl 99 -ncmoe {count}")["gpus"]
        assert all(card["bytes"] + GIB <= card["capacity_bytes"] for card in cards) == fits
    assert "--n-cpu-moe" not in guard.check(moe, "-ngl 10")["text"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-ot attn=CPU", "-ot attn=CPU"),
        ("-ot exps=CUDA0", "exps=CUDA0"),
        ("-ngl 99", "(-ngl) 99"),
        ("-ts 1,1", "(-ts)"),
        ("-sm row", "row"),
    ],
)
def test_it_names_what_switches_fit_off(guard, moe, flags, named):
    guard.devices = TWO_CARDS.replace("11760", "6000")
    text = guard.check(moe, flags)["text"]
    assert f"{named} switches --fit off" in text
    assert "by hand" not in text


def test_it_suggests_a_larger_micro_batch_when_fit_leaves_experts_in_ram(guard, moe, dense):
    guard.devices = ONE_CARD
    for flags in ("", "-ncmoe 0", "-ngl auto", "-ub 2048 -b 512"):
        assert re.search("-ub 2048 -b 4096.*stoker tune", guard.check(moe, flags)["text"])
    assert "-ub 2048" not in guard.check(moe, "-ub 1024")["text"]
    assert "xperts" not in guard.check(dense, "-cmoe")["text"]
    guard.devices = TWO_CARDS
    assert "xperts" not in guard.check(moe)["text"]


@pytest.mark.parametrize(
    "flags", ["-c many", "-c", "-ot (=CPU", "-ot exps", "-ctk q9", "-m /no/such.gguf", "-m /"]
)
def test_what_cannot_be_checked_is_left_to_the_program(guard, dense, flags):
    result = guard.run("", "-m", dense, *flags.split())
    assert result.returncode == 7
    assert "goes unchecked" in result.stderr


def test_a_missing_program_is_an_error():
    for command, status, words in [(["--", "/no/such"], 1, "cannot run /no/such"), ([], 2, "two dashes")]:
        result = subprocess.run([STOKER, "guard", *command], capture_output=True, text=True, check=False)
        assert (result.returncode, words in result.stderr) == (status, True)


def on_cards(report: dict, name: str) -> list[float]:
    return [
        round(sum(p["bytes"] for p in card["parts"] if p["name"] == name) / GIB, 2) for card in report["gpus"]
    ]


@pytest.mark.parametrize(
    ("text", "flags", "env", "tokens"),
    [
        ("[*]\nctx-size = 512", "", {}, 512),
        ("; mine\r\n\r\nc=512 # small\r\nimatrix-only = 1\r\n", "", {}, 512),
        ("LLAMA_ARG_CTX_SIZE = 512", "", {}, 512),
        ("c = 512\n[*]\nc = 1024\n[other]\nc = 2048", "", {}, 512),
        ("[*]\nc = 512\n[*]\nkv-unified-per-slot = 256", "", {}, 1024),
        ("c = 512", "", {"LLAMA_ARG_CTX_SIZE": "1024"}, 1024),
        ("c = 512", "-c 2048", {"LLAMA_ARG_CTX_SIZE": "1024"}, 2048),
        ("c = 256\nnp = 2\nno-kv-unified = false", "", {}, 256),
        ("c = 256\nnp = 2\nno-kv-unified = true", "", {}, 512),
    ],
)
def test_config_ini_is_read_as_llama_cpp_reads_it(guard, dense, text, flags, env, tokens):
    guard.config.write_bytes(text.encode())
    report = guard.check(dense, flags, **env)
    assert (report["kv_tokens"], report["verdict"]) == (tokens, "ok")


def test_config_ini_can_refuse_a_launch_but_not_of_an_older_build(guard, dense, tmp_path):
    guard.config.write_text("[*]\nload-mode = mlock\nc = 512\ncram = 0")
    assert guard.check(dense, "", "8GiB")["verdict"] == "refuse"
    assert guard.check(dense, "", "8GiB", XDG_CONFIG_HOME=str(tmp_path))["verdict"] != "refuse"
    guard.help = OLD_HELP
    assert guard.check(dense, "", "8GiB")["verdict"] != "refuse"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\ufeffc = 1", "byte order mark"),
        ("\n  c = 1", "line 2 is neither"),
        ("c = x", "line 1): 'x' is not"),
    ],
)
def test_a_config_ini_that_llama_cpp_rejects_is_named(guard, dense, text, words):
    guard.config.write_text(text)
    report = guard.check(dense)
    assert (report["verdict"], "config.ini" in report["text"], words in report["text"]) == (
        "warn",
        True,
        True,
    )


def test_what_it_does_not_understand_is_named_and_neither_passed_nor_refused(guard, dense):
    flags = "-lm none -c 512 -cram 0 --port 1 --temp 0.7 --jinja --top-k -1"
    assert guard.check(dense, flags)["verdict"] == "ok"
    guard.help += "--new-cache N     more\n                  (env: LLAMA_ARG_NEW_CACHE)\n"
    for ram in ("64GiB", "8GiB"):
        for more, env, name in [
            ("--new-cache 4", {}, "--new-cache"),
            ("--override-kv a=int:1", {}, "--override-kv"),
            ("--hf_tokn=hunter2", {}, "--hf-tokn does"),
            ("", {"LLAMA_ARG_NEW_CACHE": "4"}, "LLAMA_ARG_NEW_CACHE"),
            ("-dev CUDA7", {}, "CUDA7"),
        ]:
            report = guard.check(dense, f"{flags} {more}", ram, **env)
            assert (report["verdict"], name in report["text"]) == ("warn", True)
    assert [guard.check(dense, f"{flags} --lora a", ram)["verdict"] for ram in ("64GiB", "8GiB")] == [
        "warn",
        "refuse",
    ]
    guard.help = "Usage: docker [OPTIONS]\n  -D, --debug"
    for ram in ("64GiB", "8GiB"):
        report = guard.check(dense, "--mlock -c 512", ram)
        assert (report["verdict"], f"{guard.program} is not llama-server" in report["text"]) == ("warn", True)


def test_a_limit_for_each_slot_sizes_the_pool_unless_that_is_given(guard, dense):
    for flags, pool in [("", 8192), ("-c 32768", 32768)]:
        report = guard.check(dense, f"-np 8 -kvu --kv-unified-per-slot 1024 {flags}")
        assert (report["kv_tokens"], report["max_model_len"]) == (pool, 1024)


def test_dense_feed_forward_weights_move_to_ram(guard, dense):
    guard.devices = ONE_CARD
    plain, moved = (
        guard.check(dense, f"-ngl 99 -c 512 -lm none {more}") for more in ("", "-ncffn 10 -ncmoe 0")
    )
    assert in_ram(moved, "Weights") - in_ram(plain, "Weights") == 10 * 3 * 4096 * 14336 * 2


def test_the_expert_cache_is_shared_among_the_cards_with_experts_in_ram(guard, moe):
    guard.devices = TWO_CARDS
    flags = "-ngl 99 -c 512 --moe-cache-mib 4096"
    assert on_cards(guard.check(moe, f"{flags} -cmoe -ts 1,3"), "Expert cache") == [1, 3]
    assert on_cards(guard.check(moe, f"{flags} -ncmoe 20"), "Expert cache") == [4, 0]
    assert on_cards(guard.check(moe, flags), "Expert cache") == [0, 0]


def test_tensor_parallelism_splits_every_layer_evenly_whatever_is_free(guard, dense):
    launch = ["-m", dense, "-sm", "tensor", "-c", 8192]
    for cards in ("--gpu-memory 24GiB,8GiB", "--gpu-memory 24GiB --gpu-memory 8GiB"):
        report = json.loads(guard.run(f"--json --ram 64GiB {cards}", *launch).stdout)
        assert (on_cards(report, "Weights"), on_cards(report, "KV cache")) == ([6.99, 6.99], [0.5, 0.5])
    guard.devices = TWO_CARDS
    assert on_cards(guard.check(dense, "-sm tensor -c 8192 -ts 3,1"), "KV cache") == [0.75, 0.25]
    assert "does not use CUDA1" in guard.check(dense, "-sm none")["text"]
