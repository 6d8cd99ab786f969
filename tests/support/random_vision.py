"""Small seeded models that read images, as Hugging Face folders or as a GGUF with its mmproj file."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from support import random_hybrids as hybrids
from support import random_models
from support.agreement import FORCED_TOKEN
from support.draft_heads import head_in_gguf
from support.pictures import picture, showing
from support.random_models import EMBEDDING_DEVIATION, MODELS, RandomModel
from support.random_qwen4 import Qwen4
from support.random_weights import Type, Weight, from_values, random_norm, random_weight
from support.server import ROOT, Server

RECORDS = ROOT / "tests/integration/transformers_vision_scores.json"
REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_QUESTION = "Describe this picture."
SCORED_STEPS = 8
LISTED_TOKENS = 5
WIDTH, HEADS, HIDDEN, LAYERS, PATCH = 144, 2, 200, 2, 16
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.5, 0.25, 0.375]
TILE_NAMES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SPECIAL_TOKENS = [
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *TILE_NAMES,
]
PLAIN_TOKENS = 512 - len(SPECIAL_TOKENS)
TEMPLATE = """{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}
{%- for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}
{%- endif %}<|end|>{% endfor %}assistant:"""
# One is shrunk, one is enlarged, and one keeps its size.
SCORED_CONTENT = ["Compare", picture(700, 230, 1), "with", picture(31, 45, 2), picture(96, 160, 3), "."]

# Each module: its name in a folder and in an mmproj file, and the shape of its weight.
Modules = Iterator[tuple[str, str, tuple[int, ...]]]


def token_id(token: str) -> int:
    return PLAIN_TOKENS + SPECIAL_TOKENS.index(token)


def qwen_modules(text_width: int) -> Modules:
    yield "visual.patch_embed.proj", "v.patch_embd", (WIDTH, 3, 2, PATCH, PATCH)
    yield "visual.pos_embed", "v.position_embd", (36, WIDTH)
    for layer in range(LAYERS):
        for name, short, shape in [
            ("norm1", "ln1", (WIDTH,)),
            ("attn.qkv", "attn_qkv", (3 * WIDTH, WIDTH)),
            ("attn.proj", "attn_out", (WIDTH, WIDTH)),
            ("norm2", "ln2", (WIDTH,)),
            ("mlp.linear_fc1", "ffn_up", (HIDDEN, WIDTH)),
            ("mlp.linear_fc2", "ffn_down", (WIDTH, HIDDEN)),
        ]:
            yield f"visual.blocks.{layer}.{name}", f"v.blk.{layer}.{short}", shape
    yield "visual.merger.norm", "v.post_ln", (WIDTH,)
    yield "visual.merger.linear_fc1", "mm.0", (4 * WIDTH, 4 * WIDTH)
    yield "visual.merger.linear_fc2", "mm.2", (text_width, 4 * WIDTH)


def idefics3_modules(text_width: int) -> Modules:
    yield "vision_model.embeddings.patch_embedding", "v.patch_embd", (WIDTH, 3, PATCH, PATCH)
    yield "vision_model.embeddings.position_embedding", "v.position_embd", (64, WIDTH)
    for layer in range(LAYERS):
        for name, short, shape in [
            ("layer_norm1", "ln1", (WIDTH,)),
            *((f"self_attn.{part}_proj", f"attn_{part}", (WIDTH, WIDTH)) for part in ("q", "k", "v", "out")),
            ("layer_norm2", "ln2", (WIDTH,)),
            ("mlp.fc1", "ffn_up", (HIDDEN, WIDTH)),
            ("mlp.fc2", "ffn_down", (WIDTH, HIDDEN)),
        ]:
            yield f"vision_model.encoder.layers.{layer}.{name}", f"v.blk.{layer}.{short}", shape
    yield "vision_model.post_layernorm", "v.post_ln", (WIDTH,)
    yield "connector.modality_projection.proj", "mm.model.fc", (text_width, 16 * WIDTH)


@dataclass(frozen=True)
class VisionModel:
    text: RandomModel
    seed: str = "vision"

    @property
    def is_qwen(self) -> bool:
        return self.text.hybrid

    @property
    def template(self) -> str:
        return TEMPLATE.replace("IMAGE", "".join(SPECIAL_TOKENS[:3]) if self.is_qwen else "<image>")

    def tower(self) -> Iterator[tuple[str, str, Weight]]:
        """Each tensor with both its names."""
        modules = list((qwen_modules if self.is_qwen else idefics3_modules)(self.text.config["hidden_size"]))
        for name, short, shape in modules:
            seed = f"{self.seed}/{short}"
            gain = 2 * EMBEDDING_DEVIATION if name == modules[-1][0] else 1
            deviation = 1 if "position" in short else gain / math.sqrt(math.prod(shape[1:]))
            weight = (
                random_weight(seed, shape, Type.BF16, deviation)
                if shape[1:]
                else random_norm(seed, WIDTH, Type.BF16)
            )
            yield f"model.{name}.weight", f"{short}.weight", weight
            if short not in ("v.position_embd", "mm.model.fc"):
                yield (
                    f"model.{name}.bias",
                    f"{short}.bias",
                    random_weight(seed + ".bias", shape[:1], Type.BF16, gain / 4),
                )

    def fused_weights(self) -> dict[str, Weight]:
        return random_models.fused_weights(self.text)

    def published(self) -> tuple[dict, dict[str, Weight]]:
        """config.json, and the language model's weights."""
        sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "patch_size": PATCH}
        if not self.is_qwen:
            tower = sizes | {
                "num_hidden_layers": LAYERS,
                "num_attention_heads": HEADS,
                "image_size": 8 * PATCH,
            }
            config = {
                "model_type": "idefics3",
                "architectures": ["Idefics3ForConditionalGeneration"],
                "scale_factor": 4,
                "image_token_id": token_id("<image>"),
                "pad_token_id": 0,
                "text_config": self.text.config,
                "vision_config": tower,
            }
            return config, {
                name.replace("model.", "model.text_model.", 1): weight
                for name, weight in self.text.weights().items()
            }
        config, weights = hybrids.as_published(self.text.config, self.fused_weights())
        del weights["mtp.fc.weight"]
        tower = sizes | {
            "depth": LAYERS,
            "num_heads": HEADS,
            "num_position_embeddings": 36,
            "spatial_merge_size": 2,
            "out_hidden_size": self.text.config["hidden_size"],
        }
        architecture = self.text.config["architectures"][0].replace("CausalLM", "ConditionalGeneration")
        return config | {
            "architectures": [architecture],
            "image_token_id": token_id("<|image_pad|>"),
            "vision_config": tower,
        }, weights

    @property
    def processor(self) -> dict:
        common = {"image_mean": MEAN, "image_std": DEVIATION}
        if self.is_qwen:
            size = {"shortest_edge": 4 * 1024, "longest_edge": 48 * 1024}
            return common | {
                "image_processor_type": "Qwen2VLImageProcessor",
                "patch_size": PATCH,
                "size": size,
            }
        sizes = {"size": {"longest_edge": 24 * PATCH}, "max_image_size": {"longest_edge": 8 * PATCH}}
        return common | {"image_processor_type": "Idefics3ImageProcessor"} | sizes

    def write_folder(self, folder: Path) -> Path:
        config, weights = self.published()
        random_models.write_folder(
            self.text, folder, weights | {name: weight for name, _, weight in self.tower()}
        )
        random_models.write_tokenizer(PLAIN_TOKENS, folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(SPECIAL_TOKENS)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        (folder / "chat_template.jinja").write_text(self.template)
        return folder

    @property
    def gguf_tokenizer(self) -> dict:
        tokens, merges = random_models.vocabulary(PLAIN_TOKENS)
        kinds = [
            gguf.TokenType.NORMAL if 0 < index < PLAIN_TOKENS else gguf.TokenType.CONTROL
            for index in range(512)
        ]
        return random_models.gguf_tokenizer(512) | {
            "tokenizer.ggml.tokens": tokens + SPECIAL_TOKENS,
            "tokenizer.ggml.token_type": kinds,
            "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
            "tokenizer.chat_template": self.template,
        }

    def write_gguf(self, path: Path, with_head: bool = False) -> Path:
        _, of_head, weights = head_in_gguf(self.text) if with_head else (None, {}, None)
        return random_models.write_gguf(self.text, path, self.gguf_tokenizer | of_head, weights)

    def write_mmproj(self, path: Path, changes: dict | None = None) -> Path:
        """As llama.cpp's converter would, but with Qwen's bounds on pixels. `changes` are to its keys."""
        size = self.processor["size"]
        own = (
            {
                "projector_type": "qwen3vl_merger",
                "vision.image_size": 6 * PATCH,
                "vision.spatial_merge_size": 2,
                "vision.image_min_pixels": size["shortest_edge"],
                "vision.image_max_pixels": size["longest_edge"],
            }
            if self.is_qwen
            else {
                "projector_type": "idefics3",
                "vision.image_size": 8 * PATCH,
                "vision.projector.scale_factor": 4,
                "vision.preproc_image_size": size["longest_edge"],
            }
        )
        keys = own | {
            "has_vision_encoder": True,
            "use_gelu": True,
            "vision.projection_dim": self.text.config["hidden_size"],
            "vision.patch_size": PATCH,
            "vision.embedding_length": WIDTH,
            "vision.feed_forward_length": HIDDEN,
            "vision.block_count": LAYERS,
            "vision.attention.head_count": HEADS,
            "vision.attention.layer_norm_epsilon": 1e-6,
            "vision.image_mean": MEAN,
            "vision.image_std": DEVIATION,
        }
        weights = {}
        for _, name, weight in self.tower():
            values = weight.values
            frames = (
                {name: values[:, :, 0], f"{name}.1": values[:, :, 1]} if values.ndim == 5 else {name: values}
            )
            for own_name, frame in frames.items():
                weights[own_name] = from_values(
                    np.ascontiguousarray(frame), Type.F16 if frame.ndim > 1 else Type.F32
                )
        metadata = {f"clip.{key}": value for key, value in (keys | (changes or {})).items()}
        return random_models.write_gguf_file(path, "clip", metadata, weights)


class Qwen4Vision(VisionModel):
    def __init__(self) -> None:
        super().__init__(RandomModel("qwen4", Qwen4().config, (Type.F32,)))

    @property
    def is_qwen(self) -> bool:
        return True

    def fused_weights(self) -> dict[str, Weight]:
        weights = {name: weight for name, weight in Qwen4().weights().items() if not name.startswith("mtp.")}
        for layer, (gate, up, down) in random_models.expert_stacks(weights).items():
            weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = random_models.fused(gate, up)
            weights[f"model.layers.{layer}.mlp.experts.down_proj"] = down
        return weights

    def write_gguf(self, path: Path) -> Path:
        settings = {f"qwen4exp.{key}": value for key, value in Qwen4().gguf_settings().items()}
        return random_models.write_gguf_file(
            path, "qwen4exp", settings | self.gguf_tokenizer, Qwen4().gguf_weights()
        )


VISION_MODELS = {name: VisionModel(MODELS[name]) for name in ("qwen3.5-narrow", "qwen3.5-moe", "llama3")}
VISION_MODELS["qwen4"] = Qwen4Vision()
QWEN = VISION_MODELS["qwen3.5-narrow"]


def scored_reply(server: Server, messages: list[dict], **fields: object) -> tuple[np.ndarray, dict]:
    """For each step of a forced reply, its log-probability and then the highest ones; and the usage."""
    settings = {
        "max_tokens": SCORED_STEPS,
        "logprobs": True,
        "top_logprobs": LISTED_TOKENS,
        "logit_bias": {FORCED_TOKEN: 100},
    }
    reply = server.chat(messages, **settings | fields)
    steps = reply["choices"][0]["logprobs"]["content"]
    return np.array(
        [[each["logprob"] for each in [step, *step["top_logprobs"]]] for step in steps]
    ).ravel(), reply["usage"]


def served_record(model: Path, *flags: object) -> tuple[np.ndarray, int]:
    """The scores for SCORED_CONTENT, and the tokens of its prompt."""
    with Server(model, *flags) as server:
        scores, usage = scored_reply(server, showing(*SCORED_CONTENT))
    return scores, usage["prompt_tokens"]


def recorded(name: str) -> dict:
    return json.loads(RECORDS.read_text())[name]
