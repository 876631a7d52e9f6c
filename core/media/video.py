"""The frames that a player shows at regular times, decoding as little else as it can."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from crossreel.core.media.images import MAX_PIXELS, Frames, Unreadable, fit_short_side, to_jpeg
from crossreel.core.runtime.parallel import batched, map_ahead

MAX_SAMPLED_FRAMES = 500_000
_FEWEST_A_THREAD = 8
# FFmpeg goes by content, not by name. Playlist formats would make it open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,gif,mpegts,mpeg,flv,asf,ogg"
_STORES_PRESENTATION_TIMES = ("mov", "matroska", "mpegts", "flv")


def clip_count(duration: float, fps: float) -> int:
    """How many clips of 1/fps seconds cover a video. A sliver at the end gets none."""
    return max(1, math.ceil(duration * fps - 0.25))


@dataclass
class _Timeline:
    """A stream's packets, in decoding order."""

    stamps: np.ndarray
    keyframe: np.ndarray
    shown: np.ndarray
    """Packet numbers in display order, less those that an edit list hides."""
    seconds: np.ndarray
    """When each of `shown` appears, on the player's clock."""
    duration: float
    stamps_are_reliable: bool

    def showing_at(self, times: Sequence[float] | np.ndarray) -> list[int]:
        """For each time, the position in `shown` of the frame on screen."""
        return (np.searchsorted(self.seconds, np.add(times, 1e-6), "right") - 1).clip(0).tolist()


def read_frames(
    path: Path, fps: float, short_side: int, threads: int = 1, skip_unneeded: bool = True
) -> Frames:
    """A frame for the middle of each clip of 1/fps seconds."""

    def centres(duration: float) -> np.ndarray:
        count = clip_count(duration, fps)
        if count > MAX_SAMPLED_FRAMES:
            raise Unreadable(f"it would give {count:,} frames; the limit is {MAX_SAMPLED_FRAMES:,}")
        return (np.arange(count) + 0.5) / fps

    return read_frames_at(path, centres, short_side, threads, skip_unneeded)


def read_frames_at(
    path: Path,
    times_for: Callable[[float], Sequence[float] | np.ndarray],
    short_side: int,
    threads: int = 1,
    skip_unneeded: bool = True,
) -> Frames:
    """Upright JPEGs with square pixels, at the times that `times_for` gives for the duration."""
    try:
        timeline = _scan(path)
        positions = timeline.showing_at(times_for(timeline.duration))
        wanted = set(positions)
        jpegs: dict[int, bytes] = {}
        if skip_unneeded and timeline.stamps_are_reliable:
            stretches = batched(sorted(wanted), max(_FEWEST_A_THREAD, -(-len(wanted) // threads)))
            decode = partial(_decode_needed, path, timeline, short_side)
            for part in map_ahead(decode, stretches, threads):
                jpegs |= part
        if len(jpegs) < len(wanted):  # such as after keyframes that are only recovery points
            jpegs = _decode_all(path, timeline, wanted, short_side)
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(error.strerror or str(error)) from error
    if len(jpegs) < len(wanted):
        raise Unreadable("some of its frames cannot be decoded")
    return Frames([jpegs[position] for position in positions], timeline.duration)


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    if path.stat().st_size == 0:
        raise Unreadable("the file is empty")
    with av.open(str(path.absolute()), options=options) as container:
        streams = [
            stream
            for stream in container.streams.video
            if not stream.disposition & Disposition.attached_pic
        ]
        if not streams or streams[0].codec_context is None:
            raise Unreadable("it has no video stream that can be decoded")
        stream = streams[0]
        decoder = stream.codec_context
        if decoder.width * decoder.height > MAX_PIXELS:
            raise Unreadable(f"{decoder.width}x{decoder.height} is over {MAX_PIXELS:,} pixels")
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        decoder.thread_count = 1  # callers decode many videos at once
        yield container, stream


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def _scan(path: Path) -> _Timeline:
    """Times come from the packets, because headers often misstate the duration and the rate."""
    with open_video(path) as (container, stream):
        tick = stream.time_base or Fraction(1, 1000)
        usual_length = round(1 / ((stream.guessed_rate or 25) * tick))
        family = container.format.name
        reliable = family.startswith(_STORES_PRESENTATION_TIMES)
        rows: list[tuple[int, int, bool, bool]] = []
        for packet in _packets(container, stream):
            if packet.is_corrupt:
                raise Unreadable("it is truncated or corrupt")
            stamp = packet.dts if family == "avi" or packet.pts is None else packet.pts
            reliable &= packet.pts is not None
            if stamp is None:
                stamp = rows[-1][0] + rows[-1][1] if rows else 0
            length = packet.duration or usual_length
            rows.append((stamp, length, packet.is_keyframe, packet.is_discard))
        if all(hidden for *_, hidden in rows):
            raise Unreadable("it has no frames")
        stamps, lengths, keyframe, hidden = np.array(rows, dtype=np.int64).T
        shown = np.flatnonzero(hidden == 0)
        shown = shown[np.argsort(stamps[shown], kind="stable")]
        seconds = stamps[shown] * float(tick)
        # The clock starts with the earliest stream, which may be the sound.
        seconds -= min(seconds[0], (container.start_time or 0) / av.time_base)
        duration = float(seconds[-1] + lengths[shown[-1]] * float(tick))
        _check_whole(path, stream, family)
    reliable &= len(np.unique(stamps)) == len(stamps)
    return _Timeline(stamps, keyframe == 1, shown, seconds, round(duration, 6), reliable)


def _check_whole(path: Path, stream: VideoStream, family: str) -> None:
    """Demuxers stop quietly at a cut, so compare the file with what its own header promises."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(size - 64, 0))
        if family == "gif" and b"\0;" not in file.read():
            raise Unreadable("it is truncated: its trailer is missing")
    promised = 0
    if family.startswith("mov") and len(stream.index_entries):
        last = stream.index_entries[len(stream.index_entries) - 1]
        promised = last.pos + last.size
    elif family == "avi" and head[4:8] != b"\xff" * 4:  # all ones: written to a pipe
        promised = int.from_bytes(head[4:8], "little")
    elif family.startswith("matroska") and (at := head.find(b"\x18\x53\x80\x67\x01")) >= 0:
        segment = head[at + 5 : at + 12]
        promised = 0 if segment == b"\xff" * 7 else int.from_bytes(segment, "big")
    if size < promised:
        raise Unreadable(f"it is truncated: {size:,} of {promised:,} bytes")


def _needed_packets(timeline: _Timeline, wanted_packets: np.ndarray) -> np.ndarray:
    """Mark each wanted packet, and those since the keyframe that it depends on."""
    keyframes = np.union1d([0], np.flatnonzero(timeline.keyframe))
    group = np.searchsorted(keyframes, wanted_packets, side="right") - 1
    # In an open group, a frame shown before its keyframe also refers to the group before.
    leading = timeline.stamps[wanted_packets] < timeline.stamps[keyframes[group]]
    needed = np.zeros(len(timeline.stamps), dtype=bool)
    firsts = keyframes[np.maximum(group - leading, 0)]
    for first, last in zip(firsts, wanted_packets, strict=True):
        needed[first : last + 1] = True
    return needed


def _decode_needed(
    path: Path, timeline: _Timeline, short_side: int, wanted: list[int]
) -> dict[int, bytes]:
    position_of = {int(timeline.stamps[timeline.shown[position]]): position for position in wanted}
    needed = _needed_packets(timeline, timeline.shown[wanted])
    ends_run = needed & ~np.append(needed[1:], False)
    jpegs: dict[int, bytes] = {}
    with open_video(path) as (container, stream):
        decoder, encode = stream.codec_context, _FrameEncoder(stream, short_side)
        # dav1d reads skip_frame once, as it opens, and would then drop wanted frames too.
        can_skip = decoder.name in ("h264", "hevc")
        for number, packet in enumerate(_packets(container, stream)):
            if not needed[number]:
                continue
            if can_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in position_of else "NONREF"
            frames = decoder.decode(packet)
            if ends_run[number]:
                frames += decoder.decode(None)
                decoder.flush_buffers()
            for frame in frames:
                if frame.pts in position_of and not frame.is_corrupt:
                    jpegs[position_of[frame.pts]] = encode(frame)
            if len(jpegs) == len(wanted):
                break
    return jpegs


def _decode_all(
    path: Path, timeline: _Timeline, wanted: set[int], short_side: int
) -> dict[int, bytes]:
    """Decode every frame. A time with no frame of its own keeps the one before, as on screen."""
    stamps, waiting = timeline.stamps[timeline.shown], sorted(wanted, reverse=True)
    jpegs: dict[int, bytes] = {}
    with open_video(path) as (container, stream):
        encode = _FrameEncoder(stream, short_side)
        on_screen, position = None, -1
        for count, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise Unreadable("it is corrupt")
            stamped = timeline.stamps_are_reliable and frame.pts is not None
            position = int(np.searchsorted(stamps, frame.pts or 0)) if stamped else count
            while waiting and waiting[-1] < position:
                jpegs[waiting.pop()] = encode(on_screen or frame)
            on_screen = frame
        if on_screen and position >= 0.9 * len(stamps) - 1:
            jpegs |= dict.fromkeys(waiting, encode(on_screen))
    return jpegs


class _FrameEncoder:
    """Turns one stream's decoded frames into small, upright JPEGs."""

    def __init__(self, stream: VideoStream, short_side: int) -> None:
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self.short_side = short_side
        # Each keeps its tables between frames.
        self.shrinker, self.converter = VideoReformatter(), VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> bytes:
        size = fit_short_side(frame.width * self.pixel_aspect, frame.height, self.short_side)
        small, options = frame, dict[str, Any](interpolation="BICUBIC", threads=1)
        if frame.format.name == "yuv420p":  # scaling the planes as they are takes a third as long
            small = self.shrinker.reformat(frame, *size, **options)
        plane = self.converter.reformat(small, *size, format="rgb24", **options).planes[0]
        image = Image.frombytes("RGB", size, bytes(plane), "raw", "RGB", plane.line_size, 1)
        return to_jpeg(image.rotate(frame.rotation, expand=True) if frame.rotation else image)
