"""`crossreel prepare moments` and `crossreel prepare captions`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path

from crossreel.core.data import dataset, prepare_features, streams
from crossreel.core.data.frame_shards import (
    Decoder,
    check_skipped,
    content_of,
    decode_here,
    write_frame_shards,
)
from crossreel.core.data.prepare_features import FeatureWriter, Video
from crossreel.core.data.streams import Stream
from crossreel.core.formats.features.bigfile import is_bigfile
from crossreel.core.formats.features.feature_files import FeatureFiles
from crossreel.core.formats.transcripts import Transcripts
from crossreel.core.media.listing import MediaFolder
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import ShardSet
from crossreel.core.types import Query, window_fault

Splits = dict[str, list[Query]]
_DEFAULT_FPS = 0.5


@dataclass
class Sources:
    """Where the streams come from. See `crossreel.prepare_moments`."""

    videos: Path | None = None
    features: Sequence[Path] = ()
    transcripts: Path | None = None
    query_features: Path | None = None
    fps: float | None = None
    stretch: bool = False
    frame_size: int = 224
    max_skipped: float = 0.05


def prepare_videos(
    kind: str, splits: Splits, sources: Sources, out: Location, decoder: Decoder = decode_here
) -> None:
    queries = list(chain(*splits.values()))
    if kind == "moments":
        _require_labels(splits)
    is_bare = bool(sources.videos and is_bigfile(sources.videos))
    if sources.videos and is_bare:
        sources = replace(sources, videos=None, features=[sources.videos, *sources.features])
    fps = _rate(kind, sources, queries)
    media = MediaFolder(sources.videos) if sources.videos else None
    features = [FeatureFiles(path) for path in sources.features]
    transcripts = Transcripts(sources.transcripts) if sources.transcripts else None
    ready_queries = FeatureFiles(sources.query_features) if sources.query_features else None
    videos, skipped = _resolve(queries, media, features, transcripts)
    total = len(videos) + len(skipped)

    def drop_skipped() -> None:
        check_skipped(skipped, total, sources.max_skipped)
        for name in skipped:
            videos.pop(name, None)

    drop_skipped()
    parts: list[ShardSet] = []
    made: list[Stream] = []
    sampling = Sampling(fps, sources.frame_size)
    with dataset.preparing(out):
        if media:
            parts.append(
                write_frame_shards(
                    out / "frames",
                    media.folder,
                    videos,
                    sampling,
                    sources.max_skipped,
                    decoder,
                    skipped,
                )
            )
            skipped |= parts[0].skipped | _take_durations(videos, parts[0])
            made.append(Stream("frames", "frames", fps))
            drop_skipped()
        if features:
            writer = FeatureWriter(features, fps, sources.stretch)
            parts.append(writer.write(out / "features", videos, skipped))
            drop_skipped()
            # BigFile given as --videos trains with no text encoder.
            made += [replace(own, weight=0.0) if is_bare else own for own in writer.streams()]
        if transcripts and fps:
            parts.append(
                prepare_features.write_transcripts(out / "transcripts", transcripts, videos, fps)
            )
            made.append(Stream(transcripts.name, "transcript", fps))
        if ready_queries:
            parts.append(prepare_features.write_queries(out / "queries", ready_queries, queries))
        say_some("Videos skipped", [f"{name}: {reason}" for name, reason in skipped.items()])
        content = content_of(parts[0], videos)
        _carve(splits, content)
        dataset.finish(
            out,
            kind,
            parts,
            {split: map(Query.to_json, own) for split, own in splits.items()},
            streams=streams.describe(made),
            sampling=asdict(sampling) if media else None,
            skipped=skipped,
            faulty_windows=_report_faulty_windows(queries, videos),
            overlap=dataset.report_overlap(
                {s: _content(own, content) for s, own in splits.items()}
            ),
        )


def _require_labels(splits: Splits) -> None:
    for split in splits.keys() - {"test"}:
        for query in splits[split]:
            require(
                query.windows or query.absent,
                f"{query.place}: this {split} query has no start and end. Add them, or 'none' if "
                "the video does not hold the moment. Only test queries may be unlabelled.",
            )


def _rate(kind: str, sources: Sources, queries: Sequence[Query]) -> float | None:
    require(
        sources.videos or sources.features or sources.transcripts,
        "Give --videos, --features or --transcripts.",
    )
    if sources.fps is not None or sources.videos or not sources.features:
        return _DEFAULT_FPS if sources.fps is None else sources.fps
    if kind == "captions" and not sources.transcripts and not any(q.windows for q in queries):
        return None
    require(
        all(query.duration for query in queries),
        "Ready features have no times, and the annotations give no durations to check a rate by. "
        "Give --fps, their rows a second.",
    )
    return _DEFAULT_FPS


def _resolve(
    queries: Iterable[Query],
    media: MediaFolder | None,
    features: Sequence[FeatureFiles],
    transcripts: Transcripts | None,
) -> tuple[dict[str, Video], dict[str, str]]:
    """Give each query its video's name in the first source. Returns the videos that are there, and
    why each of the others is not."""
    needed: list[tuple[Path, Callable[[str], str | None]]] = [(f.path, f.find) for f in features]
    if transcripts and not media and not features:
        needed.append((transcripts.path, transcripts.find))
    videos: dict[str, Video] = defaultdict(Video)
    missing: dict[str, str] = {}
    for query in queries:
        name = media.lookup(query.video, query.place) if media else needed[0][1](query.video)
        if name:
            query.video, lacking = (
                name,
                next((path for path, find in needed if not find(name)), None),
            )
        else:
            lacking = media.folder if media else needed[0][0]
        if lacking:
            hint = media.hint(query.video) if media and not name else ""
            missing.setdefault(
                query.video, f"no file in {lacking} ({query.place}).{hint}".rstrip(".")
            )
        else:
            video = videos[query.video]
            video.queries.append(query)
            video.duration = video.duration or query.duration
    return dict(sorted(videos.items())), missing


def _take_durations(videos: Mapping[str, Video], frames: ShardSet) -> dict[str, str]:
    """The files' own. Annotations of another length are of another cut, and would mislead."""
    others = {}
    for name, entry in frames.entries.items():
        video, real = videos[name], entry.facts["duration"]
        for query in video.queries:
            if query.duration and abs(query.duration - real) > max(2.0, 0.05 * real):
                others[name] = (
                    f"it lasts {real:g} s, and {query.place} says {query.duration:g} s, so the "
                    "times are of another cut"
                )
        video.duration, video.frames = real, entry.facts["frames"]
    return others


def _content(queries: Iterable[Query], content: Mapping[str, str]) -> dict[str, str]:
    return {query.video: content[query.video] for query in queries if query.video in content}


def _carve(splits: Splits, content: Mapping[str, str]) -> None:
    if "val" not in splits and (held_out := dataset.carve(_content(splits["train"], content))):
        splits["val"] = [query for query in splits["train"] if query.video in held_out]
        splits["train"] = [query for query in splits["train"] if query.video not in held_out]


def _report_faulty_windows(
    queries: Iterable[Query], videos: Mapping[str, Video]
) -> dict[str, list[str]]:
    faults = defaultdict(list)
    for query in queries:
        if query.video in videos and (duration := videos[query.video].duration):
            for start, end in query.windows:
                if fault := window_fault((start, end), duration):
                    faults[fault].append(f"{query.place}: {start:g} to {end:g} of {duration:g} s")
    for fault, places in faults.items():
        effect = "clipped for" if fault == "overrunning" else "left out of"
        say_some(f"{fault.capitalize()} windows, {effect} training", places, shown=3)
    return faults
