"""A decoded frame as a screen shows it: upright, with square pixels, in sRGB."""

import math
import struct
from typing import Any

import av
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from PIL import Image, ImageOps

from crossreel.core.media.colour import ICTCP, UNSPECIFIED, YCGCO, ColourSpace
from crossreel.core.media.images import Unreadable, fit_short_side

# Matrices that the scaler refuses, by H.273 code point: the nearest that it takes, or a name.
_STAND_INS = {3: UNSPECIFIED, YCGCO: UNSPECIFIED, 10: 9, 11: 9, 12: 9, 13: 9, ICTCP: UNSPECIFIED}
_UNSUPPORTED = {15: "Dolby Vision's IPT", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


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

    def __call__(self, frame: av.VideoFrame) -> Image.Image:
        if self.pose is None:
            self.pose = _pose(frame)
            if frame.color_trc == UNSPECIFIED and frame.side_data.get("DOVI_METADATA"):
                raise Unreadable("it is Dolby Vision with no HDR10, HLG or SDR picture beneath")
        aspect = float(self.stated_aspect or self.decoder.sample_aspect_ratio or 1)
        size = fit_short_side(frame.width * aspect, frame.height, self.short_side)
        image, (mirrored, degrees) = self._in_srgb(frame, size), self.pose
        image = ImageOps.mirror(image) if mirrored else image
        return image.rotate(degrees, expand=True) if degrees else image

    def _in_srgb(self, frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
        matrix = frame.colorspace
        if matrix in _UNSUPPORTED:
            raise Unreadable(f"its colours are coded as {_UNSUPPORTED[matrix]}, which is not read")
        own_matrix = matrix if matrix in (YCGCO, ICTCP) else None
        full_range = frame.color_range == ColorRange.JPEG
        colours = ColourSpace(frame.color_primaries, frame.color_trc, own_matrix, full_range)
        interpolation = Interpolation.BICUBIC if colours.is_ordinary else _EXACT
        options = dict[str, Any](interpolation=interpolation, threads=1)
        small, frame.colorspace = frame, _STAND_INS.get(matrix, matrix)
        if own_matrix:
            planes = self.converter.reformat(frame, *size, format="yuv444p", **options).planes
            image = Image.merge("RGB", [_image_of(plane, "L") for plane in planes])
        else:
            if frame.format.name == "yuv420p":  # scaling planes as they are takes a third as long
                small = self.shrinker.reformat(frame, *size, **options)
            planes = self.converter.reformat(small, *size, format="rgb24", **options).planes
            image = _image_of(planes[0], "RGB")
        frame.colorspace = matrix  # the frame may be shown again
        return colours.to_srgb(image)


def _image_of(plane: VideoPlane, mode: str) -> Image.Image:
    size = plane.width, plane.height
    return Image.frombytes(mode, size, bytes(plane), "raw", mode, plane.line_size, 1)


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
