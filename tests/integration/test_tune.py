"""`stoker tune` on servers whose best settings are known."""

import json
import os
import re
import shlex
import signal
import subprocess
import tomllib

import httpx
import pytest
from support.random_qwen4 import Qwen4
from support.server import ROOT, Server, run_stoker, wait_until
from support.surface import SAMPLES
from support.tune import QUICK, Workshop

ANY_SERVER = """
engine = "command"
command = ["./my-server", "--port", "{port}"]
goal = "throughput"
strategy = "one-at-a-time"    # or "grid", or "auto"

[base]
"--batch" = 512

[vary]
"--batch" = [1024, 2048]
"--fast-math" = [true]        # a flag without a value
"""


@pytest.fixture
def shop(tmp_path):
    workshop = Workshop(tmp_path)
    yield workshop
    workshop.close()


def by_value(shop, flag):
    return {trial["settings"].get(flag): trial for trial in shop.result["trials"]}


def test_the_fastest_sound_setting_wins_and_a_second_run_starts_nothing(shop):
    output = shop.run(ANY_SERVER)
    result = shop.result
    assert (result["format_version"], result["status"], result["best"]) == (1, "finished", {"--batch": 2048})
    assert [row["stage"] for row in shop.rows] == ["baseline", *["screen"] * 3, "drift", *["confirm"] * 2]
    assert "foreign script" in by_value(shop, "--fast-math")[True]["reason"]
    assert "./my-server --port 8000 --batch 2048\n" in output
    assert all(trial["peak_ram_bytes"] > 1 << 20 for trial in result["trials"])
    assert result["trials"][0]["figures"].keys() == {"alone", "together", "prefill", "warm", "capacity"}
    assert not shop.living()

    assert "7 trials were saved" in shop.run(ANY_SERVER)
    assert (len(shop.starts), shop.result) == (7, result)
    assert "another goal" in shop.run(ANY_SERVER, "--goal", "chat", status=1)
    assert shop.result == result


@pytest.mark.parametrize(("loops", "depth_wins"), [("if-greedy", True), ("once", True), ("always", False)])
def test_deeper_drafts_win_only_on_text_that_does_not_loop(shop, loops, depth_wins):
    sweep = f'{QUICK}[base]\n--loops = "{loops}"\n[vary]\n--speculate-tokens = [7]'
    output = " ".join(shop.run(sweep).split())
    assert ("--speculate-tokens" in shop.result["best"]) == depth_wins
    assert {trial["unreal_acceptance"] for trial in shop.result["trials"]} == {not depth_wins}
    assert ("keep repeating themselves" in output) != depth_wins

    result = shop.result
    shop.run(sweep)
    assert shop.result == result


def test_each_failure_is_recorded_with_its_cause_and_the_sweep_goes_on(shop):
    faults = ["exit", "oom", "never-ready", "die", "stall", "refuse", "loop", "drift"]
    shop.run(f'timeout = "1s"{QUICK}[vary]\n--fault = {json.dumps(faults)}')
    trials = by_value(shop, "--fault")
    for fault, status, words in [
        ("exit", "no_start", "the kernel</b> is missing"),
        ("oom", "out_of_memory", "CUDA out of memory"),
        ("never-ready", "hung", "compiling"),
        ("die", "crashed", "(exit status 134): GGML_ASSERT"),
        ("stall", "hung", "no text"),
        ("refuse", "failed", "HTTP 500"),
        ("loop", "ok", "quality veto: loops"),
        ("drift", "ok", "drift by 0.40"),
    ]:
        assert trials[fault]["status"] == status
        assert words in trials[fault]["reason"]
    assert "exiting" in (shop.folder / trials["exit"]["log"]).read_text()
    assert "<b>" not in (shop.out / "report.html").read_text()
    assert shop.result["best"] == {}
    assert not shop.living()


def test_the_report_opens_with_the_choice_and_plots_the_measure_that_decided(shop):
    sweep = f"{QUICK}[base]\n--prefill-seconds = 0.001\n[vary]\n--prefill-seconds = [0]"
    shop.run(sweep, "--goal", "chat")
    page = (shop.out / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page)[:2] == ["Best", "Trials"]
    assert "Trials by prefill, tok/s" in page


def test_a_derailed_baseline_is_the_first_thing_said(shop):
    output = shop.run(f"{QUICK}[base]\n--fast-math = true\n--bare = true\n[vary]\n--batch = [512]")
    assert output.index("The baseline itself derails") < output.index("Trials")
    assert by_value(shop, "--batch")[512]["verdict"] != "vetoed"


def test_an_interrupted_sweep_resumes_and_a_lock_keeps_a_second_out(shop):
    sweep = f'{QUICK}[vary]\n--fault = ["never-ready"]\n"$TUNED" = ["a b"]'
    tuner = shop.start(sweep)
    wait_until(lambda: len(shop.starts) == 2)
    assert shop.result["status"] == "running"
    assert "Another sweep is running" in shop.run(sweep, "--out", "elsewhere", status=1)
    tuner.send_signal(signal.SIGINT)
    assert tuner.wait(30) == 130
    assert (shop.result["status"], len(shop.rows), shop.living()) == ("interrupted", 1, [])

    assert "Resuming after 1 saved" in shop.run(sweep.replace('--fault = ["never-ready"]', ""))
    assert shop.starts[2]["env"] == "a b"


def test_peaks_are_read_for_each_gpu_and_a_grid_gets_a_heat_map(shop):
    library = shop.folder / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/fake_nvml_cards.c"], check=True
    )
    shop.env["LD_LIBRARY_PATH"] = str(shop.folder)
    sweep = QUICK.replace("one-at-a-time", "grid") + 'constraints = ["--gpu-mib <= --batch"]\n'
    shop.run(sweep + "[vary]\n--batch = [128, 256]\n--gpu-mib = [100, 200]")
    peaks = [(row["batch"], row["gpu-mib"], row["peak_gpu0_mib"], row["peak_gpu1_mib"]) for row in shop.rows]
    assert peaks[1:4] == [
        ("128", "100", "200", "100"),
        ("256", "100", "200", "100"),
        ("256", "200", "400", "200"),
    ]
    assert "Heat map of throughput" in (shop.out / "report.html").read_text()


def test_a_caching_setting_is_measured_after_eviction(shop):
    base = "[base]\n--prefill-seconds = 0.0002\n"
    vary = '[vary]\n--keeps-evicted = { values = [true], affects = ["evicted"] }'
    shop.run(QUICK.replace("throughput", "agent") + base + vary)
    assert shop.result["best"] == {"--prefill-seconds": 0.0002, "--keeps-evicted": True}
    assert float(shop.rows[0]["gain_after_eviction"]) < float(shop.rows[1]["gain_after_eviction"])


def test_serve_leaves_the_winner_running_and_its_command_can_be_pasted(shop):
    awkward = 'it\'s $(a) "b" *'
    output = shop.run(f"{QUICK}[base]\n--note = {json.dumps(awkward)}\n[vary]\n--batch = [4096]", "--serve")
    [server] = shop.living()
    assert server["args"][2:] == ["--note", awkward, "--batch", "4096"]
    assert httpx.get(shop.result["serving"]["url"] + "/v1/models", trust_env=False).is_success
    line = re.search(r"^    (\./my-server.*)", output, re.MULTILINE)[1]
    assert shlex.split(line) == shop.result["command"]


def test_stoker_tunes_itself_and_serves_its_preset(shop, tiny_model):
    sweep = f"""
        model = "{tiny_model}"
        repeats = 1
        strategy = "auto"
        workload = {{ users = 2, input_tokens = 8, output_tokens = 4, prefill_tokens = 32 }}
        base = {{ --device = "cpu", --max-model-len = 512, --threads = 1 }}
        vary = {{ --kv-cache-memory-bytes = ["900TiB"] }}
    """
    shop.run(sweep)
    baseline, too_large, _ = shop.result["trials"]
    assert baseline["figures"]["capacity"] >= 512
    assert baseline["quality"]["greedy"][0]["logprobs"]
    assert too_large["status"] == "skipped"
    assert "--kv-cache-memory-bytes" in too_large["cause"]
    with Server(tiny_model, "--config", shop.out / "preset.toml") as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512


@pytest.mark.parametrize("goal", ["chat", "throughput", "prefill", "capacity"])
def test_every_default_setting_of_stoker_is_one_of_its_flags(shop, tiny_model, goal):
    output = shop.run(None, tiny_model, "--goal", goal, "--dry-run")
    assert "Time estimate" in output
    assert "--max-num-batched-tokens" in output
    assert "left out" not in output


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('engine = "command', 1, "TOML"),
        ('\ngoal = "speed"', 2, "not one of chat"),
        ("\n\nrepeat = 3", 3, "repeats"),
        ("repeats = 0", 1, "from 1 to 1000"),
        ('budget = "soon"', 1, "not a duration"),
        ('command = "./my-server --port {port}"', 1, "as a list"),
        ('engine = "command"\ncommand = ["./my-server"]', 2, "{port}"),
        ('engine = "command"\ncommand = ["./absent", "{port}"]\nvary.-a = 1', 2, "./absent is no program"),
        ("[vary]\n--batch = []", 2, "at least one value"),
        ("[vary]\n--batch = [\n1,\n[2]]", 4, "one value"),
        ("[vary]\n--batch = [1]\nrepeats = 3", 3, "above the first table"),
        ("[base]\n--batch = [1, 2]", 2, "Lists belong in [vary]"),
        ('constraints = ["--bach < 3"]\n[vary]\n--batch = [1]', 1, "'--bach' is neither"),
        ('[production]\nurl = "127.0.0.1:1"\nstop = ["true"]\nstart = ["true"]', 4, "{flags}"),
        ('\n[production]\nurl = "127.0.0.1:1"', 2, "'stop' is missing"),
        ('model = "m"\n[vary]\n--max-num-seq = [1]', 3, "does not list --max-num-seq"),
        ('model = "m"\n[base]\n--port = 1', 3, "sets --port itself"),
    ],
)
def test_a_mistake_is_named_with_its_line_before_anything_starts(shop, text, line, words):
    output = shop.run(text, status=2)
    assert f"sweep.toml, line {line}: " in output
    assert words in output
    assert not shop.out.exists()


def fake_vllm(shop):
    """Lists the example's flags as argparse does, and only for --help=all."""
    example = tomllib.loads((ROOT / "examples/vllm-cache.toml").read_text())
    entries = "".join(f"  {flag} VALUE\n" for flag in example["base"] | example["vary"])
    shop.script("vllm", f"[ \"$2\" = --help=all ] && printf '{entries}'")
    shop.env["PATH"] = f"{shop.folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"indexer_budget": 2048}, '--hf-overrides {"indexer_budget":1024}'),
        ({"text_config": {"indexer_budget": 512}}, '--hf-overrides {"text_config":{"indexer_budget":256}}'),
        ({"hidden_size": 64}, "indexer_budget is skipped: the model's config.json has no such number"),
    ],
)
def test_the_vllm_example_takes_the_indexer_budget_from_where_it_is(shop, config, expected):
    fake_vllm(shop)
    (shop.folder / "config.json").write_text(json.dumps(config))
    output = shop.run(None, ROOT / "examples/vllm-cache.toml", "--model", shop.folder, "--dry-run")
    assert expected in output
    assert "The budget is 1:10:00" in output
    assert "may take longer" not in output


def test_the_flash_next_example_takes_the_indexer_budget_from_a_gguf(shop):
    model = Qwen4().write_gguf(shop.folder / "m.gguf")
    output = shop.run(None, ROOT / "examples/flash-next-sweep.toml", "--model", model, "--dry-run")
    assert '--hf-overrides {"indexer_budget":16}' in output


def test_a_default_is_left_out_if_it_is_set_under_another_name_or_unknown(shop):
    shop.script(
        "llama-server", "printf ' -ub, --ubatch-size N  a\\n -fa, --flash-attn [on|off]  not --parallel\\n'"
    )
    sweep = 'engine = "llama-server"\nmodel = "m"\ngoal = "throughput"\nbase.-ub = 64'
    output = shop.run(sweep, "--program", "./llama-server", "--dry-run")
    assert "--flash-attn off" in output
    assert "--ubatch-size" not in output
    assert "--parallel is left out" in output


def test_flags_after_dashes_join_the_base_and_win_over_the_file(shop):
    flags = ("--", "--offset", "-1", "--tag=007", "--quiet", "--ratio", "0.5")
    shop.run(QUICK + '\n[base]\n"--tag" = "file"\n"--kept" = 1\n[vary]\n"--batch" = [1024]\n', *flags)
    expected = {"--offset": -1, "--tag": "007", "--quiet": True, "--ratio": 0.5, "--kept": 1}
    assert expected.items() <= shop.result["best"].items()


def test_flags_after_dashes_are_checked_and_not_varied(shop, tiny_model):
    def dry_run(*flags, status=0):
        return shop.run(None, tiny_model, "--dry-run", "--", *flags, status=status)

    assert "--max-num-batched-tokens 128" not in dry_run("--max-num-batched-tokens", "77")
    assert "does not list --nonsense" in dry_run("--nonsense", status=2)
    assert "sets --port itself" in dry_run("--port", "1", status=2)
    assert "given twice" in dry_run("--threads", "1", "--threads=2", status=2)
    assert "SECRET" not in dry_run("--api-key", "a", "SECRET", status=2)


def test_a_winner_of_llama_bench_that_is_slower_on_the_server_is_not_taken(shop):
    (shop.folder / "model.gguf").touch()
    shop.script(
        "llama-bench",
        """case "$*" in
          --help) echo '  -b, --batch-size <n>'; echo '  -ts, --tensor-split <ts0/ts1/..>'; exit;;
          *'-b 128'*) rate=900;;
          *) rate=300;;
        esac
        echo "{\\"n_prompt\\": 128, \\"n_gen\\": 0, \\"samples_ts\\": [ $rate, $rate.5 ]}" """,
    )
    shop.script(
        "llama-server", '[ "$1" = --version ] || exec ./my-server $(echo "$@" | sed "s/ -b / --batch /")'
    )
    sweep = QUICK.replace('"command"', '"llama-bench"').replace("throughput", "prefill")
    sweep = re.sub("command = .*", 'command = ["./llama-bench"]\nmodel = "model.gguf"', sweep)
    output = shop.run(sweep + '[base]\n-ts = "1/1"\n[vary]\n-b = [128]')
    assert [row["measured_by"] for row in shop.rows] == ["llama-bench"] * 3 + ["server"] * 2
    assert "not confirmed against a fresh baseline, on the server" in output
    assert shop.result["best"] == {"-ts": "1/1"}
    assert shop.result["command"] == ["./llama-server", "-m", "model.gguf", "-ts", "1,1"]


SECRETS = """
[base]
--api-key = "SECRET1 '<\\"&"
"$HF_TOKEN" = "SECRET2"
--database = "postgres://me:SECRET3@host/db"
[vary]
--fault = ["never-ready"]
--upstream-token = ["SECRET4", "SECRET5"]
"""


def test_secrets_reach_the_server_and_no_output_and_the_sweep_still_resumes(shop):
    sweep = 'timeout = "3s"' + QUICK.replace('"{port}"', '"{port}", "--password", "SECRET6"') + SECRETS
    output = shop.run(sweep, "--dry-run") + shop.run(sweep)
    assert "SECRET3" in str(shop.starts[0]["args"])
    assert '--api-key "${API_KEY:?}" --database postgres://me:"${PASSWORD:?}"@host/db' in output
    assert "hung: not healthy" in output
    assert len({trial["settings"].get("--upstream-token") for trial in shop.result["trials"]}) == 3
    starts = len(shop.starts)
    output += shop.run(sweep)
    assert len(shop.starts) == starts
    for text in [output, *(path.read_text() for path in shop.out.rglob("*") if path.is_file())]:
        assert "SECRET" not in text


@pytest.mark.parametrize("setting", ["--api-key", '"$STOKER_API_KEY"'])
def test_a_preset_names_the_variable_of_its_key(shop, setting, monkeypatch):
    shop.run(
        f'model = "{SAMPLES / "model.gguf"}"\n[base]\n--device = "cpu"\n{setting} = "SECRET"',
        "--budget",
        "1ms",
    )
    preset = shop.out / "preset.toml"
    assert "SECRET" not in preset.read_text()
    assert "STOKER_API_KEY, which is not set" in run_stoker("serve", "--config", preset).stderr
    monkeypatch.setenv("STOKER_API_KEY", "SECRET")
    with Server(SAMPLES / "model.gguf", "--config", preset) as server:
        assert server.http.get("/v1/models").status_code == 401


@pytest.mark.parametrize("name", ["result.json", "trials.csv", "report.html", "preset.toml"])
def test_a_users_file_in_the_folder_stops_the_sweep_before_it_starts(shop, name):
    (shop.folder / name).write_text("mine")
    assert "left as it is" in shop.run(None, SAMPLES / "model.gguf", "--out", ".", "--fresh", status=1)
    assert (shop.folder / name).read_text() == "mine"


def test_no_log_is_replaced(shop):
    (shop.out / "logs").mkdir(parents=True)
    (shop.out / "logs/trial-001.log").write_text("mine")
    shop.run(QUICK + "[vary]\n--batch = [1024]", "--budget", "2s")
    assert (shop.out / "logs/trial-001.log").read_text() == "mine"
    assert (shop.out / "logs/trial-001-2.log").stat().st_mode & 0o077 == 0


def test_a_dry_run_objects_to_what_is_no_model(shop):
    (shop.folder / "sweep.toml.txt").write_text(QUICK)
    assert "must end in .toml" in shop.run(None, "sweep.toml.txt", "--dry-run", status=2)
    assert "There is no model" in shop.run(None, "./nowhere/x.gguf", "--dry-run")
