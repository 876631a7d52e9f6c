"""A video file on the player's clock, which starts at 0 and runs on across joins."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from heapq import heappop, heappush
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
    options["merge_pmt_versions"] = "1"  # a stream goes on when a join renumbers it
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
        self.offset = (container.start_time or 0) / av.time_base
        self._stated_end = (container.duration or math.inf) / av.time_base
        if not self.stores_display_times:  # FFmpeg's start includes the decoder's delay
            first = float((self.video.start_time or 0) * self.video.time_base)
            delay = self.decoder.reorder_depth * self.frame_seconds
            self.offset = min(self.offset, max(first - delay, 0.0))

    def joins(self) -> list[_Mark]:
        """Marks all through a stream whose stamps start again or leap; for any other, none."""
        if not self.can_be_joined:
            return []
        status = self.path.stat()
        return _find_joins(self.path, status.st_size, status.st_mtime_ns)

    def packets(self, *streams: Stream, near: float = 0.0) -> Iterator[Packet]:
        """Packets from about `near` seconds on. Less `offset`, their stamps are the player's."""
        if self.can_be_joined and near <= 0 and streams == (self.video,):
            return self._closing_joins()
        marks, byte = self.joins(), 0
        self._stated_end = marks[-1].seconds if marks else self._stated_end
        if near > 0 and marks:
            byte = marks[max(bisect_right(marks, near, key=lambda m: m.seconds) - 1, 0)].byte
            self.container.seek(byte, unsupported_byte_offset=True)
        elif near > 0:
            with suppress(av.FFmpegError):  # a file with no index is read from its start
                stamp = int((near + self.offset) / self.video.time_base)
                self.container.seek(stamp, stream=self.video)
        packets = self._demux(*streams)
        return self._following_marks(packets, marks, byte) if marks else packets

    def _demux(self, *streams: Stream) -> Iterator[Packet]:
        for stream in self.container.streams:
            stream.discard = Discard.default if stream in streams else Discard.all
        return (packet for packet in self.container.demux(*streams) if packet.size)

    def _closing_joins(self) -> Iterator[Packet]:
        """The picture's packets, each part restamped to follow the last. A gap that the sound
        plays through is a still picture, not a join."""
        longest_step = _STEP_ON + self.frame_seconds
        previous: float | None = None
        shift = reached = shown = end = 0.0  # but for the shift, on the current part's own clock
        for packet in self._demux(self.video, *filter(None, [self.audio])):
            stamp = _decoding_stamp(packet)
            own = None if stamp is None else self.seconds(stamp, packet)
            if packet.stream is not self.video:
                reached = own if own and 0 < own - reached <= _STEP_ON else reached
                continue
            if own is not None:
                shown = own if packet.pts is None else self.seconds(packet.pts, self.video)
                if previous is not None and (
                    own - previous < _STEP_BACK or own - reached > longest_step
                ):
                    shift, reached, end = shift + end - shown, own, shown
                previous, reached = own, max(reached, own)
            shown += float((packet.duration or 0) * packet.time_base) or self.frame_seconds
            end = max(end, shown)
            yield _shifted(packet, shift)

    def _following_marks(
        self, packets: Iterator[Packet], marks: list[_Mark], byte: int
    ) -> Iterator[Packet]:
        """Every stream takes its shifts from the picture's marks, so that sound stays in step."""
        previous: dict[int, float] = {}
        shifts: dict[int, float] = {}
        for packet in packets:
            byte, index = packet.pos or byte, packet.stream_index
            if (stamp := _decoding_stamp(packet)) is not None:
                own = self.seconds(stamp, packet)
                if not _STEP_BACK <= own - previous.get(index, math.inf) <= _STEP_ON:
                    shifts[index] = _shift_near(marks, byte, own)
                previous[index] = own
            yield _shifted(packet, shifts.get(index, 0.0))

    def seconds(self, stamp: int, of: Stream | Packet) -> float:
        return stamp * float(of.time_base or 0.001) - self.offset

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
        """A damaged packet is a moment's silence. A frame whose stamp is missing, or lies past
        the file's end, has the time NaN: it follows the one before."""
        try:
            frames = packet.decode()
        except av.FFmpegError:
            return []
        timed = [(math.nan if f.pts is None else f.time - self.offset, f) for f in frames]
        return [(time if time <= self._stated_end else math.nan, frame) for time, frame in timed]


class _PictureDecoder:
    """Gives each decoded picture its time."""

    def __init__(self, player: Player, start: float) -> None:
        self.player, self.start = player, start
        self.waiting: list[int] = []
        self.next_time: float | None = None
        self.skips = player.can_skip and player.family != "mpeg"  # there, few pictures have stamps
        self.latest = -math.inf
        """The latest time so far, up to `start`. Earlier pictures serve only as references."""

    def decode(self, packet: Packet | None) -> Iterator[Timed]:
        player, decoder = self.player, self.player.decoder
        if packet is not None and not player.stores_display_times:
            step = round(player.frame_seconds / player.video.time_base)
            guess = max(self.waiting, default=-step) + step
            heappush(self.waiting, guess if (known := _decoding_stamp(packet)) is None else known)
        elif packet is not None and packet.pts is not None and self.skips:
            time = player.seconds(packet.pts, player.video)
            decoder.skip_frame = "NONREF" if time < self.latest else "DEFAULT"
            self.latest = max(self.latest, time) if time <= self.start else self.latest
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if player.can_be_joined or (self.start > 0 and self.next_time is None):
                return  # pictures lack their references after a seek, or where a broadcast is cut
            raise
        # Pictures come out a fixed number of packets late. Older stamps are of dropped ones.
        while packet is not None and len(self.waiting) > decoder.reorder_depth + len(frames):
            heappop(self.waiting)
        for frame in frames:
            own = frame.pts if player.stores_display_times else None
            stamp = heappop(self.waiting) if self.waiting else own
            if stamp is None and self.next_time is None:
                stamp = frame.dts
            time = self.next_time or 0.0 if stamp is None else player.seconds(stamp, player.video)
            self.next_time = time + player.frame_seconds
            yield time, frame


def _shifted(packet: Packet, seconds: float) -> Packet:
    if seconds:
        ticks, packet.opaque = round(seconds / packet.time_base), seconds
        packet.dts = None if packet.dts is None else packet.dts + ticks
        packet.pts = None if packet.pts is None else packet.pts + ticks
    return packet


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
