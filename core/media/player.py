"""A video file on the player's clock, which starts at 0 and runs on across joins."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
from av.audio.stream import AudioStream
from av.stream import Discard, Disposition, Stream

from crossreel.core.media.images import MAX_PIXELS, Unreadable

# FFmpeg goes by content, not by name. Playlist formats would make it open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,gif,mpegts,mpeg,flv,asf,ogg,mxf,dv,rm,wtv"
# In an MPEG stream, a step in the stamps outside this range is a join, and takes no time.
_STEP_BACK, _STEP_ON = -0.5, 10.0
_QUICK_TO_SCAN_BYTES, _PROBE_SECONDS = 64 << 20, 5.0
EPSILON = 1e-6

Packet = av.Packet
Timed = tuple[float, Any]
"""Seconds on the player's clock, and a frame of picture or sound."""


class _Mark(NamedTuple):
    """A place to seek to in a joined stream."""

    seconds: float
    byte: int
    shift: float
    """Added to the file's own times there, it gives the player's."""


@contextmanager
def open_video(path: Path) -> Iterator["Player"]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        if path.stat().st_size == 0:
            raise Unreadable("the file is empty")
        container = av.open(str(path.absolute()), options=options)
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(error.strerror or str(error)) from error
    try:
        with container:
            yield Player(path, container)
    except av.FFmpegError as error:
        if isinstance(error, OSError) and error.filename != container.name:
            raise  # such as a full disk under the caller's output
        raise Unreadable(error.strerror or str(error)) from error


class Player:
    """One pass through a file. Frames, clips, sound and subtitles all take their times from it."""

    def __init__(self, path: Path, container: av.container.InputContainer) -> None:
        self.path, self.container = path, container
        self.family = container.format.name.partition(",")[0]
        moving = [
            s for s in container.streams.video if not s.disposition & Disposition.attached_pic
        ]
        if not moving or moving[0].codec_context is None:
            raise Unreadable("it has no video stream that can be decoded")
        self.video, self.decoder = moving[0], moving[0].codec_context
        width, height = self.decoder.width, self.decoder.height
        if width * height > MAX_PIXELS:
            raise Unreadable(f"{width}x{height} is over {MAX_PIXELS:,} pixels")
        self.decoder.thread_count = 1  # callers decode many videos at once
        heard = [s for s in container.streams.audio if s.codec_context is not None]
        self.audio: AudioStream | None = min(heard, key=not_default, default=None)
        self.can_be_joined = self.family in ("mpeg", "mpegts")
        self.stores_display_times = self.family not in ("avi", "asf")
        # dav1d reads skip_frame once, as it opens, and would then drop wanted frames too.
        self.can_skip = self.decoder.name in ("h264", "hevc")
        self.may_code_fields = self.decoder.name == "h264" and self.decoder.field_order > 1
        self.frame_seconds = float(1 / (self.video.guessed_rate or 25))
        # The clock starts with the earliest stream, which may be the sound.
        self.offset = 0.0 if self.family == "avi" else (container.start_time or 0) / av.time_base

    def joins(self) -> list[_Mark]:
        """Marks all through a stream whose stamps start again or leap; for any other, none."""
        if not self.can_be_joined:
            return []
        status = self.path.stat()
        return _find_joins(self.path, status.st_size, status.st_mtime_ns)

    def packets(self, *streams: Stream, near: float = 0.0) -> Iterator[Packet]:
        """Packets from about `near` seconds on. Less `offset`, their stamps are the player's."""
        finds_own_joins = near <= 0 and streams == (self.video,)
        marks = [] if finds_own_joins else self.joins()
        for stream in self.container.streams:
            stream.discard = Discard.default if stream in streams else Discard.all
        byte = 0
        if near > 0 and marks:
            byte = marks[max(bisect_right(marks, near, key=lambda m: m.seconds) - 1, 0)].byte
            self.container.seek(byte, unsupported_byte_offset=True)
        elif near > 0:
            with suppress(av.FFmpegError):  # a file with no index is read from its start
                stamp = int((near + self.offset) / self.video.time_base)
                self.container.seek(stamp, stream=self.video)
        packets = (packet for packet in self.container.demux(*streams) if packet.size)
        if marks or (self.can_be_joined and finds_own_joins):
            return self._across_joins(packets, marks, byte)
        return packets

    def _across_joins(
        self, packets: Iterator[Packet], marks: list[_Mark], byte: int
    ) -> Iterator[Packet]:
        """Restamps each part to follow the last. The picture alone decides the shifts, and other
        streams take theirs from its marks, so that sound stays in step."""
        end = 0.0
        latest: dict[int, tuple[float, float]] = {}
        for packet in packets:
            byte = packet.pos or byte
            if (stamp := _decoding_stamp(packet)) is None:
                yield packet
                continue
            stream, tick = packet.stream, float(packet.time_base)
            own = self.seconds(stamp, stream)
            shown = own if packet.pts is None else self.seconds(packet.pts, stream)
            previous, shift = latest.get(stream.index, (math.inf if marks else own, 0.0))
            if not _STEP_BACK <= own - previous <= _STEP_ON:
                shift = _shift_near(marks, byte, own) if marks else end - shown
            latest[stream.index] = own, shift
            end = max(end, shown + shift + ((packet.duration or 0) * tick or self.frame_seconds))
            if shift:
                packet.opaque = shift
                packet.dts = stamp + round(shift / tick)
                packet.pts = None if packet.pts is None else packet.pts + round(shift / tick)
            yield packet

    def seconds(self, stamp: int, stream: Stream) -> float:
        return stamp * float(stream.time_base or 0.001) - self.offset

    def decode(self, packets: Iterable[Packet], start: float = 0.0) -> Iterator[Timed]:
        """The packets' frames. Some pictures that leave the screen before `start` are skipped."""
        pictures = _PictureDecoder(self, start)
        for packet in packets:
            if packet.stream is self.video:
                yield from pictures.decode(packet)
            else:
                yield from self.decode_sound(packet)
        yield from pictures.decode(None)

    def decode_sound(self, packet: Packet) -> list[Timed]:
        """A frame with no stamp has the time NaN. A damaged packet is a moment's silence."""
        try:
            frames = packet.decode()
        except av.FFmpegError:
            return []
        return [(math.nan if f.pts is None else f.time - self.offset, f) for f in frames]


class _PictureDecoder:
    """Gives each decoded picture its time."""

    def __init__(self, player: Player, start: float) -> None:
        self.player, self.start = player, start
        self.waiting: deque[int] = deque()
        self.next_time: float | None = None
        self.latest = -math.inf

    def decode(self, packet: Packet | None) -> Iterator[Timed]:
        player, decoder = self.player, self.player.decoder
        if packet is not None and (stamp := _decoding_stamp(packet)) is not None:
            if not player.stores_display_times:
                self.waiting.append(stamp)
            elif player.can_skip and player.family != "mpeg" and packet.pts is not None:
                time = player.seconds(packet.pts, player.video)
                decoder.skip_frame = "NONREF" if time < self.latest else "DEFAULT"
                self.latest = max(self.latest, time) if time <= self.start else self.latest
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if self.next_time is not None and not player.can_be_joined:
                raise
            return  # a broadcast is cut anywhere, and its first pictures lack their references
        # Pictures come out a fixed number of packets late. Older stamps are of dropped ones.
        while packet is not None and len(self.waiting) > decoder.reorder_depth + len(frames):
            self.waiting.popleft()
        for frame in frames:
            own = frame.pts if player.stores_display_times else None
            stamp = self.waiting.popleft() if self.waiting else own
            if stamp is None and self.next_time is None:
                stamp = frame.dts
            time = self.next_time or 0.0 if stamp is None else player.seconds(stamp, player.video)
            self.next_time = time + player.frame_seconds
            yield time, frame


def _shift_near(marks: list[_Mark], byte: int, own_seconds: float) -> float:
    """A part's sound may come before its first picture, so the next mark is a candidate too."""
    after = bisect_right(marks, byte, key=lambda mark: mark.byte)
    around = marks[max(after - 1, 0) : after + 1]
    return min(around, key=lambda mark: abs(own_seconds + mark.shift - mark.seconds)).shift


def not_default(stream: Stream) -> bool:
    return not stream.disposition & Disposition.default


def _decoding_stamp(packet: Packet) -> int | None:
    return packet.pts if packet.dts is None else packet.dts


@contextmanager
def play_from(path: Path, start: float, sound: bool) -> Iterator[tuple[Player, Iterator[Timed]]]:
    """Frames from no later than the picture that is on screen at `start`. Seeks can land late,
    or on a keyframe that is only a recovery point, so each failure goes further back."""
    margin = 0.0
    while True:
        with open_video(path) as player:
            margin = max(margin, 1.0 if player.can_be_joined else 0.0)
            near = start - margin
            streams = [player.video, *([player.audio] if sound and player.audio else [])]
            packets = player.packets(*streams, near=near)
            frames = player.decode(_from_keyframe(player, packets, start, near <= 0), start)
            head = []
            for time, frame in frames:
                head.append((time, frame))
                if isinstance(frame, av.VideoFrame):
                    if near <= 0 or (time <= start + EPSILON and not frame.is_corrupt):
                        yield player, chain(head, frames)
                        return
                    break
            if near <= 0:
                raise Unreadable("it has no frames")
        margin = max(1.0, 3 * margin)


def _from_keyframe(
    player: Player, packets: Iterator[Packet], start: float, at_beginning: bool
) -> Iterator[Packet]:
    """Drops the pictures before the first keyframe, and gives up if that comes after `start`."""
    for packet in () if at_beginning else packets:
        if packet.stream is player.video:
            if (stamp := _decoding_stamp(packet)) is None and player.can_be_joined:
                continue
            if player.seconds(stamp or 0, player.video) > start + EPSILON:
                return
            if packet.is_keyframe:
                yield packet
                break
        else:
            yield packet
    yield from packets


@lru_cache(maxsize=64)
def _find_joins(path: Path, size: int, modified: int) -> list[_Mark]:
    if size > _QUICK_TO_SCAN_BYTES and _looks_continuous(path, size):
        return []
    marks: list[_Mark] = []
    with open_video(path) as player:
        for packet in player.packets(player.video):
            if packet.pos is not None and (stamp := _decoding_stamp(packet)) is not None:
                time, shift = player.seconds(stamp, player.video), cast(float, packet.opaque or 0)
                if not marks or shift != marks[-1].shift or time >= marks[-1].seconds + 1:
                    marks.append(_Mark(time, packet.pos, shift))
    return marks if any(mark.shift for mark in marks) else []


def _looks_continuous(path: Path, size: int) -> bool:
    """Whether stamps rise by small steps all through a file, reading a packet every few seconds."""
    with open_video(path) as player:

        def probe(byte: int) -> tuple[int, float]:
            player.container.seek(byte, unsupported_byte_offset=True)
            stamps = map(_decoding_stamp, player.container.demux(player.video))
            stamp = next((stamp for stamp in stamps if stamp is not None), None)
            return byte, math.nan if stamp is None else player.seconds(stamp, player.video)

        # Probes close in on both ends, where a short part may lie.
        edges = [size >> n for n in range(6, 16)]
        places = sorted([*range(0, size, size // 32), *edges, *(size - edge for edge in edges)])
        spans = list(pairwise(p for p in map(probe, places) if not math.isnan(p[1])))
        while spans:
            left, right = spans.pop()
            step = right[1] - left[1]
            if not step >= _STEP_BACK or (step > _PROBE_SECONDS and right[0] - left[0] < 4096):
                return False
            if step > _PROBE_SECONDS:
                middle = probe((left[0] + right[0]) // 2)
                spans += [(left, middle), (middle, right)]
    return True
