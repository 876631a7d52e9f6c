"""Pictures as they are stored in shards: small, upright, RGB JPEGs."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageEnhance, UnidentifiedImageError

from crossreel.core.media.colour import ColourSpace, apply_profile
from crossreel.core.runtime.errors import first_line

MAX_PIXELS = 130_000_000
MAX_ASPECT_RATIO = 50
JPEG_QUALITY = 90
# None of these runs an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000")
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Primaries and transfer, in the headers of formats for which Pillow does not report them.
_CODE_POINTS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}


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


def read_image(source: Path | bytes, short_side: int) -> Frames:
    """An image file, or its content, as a viewer shows it, as a video of one frame."""
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            _open_image(file) as stored,
        ):
            if stored.width * stored.height > MAX_PIXELS:
                raise Unreadable(f"{stored.width}x{stored.height} is over {MAX_PIXELS:,} pixels")
            stored.draft(None, (2 * short_side, 2 * short_side))  # JPEG decodes at 1/2 to 1/8 size
            stored.load()
            image = _to_srgb(stored, _stated_colours(stored, file))
            if (turn := _uprighting(stored)) is not None:
                image = image.transpose(turn)
    except Exception as error:  # on a damaged file, Pillow's parsers raise errors of every type
        raise Unreadable(first_line(error)) from error
    size = fit_short_side(image.width, image.height, short_side)
    return Frames([to_jpeg(image.resize(size, Image.Resampling.BICUBIC))], 0.0)


def _head(file: BinaryIO, size: int = -1) -> bytes:
    file.seek(0)
    return file.read(size)


def _open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        import pillow_heif

        if pillow_heif.is_supported(_head(file, 16)):
            file.seek(0)
            return pillow_heif.HeifImageFile(file)  # registering it would change the host's Pillow
        if _head(file, 3) != b"\xff\xd8\xff":
            raise Unreadable("it is damaged, or no kind of image that is read") from None
    # Pillow refuses a JPEG whose EXIF has a damaged resolution, so hide the EXIF while it opens.
    before, marker, after = _head(file).partition(b"Exif\0\0")
    image = from_jpeg(before + marker.lower() + after)
    image.info["exif"] = marker + after[: 1 << 16]
    return image


def _uprighting(image: Image.Image) -> Image.Transpose | None:
    """Pillow's exif_transpose also rewrites the other tags, and fails on one of an odd type."""
    try:
        return _UPRIGHTING.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # viewers show a photo whose EXIF is damaged as it is stored
        return None


def _stated_colours(image: Image.Image, file: BinaryIO) -> ColourSpace | None:
    if image.info.get("icc_profile") and image.format != "PNG":  # there, code points come first
        return None
    if stated := image.info.get("nclx_profile"):
        return ColourSpace(stated["color_primaries"], stated["transfer_characteristics"])
    pattern = _CODE_POINTS.get(image.format or "")
    if pattern and (found := re.search(pattern, _head(file, 8192), re.DOTALL)):
        return ColourSpace(ord(found[1]), ord(found[2]))
    return None


def _to_srgb(image: Image.Image, colours: ColourSpace | None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to 0 to 255
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = (image.convert("RGBA") if alpha else image).convert("RGB")
    if colours:
        image = colours.to_srgb(image.convert("RGB"))
    else:
        image = apply_profile(image, profile) if profile else image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Floats and wide integers state no white, so take the usual one that fits, or stretch."""
    if values.dtype.kind == "u":
        return (values >> 8).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    black, white = float(values.min()), float(values.max())
    for usual, dimmest in ((1, 0), (255, 32), (65535, 8192)):
        if black >= -0.1 * usual and dimmest <= white <= 1.5 * usual:
            black, white = 0, usual
            break
    return ((values - black) * (255 / (white - black or 1))).clip(0, 255).round().astype(np.uint8)


def random_alteration(rng: np.random.Generator) -> Callable[[Image.Image], Image.Image]:
    """One crop and one change of light, for all of a video's frames. There is no flip, because
    queries speak of left and right."""
    kept, (across, down), gain = rng.uniform(0.8, 1.0), rng.random(2), rng.uniform(0.8, 1.2)
    left, top = across * (1 - kept), down * (1 - kept)

    def alter(image: Image.Image) -> Image.Image:
        box = np.array([left, top, left + kept, top + kept]) * (*image.size, *image.size)
        return ImageEnhance.Brightness(image.crop(tuple(box))).enhance(gain)

    return alter
