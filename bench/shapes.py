"""The dimensions of real models, and the tensors that a GGUF of each holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import gguf

Type = gguf.GGMLQuantizationType
Listing = list[tuple[str, tuple[int, ...], Type]]
DELTA_HEAD_DIM = 128
CONVOLUTION_TAPS = 4
ATTENTION_INTERVAL = 4
VISION_LAYERS, VISION_WIDTH, VISION_HEADS, VISION_FFN, VISION_PATCH, VISION_SIDE = 27, 1152, 16, 4304, 16, 48


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    # Random attention averages over all tokens. At full strength that average soon drowns each token's own
    # part, and all tokens choose the same few experts. A low gain keeps routing even.
    attention_gain: float = 1
    # Three of every four layers are then gated DeltaNet, and attention has a gate.
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    mtp: bool = False  # One more block, for multi-token prediction.
    ngram_rows: int = 0  # For each head of the n-gram table. Above 0 the model is a Flash-Next.
    window: int = 0  # Of all layers but each `window_period`th.
    window_period: int = 0
    global_kv_heads: int = 0  # In Gemma 4's layers without a window, whose heads are twice as large.

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.window_period != 0 and layer + 1 < self.layers


SHAPES = {
    "llama-tiny": Shape("llama", 4, 256, 4, 2, 64, 512, 4096, tied=True),
    "llama-1b": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, tied=True),
    "llama-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "qwen2-7b": Shape("qwen2", 28, 3584, 28, 4, 128, 18944, 152064),
    "qwen3moe-tiny": Shape("qwen3moe", 4, 256, 4, 2, 64, 256, 4096, experts=16, experts_used=4),
    "qwen3moe-30b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, experts=128, experts_used=8),
    "qwen35-tiny": Shape("qwen35", 8, 256, 2, 1, 256, 512, 4096, delta_key_heads=2, delta_value_heads=4),
    "qwen35-0.8b": Shape(
        "qwen35", 24, 1024, 8, 2, 256, 3584, 248320, tied=True, delta_key_heads=16, delta_value_heads=16
    ),
    "qwen35-27b": Shape(
        "qwen35", 64, 5120, 24, 4, 256, 17408, 248320, delta_key_heads=16, delta_value_heads=48
    ),
    "qwen35moe-35b": Shape(
        "qwen35moe",
        40,
        2048,
        16,
        2,
        256,
        512,
        248320,
        experts=256,
        experts_used=8,
        delta_key_heads=16,
        delta_value_heads=32,
    ),
}
SHAPES["qwen3moe-30b-even"] = replace(SHAPES["qwen3moe-30b"], attention_gain=1 / 32)
# The real table has 20 million rows a head. A token reads 16 rows whatever its size.
SHAPES["flash-next"] = Shape(
    "qwen4exp", 48, 2560, 24, 2, 256, 640, 248320, False, 512, 10, 1, 16, 48, False, 1000003
)
SHAPES["flash-tiny"] = Shape("qwen4exp", 8, 512, 2, 1, 256, 256, 4096, False, 16, 4, 1, 2, 4, False, 1009)
SHAPES["gemma4-31b"] = Shape(
    "gemma4", 60, 5376, 32, 16, 256, 21504, 262144, tied=True, window=1024, window_period=6, global_kv_heads=4
)
SHAPES["gemma4-tiny"] = Shape(
    "gemma4", 4, 256, 4, 2, 256, 512, 4096, tied=True, window=64, window_period=2, global_kv_heads=1
)
SHAPES["gpt-oss-20b"] = Shape(
    "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, False, 32, 4, 1 / 32, window=128, window_period=2
)
SHAPES["gpt-oss-tiny"] = Shape(
    "gpt-oss", 2, 192, 4, 1, 64, 192, 4096, False, 8, 2, window=128, window_period=2
)
STREAMS, STREAM_RANK, NGRAM_HEADS, INDEX_HEADS, INDEX_DIM = 4, 320, 16, 4, 128


def feed_forward(s: Shape, stack: tuple[int, ...], suffix: str, coarse: Type, down: Type) -> Listing:
    return [
        ("ffn_gate" + suffix, (*stack, s.ffn, s.width), coarse),
        ("ffn_up" + suffix, (*stack, s.ffn, s.width), coarse),
        ("ffn_down" + suffix, (*stack, s.width, s.ffn), down),
    ]


def mixed_type(s: Shape, layer: int, coarse: Type, fine: Type) -> Type:
    """As llama-quantize picks it: finer at both ends, and in every third layer between."""
    eighth = s.layers // 8
    is_finer = layer < eighth or layer >= 7 * s.layers // 8 or (layer - eighth) % 3 == 2
    return fine if is_finer else coarse


def gemma4_tensors(s: Shape, coarse: Type, fine: Type) -> Listing:
    listing: Listing = [
        ("token_embd.weight", (s.vocab, s.width), fine),
        ("output_norm.weight", (s.width,), Type.F32),
        ("rope_freqs.weight", (s.head_dim,), Type.F32),
    ]
    for layer in range(s.layers):
        mixed = mixed_type(s, layer, coarse, fine)
        kv_heads, dim = (s.kv_heads, s.head_dim) if s.slides(layer) else (s.global_kv_heads, 2 * s.head_dim)
        block: Listing = [
            *(
                (f"{name}_norm", (s.width,), Type.F32)
                for name in ("attn", "post_attention", "ffn", "post_ffw")
            ),
            ("attn_q", (s.heads * dim, s.width), coarse),
            ("attn_k", (kv_heads * dim, s.width), coarse),
            *([("attn_v", (kv_heads * dim, s.width), mixed)] if s.slides(layer) else []),
            ("attn_output", (s.width, s.heads * dim), coarse),
            ("attn_q_norm", (dim,), Type.F32),
            ("attn_k_norm", (dim,), Type.F32),
            *feed_forward(s, (), "", coarse, mixed),
            ("layer_output_scale", (1,), Type.F32),
        ]
        listing += [(f"blk.{layer}.{name}.weight", dims, kind) for name, dims, kind in block]
    return listing


def gpt_oss_tensors(s: Shape, of_experts: Type) -> Listing:
    """As in ggml-org's files: all but the experts and the router is Q8_0."""
    dense, q, kv = Type.Q8_0, s.heads * s.head_dim, s.kv_heads * s.head_dim
    listing: Listing = [(f"{name}.weight", (s.vocab, s.width), dense) for name in ("token_embd", "output")]
    listing.append(("output_norm.weight", (s.width,), Type.F32))
    for layer in range(s.layers):
        for name, length in (
            ("attn_norm", s.width),
            ("post_attention_norm", s.width),
            ("attn_sinks", s.heads),
        ):
            listing.append((f"blk.{layer}.{name}.weight", (length,), Type.F32))
        for name, dims, kind in [
            ("attn_q", (q, s.width), dense),
            ("attn_k", (kv, s.width), dense),
            ("attn_v", (kv, s.width), dense),
            ("attn_output", (s.width, q), dense),
            ("ffn_gate_inp", (s.experts, s.width), Type.F32),
            *feed_forward(s, (s.experts,), "_exps", of_experts, of_experts),
        ]:
            listing += [
                (f"blk.{layer}.{name}.weight", dims, kind),
                (f"blk.{layer}.{name}.bias", dims[:-1], Type.F32),
            ]
    return listing


def hybrid_layer(s: Shape, layer: int, coarse: Type, fine: Type) -> Listing:
    mixed = mixed_type(s, layer, coarse, fine)
    block: Listing = [("attn_norm", (s.width,), Type.F32), ("post_attention_norm", (s.width,), Type.F32)]
    if (layer + 1) % ATTENTION_INTERVAL == 0:
        q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
        block += [
            ("attn_q", (2 * q, s.width), coarse),
            ("attn_k", (kv, s.width), coarse),
            ("attn_v", (kv, s.width), mixed),
            ("attn_output", (s.width, q), coarse),
            ("attn_q_norm", (s.head_dim,), Type.F32),
            ("attn_k_norm", (s.head_dim,), Type.F32),
        ]
    else:
        heads, values = s.delta_value_heads, s.delta_value_heads * DELTA_HEAD_DIM
        convolved = 2 * s.delta_key_heads * DELTA_HEAD_DIM + values
        block += [
            ("attn_qkv", (convolved, s.width), mixed),
            ("attn_gate", (values, s.width), coarse),
            ("ssm_beta", (heads, s.width), coarse),
            ("ssm_alpha", (heads, s.width), coarse),
            ("ssm_conv1d", (convolved, CONVOLUTION_TAPS), Type.F32),
            ("ssm_dt.bias", (heads,), Type.F32),
            ("ssm_a", (heads,), Type.F32),
            ("ssm_norm", (DELTA_HEAD_DIM,), Type.F32),
            ("ssm_out", (s.width, values), coarse),
        ]
    if s.experts:
        block += [
            ("ffn_gate_inp", (s.experts, s.width), Type.F32),
            ("ffn_gate_inp_shexp", (s.width,), Type.F32),
        ]
        block += feed_forward(s, (s.experts,), "_exps", coarse, mixed)
    block += feed_forward(s, (), "_shexp" if s.experts else "", coarse, mixed)
    return [
        (f"blk.{layer}.{name}{'' if name in ('ssm_a', 'ssm_dt.bias') else '.weight'}", dims, kind)
        for name, dims, kind in block
    ]


def stream_mixer(s: Shape, name: str, dense: Type) -> Listing:
    wide = STREAMS * s.width
    return [
        (f"{name}_norm.weight", (wide,), Type.F32),
        (f"{name}_down.weight", (STREAM_RANK, wide), dense),
        (f"{name}_up.weight", (wide, STREAM_RANK), dense),
    ]


def flash_next_layer(s: Shape, layer: int, coarse: Type, fine: Type, dense: Type) -> Listing:
    """The block after the last layer is the draft head's, and has attention."""
    like = ATTENTION_INTERVAL - 1 if layer == s.layers else layer
    block, listing = f"blk.{layer}", []
    for name, dims, kind in hybrid_layer(s, like, dense, dense):
        if not name.endswith((".attn_norm.weight", ".post_attention_norm.weight")):
            stored = kind if "_exps" not in name else fine if "down" in name else coarse
            listing.append((f"{block}.{name.split('.', 2)[2]}", dims, stored))
    for name in (f"{block}.hc_attn", f"{block}.hc_ffn"):
        listing += [
            *stream_mixer(s, name, dense),
            (f"{name}_inject.weight", (STREAMS, STREAMS * s.width), Type.F32),
        ]
    if (like + 1) % ATTENTION_INTERVAL == 0:
        for part, heads in (("q", INDEX_HEADS), ("k", 1)):
            listing.append((f"{block}.indexer.{part}_proj.weight", (heads * INDEX_DIM, s.width), Type.BF16))
            listing.append((f"{block}.indexer.{part}_norm.weight", (INDEX_DIM,), Type.F32))
    return listing


def flash_next_tensors(s: Shape, coarse: Type, fine: Type) -> Listing:
    """All but the routed experts and the table is Q8_0, as in Unsloth's files, or BF16 beside NVFP4."""
    dense, wide = Type.BF16 if coarse.name == "NVFP4" else Type.Q8_0, STREAMS * s.width
    table = Type.Q8_0 if coarse.name == "NVFP4" else fine  # A byte a number, as FP8 has.
    listing: Listing = [(f"{name}.weight", (s.vocab, s.width), dense) for name in ("token_embd", "output")]
    listing += stream_mixer(s, "output_hc", dense)
    listing += [("per_layer_token_embd.weight", (NGRAM_HEADS * s.ngram_rows, s.width // NGRAM_HEADS), table)]
    for layer in range(s.layers + s.mtp):
        listing += flash_next_layer(s, layer, coarse, fine, dense)
    listing += [(f"blk.1.ple_norm_{name}.weight", (wide,), Type.F32) for name in ("key", "query", "conv")]
    listing += [
        ("blk.1.ple_key.weight", (wide, s.width), dense),
        ("blk.1.ple_value.weight", (s.width, s.width), dense),
        ("blk.1.ple_conv1d.weight", (wide, CONVOLUTION_TAPS), Type.F32),
    ]
    if s.mtp:
        head = f"blk.{s.layers}.nextn"
        listing += stream_mixer(s, f"{head}.hc_head", dense)
        listing += [
            (f"{head}.eh_proj.weight", (s.width, 2 * s.width), dense),
            (f"{head}.enorm.weight", (s.width,), Type.F32),
            (f"{head}.hnorm.weight", (wide,), Type.F32),
        ]
    return listing


def mtp_block(s: Shape, coarse: Type, fine: Type) -> Listing:
    block = f"blk.{s.layers}."
    attention = hybrid_layer(s, ATTENTION_INTERVAL - 1, coarse, fine)
    return [
        *((block + name.split(".", 2)[2], dims, kind) for name, dims, kind in attention),
        (block + "nextn.eh_proj.weight", (s.width, 2 * s.width), Type.Q8_0),
        *(
            (f"{block}nextn.{name}.weight", (s.width,), Type.F32)
            for name in ("enorm", "hnorm", "shared_head_norm")
        ),
    ]


def tensors(s: Shape, coarse: Type, fine: Type) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    """Yield (name, row-major shape, type) for every tensor of the model."""
    if s.ngram_rows:
        yield from flash_next_tensors(s, coarse, fine)
        return
    if s.window:
        yield from gemma4_tensors(s, coarse, fine) if s.arch == "gemma4" else gpt_oss_tensors(s, coarse)
        return
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield "token_embd.weight", (s.vocab, s.width), fine if s.tied else coarse
    yield "output_norm.weight", (s.width,), Type.F32
    if not s.tied:
        yield "output.weight", (s.vocab, s.width), fine
    for layer in range(s.layers):
        if s.delta_value_heads:
            yield from hybrid_layer(s, layer, coarse, fine)
            continue
        mixed = fine if layer % 2 == 0 else coarse
        stack, suffix = ((s.experts,), "_exps") if s.experts else ((), "")
        block = [
            ("attn_norm", (s.width,), Type.F32),
            ("attn_q", (q, s.width), coarse),
            ("attn_k", (kv, s.width), coarse),
            ("attn_v", (kv, s.width), mixed),
            ("attn_output", (s.width, q), coarse),
            ("ffn_norm", (s.width,), Type.F32),
            *feed_forward(s, stack, suffix, coarse, mixed),
        ]
        if s.arch == "qwen2":
            for name, size in (("attn_q", q), ("attn_k", kv), ("attn_v", kv)):
                yield f"blk.{layer}.{name}.bias", (size,), Type.F32
        if s.experts:
            block += [
                ("attn_q_norm", (s.head_dim,), Type.F32),
                ("attn_k_norm", (s.head_dim,), Type.F32),
                ("ffn_gate_inp", (s.experts, s.width), Type.F32),
            ]
        for name, shape, kind in block:
            yield f"blk.{layer}.{name}.weight", shape, kind
    if s.mtp:
        yield from mtp_block(s, coarse, fine)


def vision_tensors(s: Shape, kind: Type) -> Listing:
    """The encoder of Qwen3.5 and later. Only its output is as wide as the model."""
    width, joined = VISION_WIDTH, 4 * VISION_WIDTH
    in_layer = {
        "ln1": (width,),
        "attn_qkv": (3 * width, width),
        "attn_out": (width, width),
        "ln2": (width,),
        "ffn_up": (VISION_FFN, width),
        "ffn_down": (width, VISION_FFN),
    }
    kernel = (width, 3, VISION_PATCH, VISION_PATCH)
    modules: dict[str, tuple[int, ...]] = {
        "v.patch_embd": kernel,
        "v.post_ln": (width,),
        "mm.0": (joined, joined),
        "mm.2": (s.width, joined),
    }
    modules |= {
        f"v.blk.{layer}.{name}": dims for layer in range(VISION_LAYERS) for name, dims in in_layer.items()
    }
    listing: Listing = [
        ("v.patch_embd.weight.1", kernel, Type.F16),
        ("v.position_embd.weight", (VISION_SIDE**2, width), Type.F32),
    ]
    for name, dims in modules.items():
        fits_blocks = dims[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        own_kind = Type.F32 if len(dims) == 1 else kind if len(dims) == 2 and fits_blocks else Type.F16
        listing += [(f"{name}.weight", dims, own_kind), (f"{name}.bias", dims[:1], Type.F32)]
    return listing
