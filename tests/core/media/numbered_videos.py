"""Videos whose frames carry their own number in their pixels."""

import os
from fractions import Fraction

import av
import numpy as np

from crossreel.core.media import images

BITS = 10
TICK = Fraction(1, 1000)


def picture(number, width=160, height=96):
    """Stripes for the bits over the top half, and a white corner at the bottom left."""
    stripes = (number >> np.arange(width) * BITS // width) & 1
    frame = np.zeros((height, width, 3), np.uint8)
    frame[: height // 2] = 255 * stripes[:, None]
    frame[height // 2 :, : width // 4] = 255
    return frame


def number_in(jpeg):
    frame = np.asarray(images.from_jpeg(jpeg).convert("L"))
    height, width = frame.shape
    assert frame[-3, 3] > 128 > frame[-3, -3], "the picture is not upright"
    centres = ((np.arange(BITS) + 0.5) * width / BITS).astype(int)
    return int((frame[height // 4, centres] > 128) @ (1 << np.arange(BITS)))


def write(
    path, codec="libx264", *, milliseconds=range(0, 6000, 100), pix_fmt="yuv420p", size=(160, 96),
    options=None, container_options=None, turn=0, aspect=None, sound=False,
):  # fmt: skip
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, 10, options or {})
        encoder = stream.codec_context
        encoder.width, encoder.height = size[::-1] if turn % 180 else size
        encoder.pix_fmt = pix_fmt
        tick = Fraction(1, 10) if path.suffix == ".avi" else TICK
        encoder.time_base = tick
        if turn:
            stream.set_display_rotation(turn)
        if aspect:
            encoder.sample_aspect_ratio = aspect
        if sound:
            add_silence(container, seconds=6)
        for number, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.rot90(picture(number, *size), -turn // 90).copy())
            frame.pts, frame.time_base = int(time * TICK / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # For root, this encoder makes its caller a real-time thread, which starves all others.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def add_silence(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])
