"""A model's streams, for a user's own files.

The file that is named gives the first stream. Each other stream is a file of the same name beside
it, or in a folder named after the stream, beside the file's own: `clip/a.npz`, `slowfast/a.npz`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path

from crossreel.core.data import streams
from crossreel.core.data.feature_cache import encode_transcripts
from crossreel.core.data.prepare_features import is_about
from crossreel.core.data.stream_features import Encoders
from crossreel.core.data.streams import Stream
from crossreel.core.formats.features import feature_files
from crossreel.core.formats.features.array_files import ARRAY_SUFFIXES
from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES, read_cues, video_of
from crossreel.core.inference.file_features import FileEncoder, FileFeatures
from crossreel.core.media.images import Unreadable
from crossreel.core.media.listing import VIDEO_SUFFIXES
from crossreel.core.media.sampling import Sampling
from crossreel.core.media.video import clip_count
from crossreel.core.runtime.errors import UserError
from crossreel.core.types import Arrays

SUFFIXES = {"frames": VIDEO_SUFFIXES, "features": ARRAY_SUFFIXES, "transcript": SUBTITLE_SUFFIXES}


@dataclass
class StreamFiles:
    encoders: Encoders
    sampling: Sampling
    _listings: dict[Path, list[str]] = field(default_factory=dict)

    @property
    def suffixes(self) -> frozenset[str]:
        """Of the files that stand for videos."""
        return SUFFIXES[self.encoders.streams[0].source]

    def encode(self, paths: Sequence[Path], keep: bool = True) -> Iterator[FileFeatures | str]:
        """For each path in order, its joined streams or the reason that it cannot be read."""
        first, backbone = self.encoders.streams[0], self.encoders.backbone
        frames: Iterator[FileFeatures | str | None] = repeat(None)
        if first.source == "frames" and backbone:
            frames = FileEncoder(backbone, self.sampling, keep).encode(paths)
        self._listings.clear()
        for path, decoded in zip(paths, frames, strict=False):
            try:
                yield decoded if isinstance(decoded, str) else self._join(path, decoded)
            except (Unreadable, UserError) as error:
                yield str(error).rstrip(".")

    def _join(self, path: Path, frames: FileFeatures | None) -> FileFeatures:
        fps = self.sampling.fps or 1
        parts = [frames.arrays] if frames else []
        duration = frames.duration if frames else 0.0
        for stream in self.encoders.streams[len(parts) :]:
            files = self.files_of(path, stream)
            if stream.source == "features":
                parts.append(self._features(files, stream, parts))
                duration = duration or len(parts[0]["embedding"]) / fps
            elif self.encoders.sentences:
                cues = [cue for file in files for cue in read_cues(file)]
                if not parts and not cues:
                    raise Unreadable("this model reads a transcript, and it has none")
                duration = duration or max(1 / fps, *(cue.end for cue in cues))
                rows = len(parts[0]["embedding"]) if parts else clip_count(duration, fps)
                parts += encode_transcripts(self.encoders.sentences, [(cues, rows)], fps)
        return FileFeatures(streams.join_video(parts), duration)

    def _features(self, files: Sequence[Path], stream: Stream, before: Sequence[Arrays]) -> Arrays:
        if not files:
            raise Unreadable(
                f"the model reads the stream {stream}, and there is no file for it beside this "
                f"one or in ../{stream.name}"
            )
        rows = feature_files.read_video(files[0])
        count = len(before[0]["embedding"]) if before else len(rows)
        if rows.shape[1] != stream.width or not is_about(len(rows), count, stream.fps):
            raise Unreadable(
                f"{files[0]} has {len(rows)} rows, {rows.shape[1]} wide, where the model needs "
                f"{count} of the stream {stream}"
            )
        return {"embedding": streams.line_up(rows, count)}

    def files_of(self, path: Path, stream: Stream) -> list[Path]:
        suffixes = SUFFIXES[stream.source]
        if stream is self.encoders.streams[0] and path.suffix.lower() in suffixes:
            return [path]
        stem_of = video_of if stream.source == "transcript" else lambda name: Path(name).stem
        for folder in (path.absolute().parent.parent / stream.name, path.parent):
            if folder not in self._listings:
                self._listings[folder] = sorted(file.name for file in folder.glob("*"))
            names = (name for name in self._listings[folder] if name.startswith(path.stem))
            found = [
                folder / name
                for name in names
                if Path(name).suffix.lower() in suffixes and stem_of(name) == path.stem
            ]
            if found := [file for file in found if not file.samefile(path)]:
                return found
        return []
