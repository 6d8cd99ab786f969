"""What the random models of the Qwen3.5 families have beyond the others, in both formats."""

import math
from collections.abc import Iterator

import numpy as np
from support.random_weights import Type, Weight, from_values, random_weight

TAPS = 4
GGUF_NAMES = {
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
} | {f"mlp.shared_expert.{role}_proj.weight": f"ffn_{role}_shexp.weight" for role in ("gate", "up", "down")}


def is_hybrid(config: dict) -> bool:
    return config["model_type"].startswith("qwen3_5")


def has_delta_net_in(config: dict, layer: int) -> bool:
    return is_hybrid(config) and (layer + 1) % config["full_attention_interval"] != 0


def is_zero_centred(name: str) -> bool:
    return name.endswith("norm.weight") and "linear_attn" not in name


def key_width(config: dict) -> int:
    return config["linear_num_key_heads"] * config["linear_key_head_dim"]


def value_width(config: dict) -> int:
    return config["linear_num_value_heads"] * config["linear_value_head_dim"]


def delta_net_list(config: dict, output_gain: float) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """Each tensor's name in its layer, shape, and deviation or gain."""
    width, heads, values = config["hidden_size"], config["linear_num_value_heads"], value_width(config)
    convolved = 2 * key_width(config) + values
    for name, outputs in [("qkv", convolved), ("z", values), ("b", heads), ("a", heads)]:
        yield f"linear_attn.in_proj_{name}.weight", (outputs, width), 1 / math.sqrt(width)
    yield "linear_attn.out_proj.weight", (width, values), output_gain / math.sqrt(values)
    yield "linear_attn.conv1d.weight", (convolved, 1, TAPS), 0.5
    yield "linear_attn.dt_bias", (heads,), 1
    yield "linear_attn.A_log", (heads,), 1
    yield "linear_attn.norm.weight", (config["linear_value_head_dim"],), 1


def special_weight(name: str, seed: str, shape: tuple[int, ...], scale: float, kind: Type) -> Weight | None:
    """For the tensors that are never quantised, although they are no norms."""
    if name.endswith("A_log"):  # The first head hardly decays in thousands of tokens, the last within ten.
        return from_values(np.linspace(-9, -2, shape[0]).round(), kind)
    if name.endswith(("conv1d.weight", "shared_expert_gate.weight")):
        return random_weight(seed, shape, kind, scale)
    return None


def gguf_settings(config: dict, head_dim: int) -> dict:
    rotated = int(head_dim * config["rope_parameters"]["partial_rotary_factor"])
    return {
        "full_attention_interval": config["full_attention_interval"],
        "rope.dimension_count": rotated,
        "rope.dimension_sections": [*config["rope_parameters"]["mrope_section"], 0],
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": value_width(config),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }


def as_converted(config: dict, name: str, weight: Weight) -> Weight:
    """With the changes that llama.cpp's converter makes."""

    def tiled(rows: np.ndarray) -> np.ndarray:
        key_heads = config["linear_num_key_heads"]
        grouped = rows.reshape(key_heads, config["linear_num_value_heads"] // key_heads, -1)
        return grouped.swapaxes(0, 1).reshape(rows.shape)

    if is_zero_centred(name):
        return from_values(weight.values + 1, Type.F32)
    if name.endswith("shared_expert_gate.weight"):
        return from_values(weight.values.ravel(), Type.F32)
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return weight
    if name.endswith(("A_log", "dt_bias")):
        return from_values(
            tiled(-np.exp(weight.values) if name.endswith("A_log") else weight.values), Type.F32
        )
    if "out_proj" in name:
        return Weight(weight.type, np.ascontiguousarray(tiled(weight.stored.T).T))
    if "conv1d" in name:
        weight = from_values(weight.values.squeeze(1), Type.F32)
    kept = 2 * key_width(config) if "qkv" in name or "conv1d" in name else 0
    return Weight(weight.type, np.concatenate([weight.stored[:kept], tiled(weight.stored[kept:])]))


def as_published(config: dict, weights: dict[str, Weight]) -> tuple[dict, dict[str, Weight]]:
    """Inside a multimodal model, beside stand-ins for the vision tower and the layer that drafts tokens."""
    outer = {
        "model_type": config["model_type"].removesuffix("_text"),
        "text_config": {key: value for key, value in config.items() if key != "tie_word_embeddings"},
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }
    inner = {name.replace("model.", "model.language_model.", 1): weight for name, weight in weights.items()}
    unused = from_values(np.ones((2, 3, 2, 4, 4)), Type.BF16)
    return outer, inner | {"model.visual.patch_embed.proj.weight": unused, "mtp.fc.weight": unused}
