"""The shards of ready features, of transcripts and of ready queries."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from crossreel.core import shards
from crossreel.core.data import streams
from crossreel.core.data.features import in_pieces
from crossreel.core.data.streams import Stream
from crossreel.core.formats.features.feature_files import FeatureFiles
from crossreel.core.formats.transcripts import Transcripts
from crossreel.core.media.images import Unreadable
from crossreel.core.media.video import clip_count
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import Sample, ShardSet
from crossreel.core.types import Arrays, Query

_VIDEOS_PER_SHARD, _QUERIES_PER_SHARD = 256, 4096
_FEW_ROWS, _FEW_SECONDS, _FEW_PERCENT = 4, 2.0, 3


@dataclass
class Video:
    """What is known of a video so far."""

    queries: list[Query] = field(default_factory=list)
    duration: float | None = None
    frames: int | None = None

    @property
    def last_end(self) -> float:
        return max((end for query in self.queries for _, end in query.windows), default=0.0)


def is_about(rows: int, wanted: float, fps: float | None) -> bool:
    """Extractors differ in how they round, and in what they do with a video's last clip."""
    return abs(rows - wanted) <= max(
        _FEW_ROWS, _FEW_SECONDS * (fps or 0), _FEW_PERCENT * wanted / 100
    )


@dataclass
class FeatureWriter:
    sources: Sequence[FeatureFiles]
    fps: float | None
    stretch: bool

    def __post_init__(self) -> None:
        self.names: list[str] = []
        for source in self.sources:  # a name is also a member's, in a tar
            name = re.sub(r"[^\w-]", "_", source.name, flags=re.ASCII)[:60]
            self.names.append(name + "_" * sum(n.rstrip("_") == name for n in self.names))
        self.widths: dict[str, int] = {}

    def streams(self) -> list[Stream]:
        return [Stream(name, "features", self.fps, self.widths[name]) for name in self.names]

    def write(
        self, out: Location, videos: Mapping[str, Video], skipped: dict[str, str]
    ) -> ShardSet:
        self._check_rates(videos)
        progress, paths = Progress("Reading features", len(videos)), []

        def samples(names: Sequence[str]) -> Iterator[Sample]:
            for name in names:
                progress.advance()
                try:
                    arrays = self._lined_up(name, videos[name])
                except Unreadable as error:
                    skipped[name] = str(error)
                    continue
                content = storage.digest(b"".join(rows.tobytes() for rows in arrays.values()))
                yield from in_pieces(name, arrays, duration=videos[name].duration, content=content)

        for number, names in enumerate(batched(videos, _VIDEOS_PER_SHARD)):
            paths.append(out / f"{number:06d}.tar")
            shards.write_shard(paths[-1], samples(names))
        return ShardSet(paths)

    def _check_rates(self, videos: Mapping[str, Video]) -> None:
        """On a sample, so that a wrong --fps is named at once, and from more than one video."""
        sample = list(videos)[:: -(-len(videos) // 200)]
        for source in self.sources:
            lengths = []
            for name in sample:
                with suppress(Unreadable):
                    lengths.append((len(source.video(source.find(name) or "")), videos[name]))
            if self.fps and not self.stretch:
                _check_rate(source, lengths, self.fps)

    def _lined_up(self, name: str, video: Video) -> Arrays:
        found = [source.video(source.find(name) or "") for source in self.sources]
        if video.frames is None and video.duration and self.fps:
            video.frames = clip_count(video.duration, self.fps)
        require(
            video.frames or not self.stretch or not video.last_end,
            f"{video.queries[0].place}: --stretch needs the video's duration. Add it.",
        )
        count = video.frames = video.frames or min(map(len, found))
        video.duration = video.duration or (count / self.fps if self.fps else 0.0)
        for source, stream, rows in zip(self.sources, self.names, found, strict=True):
            width = self.widths.setdefault(stream, rows.shape[1])
            require(
                rows.shape[1] == width,
                f"{source.path}: '{name}' is {rows.shape[1]} wide, and the videos before it "
                f"{width}. Give one extractor's features, with a row for each clip.",
            )
            if not self.stretch and not is_about(len(rows), count, self.fps):
                rate = f", which is {len(rows) / video.duration:.3g} a second" if self.fps else ""
                raise UserError(
                    f"{source.path}: '{name}' has {len(rows)} rows{rate}, where its duration or "
                    f"another stream gives {count}. Correct --fps or the duration, remove the "
                    "video's lines, or add --stretch if the rows do cover the whole video."
                )
        fit = streams.stretch if self.stretch else streams.line_up
        return {stream: fit(rows, count) for stream, rows in zip(self.names, found, strict=True)}


def _check_rate(source: FeatureFiles, lengths: Sequence[tuple[int, Video]], fps: float) -> None:
    if timed := [(rows, video.duration) for rows, video in lengths if video.duration]:
        rates = sorted(rows / seconds for rows, seconds in timed)
        excess = median(rows - seconds * fps for rows, seconds in timed)
        if abs(excess) <= 1.5 or (is_about(0, excess, fps) and 0.8 < median(rates) / fps < 1.25):
            return
        evidence = "the annotated durations"
        if rates[len(rates) * 9 // 10] > 1.15 * rates[len(rates) // 10]:
            raise UserError(
                f"{source.path} has from {rates[0]:.3g} to {rates[-1]:.3g} rows a second, by "
                f"{evidence}, and not {fps:g}. Add --stretch, which resamples them to --fps."
            )
        rate = median(rates)
    else:  # no moment ends after its video, and among many some end with it
        rates = sorted(rows / video.last_end for rows, video in lengths if video.last_end > 0)
        rate = rates[len(rates) // 10] if rates else fps
        if rate > 0.7 * fps and (len(rates) < 50 or rate < 1.7 * fps):
            return
        evidence = "where the annotated moments end"
    likely = min((round(rate), 1 / max(round(1 / rate), 1)), key=lambda own: abs(own - rate))
    likely = likely if abs(likely - rate) < 0.1 * rate else rate
    raise UserError(
        f"{source.path} has about {likely:.3g} rows a second, by {evidence}, and not {fps:g}. Give "
        f"--fps {likely:.3g}. If streams have different rates, add --stretch, with durations."
    )


def write_transcripts(
    out: Location, source: Transcripts, videos: Mapping[str, Video], fps: float
) -> ShardSet:
    """The cues themselves, so that any sentence encoder can read them later."""
    silent = []

    def samples() -> Iterator[Sample]:
        for name, video in videos.items():
            key = source.find(name)
            cues = source.cues(key) if key else []
            silent.extend([name] * (not cues))
            video.duration = video.duration or max(video.last_end, 1 / fps, *(c.end for c in cues))
            content = json.dumps([cue[:3] for cue in cues]).encode()
            facts = {
                "frames": video.frames or clip_count(video.duration, fps),
                "duration": video.duration,
                "content": storage.digest(content),
            }
            yield Sample(name, {"json": content}, facts)

    stored = shards.write_shards(out, samples(), _VIDEOS_PER_SHARD)
    require(
        len(silent) < len(videos),
        f"No file in {source.path} is named after one of the videos, such as {next(iter(videos))}. "
        "Check --transcripts.",
    )
    say_some("Videos with no transcript, taken as silent", silent)
    return stored


def write_queries(out: Location, source: FeatureFiles, queries: Sequence[Query]) -> ShardSet:
    by_qid: dict[str, Query] = {}
    for query in queries:
        other = by_qid.setdefault(str(query.qid), query)
        require(
            query.qid != "" and other.text == query.text,
            f"{query.place}: --query_features are found by qid, and this query has none that is "
            "its own over all the splits. Give each query its qid.",
        )

    def samples() -> Iterator[Sample]:
        first = None
        for qid, query in by_qid.items():
            arrays = source.query(qid, query.place)
            widths = [np.shape(array)[-1] for array in arrays.values()]
            first = first or widths
            require(
                widths == first,
                f"{source.path}: the features of qid {qid} are {widths} wide, and those before "
                f"them {first}. Give one encoder's features.",
            )
            yield shards.array_sample(qid, arrays)

    return shards.write_shards(out, samples(), _QUERIES_PER_SHARD)
