"""Small seeded models of Gemma 4, gpt-oss, Muse-Glimmer and Qwen3-Next, as Hugging Face folders.

Their GGUF files come from llama.cpp's converter, in the tests under oracles/.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from support import agreement
from support.draft_heads import weights_with_head
from support.random_models import (
    EMBEDDING_DEVIATION,
    MODELS,
    POST_NORM_GAIN,
    QUERY_GAIN,
    ROUTER_GAIN,
    make_config,
    write_safetensors,
    write_tokenizer,
)
from support.random_weights import (
    Type,
    Weight,
    from_values,
    power_of_two_near,
    random_bytes,
    random_norm,
    random_weight,
)

RECORDS = Path(__file__).parents[1] / "integration/transformers_family_scores.json"
PROMPT = agreement.random_prompt()[:700]
WIDTH = 128
FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
LOCAL, GLOBAL = "sliding_attention", "full_attention"

Tensors = Iterator[tuple[str, Weight]]


def numbers(name: str, shape: tuple[int, ...], deviation: float) -> tuple[str, Weight]:
    return name, random_weight(name, shape, Type.BF16, deviation)


def matrix(name: str, outputs: int, inputs: int, gain: float = 1) -> tuple[str, Weight]:
    return numbers(f"{name}.weight", (outputs, inputs), gain / math.sqrt(inputs))


def factors(name: str, length: int, gain: float = 1, offset: float = 0) -> tuple[str, Weight]:
    """From half to one and a half times `gain`, less `offset`."""
    return name, from_values(random_norm(name, length, Type.BF16, gain).values - offset, Type.BF16)


def mlp(prefix: str, hidden: int) -> Tensors:
    yield matrix(f"{prefix}.mlp.gate_proj", hidden, WIDTH)
    yield matrix(f"{prefix}.mlp.up_proj", hidden, WIDTH)
    yield matrix(f"{prefix}.mlp.down_proj", WIDTH, hidden, EMBEDDING_DEVIATION)


def sandwich_norms(prefix: str, post_gain: float, offset: float = 0) -> Tensors:
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        yield factors(f"{prefix}.{name}_layernorm.weight", WIDTH, post_gain if "post" in name else 1, offset)


def ends(config: dict, model: str = "model") -> Tensors:
    shape = (config["vocab_size"], WIDTH)
    yield numbers(f"{model}.embed_tokens.weight", shape, EMBEDDING_DEVIATION)
    yield factors(
        f"{model}.norm.weight", WIDTH, power_of_two_near(1 / EMBEDDING_DEVIATION / math.sqrt(WIDTH))
    )
    if not config["model_type"].startswith("gemma"):
        yield numbers("lm_head.weight", shape, EMBEDDING_DEVIATION)


def gemma4_attention(config: dict, layer: int) -> Tensors:
    prefix, is_global = f"model.layers.{layer}.self_attn", config["layer_types"][layer] == GLOBAL
    has_values = not (is_global and config["attention_k_eq_v"])
    head_dim = config["global_head_dim" if is_global else "head_dim"]
    queries = head_dim * config["num_attention_heads"]
    keys = head_dim * config["num_key_value_heads" if has_values else "num_global_key_value_heads"]
    yield matrix(f"{prefix}.q_proj", queries, WIDTH)
    yield matrix(f"{prefix}.o_proj", WIDTH, queries, 2 * EMBEDDING_DEVIATION)
    yield factors(f"{prefix}.q_norm.weight", head_dim, power_of_two_near(QUERY_GAIN / math.sqrt(head_dim)))
    # As in Google's files, a layer that shares keys and values has weights for them all the same.
    yield matrix(f"{prefix}.k_proj", keys, WIDTH)
    yield factors(f"{prefix}.k_norm.weight", head_dim)
    if has_values:
        yield matrix(f"{prefix}.v_proj", keys, WIDTH, 4)


def gemma4_experts(config: dict, prefix: str) -> Tensors:
    count, hidden = config["num_experts"], config["moe_intermediate_size"]
    yield matrix(f"{prefix}.router.proj", count, WIDTH, ROUTER_GAIN * math.sqrt(WIDTH))
    yield factors(f"{prefix}.router.scale", WIDTH)
    yield factors(f"{prefix}.router.per_expert_scale", count)
    yield numbers(f"{prefix}.experts.gate_up_proj", (count, 2 * hidden, WIDTH), 1 / math.sqrt(WIDTH))
    yield numbers(f"{prefix}.experts.down_proj", (count, WIDTH, hidden), 1 / math.sqrt(hidden))
    for name in (
        "post_feedforward_layernorm_1",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
    ):
        yield factors(f"{prefix}.{name}.weight", WIDTH)


def gemma4_tensors(config: dict) -> Tensors:
    layers, each = config["num_hidden_layers"], config["hidden_size_per_layer_input"]
    yield from ends(config)
    if each:
        yield numbers("model.embed_tokens_per_layer.weight", (config["vocab_size"], layers * each), 0.2)
        yield matrix("model.per_layer_model_projection", layers * each, WIDTH, 0.25)
        yield factors("model.per_layer_projection_norm.weight", each)
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        is_doubled = config.get("use_double_wide_mlp") and layer >= layers - config["num_kv_shared_layers"]
        yield from gemma4_attention(config, layer)
        yield from mlp(prefix, config["intermediate_size"] * (2 if is_doubled else 1))
        yield from sandwich_norms(prefix, POST_NORM_GAIN / 2)
        yield f"{prefix}.layer_scalar", from_values(np.array([0.625 + layer % 3 / 4]), Type.BF16)
        if config.get("enable_moe_block"):
            yield from gemma4_experts(config, prefix)
        if each:
            yield matrix(f"{prefix}.per_layer_input_gate", each, WIDTH, 8)
            yield matrix(f"{prefix}.per_layer_projection", WIDTH, each)
            yield factors(f"{prefix}.post_per_layer_input_norm.weight", WIDTH, POST_NORM_GAIN / 2)


def mxfp4_experts(config: dict, layer: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each stack's name, its codes in blocks of 32, and their exponents. Gate and up meet the clamp."""
    count, hidden = config["num_local_experts"], config["intermediate_size"]
    for role, outputs, inputs, exponent in [("gate_up", 2 * hidden, WIDTH, -3), ("down", WIDTH, hidden, -15)]:
        name, shape = f"model.layers.{layer}.mlp.experts.{role}_proj", (count, outputs, inputs // 32)
        blocks = random_bytes(name, math.prod(shape) * 16).reshape(*shape, 16)
        yield (
            name,
            blocks,
            random_bytes(f"{name}_scales", math.prod(shape)).reshape(shape) % 2 + (126 + exponent),
        )


def gpt_oss_tensors(config: dict) -> Tensors:
    heads, count, hidden = (
        config["num_attention_heads"],
        config["num_local_experts"],
        config["intermediate_size"],
    )
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    yield from ends(config)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for name, outputs, inputs, gain in [
            ("self_attn.q_proj", queries, WIDTH, QUERY_GAIN),
            ("self_attn.k_proj", keys, WIDTH, 1),
            ("self_attn.v_proj", keys, WIDTH, 1),
            ("self_attn.o_proj", WIDTH, queries, 2 * EMBEDDING_DEVIATION),
            ("mlp.router", count, WIDTH, ROUTER_GAIN),
        ]:
            yield matrix(f"{prefix}.{name}", outputs, inputs, gain)
            yield numbers(f"{prefix}.{name}.bias", (outputs,), 0.3 * gain)
        yield factors(f"{prefix}.self_attn.sinks", heads, 8)
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield factors(f"{prefix}.{name}.weight", WIDTH)
        for name, blocks, scales in mxfp4_experts(config, layer):
            codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
            values = FP4_VALUES[codes] * np.exp2(scales[..., None] - 127.0)
            yield name, from_values(np.ascontiguousarray(values.reshape(*scales.shape[:2], -1).mT), Type.BF16)
        yield numbers(f"{prefix}.mlp.experts.gate_up_proj_bias", (count, 2 * hidden), 2)
        yield numbers(f"{prefix}.mlp.experts.down_proj_bias", (count, WIDTH), 0.004)


def muse_glimmer_tensors(outer: dict) -> Tensors:
    config = outer["text_config"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    yield from ends(config, "model.language_model")
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.language_model.layers.{layer}"
        for name, outputs in [("q", queries), ("k", keys), ("v", keys), ("gate", queries)]:
            yield matrix(f"{prefix}.self_attn.{name}_proj", outputs, WIDTH)
        yield matrix(f"{prefix}.self_attn.o_proj", WIDTH, queries, EMBEDDING_DEVIATION)
        yield from mlp(prefix, config["intermediate_size"])
        yield from sandwich_norms(prefix, 0.5, offset=1)


def qwen3_next_tensors(config: dict) -> Tensors:
    """Those of its successor, but for DeltaNet's input."""
    successor = MODELS["qwen3.5-moe"].with_config(vocab_size=config["vocab_size"])
    heads = config["linear_num_value_heads"]
    rows = 2 * 128 * (config["linear_num_key_heads"] + heads)
    for name, weight in weights_with_head(successor).items():
        if name.endswith("in_proj_qkv.weight"):
            yield matrix(name.replace("qkv.weight", "qkvz"), rows, WIDTH)
            yield matrix(name.replace("qkv.weight", "ba"), 2 * heads, WIDTH)
        elif "in_proj" not in name:
            yield name, weight


@dataclass(frozen=True)
class FamilyModel:
    config: dict
    tensors: Callable[[dict], Tensors]
    is_routed: bool = False

    def with_config(self, **changes) -> "FamilyModel":
        if "text_config" in self.config:
            changes = {"text_config": self.config["text_config"] | changes}
        return replace(self, config=self.config | changes)

    def write_folder(self, folder: Path, weights: dict[str, Weight] | None = None) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        write_tokenizer(self.config.get("text_config", self.config)["vocab_size"], folder)
        write_safetensors(weights or self.weights(), folder / "model.safetensors")
        return folder

    def weights(self) -> dict[str, Weight]:
        return dict(self.tensors(self.config))


def gemma4_config(layer_types: list[str], **settings) -> dict:
    return (
        make_config("gemma4_text", WIDTH, 4, 2)
        | {
            "architectures": ["Gemma4ForCausalLM"],
            "num_hidden_layers": len(layer_types),
            "layer_types": layer_types,
            "sliding_window": 100,
            "head_dim": 64,
            "global_head_dim": 128,
            "rope_parameters": {
                LOCAL: {"rope_type": "default", "rope_theta": 2e3},
                GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
            "final_logit_softcapping": 3.0,
            "attention_k_eq_v": False,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
        }
        | settings
    )


KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA4_SMALL = {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GPT_OSS = make_config("gpt_oss", WIDTH, 4, 1) | {
    "intermediate_size": 96,
    "head_dim": 64,
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 256,
        "truncate": False,
    },
}
MUSE_GLIMMER = {
    "model_type": "muse_glimmer",
    "architectures": ["MuseGlimmerForConditionalGeneration"],
    "text_config": make_config("muse_glimmer_text", WIDTH, 4, 1)
    | {
        "architectures": None,
        "num_hidden_layers": 5,
        "head_dim": 64,
        "sliding_window": 100,
        "bos_token_id": 0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        "qk_scale_factor": 1.75,
        "output_multiplier": 0.75,
        "final_logit_softcapping": 3.0,
    },
}
QWEN3_NEXT = MODELS["qwen3.5-moe"].config | {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

FAMILY_MODELS = {
    "gemma4": FamilyModel(
        gemma4_config([LOCAL, LOCAL, GLOBAL], head_dim=256, global_head_dim=512, **KEYS_AS_VALUES),
        gemma4_tensors,
    ),
    "gemma4-moe": FamilyModel(
        gemma4_config([LOCAL, GLOBAL], **KEYS_AS_VALUES, **GEMMA4_EXPERTS), gemma4_tensors, is_routed=True
    ),
    "gemma4-small": FamilyModel(gemma4_config([LOCAL, GLOBAL] * 3, **GEMMA4_SMALL), gemma4_tensors),
    "gpt-oss": FamilyModel(GPT_OSS, gpt_oss_tensors, is_routed=True),
    "muse-glimmer": FamilyModel(MUSE_GLIMMER, muse_glimmer_tensors),
    "qwen3-next": FamilyModel(QWEN3_NEXT, qwen3_next_tensors, is_routed=True),
}


def pack_experts(folder: Path) -> Path:
    """Rewrites a folder of gpt-oss as OpenAI publishes it, with the same numbers in MXFP4."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: weight.values for name, weight in gpt_oss_tensors(config)}
    for layer in range(config["num_hidden_layers"]):
        for name, blocks, scales in mxfp4_experts(config, layer):
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def recorded_part(scores: np.ndarray) -> np.ndarray:
    """The start, then a stride that meets every place in a page, then the generated tokens."""
    generated = agreement.DECODE_STEPS
    return np.concatenate([scores[:20], scores[20:-generated:5], scores[-generated:]])


def recorded_scores(name: str) -> np.ndarray:
    return np.array(json.loads(RECORDS.read_text())[name])
