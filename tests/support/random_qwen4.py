"""Small seeded models of the Qwen4 family, with a draft head, as folders or GGUF files in either layout."""

import json
import math
import random
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from support import random_hybrids as hybrids
from support import random_models as base
from support.random_models import EMBEDDING_DEVIATION, RandomModel
from support.random_weights import Type, Weight, from_values, random_norm, random_weight
from support.server import ROOT, STOKER

RECORDS = ROOT / "tests" / "integration" / "transformers_qwen4.json"
END = 0
# Far beyond the budget, with the end token alone, twice in a row, and two tokens apart.
PROMPT = [
    END if position in (37, 90, 91, 160, 162) else token
    for position, token in enumerate(random.Random(4).choices(range(1, 500), k=301))
]
SETTINGS = base.SHARED_EXPERT | {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "full_attention_interval": 2,
    "output_gate_type": "sigmoid",
    "rope_parameters": base.PARTIAL_ROPE | {"rope_theta": 1e3, "mrope_section": [3, 3, 2]},
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 12,  # With few, many groups would tie at a score of zero.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 14,  # More than ten, so that their order is not that of their names.
    "mtp_num_hidden_layers": 1,
}
HASHING = {
    "layer_multipliers": [17_592_186_044_423_987, 9_007_199_254_740_993, 12_345_678_901_234_567],
    "ngram_heads_offsets": [0, 211, 434, 661],
    "ngram_heads_vocab_sizes": [211, 223, 227, 229],
}
TABLE_ROWS = 896
MERGED_LAYOUT = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
} | {f"hc_{role}_down_inject": [f"hc_{role}_down", f"hc_{role}_inject"] for role in ("attn", "ffn")}
GGUF_SPELLINGS = {
    r"^model\.layers\.": "blk.",
    r"^model\.hyper_connection_mixer": "output_hc",
    r"^mtp\.hyper_connection_mixer": "nextn.hc_head",
    r"^mtp\.pre_fc_norm_(e|h)\w+": r"nextn.\1norm",
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    r"\.(hc_|input_mix_weight_|block_)(norm|down|up|inject)(_weight)?": r"_\2",
    r"self_attn\.indexer\.(q|k)_layernorm": r"indexer.\1_norm",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}


def connection_list(name: str, config: dict, injects: bool = True) -> Iterator[tuple[str, tuple, float]]:
    """Each tensor's name, shape, and deviation or gain. The gains undo the division by the streams."""
    streams, rank = config["hc_count"], config["hc_lowrank"]
    numbers = streams * config["hidden_size"]
    yield f"{name}.hc_norm", (numbers,), 2 if injects else 16
    gain = (2 if injects else 0.25) / math.sqrt(numbers)
    yield f"{name}.input_mix_weight_down", (rank, numbers), gain
    yield f"{name}.input_mix_weight_up", (numbers, rank), 2 / math.sqrt(rank)
    if injects:
        yield f"{name}.block_inject_weight", (streams, numbers), gain


def layer_list(prefix: str, config: dict, attends: bool) -> Iterator[tuple[str, tuple, float]]:
    yield from connection_list(f"{prefix}.attn_hyper_connection", config)
    yield from connection_list(f"{prefix}.mlp_hyper_connection", config)
    if attends:
        dim, width = config["indexer_head_dim"], config["hidden_size"]
        yield f"{prefix}.self_attn.indexer.index_qk_proj", ((config["indexer_n_heads"] + 1) * dim, width), 0.1
        yield from ((f"{prefix}.self_attn.indexer.{role}_layernorm", (dim,), 1) for role in "qk")


def ngram_list(config: dict) -> Iterator[tuple[str, tuple, float]]:
    prefix = f"model.layers.{config['ple_layer_ids'][0] - 1}.ple"
    width, joined, parts = config["hidden_size"], config["ple_embed_dim"], config["split_ngram_parts"]
    numbers = config["hc_count"] * width
    yield f"{prefix}.key_proj", (numbers, joined), 0.1
    yield f"{prefix}.value_proj", (width, joined), 4 * EMBEDDING_DEVIATION / math.sqrt(joined)
    yield from ((f"{prefix}.norm_{role}", (numbers,), 1) for role in ("key", "query", "conv"))
    yield f"{prefix}.conv1d", (numbers, 1, hybrids.TAPS), 2 * EMBEDDING_DEVIATION
    for part in range(parts):
        yield f"{prefix}.ple_embedding.ngram_embedding.shard_{part}", (TABLE_ROWS // parts, joined // 4), 1


@dataclass(frozen=True)
class Qwen4:
    """A Qwen3.5 with experts, less its norms, and with all that the family adds."""

    name: str = "qwen4"
    kind: Type = Type.F32  # Rounding would make other groups win, and hide small faults behind that.
    width: int = 64
    vocabulary: int = 512

    def hybrid(self, is_head: bool = False) -> RandomModel:
        config = base.hybrid_config(self.width, 1, 2, **SETTINGS, vocab_size=self.vocabulary)
        model = RandomModel(self.name + "/mtp" * is_head, config, (self.kind,))
        return model.with_config(num_hidden_layers=1, full_attention_interval=1) if is_head else model

    @property
    def config(self) -> dict:
        return self.hybrid().config | {
            "model_type": "qwen4_exp_text",
            "architectures": ["Qwen4ExpForCausalLM"],
            "layer_types": ["linear_attention", "full_attention"] * 2,
        }

    def added_list(self) -> Iterator[tuple[str, tuple, float]]:
        config, width = self.config, self.width
        for layer, kind in enumerate(config["layer_types"]):
            yield from layer_list(f"model.layers.{layer}", config, kind == "full_attention")
        yield from ngram_list(config)
        yield from connection_list("model.hyper_connection_mixer", config, injects=False)
        yield from layer_list("mtp.layers.0", config, attends=True)
        yield from connection_list("mtp.hyper_connection_mixer", config, injects=False)
        yield "mtp.pre_fc_norm_embedding", (width,), 1
        yield "mtp.pre_fc_norm_hidden", (config["hc_count"] * width,), 1
        for role in ("embedding", "hidden"):
            yield f"mtp.fc_{role}", (width, width), EMBEDDING_DEVIATION / math.sqrt(width)

    def added_weights(self) -> dict[str, Weight]:
        vector_type = self.kind if self.kind in base.FLOAT_TYPES else Type.F32
        weights = {}
        for name, shape, scale in self.added_list():
            if len(shape) == 1:
                weight = from_values(random_norm(name, shape[0], Type.F32, scale).values - 1, vector_type)
            else:
                weight = random_weight(name, shape, self.kind if len(shape) == 2 else vector_type, scale)
            weights[f"{name}.weight"] = weight
        return weights

    def weights(self) -> dict[str, Weight]:
        head = self.hybrid(is_head=True).weights()
        weights = self.hybrid().weights() | {
            name.replace("model.", "mtp.", 1): head[name] for name in head if name.startswith("model.layers.")
        }
        kept = {name: weights[name] for name in weights if not re.search(r"layernorm|^model\.norm", name)}
        prefix = f"model.layers.{SETTINGS['ple_layer_ids'][0] - 1}.ple.ple_embedding"
        constants = {
            f"{prefix}.{name}": Weight(Type.I64, np.array(numbers, np.int64).view(np.uint8))
            for name, numbers in HASHING.items()
        }
        return kept | self.added_weights() | constants

    def write_folder(self, folder: Path, weights: dict[str, Weight] | None = None, **settings) -> Path:
        model = RandomModel(self.name, self.config | settings, (self.kind,))
        return base.write_folder(model, folder, weights or self.weights())

    def write_published_folder(self, folder: Path, family: str = "qwen4_exp") -> Path:
        """Inside a multimodal model, with the experts stacked."""
        weights = self.weights()
        for layer, (gate, up, down) in base.expert_stacks(weights).items():
            weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = base.fused(gate, up)
            weights[f"model.layers.{layer}.mlp.experts.down_proj"] = down
        config, weights = hybrids.as_published(self.config | {"model_type": f"{family}_text"}, weights)
        self.write_folder(folder, weights)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def gguf_settings(self) -> dict:
        config = self.config
        layers = config["num_hidden_layers"]
        return base.gguf_settings(self.hybrid()) | {
            "block_count": layers + 1,
            "nextn_predict_layers": 1,
            "hyper_connection.count": config["hc_count"],
            "hyper_connection.low_rank": config["hc_lowrank"],
            "attention.indexer.head_count": config["indexer_n_heads"],
            "attention.indexer.key_length": config["indexer_head_dim"],
            "attention.indexer.top_k": config["indexer_budget"],
            "attention.compress_ratios": [0, 4, 0, 4, 4],
            "embedding_length_per_layer_input": config["ple_embed_dim"] // 4,
            "ple.layers": [config["ple_layer_ids"][0] - 1],
            "ple.ngram_size": config["ngram_size"],
            "ple.heads_per_ngram": config["heads_per_ngram"],
            "ple.conv_kernel": hybrids.TAPS,
            "ple.eos_token_id": END,
            "ple.layer_multipliers": np.array(HASHING["layer_multipliers"], np.uint64),
            "ple.head_offsets": np.array(HASHING["ngram_heads_offsets"], np.uint64),
            "ple.head_vocab_sizes": np.array(HASHING["ngram_heads_vocab_sizes"], np.uint64),
        }

    def gguf_weights(self) -> dict[str, Weight]:
        head = f"blk.{self.config['num_hidden_layers']}."
        weights = base.gguf_weights(self.hybrid(), "qwen35moe")
        for name, weight in base.gguf_weights(self.hybrid(is_head=True), "qwen35moe").items():
            weights.setdefault(name.replace("blk.0.", head), weight)
        weights = {
            name: weights[name] for name in weights if not re.search("(attn|attention|output)_norm", name)
        }

        added = self.added_weights()
        shards = [added.pop(name).stored for name in list(added) if ".shard_" in name]
        weights["per_layer_token_embd.weight"] = Weight(self.kind, np.concatenate(shards))
        halves = [added.pop(f"mtp.fc_{role}.weight").stored for role in ("embedding", "hidden")]
        weights[f"{head}nextn.eh_proj.weight"] = Weight(self.kind, np.concatenate(halves, axis=1))
        for name, weight in added.items():
            name = name.replace("mtp.layers.0.", head)
            for pattern, replacement in GGUF_SPELLINGS.items():
                name = re.sub(pattern, replacement, name)
            if "index_qk_proj" in name:
                parts = np.split(weight.stored, [-SETTINGS["indexer_head_dim"]])
                for role, rows in zip("qk", parts, strict=True):
                    weights[re.sub(r"self_attn\..*_proj", f"indexer.{role}_proj", name)] = Weight(
                        self.kind, rows
                    )
            elif weight.stored.ndim == 2:
                weights[name] = weight
            else:
                values = weight.values + 1 if weight.stored.ndim == 1 else weight.values.squeeze(1)
                weights[name] = from_values(values, Type.F32)
        return {head + name if name.startswith("nextn") else name: weights[name] for name in weights}

    def write_gguf(self, path: Path, is_merged: bool = False, settings: dict | None = None) -> Path:
        metadata = {
            f"qwen4exp.{key}": value for key, value in (self.gguf_settings() | (settings or {})).items()
        }
        weights = base.fuse_rows(self.gguf_weights(), MERGED_LAYOUT if is_merged else {})
        return base.write_gguf_file(
            path, "qwen4exp", metadata | base.gguf_tokenizer(self.vocabulary), weights
        )


def selected_groups(model: Path) -> list[list[int]]:
    """For each layer with attention, and in it each token of PROMPT."""
    command = [STOKER.with_name("groups_probe"), model, *map(str, PROMPT)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout
    return [list(map(int, line.split())) for line in lines.splitlines()]


def recorded(name: str) -> list:
    return json.loads(RECORDS.read_text())[name]
