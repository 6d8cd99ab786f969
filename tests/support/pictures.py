"""Seeded images, and the ways in which each API carries them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw
from support.random_weights import random_bytes


def picture(width: int, height: int, seed: object = 0, mode: str = "RGB") -> Image.Image:
    """Coloured blocks with noise on them."""
    noise = random_bytes(f"picture/{seed}", height * width * 4).reshape(height, width, 4)
    blocks = noise[::11, ::13].repeat(11, axis=0).repeat(13, axis=1)[:height, :width]
    return Image.fromarray((blocks // 4 * 3 + noise // 4).astype(np.uint8)).convert(mode)


def house() -> Image.Image:
    """Something that a trained model can describe."""
    image = Image.new("RGB", (512, 128), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 100, 512, 128), "green")
    draw.rectangle((200, 55, 300, 105), "red")
    draw.polygon([(190, 55), (250, 15), (310, 55)], "black")
    draw.rectangle((240, 75, 260, 105), "white")
    draw.ellipse((430, 10, 480, 60), "yellow")
    return image


def saved(image: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(image: Image.Image | bytes) -> str:
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image: Image.Image | bytes) -> str:
    return f"data:image/png;base64,{in_base64(image)}"


def chat_part(content: Image.Image | bytes | str) -> dict:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return {"type": "image_url", "image_url": {"url": data_url(content)}}


def anthropic_part(content: Image.Image | bytes | str) -> dict:
    if isinstance(content, str):
        return chat_part(content)
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": in_base64(content)},
    }


def responses_part(content: Image.Image | bytes | str) -> dict:
    if isinstance(content, str):
        return {"type": "input_text", "text": content}
    return {"type": "input_image", "image_url": data_url(content), "detail": "auto"}


def showing(*contents: Image.Image | bytes | str, part=chat_part) -> list[dict]:
    """A chat of one turn."""
    return [{"role": "user", "content": [part(content) for content in contents]}]
