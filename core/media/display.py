"""A decoded frame as a screen shows it: upright, with square pixels, in sRGB."""

import math
import struct
from typing import Any

import av
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image, ImageOps

from crossreel.core.media.images import fit_short_side


class Display:
    """Turns one stream's frames into images whose shorter side is at most `short_side`."""

    def __init__(self, stream: VideoStream, short_side: int) -> None:
        self.decoder, self.short_side = stream.codec_context, short_side
        # The container's word overrides the codec's, which may change in mid-stream.
        stated = stream.sample_aspect_ratio
        self.stated_aspect = stated if stated != self.decoder.sample_aspect_ratio else None
        self.pose: tuple[bool, int] | None = None
        # Each keeps its tables between frames.
        self.shrinker, self.converter = VideoReformatter(), VideoReformatter()

    def size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Before any turn."""
        aspect = float(self.stated_aspect or self.decoder.sample_aspect_ratio or 1)
        return fit_short_side(frame.width * aspect, frame.height, self.short_side)

    def __call__(self, frame: av.VideoFrame) -> Image.Image:
        size, small = self.size(frame), frame
        options = dict[str, Any](interpolation="BICUBIC", threads=1)
        if frame.format.name == "yuv420p":  # scaling the planes as they are takes a third as long
            small = self.shrinker.reformat(frame, *size, **options)
        plane = self.converter.reformat(small, *size, format="rgb24", **options).planes[0]
        image = Image.frombytes("RGB", size, bytes(plane), "raw", "RGB", plane.line_size, 1)
        mirrored, degrees = self.pose = self.pose or _pose(frame)
        image = ImageOps.mirror(image) if mirrored else image
        return image.rotate(degrees, expand=True) if degrees else image


def _pose(frame: av.VideoFrame) -> tuple[bool, int]:
    """The display matrix as a left-right mirror or none, then a turn anticlockwise."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 0
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    mirrored = a * d < b * c
    a, b = (-a, -b) if mirrored else (a, b)
    angle = math.atan2(b * math.hypot(a, c), a * math.hypot(b, d))
    return mirrored, -round(math.degrees(angle))
