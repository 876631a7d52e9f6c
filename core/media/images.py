"""Pictures as they are stored in shards: small, upright, RGB JPEGs."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

MAX_PIXELS = 130_000_000
MAX_ASPECT_RATIO = 50
JPEG_QUALITY = 90
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")  # none runs an outside program


class Unreadable(Exception):
    """A video or image that cannot be used. The message is the reason."""


@dataclass
class Frames:
    jpegs: list[bytes]
    duration: float


def fit_short_side(width: float, height: float, short_side: int) -> tuple[int, int]:
    """The size at which the shorter side is at most `short_side`."""
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise Unreadable(f"one side is over {MAX_ASPECT_RATIO} times the other")
    scale = min(1.0, short_side / min(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def to_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def from_jpeg(jpeg: bytes | memoryview) -> Image.Image:
    return Image.open(io.BytesIO(jpeg), formats=["JPEG"])


def read_image(path: Path, short_side: int) -> Frames:
    """An image as a viewer shows it, as a video of one frame."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Unreadable(f"{stored.width}x{stored.height} is over {MAX_PIXELS:,} pixels")
            stored.draft(None, (2 * short_side, 2 * short_side))  # JPEG decodes at 1/2 to 1/8 size
            image = _to_rgb(ImageOps.exif_transpose(stored))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(str(error)) from error
    size = fit_short_side(image.width, image.height, short_side)
    return Frames([to_jpeg(image.resize(size, Image.Resampling.BICUBIC))], 0.0)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def random_alteration(rng: np.random.Generator) -> Callable[[Image.Image], Image.Image]:
    """One crop and one change of light, for all of a video's frames. There is no flip, because
    queries speak of left and right."""
    kept, (across, down), gain = rng.uniform(0.8, 1.0), rng.random(2), rng.uniform(0.8, 1.2)
    left, top = across * (1 - kept), down * (1 - kept)

    def alter(image: Image.Image) -> Image.Image:
        box = np.array([left, top, left + kept, top + kept]) * (*image.size, *image.size)
        return ImageEnhance.Brightness(image.crop(tuple(box))).enhance(gain)

    return alter
