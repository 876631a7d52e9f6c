"""Cut a moment out of a video."""

from fractions import Fraction
from pathlib import Path
from typing import IO

import av
import numpy as np

from crossreel.core.media.video import open_video

_MILLISECOND = Fraction(1, 1000)
_SAMPLE_RATE = 48_000


def write_clip(video: Path, start: float, end: float, out: IO[bytes]) -> None:
    """H.264 and AAC in MP4. It is encoded anew, since a copy could start only at a keyframe."""
    with open_video(video) as (source, stream), av.open(out, "w", format="mp4") as clip:
        stream.codec_context.thread_count, stream.codec_context.thread_type = 0, "AUTO"
        zero = (source.start_time or 0) / av.time_base
        start, end = start + zero, end + zero
        picture = clip.add_stream("libx264", stream.guessed_rate or 25, {"preset": "veryfast"})
        encoder = picture.codec_context
        encoder.time_base = _MILLISECOND
        heard = [s for s in source.streams.audio[:1] if s.codec_context is not None]
        sound = clip.add_stream("aac", _SAMPLE_RATE) if heard else None
        for original in heard:
            original.discard = av.stream.Discard.default
        if source.format.name.startswith(("mov", "matroska")):  # others seek inexactly
            source.seek(int(max(start - 1, 0) * av.time_base))

        packets: list[av.Packet] = []
        last_stamp, on_screen = -1, None

        def show(frame: av.VideoFrame, seconds: float) -> None:
            nonlocal last_stamp
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            # H.264 needs even sides.
            size = [max(2, side // 2 * 2) for side in (width, frame.height)]
            pixels = frame.to_ndarray(width=size[0], height=size[1], format="rgb24")
            upright = av.VideoFrame.from_ndarray(np.rot90(pixels, frame.rotation // 90).copy())
            if last_stamp < 0:
                encoder.width, encoder.height = upright.width, upright.height
            upright.pts = last_stamp = max(round(1000 * seconds), last_stamp + 1)
            upright.time_base = _MILLISECOND
            packets.extend(picture.encode(upright))

        for frame in source.decode(stream, *heard):
            time = getattr(frame, "time", None) or 0.0
            if isinstance(frame, av.AudioFrame) and sound and start <= time < end:
                frame.pts = None
                packets.extend(sound.encode(frame))
            elif isinstance(frame, av.VideoFrame) and time <= start:
                on_screen = frame
            elif isinstance(frame, av.VideoFrame):
                if last_stamp < 0:
                    show(on_screen or frame, 0)
                if time < end:
                    show(frame, time - start)
            if last_stamp >= 0:  # the header needs the picture's size
                clip.mux(packets)
                packets.clear()
            if time > end + 1:
                break
        if last_stamp < 0 and on_screen:
            show(on_screen, 0)
        clip.mux([*packets, *picture.encode(), *(sound.encode() if sound else [])])
