"""The frames that a player shows at regular times, decoding as little else as it can."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream

from crossreel.core.media.display import Display
from crossreel.core.media.images import Frames, Unreadable, to_jpeg
from crossreel.core.media.player import EPSILON, open_video, play_from
from crossreel.core.runtime.compute.parallel import batched, map_ahead

MAX_SAMPLED_FRAMES = 500_000
_FEWEST_A_THREAD = 8
_STAMPS_EVERY_PICTURE = ("mov", "matroska", "mpegts", "flv")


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
        return (np.searchsorted(self.seconds, np.add(times, EPSILON), "right") - 1).clip(0).tolist()


def read_frames(
    path: Path, fps: float, short_side: int, threads: int = 1, skip_unneeded: bool = True
) -> Frames:
    """A frame for the middle of each clip of 1/fps seconds."""
    timeline = _scan(path)
    count = clip_count(timeline.duration, fps)
    if count > MAX_SAMPLED_FRAMES:
        raise Unreadable(f"it would give {count:,} frames; the limit is {MAX_SAMPLED_FRAMES:,}")
    times = (np.arange(count) + 0.5) / fps
    if skip_unneeded and timeline.stamps_are_reliable:
        positions = timeline.showing_at(times)
        wanted = sorted(set(positions))
        stretches = batched(wanted, max(_FEWEST_A_THREAD, -(-len(wanted) // threads)))
        decode = partial(_decode_needed, path, timeline, short_side)
        jpegs: dict[int, bytes] = {}
        for part in map_ahead(decode, stretches, threads):
            jpegs |= part
        if len(jpegs) == len(wanted):  # not so after keyframes that are only recovery points
            return Frames([jpegs[position] for position in positions], timeline.duration)
    return Frames(_decode_all(path, timeline, times, short_side), timeline.duration)


def read_frame(path: Path, seconds: float, short_side: int) -> bytes:
    """The JPEG of the frame on screen at one time. It seeks, so the file's length costs nothing."""
    with play_from(path, seconds, sound=False) as (player, frames):
        _, on_screen = next(frames)
        for time, frame in frames:
            if time > seconds + EPSILON:
                break
            on_screen = frame
        return to_jpeg(Display(player.video, short_side)(on_screen))


def _scan(path: Path) -> _Timeline:
    """Times come from the packets, because headers often misstate the duration and the rate."""
    with open_video(path) as player:
        tick = float(player.video.time_base or 0.001)
        usual_length = round(player.frame_seconds / tick)
        reliable = player.family in _STAMPS_EVERY_PICTURE
        by_display = player.stores_display_times
        rows: list[tuple[int, int, bool, bool]] = []
        for packet in player.packets(player.video):
            if packet.is_corrupt and not player.can_be_joined:  # a join breaks the packet count
                raise Unreadable("it is truncated or corrupt")
            stamp = packet.pts if by_display and packet.pts is not None else packet.dts
            reliable &= packet.pts is not None
            if stamp is None:
                stamp = rows[-1][0] + rows[-1][1] if rows else round(player.offset / tick)
            length = packet.duration or usual_length
            rows.append((stamp, length, packet.is_keyframe, packet.is_discard))
        if all(hidden for *_, hidden in rows):
            raise Unreadable("it has no frames")
        stamps, lengths, keyframe, hidden = np.array(rows, dtype=np.int64).T
        shown = np.flatnonzero(hidden == 0)
        shown = shown[np.argsort(stamps[shown], kind="stable")]
        seconds = stamps[shown] * tick - player.offset
        duration = float(seconds[-1] + lengths[shown[-1]] * tick)
        _check_whole(path, player.video, player.family)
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
    if family == "mov" and len(stream.index_entries):
        last = stream.index_entries[len(stream.index_entries) - 1]
        promised = last.pos + last.size
    elif family == "avi" and head[4:8] != b"\xff" * 4:  # all ones: written to a pipe
        promised = int.from_bytes(head[4:8], "little")
    elif family == "matroska" and (at := head.find(b"\x18\x53\x80\x67\x01")) >= 0:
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
    def by_stamp(step: int) -> dict[int | None, int]:
        return {int(timeline.stamps[timeline.shown[max(p + step, 0)]]): p for p in wanted}

    position_of, packets = by_stamp(0), timeline.shown[wanted]
    jpegs: dict[int, bytes] = {}
    with open_video(path) as player:
        decoder, display = player.decoder, Display(player.video, short_side)
        needed, first_field_of = _needed_packets(timeline, packets), {}
        if player.may_code_fields:
            # A packet may be either half of a frame, which then has the first half's stamp.
            first_field_of = by_stamp(-1)
            needed |= _needed_packets(timeline, (packets - 1).clip(0))
            needed[np.minimum(packets + 1, len(needed) - 1)] = True
        ends_run = needed & ~np.append(needed[1:], False)
        last = np.flatnonzero(needed)[-1]
        for number, packet in zip(range(last + 1), player.packets(player.video), strict=False):
            if not needed[number]:
                continue
            if player.can_skip and not player.may_code_fields:
                decoder.skip_frame = "DEFAULT" if packet.pts in position_of else "NONREF"
            try:
                frames = decoder.decode(packet)
                if ends_run[number]:
                    frames += decoder.decode(None)
                    decoder.flush_buffers()
            except av.InvalidDataError:
                break  # the full decode tells damage from a broadcast's ragged start
            for frame in frames:
                for table in (position_of, first_field_of):
                    if frame.pts in table and not frame.is_corrupt:
                        jpegs[table[frame.pts]] = to_jpeg(display(frame))
    return jpegs


def _decode_all(
    path: Path, timeline: _Timeline, times: Sequence[float] | np.ndarray, short_side: int
) -> list[bytes]:
    """Decode every frame. A time with no frame of its own keeps the one before, as on screen."""
    jpegs: list[bytes] = []
    with open_video(path) as player:
        display, on_screen, time = Display(player.video, short_side), None, -math.inf
        rising = np.add(times, EPSILON)
        for time, frame in player.decode(player.packets(player.video)):
            if frame.is_corrupt and not player.can_be_joined:
                raise Unreadable("it is corrupt")
            if (passed := int(np.searchsorted(rising, time)) - len(jpegs)) > 0:
                jpegs += [to_jpeg(display(on_screen or frame))] * passed
            on_screen = frame
        if len(jpegs) < len(times):
            if not on_screen or timeline.showing_at([time])[0] < 0.9 * len(timeline.shown) - 2:
                raise Unreadable("some of its frames cannot be decoded")
            jpegs += [to_jpeg(display(on_screen))] * (len(times) - len(jpegs))
    return jpegs
