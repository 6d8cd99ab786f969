"""Qwen3.8-Flash-Next and Qwen4: against a record of transformers, and their state in every cache."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import shape_folder
from shape_folder import SCHEMES, Tensor
from support import agreement, draft_heads, random_qwen4
from support.agreement import Gap, tolerance
from support.chats import public_template
from support.quantised_folders import decoded_by_stoker
from support.random_models import END_TOKEN
from support.random_qwen4 import PROMPT, Qwen4, recorded
from support.random_weights import Type, from_values
from support.server import DEVICE, ROOT, Server, run_stoker, wait_until

# On a GPU, rounding makes other groups win, and each is an eighth of what a token sees here.
TOLERANCE = Gap(0.004, 0.03) if DEVICE == "cpu" else Gap(0.08, 0.6)
HALVED = '{"text_config": {"indexer_budget": 16}}'
DENSE = ("--hf-overrides", '{"indexer_budget": 512}')  # Then no group is near a tie.
FEW_TOKENS = {str(token): 30 for token in (0, 260, 261, 262)}  # Drafts are then often right.

exact = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's sums depend on how a text is cut into steps")


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return Qwen4().write_gguf(tmp_path_factory.mktemp("qwen4") / "m.gguf")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Qwen4().write_published_folder(tmp_path_factory.mktemp("qwen4"))


def gap_of(model, *flags, record="scores"):
    return Gap.between(agreement.served_scores(model, PROMPT, *flags), np.array(recorded(record)), True)


def ask(server, prompt, **fields):
    settings = {"max_tokens": 40, "logprobs": 3, "ignore_eos": True, "temperature": 1, "seed": 1}
    reply = server.complete(prompt, **settings | fields)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 250), k=count)


def test_folders_agree(folder, tmp_path):
    assert gap_of(folder).within(TOLERANCE)
    assert gap_of(Qwen4().write_folder(tmp_path / "text")).within(TOLERANCE)
    assert gap_of(Qwen4().write_published_folder(tmp_path / "moe", "qwen4_moe")).within(TOLERANCE)


def test_both_layouts_of_gguf_agree(gguf_file, tmp_path):
    assert gap_of(gguf_file, "--max-num-batched-tokens", 67).within(TOLERANCE)
    assert gap_of(Qwen4().write_gguf(tmp_path / "m.gguf", is_merged=True)).within(TOLERANCE)


@pytest.mark.parametrize(
    "flags", [("--kv-cache-dtype", "q8"), ("--load-mode", "mmap"), ("--cpu-moe",), ("--n-gpu-layers", 2)]
)
def test_other_ways_to_run_it_agree(gguf_file, flags):
    assert gap_of(gguf_file, *flags).within(Gap(0.1, 0.8) if "q8" in flags else TOLERANCE)


def test_a_quantised_gguf_agrees_with_its_own_numbers(tmp_path):
    """Wide enough for the fused kernels of a GPU."""
    model = Qwen4(kind=Type.Q8_0, width=512)
    expected = agreement.served_scores(model.write_folder(tmp_path), PROMPT[:99], *DENSE, "--device", "cpu")
    scores = agreement.served_scores(model.write_gguf(tmp_path / "m.gguf"), PROMPT[:99], *DENSE)
    assert Gap.between(scores, expected, True).within(tolerance(quantised=True))


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4_modelopt"])
def test_a_quantised_folder_agrees_with_its_own_numbers(scheme, tmp_path):
    """As they are published: the routed experts are quantised, and the table is FP8 with one scale."""
    model = Qwen4(kind=Type.BF16, width=128)
    weights, tensors = model.weights(), {}
    for name, weight in weights.items():
        shape = weight.values.shape
        if ".experts." in name:
            tensors |= shape_folder.quantised(
                name.removesuffix(".weight"), SCHEMES[scheme], *shape, weight.values.std()
            )
        elif ".shard_" in name:
            tensors[name] = Tensor("F8_E4M3", shape, shape_folder.random_bits(0x9F, 0x40))
            scale_name = name.partition("shard_")[0] + "weight_scale"
        else:
            tensors[name] = Tensor(weight.type.name, shape, shape_folder.repeated(weight.stored))
    rng = np.random.default_rng(0)  # The files below then have the same bytes.
    tensors = {
        name: replace(t, fill=shape_folder.repeated(t.fill(rng, t.size))) for name, t in tensors.items()
    }
    folder = model.write_folder(tmp_path / "quantised", quantization_config=SCHEMES[scheme].config)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype != "I64"}
    shape_folder.write_safetensors(folder / "model.safetensors", floats)
    for name, values in decoded_by_stoker(folder).items():
        weights[name] = from_values(values / 16 if ".shard_" in name else values, Type.F32)
    scale = Tensor("F32", (), shape_folder.repeated(np.array([1 / 16], np.float32)))
    shape_folder.write_safetensors(folder / "model.safetensors", tensors | {scale_name: scale})
    expected = agreement.served_scores(model.write_folder(tmp_path / "twin", weights), PROMPT[:99], *DENSE)
    assert Gap.between(agreement.served_scores(folder, PROMPT[:99], *DENSE), expected, True).within(
        tolerance(True)
    )


def test_the_same_groups_are_selected(gguf_file):
    pairs = list(zip(random_qwen4.selected_groups(gguf_file)[::7], recorded("groups"), strict=True))
    assert sum(own != theirs for own, theirs in pairs) <= 2  # Near ties.


def test_the_draft_head_agrees(gguf_file, folder):
    for model in (gguf_file, folder):
        logits = draft_heads.recorded_part(draft_heads.draft_logits(model))
        np.testing.assert_allclose(logits, recorded("draft logits"), atol=draft_heads.TOLERANCE)


@exact
@pytest.mark.parametrize(
    "fault",
    [
        {"indexer_budget": 36},
        {"eos_token_id": 1},
        {"output_gate_type": "silu"},
        {"indexer_compress_ratio": 2},
    ],
)
def test_a_planted_fault_breaks_the_tolerance(gguf_file, fault):
    assert not gap_of(gguf_file, "--hf-overrides", json.dumps(fault)).within(TOLERANCE)


def test_an_override_means_the_same_for_both_formats(gguf_file, folder):
    for model, overrides in [
        (folder, HALVED),
        (folder, '{"indexer_budget": 16}'),
        (gguf_file, HALVED),
        (gguf_file, '{"qwen4exp.attention.indexer.top_k": 16}'),
    ]:
        assert gap_of(model, "--hf-overrides", overrides, record="scores with half the budget").within(
            TOLERANCE
        )


@exact
def test_an_override_extends_the_context_of_both_formats_alike(gguf_file, folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    overrides = {"rope_parameters": random_qwen4.SETTINGS["rope_parameters"] | yarn}
    flags = ("--hf-overrides", json.dumps(overrides), "--max-model-len", 32768)
    scores = [agreement.served_scores(model, PROMPT, *flags) for model in (gguf_file, folder)]
    assert Gap.between(*scores, True).within(TOLERANCE)
    assert not Gap.between(scores[0], np.array(recorded("scores")), True).within(TOLERANCE)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ('{"indexer_budgt": 16}', "--hf-overrides sets indexer_budgt, which"),
        ('{"indexer_budget": 18}', "a multiple of the 4 tokens of a group"),
        ('{"indexer_budget": "many"}', "must be a whole number"),
        ('{"indexer_compress_ratio": 3}', "1, 2, 4, 8 or 16"),
        ('{"ple_layer_ids": [9]}', "one of the 4 layers"),
        ('{"hc_count": 5}', "at most 4"),
        ("indexer_budget=16", "must be a JSON object"),
        ('{"text_config": 3}', "text_config must be an object"),
    ],
)
def test_a_bad_override_is_refused(gguf_file, folder, overrides, message):
    for model in (gguf_file, folder):
        result = run_stoker("plan", model, "--device", "cpu", "--hf-overrides", overrides)
        assert result.returncode != 0 and message in result.stderr


def test_hashes_that_point_beyond_the_table_are_refused(tmp_path):
    sizes = {"ple.head_vocab_sizes": np.array([211, 223, 227, 236], np.uint64)}
    result = run_stoker("serve", Qwen4().write_gguf(tmp_path / "m.gguf", settings=sizes), "--device", "cpu")
    assert result.returncode != 0 and "ends at row 896" in result.stderr


def test_a_tokenizer_in_remote_code_is_never_run(tmp_path):
    folder = Qwen4().write_folder(tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_qwen4.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoTokenizer": ["tokenization_qwen4.Qwen4Tokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    result = run_stoker("serve", folder, "--device", "cpu", "--port", 0)
    assert result.returncode != 0 and "Python code" in result.stderr and "GGUF" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_thinking_and_tool_calls_follow_the_template_of_the_files(tmp_path):
    folder = Qwen4().write_folder(tmp_path)
    (folder / "chat_template.jinja").write_text(public_template("qwen3.5").replace("<|im_end|>", END_TOKEN))
    parameters = {"type": "object", "properties": {"lit": {"type": "boolean"}}, "required": ["lit"]}
    tool = {"type": "function", "function": {"name": "stoke", "parameters": parameters, "strict": True}}
    with Server(folder) as server:
        settings = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_token_budget": 8}
        message = server.chat("Light it.", tools=[tool], max_tokens=300, **settings)["choices"][0]["message"]
    assert message["reasoning_content"] and message["tool_calls"][0]["function"]["name"] == "stoke"
    assert isinstance(json.loads(message["tool_calls"][0]["function"]["arguments"])["lit"], bool)


def full_size_header(mix, path):
    command = [sys.executable, ROOT / "bench/shape_gguf.py", "flash-next", mix, path, "--sparse", "--mtp"]
    subprocess.run(command, check=True)
    return path


def test_the_example_has_half_a_million_tokens_of_kv(tmp_path):
    """The card has 95 GiB, of which the vision encoder, absent here, takes less than 1.5."""
    machine = ("--gpu-memory", "93.5GiB", "--ram", "128GiB")
    model = full_size_header("nvfp4", tmp_path / "m.gguf")
    plan = run_stoker("plan", model, "--config", ROOT / "examples/flash-next.toml", *machine).stdout
    assert "wholly on the GPU" in plan
    assert int(re.search(r"KV cache: ([\d,]+) tokens", plan)[1].replace(",", "")) >= 500_000


def test_the_plan_gives_the_table_no_memory(tmp_path):
    path = full_size_header("ud_iq4_xs", tmp_path / "m.gguf")
    result = run_stoker(
        "plan", path, "--gpu-memory", "79GiB", "--ram", "16GiB", "--cache-ram", 0, "--max-num-seqs", 16
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"The n-gram table \(1\.3\d* GiB\) stays in its file", result.stdout)
    assert "stay in RAM" not in result.stdout and "Mapped weights" not in result.stdout


@exact
def test_drafts_batches_and_preemption_change_no_bit(gguf_file):
    prompts = [tokens(seed, 30 + 7 * seed) for seed in range(6)]
    with Server(gguf_file, "--speculate", "off") as server:
        expected = [ask(server, prompt, logit_bias=FEW_TOKENS)[0] for prompt in prompts]
    small = ("--kv-cache-memory-bytes", "192KiB", "--max-num-batched-tokens", 23, "--max-num-seqs", 6)
    for source in ("mtp", "ngram"):
        with Server(gguf_file, "--speculate", source, "--speculate-tokens", 5, *small) as server:
            with ThreadPoolExecutor(6) as pool:
                replies = pool.map(lambda prompt: ask(server, prompt, logit_bias=FEW_TOKENS)[0], prompts)
            assert list(replies) == expected
            assert server.metric("vllm:num_preemptions_total") > 0
            accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
            assert 0 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total")


@pytest.mark.parametrize("source", ["off", "mtp"])
def test_on_any_device_a_reply_has_the_scores_of_a_plain_reading(gguf_file, source):
    drafts = ("--speculate-tokens", 3) if source == "mtp" else ()
    with Server(gguf_file, "--speculate", source, *drafts) as server:
        fields = {"logit_bias": FEW_TOKENS, "return_tokens_as_token_ids": True, "max_tokens": 100}
        with ThreadPoolExecutor(3) as pool:
            replies = list(
                pool.map(lambda n: ask(server, PROMPT[:n], **fields)[0][0]["logprobs"], (5, 50, 99))
            )
        for length, scores in zip((5, 50, 99), replies, strict=True):
            text = PROMPT[:length] + [int(token.removeprefix("token_id:")) for token in scores["tokens"]]
            read = ask(server, text, echo=True, max_tokens=0)[0][0]["logprobs"]["token_logprobs"][length:]
            assert Gap.between(np.array(scores["token_logprobs"]), np.array(read), True).within(TOLERANCE)


@exact
def test_the_pool_and_ram_give_the_output_of_a_cold_run(gguf_file):
    few = ("--max-num-seqs", 1, "--state-snapshots", 2, "--kv-cache-memory-bytes", "256KiB")
    with Server(gguf_file, *few, "--cache-ram", "32MiB") as server:
        wait_until(lambda: server.tier_metric("capacity_states", "ram") > 0)
        cold, _ = ask(server, tokens(0, 98))
        assert ask(server, tokens(0, 98)) == (cold, 96)
        for seed in range(1, 5):
            ask(server, tokens(seed, 98))
        assert ask(server, tokens(0, 98)) == (cold, 96)
        assert server.tier_metric("hit_snapshots_total", "ram") == 1
        assert server.tier_metric("hit_tokens_total", "ram") > 0


@exact
def test_the_disk_gives_it_too_but_only_under_the_same_overrides(gguf_file, tmp_path):
    def ask_anew(*flags):
        with Server(gguf_file, "--cache-dir", tmp_path, "--cache-ram", 0, *flags) as server:
            server.wait_for_tier("disk")
            return ask(server, tokens(0, 98))

    cold, _ = ask_anew()
    halved, cached = ask_anew("--hf-overrides", HALVED)
    assert cached == 0 and halved != cold
    assert ask_anew() == (cold, 96)
    assert ask_anew("--hf-overrides", HALVED) == (halved, 96)
