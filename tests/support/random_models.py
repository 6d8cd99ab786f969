"""Small seeded models of every family and kind of RoPE, as Hugging Face folders or GGUF files."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from support import random_hybrids as hybrids
from support.random_weights import (
    ALL_TYPES,
    FLOAT_TYPES,
    Type,
    Weight,
    from_values,
    power_of_two_near,
    random_norm,
    random_weight,
)

END_TOKEN = "<|end|>"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
EMBEDDING_DEVIATION = 0.009  # As small as in real models, so that the norms' epsilon counts.
QUERY_GAIN = 2  # Attention then singles out a few positions among thousands, so that positions count.
ROUTER_GAIN = 2  # The chosen experts' weights then differ, so that they count.
POST_NORM_GAIN = 0.125  # Near the size of Gemma's scaled embedding, so that its scale counts.
MISTRALS = ("mistral", "mixtral")
MATRICES = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
EXPERT_NAME = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")


@dataclass(frozen=True)
class RandomModel:
    name: str
    config: dict  # config.json
    types: tuple[Type, ...]  # The matrices take these in turn.
    shards: int = 1

    def with_config(self, **changes) -> "RandomModel":
        return replace(self, config=self.config | changes)

    @property
    def quantised(self) -> bool:
        return not set(self.types) <= set(FLOAT_TYPES)

    @property
    def hybrid(self) -> bool:
        return hybrids.is_hybrid(self.config)

    @property
    def is_gemma(self) -> bool:
        return self.config["model_type"].startswith("gemma")

    @property
    def experts(self) -> int:
        return self.config.get("num_experts") or self.config.get("num_local_experts", 0)

    def has_experts_in(self, layer: int) -> bool:
        is_listed = layer in self.config.get("mlp_only_layers", [])
        return (
            self.experts > 0
            and not is_listed
            and (layer + 1) % self.config.get("decoder_sparse_step", 1) == 0
        )

    @property
    def head_dim(self) -> int:
        return self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]

    @property
    def rope(self) -> dict:
        """In the form of transformers 5."""
        given = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        given = given.get("full_attention", given)
        return {"rope_theta": self.config.get("rope_theta", 1e4), "rope_type": given.get("type")} | given

    def weights(self) -> dict[str, Weight]:
        types = itertools.cycle(self.types)
        vector_type = Type.F32 if self.quantised else self.types[0]
        weights: dict[str, Weight] = {}
        for name, shape, scale in tensor_list(self):
            seed = f"{self.name}/{name}"
            if name.endswith("norm.weight"):
                weights[name] = random_norm(seed, shape[0], vector_type, scale)
                if self.is_gemma or (self.hybrid and hybrids.is_zero_centred(name)):
                    weights[name] = from_values(weights[name].values - 1, vector_type)
            elif special := hybrids.special_weight(name, seed, shape, scale, vector_type):
                weights[name] = special
            elif self.quantised and "out_proj" in name:  # GGUF moves heads, so a block must not span two.
                weights[name] = random_weight(seed, shape, Type.Q8_0, scale)
            elif name.endswith(".gate.weight") or not shape[1:]:  # Routers are not quantised.
                weights[name] = random_weight(seed, shape, vector_type, scale)
            else:
                first = weights.get(re.sub(r"experts\.\d+", "experts.0", name))
                weights[name] = random_weight(seed, shape, first.type if first else next(types), scale)
        return weights


def feed_forward_list(model: RandomModel, layer: int) -> Iterator[tuple[str, int, int, float]]:
    """Each matrix's name in its layer, outputs, inputs and gain."""
    config = model.config
    width, inner = config["hidden_size"], config["intermediate_size"]
    names = MIXTRAL_NAMES if config["model_type"] == "mixtral" else {}
    block, gate, up, down = (names.get(name, name) for name in ("mlp", *MATRICES))
    prefixes = [block]
    if model.has_experts_in(layer):
        yield f"{block}.gate", model.experts, width, ROUTER_GAIN
        prefixes = [f"{block}.experts.{expert}" for expert in range(model.experts)]
        inner = config.get("moe_intermediate_size", inner)
    blocks = [(prefix, inner) for prefix in prefixes]
    if shared := config.get("shared_expert_intermediate_size"):
        yield "mlp.shared_expert_gate", 1, width, 1
        blocks.append(("mlp.shared_expert", shared))
    for prefix, inner in blocks:
        yield f"{prefix}.{gate}", inner, width, 1
        yield f"{prefix}.{up}", inner, width, 1
        yield f"{prefix}.{down}", width, inner, EMBEDDING_DEVIATION


def tensor_list(model: RandomModel) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """Each tensor's name, shape, and deviation or gain."""
    config = model.config
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    queries = config["num_attention_heads"] * model.head_dim
    keys = config["num_key_value_heads"] * model.head_dim
    yield "model.embed_tokens.weight", (vocabulary, width), EMBEDDING_DEVIATION
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        attends = not hybrids.has_delta_net_in(config, layer)
        attention = [
            ("self_attn.q_proj", queries * (2 if model.hybrid else 1), width, QUERY_GAIN),
            ("self_attn.k_proj", keys, width, 1),
            ("self_attn.v_proj", keys, width, 1),
            ("self_attn.o_proj", width, queries, 2 * EMBEDDING_DEVIATION),
        ]
        if not attends:
            for name, shape, scale in hybrids.delta_net_list(config, 2 * EMBEDDING_DEVIATION):
                yield f"{prefix}.{name}", shape, scale
        for name, outputs, inputs, gain in [
            *(attention if attends else []),
            *feed_forward_list(model, layer),
        ]:
            yield f"{prefix}.{name}.weight", (outputs, inputs), gain / math.sqrt(inputs)
        yield f"{prefix}.input_layernorm.weight", (width,), 1
        if model.is_gemma:
            yield f"{prefix}.pre_feedforward_layernorm.weight", (width,), 1
            yield f"{prefix}.post_feedforward_layernorm.weight", (width,), POST_NORM_GAIN
        yield f"{prefix}.post_attention_layernorm.weight", (width,), POST_NORM_GAIN if model.is_gemma else 1
        if config["model_type"] == "qwen2":
            for name, outputs in [("q", queries), ("k", keys), ("v", keys)]:
                yield f"{prefix}.self_attn.{name}_proj.bias", (outputs,), 0.3
        if attends and config["model_type"].startswith(("qwen3", "gemma")):
            yield f"{prefix}.self_attn.q_norm.weight", (model.head_dim,), QUERY_GAIN
            yield f"{prefix}.self_attn.k_norm.weight", (model.head_dim,), 1
    yield "model.norm.weight", (width,), power_of_two_near(1 / EMBEDDING_DEVIATION / math.sqrt(width))
    if not config.get("tie_word_embeddings", model.is_gemma):
        yield "lm_head.weight", (vocabulary, width), EMBEDDING_DEVIATION


def make_config(family: str, width: int, heads: int, kv_heads: int, **settings) -> dict:
    return {
        "model_type": family,
        "architectures": [f"{family.title().replace('_', '')}ForCausalLM"],
        "vocab_size": 512,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 0,
    } | settings


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
LINEAR_PARAMETERS = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5}
YARN_SCALING = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
YARN_PARAMETERS = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 8.0,
    "original_max_position_embeddings": 1024,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
    "attention_factor": 1.1,
}
TIED = {"tie_word_embeddings": True}
LAST_LAYER_WINDOW = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}
BF16 = (Type.BF16,)
TWO_OF_EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6}
FOUR_OF_SIXTEEN = {"num_experts": 16, "num_experts_per_tok": 4, "norm_topk_prob": True, "head_dim": 128}
PARTIAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
ENDS_IN_DELTA_NET = {"num_hidden_layers": 3, "full_attention_interval": 2}
NARROW_HEADS = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": PARTIAL_ROPE | YARN_PARAMETERS | {"partial_rotary_factor": 0.5},
}
SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
# Each DeltaNet layer then joins matrices of four types, two of them with just four rows.
DYNAMIC_MIX = (
    Type.Q4_K,
    Type.Q5_K,
    Type.F32,
    Type.Q8_0,
    Type.Q6_K,
    Type.IQ4_XS,
    Type.Q4_K,
    Type.Q6_K,
    Type.Q4_K,
    Type.F16,
    Type.Q5_K,
)
ONE_SPARSE_LAYER = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "head_dim": 64}


ROPE_BY_LAYER_TYPE = {
    "full_attention": LINEAR_PARAMETERS,
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
}


def gemma3_config(**settings) -> dict:
    config = make_config("gemma3_text", 128, 2, 1, sliding_window=100, rms_norm_eps=1e-6, **settings)
    return config | {"architectures": ["Gemma3ForCausalLM"]}


def qwen3_moe_config(width: int, hidden: int, **settings) -> dict:
    return make_config("qwen3_moe", width, 2, 1, moe_intermediate_size=hidden, **FOUR_OF_SIXTEEN) | settings


def hybrid_config(width: int, key_heads: int, value_heads: int, **settings) -> dict:
    """With the published models' sizes of heads."""
    family, title = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in settings else ("qwen3_5", "Qwen3_5")
    return (
        make_config(f"{family}_text", width, 2, 1)
        | {
            "architectures": [f"{title}ForCausalLM"],
            "num_hidden_layers": 4,
            "full_attention_interval": 4,
            "head_dim": 256,
            "linear_conv_kernel_dim": hybrids.TAPS,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": PARTIAL_ROPE,
        }
        | settings
    )


MODELS = {
    model.name: model
    for model in [
        RandomModel("llama2", make_config("llama", 128, 2, 2), (Type.F16,), shards=3),
        RandomModel(
            "llama3", make_config("llama", 256, 4, 1, rope_theta=5e5, rope_scaling=LLAMA3_SCALING), BF16
        ),
        RandomModel(
            "llama-linear",
            make_config("llama", 192, 3, 1, rope_parameters=LINEAR_PARAMETERS, **TIED),
            (Type.F32,),
        ),
        RandomModel("mistral", make_config("mistral", 160, 4, 2, head_dim=128, sliding_window=203), BF16),
        RandomModel(
            "qwen2", make_config("qwen2", 448, 7, 1, rope_theta=1e6, sliding_window=100, **TIED), BF16
        ),
        RandomModel("qwen2-yarn", make_config("qwen2", 128, 2, 1, rope_scaling=YARN_SCALING), BF16),
        RandomModel("qwen2-window", make_config("qwen2", 128, 2, 1, **LAST_LAYER_WINDOW), BF16),
        RandomModel("qwen3", make_config("qwen3", 128, 4, 2, head_dim=128, rope_theta=1e6, **TIED), BF16),
        RandomModel(
            "qwen3-yarn", make_config("qwen3", 96, 2, 1, head_dim=128, rope_parameters=YARN_PARAMETERS), BF16
        ),
        RandomModel(
            "gemma3",
            gemma3_config(
                num_hidden_layers=7,
                head_dim=256,
                rope_theta=1e6,
                rope_scaling={"rope_type": "linear", "factor": 8.0},
            ),
            BF16,
        ),
        RandomModel(
            "gemma3-listed",
            gemma3_config(
                head_dim=128,
                query_pre_attn_scalar=168,
                rope_parameters=ROPE_BY_LAYER_TYPE,
                layer_types=list(ROPE_BY_LAYER_TYPE),
            ),
            BF16,
        ),
        RandomModel("llama-q8", make_config("llama", 192, 3, 1, **TIED), (Type.Q8_0,)),
        RandomModel("qwen3-q4-q6", make_config("qwen3", 256, 2, 1, head_dim=128), (Type.Q4_K, Type.Q6_K)),
        RandomModel("llama-all-types", make_config("llama", 256, 4, 2), ALL_TYPES),
        RandomModel(
            "mixtral-moe", make_config("mixtral", 128, 2, 1, sliding_window=300, **TWO_OF_EIGHT), BF16
        ),
        RandomModel("qwen3-moe", qwen3_moe_config(128, 96), BF16, shards=2),
        RandomModel(
            "qwen3-moe-part", qwen3_moe_config(128, 64, norm_topk_prob=False, **ONE_SPARSE_LAYER), BF16
        ),
        RandomModel("qwen3-moe-q4-q6", qwen3_moe_config(256, 256), (Type.Q4_K, Type.Q4_K, Type.Q6_K)),
        RandomModel("qwen3.5", hybrid_config(128, 2, 6), BF16),
        RandomModel(
            "qwen3.5-narrow", hybrid_config(128, 3, 6, **NARROW_HEADS, **ENDS_IN_DELTA_NET, **TIED), BF16
        ),
        RandomModel("qwen3.5-mixed", hybrid_config(256, 2, 4, **ENDS_IN_DELTA_NET), DYNAMIC_MIX),
        RandomModel("qwen3.5-moe", hybrid_config(128, 2, 4, **SHARED_EXPERT), BF16, shards=2),
    ]
}


def vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Byte-level tokens and their merges: the end token, all bytes, then pairs of letters."""
    singles = [END_TOKEN, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=2))[: size - len(singles)]
    return singles + [left + right for left, right in merges], merges


def write_tokenizer(size: int, folder: Path) -> None:
    tokens, merges = vocabulary(size)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: i for i, text in enumerate(tokens)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END_TOKEN])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": END_TOKEN, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_safetensors(weights: dict[str, Weight], path: Path) -> None:
    """The safetensors package cannot write BF16 from numpy. Block types are written as F32."""
    header, data = {}, bytearray()
    for name, weight in weights.items():
        plain = weight if weight.type in (*FLOAT_TYPES, Type.I64) else from_values(weight.values, Type.F32)
        offsets = [len(data), len(data) + plain.stored.size]
        header[name] = {"dtype": plain.type.name, "shape": plain.values.shape, "data_offsets": offsets}
        data += plain.stored.tobytes()
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def expert_stacks(weights: dict[str, Weight]) -> dict[int, list[Weight]]:
    """Takes the experts out of `weights`. Returns gate, up and down of each layer, stacked."""
    layers: dict[int, dict[str, list[Weight]]] = {}
    for match in filter(None, map(EXPERT_NAME.fullmatch, list(weights))):
        layers.setdefault(int(match[1]), {}).setdefault(match[3], []).append(weights.pop(match[0]))
    return {
        layer: [
            Weight(group[0].type, np.stack([weight.stored for weight in group])) for group in roles.values()
        ]
        for layer, roles in layers.items()
    }


def fused(gate: Weight, up: Weight) -> Weight:
    return Weight(gate.type, np.concatenate([gate.stored, up.stored], axis=1))


def fused_weights(model: RandomModel) -> dict[str, Weight]:
    """As transformers 5 holds them."""
    weights = {name.replace("block_sparse_moe", "mlp"): weight for name, weight in model.weights().items()}
    for layer, (gate, up, down) in expert_stacks(weights).items():
        weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = fused(gate, up)
        weights[f"model.layers.{layer}.mlp.experts.down_proj"] = down
    return weights


def write_folder(model: RandomModel, folder: Path, weights: dict[str, Weight] | None = None) -> Path:
    weights = weights or model.weights()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config, indent=2))
    write_tokenizer(model.config["vocab_size"], folder)
    if model.shards == 1:
        write_safetensors(weights, folder / "model.safetensors")
        return folder
    shards = [f"model-{i + 1:05}-of-{model.shards:05}.safetensors" for i in range(model.shards)]
    weight_map = dict(zip(weights, itertools.cycle(shards)))
    for shard in shards:
        write_safetensors(
            {name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    return folder


def write_multimodal_folder(model: RandomModel, folder: Path) -> Path:
    """A hybrid, in the form that Qwen publishes."""
    config, weights = hybrids.as_published(model.config, fused_weights(model))
    write_folder(model, folder, weights)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def gguf_settings(model: RandomModel) -> dict:
    config, rope = model.config, model.rope
    settings = {
        "context_length": config["max_position_embeddings"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config["sliding_window"]
        if config["model_type"] in MISTRALS or model.is_gemma
        else None,
        "expert_count": model.experts or None,
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_weights_norm": None if config.get("norm_topk_prob", True) else False,
        "rope.freq_base": rope["rope_theta"],
    }
    if model.hybrid:
        settings |= hybrids.gguf_settings(config, model.head_dim)
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_beta_slow": rope.get("beta_slow"),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
        }
    return {key: value for key, value in settings.items() if value is not None}


def llama3_divisors(model: RandomModel) -> np.ndarray:
    rope = model.rope
    frequencies = rope["rope_theta"] ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    return 1 / np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])


def gguf_experts(layer: int, stacks: list[Weight], form: str) -> dict[str, Weight]:
    """`form` is "stacked", "fused", or "single" as in early Mixtral files."""
    named = dict(zip(("gate", "up", "down"), stacks, strict=True))
    if form == "single":
        return {
            f"blk.{layer}.ffn_{role}.{expert}.weight": Weight(stack.type, stored)
            for role, stack in named.items()
            for expert, stored in enumerate(stack.stored)
        }
    if form == "fused":
        named["gate_up"] = fused(named.pop("gate"), named.pop("up"))
    return {f"blk.{layer}.ffn_{role}_exps.weight": stack for role, stack in named.items()}


def gguf_weights(model: RandomModel, architecture: str, expert_form: str = "stacked") -> dict[str, Weight]:
    # The package's table for Qwen3-MoE lacks the names of dense layers.
    arch = next(
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.removesuffix("moe")
    )
    names = gguf.get_tensor_name_map(arch, model.config["num_hidden_layers"])
    originals, weights = model.weights(), {}
    for layer, stacks in expert_stacks(originals).items():
        weights |= gguf_experts(layer, stacks, expert_form)
        router = next(
            name for name in originals if re.fullmatch(rf"model.layers.{layer}.\w+.gate.weight", name)
        )
        weights[f"blk.{layer}.ffn_gate_inp.weight"] = from_values(originals.pop(router).values, Type.F32)
    for name, weight in originals.items():
        if model.hybrid:
            weight = hybrids.as_converted(model.config, name, weight)
        if weight.stored.ndim == 1:
            weight = from_values(weight.values + model.is_gemma, Type.F32)
        elif architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = weight.stored.reshape(-1, 2, model.head_dim // 2, weight.stored.shape[1])
            weight = Weight(weight.type, halves.swapaxes(1, 2).reshape(weight.stored.shape))
        layer, _, in_layer = name.removeprefix("model.layers.").partition(".")
        if model.hybrid and in_layer in hybrids.GGUF_NAMES:
            weights[f"blk.{layer}.{hybrids.GGUF_NAMES[in_layer]}"] = weight
        else:
            weights[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    if model.rope["rope_type"] == "llama3":
        weights["rope_freqs.weight"] = from_values(llama3_divisors(model), Type.F32)
    return weights


def fuse_rows(weights: dict[str, Weight], fusions: dict[str, list[str]]) -> dict[str, Weight]:
    """In each layer that has all the parts of a fusion, joins their rows under its name."""
    weights = dict(weights)
    layers = sorted({name.split(".")[1] for name in weights if name.startswith("blk.")})
    for layer, (whole, parts), kind in itertools.product(layers, fusions.items(), ("weight", "bias")):
        names = [f"blk.{layer}.{part}.{kind}" for part in parts]
        if all(name in weights for name in names):
            taken = [weights.pop(name) for name in names]
            stored = np.concatenate([weight.stored for weight in taken])
            weights[f"blk.{layer}.{whole}.{kind}"] = Weight(taken[0].type, stored)
    return weights


def write_gguf(
    model: RandomModel,
    path: Path,
    metadata: dict | None = None,
    weights: dict[str, Weight] | None = None,
    tensors_per_split: int = 0,
    expert_form: str = "stacked",
    fusions: dict[str, list[str]] | None = None,
) -> Path:
    """Returns the first file. `metadata` and `weights` add to the model's own, or replace them."""
    family = model.config["model_type"]
    architecture = "llama" if family in MISTRALS else family.removesuffix("_text").replace("_", "")
    own_metadata = {f"{architecture}.{key}": value for key, value in gguf_settings(model).items()}
    own_metadata |= gguf_tokenizer(model.config["vocab_size"])
    own_weights = fuse_rows(gguf_weights(model, architecture, expert_form), fusions or {})
    return write_gguf_file(
        path, architecture, own_metadata | (metadata or {}), own_weights | (weights or {}), tensors_per_split
    )


def gguf_tokenizer(size: int) -> dict:
    tokens, merges = vocabulary(size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf_file(
    path: Path, architecture: str, metadata: dict, weights: dict[str, Weight], tensors_per_split: int = 0
) -> Path:
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_split)
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in weights.items():
        writer.add_tensor(name, weight.stored, raw_dtype=weight.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
