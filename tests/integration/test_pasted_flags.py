"""Command lines of llama-server and vLLM, given to `plan` and `serve` as they stand."""

import json

import pytest
from support.server import Server, run_stoker, wait_until
from support.surface import SAMPLES

MODEL = SAMPLES / "model.gguf"
CARDS = "--gpu-memory 4GiB"


def plan(flags):
    run = run_stoker("plan", "--json", "--ram", "8GiB", *flags.replace("MODEL", str(MODEL)).split())
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("pasted", "own"),
    [
        (
            "-c 200 -np 2 -b 512 -ub 64 -t 1",
            "--max-model-len 100 --max-num-seqs 2 --max-num-batched-tokens 64 --threads 1",
        ),
        ("-kvu --ctx_size=200 --parallel 2", "--max-model-len 200 --max-num-seqs 2"),
        ("-c 0 -np -1 -t -1 -n -1 -ngl auto -fa --jinja -tp 1 --max-model-len auto", ""),
        ("--sleep-idle-seconds -1", ""),
        ("-ctk q8_0 -ctv q8_0", "--kv-cache-dtype q8"),
        ("--kv-cache-dtype q8_0", "--kv-cache-dtype q8"),
        ("-ctk q4_0 -ctv q4_0", "--kv-cache-dtype q4"),
        ("-ctk q8_0 -ctv q4_0", "--kv-cache-dtype q8"),
        ("-ctk q8_0", ""),
        ("--mlock --no-mmap", "--load-mode mlock"),
        ("-lm none -fa on", "--load-mode read"),
        ("--cache-ram 8 -fa on", "--cache-ram 8MiB"),
        ("--kv-offloading-size 0.5", "--cache-ram 512MiB"),
        ("--gpu-memory auto --cache-ram auto --kv-cache-memory-bytes auto", ""),
        ("--served-model-name a b --cudagraph-capture-sizes 1 2 4", ""),
        (
            f"{CARDS} -ngl all -sm tensor -ts 1/0/1",
            f"{CARDS} --n-gpu-layers 99 --device cuda:0,cuda:2 --split-mode tensor",
        ),
        (f"{CARDS} -dev CUDA1,CUDA0", f"{CARDS} --device cuda:1,cuda:0"),
        (f"{CARDS} -sm none -mg 1 -ts 1,1", f"{CARDS} --device cuda:1"),
        (f"{CARDS} -tp 2 --compilation-config.mode 3", f"{CARDS} --device cuda:0,cuda:1 --split-mode tensor"),
        (f"{CARDS} -pp 2", f"{CARDS} --device cuda:0,cuda:1 --split-mode layer"),
    ],
)
def test_flags_with_an_equivalent_take_effect(pasted, own):
    assert plan(f"{pasted} -m MODEL") == plan(f"MODEL {own}")


def test_the_model_may_follow_a_flag_that_takes_several_words():
    assert plan("--served-model-name a MODEL") == plan("MODEL")
    run = run_stoker("serve", "--api-key", "one", "hunter2", MODEL)
    assert (run.returncode, "Put MODEL first" in run.stderr, "hunter2" in run.stderr) == (2, True, False)


@pytest.mark.parametrize("command", ["plan", "serve"])
def test_the_name_of_a_built_in_template_is_refused_before_any_model_is_read(command):
    run = run_stoker(command, "absent.gguf", "--port", 0, "--chat-template", "chatml")
    assert (run.returncode, "no built-in templates" in run.stderr) == (1, True)


@pytest.mark.parametrize(
    ("pasted", "own"),
    [
        ("--spec-type none", "--speculate off"),
        ("--spec-type ngram-mod --spec-draft-n-max 2", "--speculate ngram"),
        ("--spec-default --speculate off", "--speculate off"),
        ("--spec-type draft-mtp --spec-type ngram-mod --spec-draft-n-max 2", ""),
        ("--spec-type draft-mtp --spec-draft-n-max 0", "--speculate off"),
        ("-md small.gguf --draft-max 16 -ngld 99", ""),
        ("--spec-type draft-dflash -md mtp-m.gguf --spec-draft-n-max 7", ""),
        ("--spec-synth-len 3", ""),
        ('-sc {"method":"ngram","num_speculative_tokens":5}', "--speculate ngram --speculate-tokens 5"),
        ("--spec-method suffix --spec-tokens 64", "--speculate ngram --speculate-tokens 31"),
        ("-sc.model [ngram] -sc.num-speculative-tokens 2", "--speculate ngram --speculate-tokens 2"),
        ('--speculative_config {"method":"eagle3","model":"org/e","num_speculative_tokens":3}', ""),
    ],
)
def test_flags_for_drafts_are_translated_only_for_drafters_that_stoker_has(pasted, own):
    assert plan(f"MODEL {pasted}") == plan(f"MODEL {own}")


# Each is an error that shows what Stoker was asked for.
@pytest.mark.parametrize(
    ("pasted", "own"),
    [
        ("-md MTP/mtp-absent.gguf", "--speculate mtp --mtp-file MTP/mtp-absent.gguf"),
        ("--spec-type draft-mtp,ngram-mod -md absent.gguf", "--mtp-file absent.gguf"),
        (
            "--spec-type draft-mtp --spec-draft-n-max 2 --spec-synth-len 3.5",
            "--speculate-tokens 2 --speculate-synthetic 3.5",
        ),
        (
            '-sc {"method":"qwen3_5_mtp","num_speculative_tokens":1,"rejection_sample_method":"synthetic",'
            '"synthetic_acceptance_rates":[1,0.5]}',
            "--speculate-tokens 1 --speculate-synthetic 2.5",
        ),
    ],
)
def test_a_head_and_synthetic_acceptance_are_passed_on(pasted, own):
    theirs, ours = (run_stoker("plan", MODEL, *flags.split()) for flags in (pasted, own))
    assert ours.returncode != 0
    assert (theirs.returncode, theirs.stderr) == (ours.returncode, ours.stderr)


def test_a_server_that_slept_when_idle_unloads_its_model():
    with Server(MODEL, "--sleep-idle-seconds", 1) as server:
        wait_until(lambda: server.metric("stoker:model_loaded") == 0)
        assert server.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_what_is_left_of_flags_for_drafts_is_named():
    config = '{"method": "ngram", "prompt_lookup_max": 4}'
    assert "needs no 'prompt_lookup_max'" in run_stoker("plan", MODEL, "-sc", config).stderr
    assert "-md: Stoker runs no draft model" in run_stoker("plan", MODEL, "-md", "small.gguf").stderr
    broken = run_stoker("plan", MODEL, "-sc", "{method: mtp}", "--spec-draft-n-max", "many")
    assert (broken.returncode, len(broken.stderr.splitlines())) == (2, 2)
    assert "JSON object" in broken.stderr


def test_each_needless_flag_gets_one_line():
    run = run_stoker("plan", "--trust-remote-code", "--gpu-memory-utilization", 0.9, "-fa", MODEL)
    assert (run.returncode, run.stderr.count("Stoker needs no such flag")) == (0, 3)


def test_what_would_change_replies_or_access_is_refused_in_order_with_its_reason():
    run = run_stoker(
        "serve", MODEL, "--lora", "a", "--jinja", "--ssl-key-file", "k", "--mirostat", 2, "-hft", "hunter2"
    )
    assert [line.split()[-1] for line in run.stderr.splitlines()] == ["first.", "TLS.", "sampler.", "see."]
    assert (run.returncode, "hunter2" in run.stderr) == (2, False)


@pytest.mark.parametrize(
    "source", ["list", "words", "file", "variable", "file variable", "variable and config"]
)
def test_the_old_keys_lock_the_new_server(source, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("\ufeffone\r\n# mine\n\ntwo\n")
    (tmp_path / "stoker.toml").write_text("max-num-seqs = 2")
    flags = {
        "list": ["--api-key", "one,two"],
        "words": ["--api-key", "one", "two", "--served-model-name", "mine", "other"],
        "file": ["--api-key-file", tmp_path / "keys"],
        "variable and config": ["--config", tmp_path / "stoker.toml"],
    }
    if source == "file variable":
        monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "keys"))
    if source.startswith("variable"):
        monkeypatch.setenv("LLAMA_API_KEY", "one,two")
    with Server(MODEL, "-a", "mine", *flags.get(source, [])) as server:
        replies = [
            server.http.get("/v1/models", headers={"x-api-key": key}) for key in ("one", "two", "# mine")
        ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert replies[0].json()["data"][0]["id"] == "mine"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--api-key", "--public-metrics"], "key is missing"),
        (["--api-key", "--jinja"], "key is missing"),
        (["--config", ""], "name is empty"),
    ],
)
def test_an_unset_variable_does_not_change_who_is_let_in(flags, complaint):
    run = run_stoker("serve", "absent.gguf", "--port", 0, *flags)
    assert (run.returncode, complaint in run.stderr) == (2, True)


def test_a_card_that_a_later_flag_drops_is_named():
    run = run_stoker("plan", MODEL, *CARDS.split(), "--device", "cuda:0", "--device", "cuda:1")
    assert (run.returncode, run.stderr.count("is dropped"), "cuda:0 is dropped" in run.stderr) == (0, 1, True)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("serve m --prot 1", "--port"),
        ("plan m --ctx-sise 1", "--ctx-size"),
        ("bench --ulr x", "--url"),
        ("sevre m", "serve"),
    ],
)
def test_a_typing_error_gets_a_suggestion(words, meant):
    assert f"Did you mean {meant}?" in run_stoker(*words.split()).stderr


def test_a_far_word_gets_none():
    assert "Did you mean" not in run_stoker("serve", "m", "--colour").stderr


def test_a_range_is_the_same_on_both_sides():
    below, above = (run_stoker("plan", MODEL, "--max-num-seqs", count).stderr for count in (0, 5000))
    assert below.partition("whole number")[2] == above.partition("whole number")[2] != ""


def test_the_server_sets_defaults_and_a_request_overrides_them():
    def text(server, **body):
        return server.post("/v1/completions", prompt="a", ignore_eos=True, **body)["choices"][0]["text"]

    template = "{{ messages[0].content }}{{ a }}{{ enable_thinking }}"
    flags = [
        "--temp",
        0,
        "-n",
        5,
        "--chat-template",
        template,
        "--chat-template-kwargs",
        '{"a": 1}',
        "-rea",
        "off",
    ]
    with Server(MODEL, *flags, "--override-generation-config", '{"presence_penalty": 2}') as server:
        assert text(server) == text(server, temperature=0, max_tokens=5, presence_penalty=2)
        assert text(server) != text(server, temperature=100, seed=1)
        chat = {"messages": [{"role": "user", "content": "hi"}]}
        assert server.post("/v1/chat/completions", ignore_eos=True, **chat)["usage"]["completion_tokens"] == 5
        for kwargs, prompt in [({}, "hi1False"), ({"a": 2}, "hi2False")]:
            tokens = server.post("/tokenize", chat_template_kwargs=kwargs, **chat)["tokens"]
            assert server.text_of(tokens).endswith(prompt)


def test_a_template_that_shows_no_message_draws_a_warning():
    with Server(MODEL, "--chat-template", "{{ prompt }}") as server:
        assert "never reads `messages`" in server.log
