"""A moment, or a whole video, as an MP4 that browsers play."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter
from PIL import ImageOps

from crossreel.core.media.display import Display
from crossreel.core.media.player import EPSILON, Packet, Player, Timed, open_video, play_from
from crossreel.core.media.tracks import SoundTrack

_TICK = Fraction(1, 90_000)
_SAMPLE_RATE = 48_000
_CLIP_SHORT_SIDE, _PLAYABLE_SHORT_SIDE = 2160, 720
_INTERLEAVING_SECONDS = 1.0
_BT709_MATRIX = 1
_BROWSER_SOUND = ("aac", "mp3", "opus", "vorbis", "flac")


class Playback(NamedTuple):
    media_type: str | None
    """None if a browser would not play both picture and sound of the file as it is."""
    offset: float
    """The time on the file's own clock at which ours starts."""


def playback(path: Path) -> Playback:
    with open_video(path) as player:
        codec = player.decoder.codec.canonical_name
        sound = [s.codec_context for s in player.container.streams.audio[:1]]
        sound += [player.audio.codec_context] if player.audio else []
        plays = _browsers_show(player, ("h264", "vp8", "vp9", "av1")) and all(
            decoder and decoder.codec.canonical_name in _BROWSER_SOUND for decoder in sound
        )
        matroska = "video/x-matroska" if codec == "h264" else "video/webm"
        media_type = {"mov": "video/mp4", "matroska": matroska}.get(player.family)
        return Playback(media_type if plays else None, player.offset)


def _browsers_show(player: Player, codecs: tuple[str, ...]) -> bool:
    decoder = player.decoder
    return decoder.codec.canonical_name in codecs and decoder.pix_fmt in ("yuv420p", "yuvj420p")


def write_clip(video: Path, start: float, end: float, out: IO[bytes]) -> None:
    """H.264 and AAC. It is encoded anew, since a copy could start only at a keyframe."""
    with (
        play_from(video, start, sound=True) as (player, frames),
        av.open(out, "w", format="mp4") as clip,
    ):
        pictures = _PictureEncoder(clip, player, start, end, _CLIP_SHORT_SIDE, "veryfast")
        sound = _SoundEncoder(clip, start, end) if player.audio else None
        _mux(clip, pictures, _encode(frames, pictures, sound, end + _INTERLEAVING_SECONDS))


def write_playable(video: Path, out: Path, may_copy: bool = True) -> None:
    """The whole video, on the player's clock. What browsers play already is copied."""
    options = {"movflags": "faststart"}
    with open_video(video) as player, av.open(str(out), "w", "mp4", options=options) as mp4:
        heard = [player.audio] if player.audio else []
        if may_copy and _can_copy(video):
            _copy(player, mp4)
            return
        if player.stores_display_times:
            player.decoder.thread_count, player.decoder.thread_type = 0, "AUTO"
        pictures = _PictureEncoder(mp4, player, 0, math.inf, _PLAYABLE_SHORT_SIDE, "ultrafast")
        sound = _SoundEncoder(mp4, 0, math.inf) if heard else None
        frames = player.decode(player.packets(player.video, *heard))
        _mux(mp4, pictures, _encode(frames, pictures, sound, math.inf))


def _can_copy(video: Path) -> bool:
    """Whether the picture is progressive H.264 in one piece, with a time for every frame."""
    with open_video(video) as player:
        return (
            _browsers_show(player, ("h264",))
            and player.stores_display_times
            and not player.may_code_fields
            and not player.joins()
            and all(packet.pts is not None for packet in player.packets(player.video))
        )


def _copy(player: Player, mp4: OutputContainer) -> None:
    heard = [player.audio] if player.audio else []
    copied = [player.video, *(s for s in heard if s.codec_context.name == "aac")]
    copies = {stream.index: mp4.add_stream_from_template(stream) for stream in copied}
    sound = _SoundEncoder(mp4, 0, math.inf) if len(copied) <= len(heard) else None
    last: dict[int, int] = {}
    for packet in player.packets(player.video, *heard):
        index = packet.stream_index
        if sound and index not in copies:
            mp4.mux([part for timed in player.decode_sound(packet) for part in sound.add(*timed)])
        elif packet.pts is not None and (index in last or packet.is_keyframe):
            shift = round(player.offset / packet.time_base)
            if packet.dts is None:  # Matroska's first pictures
                packet.dts = last.get(index, packet.pts - round(1 / packet.time_base))
            packet.dts = last[index] = max(packet.dts, last.get(index, packet.dts - 1) + 1)
            packet.pts, packet.dts = max(packet.pts, packet.dts) - shift, packet.dts - shift
            packet.stream = copies[index]
            mp4.mux(packet)
    mp4.mux(sound.finish() if sound else [])


class _PictureEncoder:
    def __init__(
        self, mp4: OutputContainer, player: Player, start: float, end: float, side: int, preset: str
    ) -> None:
        rate = Fraction(1 / player.frame_seconds).limit_denominator(1001)
        self.stream = mp4.add_stream("libx264", rate, {"preset": preset, "g": "60"})
        encoder = self.stream.codec_context
        encoder.time_base, encoder.max_b_frames = _TICK, 0
        encoder.colorspace, encoder.color_range = _BT709_MATRIX, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self.display, self.start, self.end = Display(player.video, side), start, end
        self.converter, self.frame_seconds = VideoReformatter(), player.frame_seconds
        self.size: tuple[int, int] | None = None
        self.last_stamp = -1
        self.on_screen: av.VideoFrame | None = None

    def add(self, time: float, frame: av.VideoFrame) -> Iterator[Packet]:
        if time > self.start + EPSILON and self.size is None:
            yield from self._show(self.on_screen or frame, 0)
        if time < self.end - EPSILON or self.size is None:
            self.on_screen = frame
            if self.size:
                yield from self._show(frame, time - self.start)
        elif self.on_screen:  # a picture that is held to the end must last as long in the clip
            last = self.end - self.start - self.frame_seconds
            if last > self.last_stamp * _TICK + self.frame_seconds:
                yield from self._show(self.on_screen, last)

    def finish(self) -> Iterator[Packet]:
        if self.size is None and self.on_screen:
            yield from self._show(self.on_screen, 0)
        yield from self.stream.encode()

    def _show(self, frame: av.VideoFrame, seconds: float) -> list[Packet]:
        image, encoder = self.display(frame), self.stream.codec_context
        even = max(2, image.width // 2 * 2), max(2, image.height // 2 * 2)  # as H.264 needs
        if self.size is None:
            encoder.width, encoder.height = self.size = even
        if even != self.size:
            image = ImageOps.pad(image, self.size)
        rgb = av.VideoFrame.from_numpy_buffer(np.asarray(image))
        shown = self.converter.reformat(
            rgb, *self.size, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        shown.pts = self.last_stamp = max(round(seconds / _TICK), self.last_stamp + 1)
        shown.time_base = _TICK
        return self.stream.encode(shown)


class _SoundEncoder:
    def __init__(self, mp4: OutputContainer, start: float, end: float) -> None:
        self.stream = mp4.add_stream("aac", _SAMPLE_RATE, {"aac_coder": "fast"}, layout="stereo")
        self.track = SoundTrack(_SAMPLE_RATE, "stereo", start)
        self.length = (end - start) * _SAMPLE_RATE

    def add(self, time: float, frame: av.AudioFrame) -> Iterator[Packet]:
        for samples in self.track.add(time, frame):
            first = self.track.written - samples.shape[1]
            if (count := int(min(samples.shape[1], self.length - first))) <= 0:
                return
            part = av.AudioFrame.from_ndarray(samples[:, :count].copy(), "fltp", "stereo")
            part.sample_rate, part.pts = _SAMPLE_RATE, first
            yield from self.stream.encode(part)

    def finish(self) -> list[Packet]:
        return self.stream.encode()


def _encode(
    frames: Iterable[Timed], pictures: _PictureEncoder, sound: _SoundEncoder | None, until: float
) -> Iterator[Packet]:
    for time, frame in frames:
        if isinstance(frame, av.VideoFrame):
            yield from pictures.add(time, frame)
            if time > until:
                break
        elif sound:
            yield from sound.add(time, frame)
    yield from pictures.finish()
    yield from sound.finish() if sound else ()


def _mux(mp4: OutputContainer, pictures: _PictureEncoder, packets: Iterable[Packet]) -> None:
    held = []
    for packet in packets:
        held.append(packet)
        if pictures.size:  # the header needs it
            mp4.mux(held)
            held.clear()
