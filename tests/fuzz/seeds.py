"""Small valid inputs for each fuzz target, from the generators that the other tests use."""

import json
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import gguf
from integration.test_jinja import random_block, random_expression
from integration.test_schemas import PYDANTIC_TYPES, SCHEMAS
from PIL import Image
from pydantic import TypeAdapter
from shape_folder import SCHEMES
from support import random_encoders
from support.chats import TEMPLATE_FOLDER
from support.pictures import picture, saved
from support.quantised_folders import DENSE, write_quantised
from support.random_models import CHAT_TEMPLATE, MODELS, write_folder, write_gguf
from support.random_qwen4 import Qwen4
from support.random_vision import VISION_MODELS
from support.token_formats import write_reply
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

TOKENS = ["<s>", "a", "b", "c", "ab", "abc", "▁", "▁a", "<0x20>", "<unk>"]
MERGES = [("a", "b"), ("ab", "c")]
SMALL_VOCABULARIES = [
    {
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 4, 1, 1, 6, 2],
        "tokenizer.ggml.scores": [-float(rank) for rank in range(len(TOKENS))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.add_bos_token": True,
        "general.sampling.top_k": 20,
    }
    for model in ("gpt2", "llama")
]


def parts(*texts: object) -> bytes:
    """Joins what `split_parts` cuts. What is not bytes becomes JSON."""
    return b"\n=====\n".join(text if isinstance(text, bytes) else json.dumps(text).encode() for text in texts)


def gguf_headers() -> Iterator[bytes]:
    for index, model in enumerate(MODELS.values()):
        with tempfile.TemporaryDirectory() as folder:
            path = write_gguf(model, Path(folder, "m.gguf"), SMALL_VOCABULARIES[index % 2])
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    for encoder in random_encoders.ENCODERS.values():
        with tempfile.TemporaryDirectory() as folder:
            path = random_encoders.write_gguf(
                replace(encoder, head="cls") if encoder.head == "colbert" else encoder, Path(folder, "m.gguf")
            )
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    with tempfile.TemporaryDirectory() as folder:
        path = Qwen4().write_gguf(Path(folder, "m.gguf"))
        yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    for vision in VISION_MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            path = vision.write_mmproj(Path(folder, "mmproj.gguf"))
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def folder_headers() -> Iterator[bytes]:
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "eos_token_id": [0, 1]}
    for model in MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            whole = write_folder(replace(model, shards=1), Path(folder)) / "model.safetensors"
            content = whole.read_bytes()
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        yield parts(model.config, header, defaults, {"weight_map": {"t": "a.safetensors"}})
    with tempfile.TemporaryDirectory() as folder:
        content = (Qwen4().write_folder(Path(folder)) / "model.safetensors").read_bytes()
    yield parts(Qwen4().config, content[8 : 8 + int.from_bytes(content[:8], "little")], {})
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory() as folder:
            write_quantised(DENSE.with_config(num_hidden_layers=1), scheme, Path(folder))
            config, content = (
                Path(folder, name).read_bytes() for name in ("config.json", "model.safetensors")
            )
        yield parts(config, content[8 : 8 + int.from_bytes(content[:8], "little")], {})
    for encoder in random_encoders.ENCODERS.values():
        with tempfile.TemporaryDirectory() as folder:
            content = (random_encoders.write_folder(encoder, Path(folder)) / "model.safetensors").read_bytes()
        yield parts(
            random_encoders.config_of(encoder), content[8 : 8 + int.from_bytes(content[:8], "little")], {}
        )
    yield parts({}, {}, {}, (2).to_bytes(8, "little") + b"{}")


def tokenizer_files() -> Iterator[bytes]:
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    words = pre.Split(Regex(r"(?i:'s)|\p{L}+|\s+(?!\S)"), "isolated")
    last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    for normalizer, splitter in [
        (None, pre.ByteLevel()),
        (normalizers.NFC(), pre.Sequence([pre.Digits(True), words, last])),
        (marks, None),
        (None, pre.Metaspace(prepend_scheme="first")),
    ]:
        vocabulary = {text: index for index, text in enumerate(TOKENS)}
        tokenizer = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.add_special_tokens(["<s>", "<|end|>"])
        tokenizer.add_tokens([AddedToken("<t>", lstrip=True, rstrip=True)])
        settings = {"eos_token": {"content": "<|end|>"}, "added_tokens_decoder": {"13": {"content": "e"}}}
        yield parts(tokenizer.to_str().encode(), settings, {"eos_token_id": [0]})
    for tokenizer in (random_encoders.word_piece_tokenizer(), random_encoders.unigram_tokenizer()):
        yield tokenizer.to_str().encode()


def pooling_files() -> Iterator[bytes]:
    names = ["modules.json", "1_Pooling/config.json", "1_LogitScore/config.json", "sentence_bert_config.json"]
    names += ["config_sentence_transformers.json", "tokenizer_config.json", "artifact.metadata"]
    for encoder in random_encoders.ENCODERS.values():
        files = random_encoders.side_files(encoder)
        yield parts(*(files.get(name, b"") for name in names))


def image_files() -> Iterator[bytes]:
    exif = Image.Exif()
    exif[0x0112] = 6
    for kind, modes in {
        "PNG": ["RGB", "LA", "P"],
        "JPEG": ["RGB", "L", "CMYK"],
        "WEBP": ["RGB", "RGBA"],
    }.items():
        yield from (saved(picture(9, 6, mode=mode), kind, exif=exif) for mode in modes)
    yield saved(picture(9, 6), "JPEG", progressive=True)
    yield saved(picture(9, 6), "WEBP", lossless=True, save_all=True, append_images=[picture(9, 6, 1)])


def data_urls() -> Iterator[bytes]:
    yield from (b"data:image/png;base64,+/8=", b"DATA:;BASE64,-_\r\n8", b"AAAA", b"file:///a")


def templates() -> Iterator[bytes]:
    rng = random.Random(0)
    yield CHAT_TEMPLATE.encode()
    for _ in range(200):
        yield random_block(rng, 2).encode()
        yield ("{{ " + random_expression(rng, rng.choice("SIFBWL"), 2) + " }}").encode()
    yield from (path.read_bytes() for path in TEMPLATE_FOLDER.glob("*.jinja"))


def schemas() -> Iterator[bytes]:
    yield from (parts(schema) for schema, _ in SCHEMAS)
    yield from (parts(TypeAdapter(annotation).json_schema()) for annotation, _ in PYDANTIC_TYPES)


def replies() -> Iterator[bytes]:
    arguments = json.dumps({"s": 'é🙂"\n', "n": -1.5e3, "l": [True, None, {}]})
    values = {"s": " a\n", "n": "12", "l": "[1, 'a']", "b": "True", "o": '{"a": null}', "x": ""}
    elements = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    calls = [  # In the order of CallFormat.
        f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>',
        f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>",
        f'{{"name": "f", "parameters": {arguments}}}',
        f'[TOOL_CALLS][{{"arguments": {json.dumps(arguments)}, "name": "f", "id": "123456789"}}]',
        f"[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{arguments}",
    ]
    for index, call in enumerate(calls):
        yield bytes([index]) + call.encode()
        yield bytes([index + 5]) + f"<think>\nHm.\n</think>\n\nSo: {call}\n{call}".encode()


def replies_with_tokens() -> Iterator[bytes]:
    tokens = '<|start|> <|channel|> <|message|> <|end|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>'
    calls = [("f", {"s": 'é"\n', "n": -1.5, "l": [True, "a", {"b": None}]})] * 2
    for index, form in enumerate(("gemma", "harmony", "atem")):
        text = (
            write_reply(form, "Hm.", "So.", calls).replace("<|eom|>", "<|end|>").replace("<|constrain|>", "")
        )
        for number, token in enumerate(tokens.split()):
            text = text.replace(token, chr(number))
        yield bytes([index]) + text.encode()


def event_streams() -> Iterator[bytes]:
    yield b'\xef\xbb\xbfdata: {"a": 1}\n\n: ping\r\n\r\nevent: x\rdata\rdata:b\r\rdata: [DONE]\n\n'


def config_inis() -> Iterator[bytes]:
    yield b"c = 512 ; small\r\n\n[*]\nload-mode=mlock\r# note\n[org/name:Q4]\nLLAMA_ARG_MMAP = 0\n[default]"


def overrides() -> Iterator[bytes]:
    given = {"text_config": {"indexer_budget": 16}, "rope_parameters": Qwen4().config["rope_parameters"]}
    yield parts(given, {"text_config": Qwen4().config})
    yield parts(given | {"rope_scaling": None}, {"general.architecture": "a", "a.attention.key_length": 64})


def cache_changes() -> Iterator[bytes]:
    unchanged = bytes(104 + 64)  # A header and a page.
    yield unchanged
    yield parts(unchanged, b"stoker-kv1-" + b"a" * 32, b"b" * 64 + b".kv")
    yield parts(unchanged, b"stoker-kv2-" + b"a" * 32, b"b" * 64 + b".state")


SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    "gguf": gguf_headers,
    "safetensors": folder_headers,
    "tokenizer": tokenizer_files,
    "pooling_files": pooling_files,
    "image_file": image_files,
    "data_url": data_urls,
    "jinja": templates,
    "schema": schemas,
    "tool_calls": replies,
    "token_formats": replies_with_tokens,
    "config_ini": config_inis,
    "overrides": overrides,
    "event_stream": event_streams,
    "cache_file": cache_changes,
    "request_json": schemas,
}
