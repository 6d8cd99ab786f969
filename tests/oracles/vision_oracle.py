"""What transformers makes of images, in 32-bit floats. As a script, rewrites all records, or those named:

PYTHONPATH=tests python tests/oracles/vision_oracle.py [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from support.agreement import FORCED_TOKEN
from support.pictures import house
from support.random_vision import (
    LISTED_TOKENS,
    REAL_QUESTION,
    REAL_VISION_MODEL,
    RECORDS,
    SCORED_CONTENT,
    SCORED_STEPS,
    VISION_MODELS,
    VisionModel,
)

REAL_REPLY_TOKENS = 24


def as_chat(contents: list[Image.Image | str]) -> tuple[list[dict], list[Image.Image]]:
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in contents
    ]
    return [{"role": "user", "content": parts}], [each for each in contents if not isinstance(each, str)]


def inputs_for(model: VisionModel, folder: Path, contents: list[Image.Image | str]) -> dict:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    messages, images = as_chat(contents)
    text = tokenizer.apply_chat_template(messages, chat_template=model.template, tokenize=False)
    if not model.is_qwen:
        image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=4)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    # Qwen's whole processor needs torchvision, for videos. For an image it only repeats one token.
    inputs = dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    pad = "<|image_pad|>"
    counts = (inputs["image_grid_thw"].prod(dim=1) // 4).tolist()
    text = "".join(piece + pad * count for piece, count in zip(text.split(pad), [*counts, 0], strict=True))
    return inputs | {"input_ids": tokenizer(text, return_tensors="pt")["input_ids"]}


@torch.inference_mode()
def oracle_record(model: VisionModel, folder: Path) -> dict:
    network, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = inputs_for(model, folder, SCORED_CONTENT)
    inputs.pop("attention_mask", None)
    prompt = inputs.pop("input_ids")
    ids = torch.cat([prompt, torch.full((1, SCORED_STEPS - 1), FORCED_TOKEN)], dim=1)
    if model.is_qwen:
        inputs["mm_token_type_ids"] = (ids == network.config.image_token_id).int()
    logprobs = network(input_ids=ids, use_cache=False, **inputs).logits[0, -SCORED_STEPS:].log_softmax(-1)
    scores = torch.cat([logprobs[:, FORCED_TOKEN, None], logprobs.topk(LISTED_TOKENS).values], dim=1)
    return {"prompt_tokens": prompt.numel(), "scores": scores.double().numpy().round(4).ravel().tolist()}


@torch.inference_mode()
def real_record() -> dict:
    processor = transformers.AutoProcessor.from_pretrained(REAL_VISION_MODEL)
    network = transformers.AutoModelForImageTextToText.from_pretrained(REAL_VISION_MODEL, dtype=torch.float32)
    messages, images = as_chat([house(), REAL_QUESTION])
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=images,
        return_tensors="pt",
    )
    length = inputs["input_ids"].numel()
    reply = network.generate(**inputs, max_new_tokens=REAL_REPLY_TOKENS, do_sample=False)[0, length:]
    return {
        "prompt_tokens": length,
        "reply_tokens": len(reply),
        "reply": processor.decode(reply, skip_special_tokens=True),
    }


def record_of(name: str) -> dict:
    if name == REAL_VISION_MODEL:
        return real_record()
    with tempfile.TemporaryDirectory() as folder:
        return oracle_record(VISION_MODELS[name], VISION_MODELS[name].write_folder(Path(folder)))


def main() -> None:
    records = json.loads(RECORDS.read_text())
    records |= {name: record_of(name) for name in sys.argv[1:] or [*VISION_MODELS, REAL_VISION_MODEL]}
    lines = [f'"{name}": {json.dumps(record)}' for name, record in records.items()]
    RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
