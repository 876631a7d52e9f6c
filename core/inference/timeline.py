"""A picture of a video with windows marked along it."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from crossreel.core.media import images
from crossreel.core.types import Prediction

THUMBNAILS = 12
_THUMBNAIL, _ROW, _CURVE = (96, 64), 18, 30
_FOUND, _INK = "#3b6fd4", "#444444"
_KEY = "Pale bars: how well each 2 s fits the query. Blue bars: the moments found, with scores."


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:{minutes:02d}" if hours else f"{minutes}") + f":{tenths / 10:04.1f}"


def draw_timeline(
    jpegs: Sequence[bytes | memoryview], duration: float, prediction: Prediction
) -> Image.Image:
    """Thumbnails, the saliency curve, and a row for each window that was found."""
    width, top = THUMBNAILS * _THUMBNAIL[0], _THUMBNAIL[1] + _CURVE
    bottom = top + _ROW * len(prediction.windows)
    picture = Image.new("RGB", (width, bottom + 2 * _ROW), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(12)
    for slot in range(THUMBNAILS):
        frame = images.from_jpeg(jpegs[int((slot + 0.5) / THUMBNAILS * len(jpegs))])
        picture.paste(ImageOps.fit(frame, _THUMBNAIL), (slot * _THUMBNAIL[0], 0))
        tick = slot * _THUMBNAIL[0], bottom + 2
        pen.line([tick[0], top, *tick], "#e4e4e4")
        pen.text((tick[0] + 2, tick[1]), clock(slot / THUMBNAILS * duration), _INK, font)
    for clip, saliency in enumerate(prediction.saliency):
        left, right = (edge * width / len(prediction.saliency) for edge in (clip, clip + 1))
        pen.rectangle([left, top - 2 - saliency * (_CURVE - 4), right, top - 2], "#c5d3f0")
    for number, (start, end, score) in enumerate(prediction.windows):
        left, right = sorted(width * min(max(t / duration, 0), 1) for t in (start, end))
        y = top + number * _ROW
        pen.rectangle([left, y + 2, right, y + _ROW - 2], _FOUND)
        x, anchor = (right + 4, "lm") if right < width - 40 else (max(left - 4, 30), "rm")
        pen.text((x, y + _ROW / 2), f"{score:.2f}", _INK, font, anchor)
    pen.text((2, bottom + _ROW + 2), _KEY, _INK, font)
    return picture
