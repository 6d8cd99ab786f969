"""Ids and decoded text against `tokenizers`, for each kind of pipeline and both kinds of file."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
from huggingface_hub import hf_hub_download
from support.random_models import MODELS
from support.random_models import write_gguf as write_random_gguf
from support.server import REAL_MODEL, ROOT
from support.tokenizer_probe import ask, encode, run_probe, write_folder
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PUBLIC_FILES = ROOT.parent / "shared" / "data" / "tokenizers"
BOS, END = "<|begin|>", "<|im_end|>"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *["the", "The", "and", "token", "izer", "HTTP", "x", "a", "'s", "'LL", "'Re", "'ſ", "don't"],
    *[" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x00", "\x1c", "\x85", "\xa0"],
    *["\u180e", "\u2003", "\u2028", "\u3000", "\u200d", "\ufeff", "\u2581", "\ufffd"],
    *["1", "23", "4567", "½", "²", "٣", ".", ",", "!?", "==", "/", "_", '"', "\\", "<", "|>", "<0x41>"],
    *[
        "é",
        "e\u0301",
        "\u0323\u0302",
        "\u212b",
        "Ä",
        "ß",
        "мир",
        "語",
        "日本",
        "한",
        "\u1112\u1161",
        "\u11ab",
        "कि",
        "🦙",
        "👩‍🔬",
    ],
]
# From blocks that have not changed between the versions of Unicode in use.
STRAYS = list(map(chr, [*range(0x530), *range(0x2000, 0x2065), *range(0x3041, 0x3100)]))
ADDED = [BOS, END, "<think>", "<think>>", "[left]", "[right]", "<|im_"]


def random_texts(seed, count, fragments):
    rng = random.Random(seed)
    return [
        "".join(rng.choice(STRAYS if rng.random() < 0.03 else fragments) for _ in range(rng.randrange(25)))
        for _ in range(count)
    ]


def trained(tokenizer, alphabet):
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(random_texts(0, 1500, FRAGMENTS), trainer)
    return tokenizer


def byte_level(*steps, nfc=False, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre.Sequence(list(steps))
    tokenizer.decoder = decoders.ByteLevel()
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    return trained(tokenizer, pre.ByteLevel.alphabet())


def split_by(pattern):
    return pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)


def sentencepiece(scheme, split=False):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace(split=scheme != "first")
    learned = json.loads(trained(learner, []).to_str())["model"]
    spellings = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    spellings += [text for text in learned["vocab"] if text not in spellings]
    vocabulary = {text: index for index, text in enumerate(spellings)}
    merges = [tuple(pair) for pair in learned["merges"] if "<0x41>" not in (*pair, "".join(pair))]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    if scheme == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif scheme == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if scheme == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level pipelines go by their names in GGUF files.
BYTE_LEVEL = {
    "gpt-2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)),
    "llama-bpe": lambda: byte_level(*split_by(LLAMA3_WORDS), ignore_merges=True),
    "qwen2": lambda: byte_level(*split_by(LLAMA3_WORDS.replace("{1,3}", "")), nfc=True),
    "gpt-4o": lambda: byte_level(*split_by(O200K_WORDS), ignore_merges=True),
}
PIPELINES = BYTE_LEVEL | {
    "prefix-space": lambda: byte_level(pre.ByteLevel(add_prefix_space=True)),
    "llama2": lambda: sentencepiece("legacy"),
    "mistral": lambda: sentencepiece("first"),
    "gemma4": lambda: sentencepiece("gemma"),
    "metaspace": lambda: sentencepiece("always", split=True),
}


@dataclass
class Case:
    oracle: Tokenizer
    folder: Path


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    result = {}
    for name, make in PIPELINES.items():
        oracle = make()
        oracle.add_special_tokens([BOS, END])
        oracle.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "<think>>")])
        oracle.add_tokens([AddedToken("[left]", lstrip=True), AddedToken("[right]", rstrip=True)])
        oracle.post_processor = processors.TemplateProcessing(
            f"{BOS} $A", special_tokens=[(BOS, oracle.token_to_id(BOS))]
        )
        result[name] = Case(oracle, write_folder(tmp_path_factory.mktemp(name), oracle, END))
    return result


def expect_ids(model, oracle, texts):
    for text, ids in zip(texts, encode(model, texts), strict=True):
        assert ids == oracle.encode(text, add_special_tokens=False).ids, ascii(text)


@pytest.mark.parametrize("name", PIPELINES)
def test_ids_equal_those_of_tokenizers(cases, name):
    texts = [
        *random_texts(1, 500, [*FRAGMENTS, BOS, END, "<think>", "<think>>", "<|im_"]),
        # A known difference: after Metaspace, lstrip and rstrip also take a U+2581 that the text spells out.
        *random_texts(6, 500, [fragment for fragment in FRAGMENTS + ADDED if fragment != "\u2581"]),
        " " * 20_000 + "x",
        "the" * 10_000,
        "a" + "\u0323\u0302" * 2000,
    ]
    expect_ids(cases[name].folder, cases[name].oracle, texts)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_decoding_equals_that_of_tokenizers(cases, name, keep):
    oracle = cases[name].oracle
    sequences = [
        oracle.encode(text, add_special_tokens=False).ids
        for text in random_texts(2, 200, [*FRAGMENTS, END, "<think>"])
    ]
    if name in BYTE_LEVEL:  # Any ids, and so bytes that form no character.
        rng = random.Random(3)
        sequences += [rng.choices(range(400), k=12) for _ in range(300)]
    texts = ask(cases[name].folder, ({"decode": ids, "keep_control_tokens": keep} for ids in sequences))
    assert texts == oracle.decode_batch(sequences, skip_special_tokens=not keep)


def write_gguf(path, oracle, pipeline):
    spellings = [oracle.id_to_token(index) for index in range(oracle.get_vocab_size())]
    kinds = [gguf.TokenType.NORMAL] * len(spellings)
    for index, token in oracle.get_added_tokens_decoder().items():
        kinds[index] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model("gpt2" if pipeline != "gemma4" else pipeline)
    out.add_tokenizer_pre(pipeline)
    out.add_token_list(spellings)
    out.add_token_types(kinds)
    out.add_token_merges([" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "gemma4"])
def test_a_gguf_file_gives_the_same_ids(cases, name, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", cases[name].oracle, name)
    expect_ids(model, cases[name].oracle, random_texts(4, 500, [*FRAGMENTS, BOS, END, "<think>"]))


def test_the_real_model_on_real_text(tmp_path):
    oracle = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    files = [path.read_text() for path in (*ROOT.glob("docs/*.md"), *ROOT.glob("src/text/*.cpp"))]
    expect_ids(write_folder(tmp_path, oracle, END), oracle, files + random_texts(5, 500, FRAGMENTS + ADDED))


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_the_public_vocabularies(name):
    model = PUBLIC_FILES / f"ggml-vocab-{name}.gguf"
    if not model.exists():
        pytest.skip(f"{model} is missing")
    texts = Path(f"{model}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{model}.out").read_text().splitlines()]
    assert encode(model, texts) == expected
    assert ask(model, ({"decode": ids, "keep_control_tokens": True} for ids in expected)) == texts


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "mistral"])
def test_a_control_token_counts_only_if_the_template_wrote_all_of_it(cases, name):
    oracle, folder = cases[name].oracle, cases[name].folder
    text = f"a{END}b{END}"
    overlaps = [[1, 11], [0, 2], [10, 12], [5, 6]]
    requests = ({"encode": text, "from_request": [span], "add_special_tokens": False} for span in overlaps)
    for ids in ask(folder, requests):
        assert ids.index(oracle.token_to_id(END)) == len(ids) - 1
        assert oracle.decode(ids) == f"a{END}b"
    beside = {"encode": text, "from_request": [[0, 1], [11, 12]], "add_special_tokens": False}
    assert ask(folder, [beside]) == encode(folder, [text])


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_usual_turn_closers_end_a_reply_though_no_config_lists_them(is_gguf, tmp_path):
    oracle = BYTE_LEVEL["gpt-2"]()
    oracle.add_special_tokens([BOS, END, "<eos>"])
    oracle.add_tokens(["<|eot_id|>", "<end_of_turn>", "</s>", "</think>"])
    model = (
        write_gguf(tmp_path / "m.gguf", oracle, "gpt-2") if is_gguf else write_folder(tmp_path, oracle, END)
    )
    ends = dict.fromkeys([END, "<eos>", "<|eot_id|>", "<end_of_turn>"], True)
    ends |= dict.fromkeys([BOS, "</s>", "</think>"], False)
    assert ask(model, ({"ends": oracle.token_to_id(text)} for text in ends)) == list(ends.values())


def test_there_is_one_bos_whoever_writes_it(cases):
    case = cases["llama-bpe"]
    assert encode(case.folder, ["the", BOS + "the"], framed=True) == [case.oracle.encode("the").ids] * 2


ENDLESS_FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "a"}}] * 400,
    "special_tokens": {"a": {"ids": [0] * 10_000}},
}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda file: file.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda file: file.update(pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        (lambda file: file["model"].update(type="WordLevel"), "WordLevel"),
        (lambda file: file["model"].update(dropout=0.1), "dropout"),
        (lambda file: file["model"]["merges"].append(["no", "such"]), "not in the vocabulary"),
        (lambda file: file["model"]["vocab"].update(big=2**30), "token id 1073741824"),
        (lambda file: file["model"]["vocab"].update(big=2**32 + 1), "token id 4294967297"),
        (lambda file: file["added_tokens"][0].update(id=1e99), "token id 1e+99"),
        (lambda file: file.update(notes=[{}] * 300_000), "more than 1000 objects"),
        (lambda file: file.update(post_processor=ENDLESS_FRAME), "adds more than 256 tokens"),
        (lambda file: file.pop("model"), "tokenizer.json is malformed"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(cases, tmp_path, change, named):
    path = write_folder(tmp_path, cases["gpt-2"].oracle, END) / "tokenizer.json"
    file = json.loads(path.read_text())
    change(file)
    path.write_text(json.dumps(file))
    result = run_probe(tmp_path, [])
    assert result.returncode == 1
    assert named in result.stderr.decode()


def test_an_unknown_gguf_pipeline_is_refused_by_name(cases, tmp_path):
    result = run_probe(write_gguf(tmp_path / "model.gguf", cases["gpt-2"].oracle, "novel"), [])
    assert 'tokenizer.ggml.pre = "novel" is not supported' in result.stderr.decode()


def test_deeply_nested_settings_are_refused(cases, tmp_path):
    write_folder(tmp_path, cases["gpt-2"].oracle, END)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token":' + "[" * 500_000 + "]" * 500_000 + "}")
    assert "nests deeper" in run_probe(tmp_path, []).stderr.decode()


def test_a_gguf_token_id_that_is_a_float_is_refused(tmp_path):
    model = write_random_gguf(MODELS["llama-q8"], tmp_path / "m.gguf", {"tokenizer.ggml.eos_token_id": 1e30})
    assert "eos_token_id has the wrong type" in run_probe(model, []).stderr.decode()
