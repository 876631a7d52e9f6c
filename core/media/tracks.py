"""What a video holds beside its pictures: sound and subtitles, on the player's clock."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from crossreel.core.media.player import not_default, open_video

SPEECH_RATE = 16_000
_SLIP_SECONDS = 0.05
_TEXT_CODECS = ("subrip", "srt", "ass", "ssa", "mov_text", "webvtt", "text")
_UNTIMED_CUE_SECONDS = 5.0
# ASS, into which FFmpeg decodes all text: drawings, styles, and line breaks and hard spaces.
_MARKUP = re.compile(r"\{[^{}]*\\p[1-9][^{}]*\}[^{]*|(?<!\\)\{[^{}]*\}")
_SPACES = re.compile(r"\\[Nnh]")


class SoundTrack:
    """Resamples frames to an unbroken run of samples from `start`: gaps become silence, and
    overlaps are dropped."""

    def __init__(self, rate: int, layout: str, start: float = 0.0) -> None:
        self.rate, self.layout, self.start = rate, av.AudioLayout(layout), start
        self.written = 0
        self._source: tuple[str, str, int] | None = None
        self._resampler = av.AudioResampler()

    def add(self, time: float, frame: av.AudioFrame) -> Iterator[np.ndarray]:
        """Arrays of (channels, samples)."""
        source = frame.format.name, frame.layout.name, frame.sample_rate
        if source != self._source:  # broadcasts switch between stereo and surround
            # Without the limit, a mix of channels in floats can exceed full scale.
            limit = {"rematrix_maxval": "1"}
            self._resampler = av.AudioResampler("fltp", self.layout, self.rate, options=limit)
            self._source = source
        late = (time - self.start) * self.rate - self.written
        slip = round(late) if abs(late) > (_SLIP_SECONDS * self.rate if self.written else 0) else 0
        for done in range(0, slip, self.rate):
            silence = np.zeros((self.layout.nb_channels, min(self.rate, slip - done)), np.float32)
            self.written += silence.shape[1]
            yield silence
        frame.pts = None
        for resampled in self._resampler.resample(frame):
            if (samples := resampled.to_ndarray()[:, max(-slip, 0) :]).size:
                self.written += samples.shape[1]
                yield samples


def read_sound(path: Path, block_seconds: float = 30.0) -> Iterator[np.ndarray]:
    """Mono float32 at SPEECH_RATE. Block n starts at n * `block_seconds`; the last is shorter."""
    track, block = SoundTrack(SPEECH_RATE, "mono"), round(block_seconds * SPEECH_RATE)
    held: list[np.ndarray] = []
    given = 0
    with open_video(path) as player:
        for packet in player.packets(player.audio) if player.audio else ():
            for time, frame in player.decode_sound(packet):
                for samples in track.add(time, frame):
                    held.append(samples[0])
                    while track.written - given >= block:
                        joined = np.concatenate(held)
                        held, given = [joined[block:]], given + block
                        yield joined[:block]
    if track.written > given:
        yield np.concatenate(held)


def read_subtitles(path: Path) -> list[list[tuple[float, float, str]]]:
    """(start, end, text) for each track that holds text, the default track first."""
    with open_video(path) as player:
        streams = [
            stream
            for stream in sorted(player.container.streams.subtitles, key=not_default)
            if stream.codec_context is not None and stream.codec_context.name in _TEXT_CODECS
        ]
        tracks: dict[int, list[tuple[float, float, str]]] = {s.index: [] for s in streams}
        for packet in player.packets(*streams) if streams else ():
            with suppress(av.InvalidDataError):  # players leave out a cue that is not UTF-8
                lines = [rect.ass.decode(errors="replace") for rect in packet.decode()]
                marked_up = " ".join(line.split(",", 8)[-1] for line in lines)
                text = " ".join(_SPACES.sub(" ", _MARKUP.sub("", marked_up)).split())
                if text and packet.pts is not None:
                    start = player.seconds(packet.pts, packet)
                    length = float((packet.duration or 0) * packet.time_base)
                    end = start + (length or _UNTIMED_CUE_SECONDS)
                    if end > 0:
                        tracks[packet.stream_index].append((max(start, 0.0), end, text))
    return [sorted(cues) for cues in tracks.values() if cues]
