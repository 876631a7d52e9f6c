"""`crossreel prepare moments` and `crossreel prepare captions`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from crossreel.core import shards
from crossreel.core.data import dataset
from crossreel.core.data.frame_shards import Decoder, write_frame_shards
from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.bigfile import BigFile, is_bigfile
from crossreel.core.formats.captions import read_captions
from crossreel.core.media.listing import MediaFolder
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import ShardSet
from crossreel.core.types import Query, window_fault

Splits = dict[str, list[Query]]


def prepare_moments(
    videos: Path,
    annotations: dict[str, Path],
    out: Location,
    sampling: Sampling,
    max_skipped: float,
    decoder: Decoder,
) -> None:
    splits = {split: read_queries(path) for split, path in annotations.items()}
    for split in splits.keys() - {"test"}:
        for query in splits[split]:
            require(
                query.windows,
                f"{query.place}: this {split} query has no start and end. Add them; only test "
                "queries may be unlabelled.",
            )
    _finish(
        out,
        "moments",
        splits,
        _decode(videos, splits, out, sampling, max_skipped, decoder),
        sampling,
    )


def prepare_captions(
    videos: Path,
    annotations: dict[str, Path],
    all_captions: Path | None,
    out: Location,
    sampling: Sampling,
    max_skipped: float,
    decoder: Decoder,
) -> None:
    splits = read_captions(annotations, all_captions)
    if not is_bigfile(videos):
        frames = _decode(videos, splits, out, sampling, max_skipped, decoder)
        return _finish(out, "captions", splits, frames, sampling)
    for query in chain(*splits.values()):
        require(
            not query.windows, f"{query.place}: BigFile features have no times. Give the videos."
        )
    features, skipped = BigFile(videos), dict[str, str]()
    names = _resolve(splits, features.find)
    dataset.begin(out, storage.file_state(videos / "feature.bin"), names)
    stored = shards.write_shards(out / "features", features.samples(names, skipped), 256)
    say_some("Videos with NaN or infinite features, skipped", list(skipped))
    stored.skipped = skipped
    return _finish(out, "captions", splits, stored, None)


def _resolve(splits: Splits, find: Callable[[str, str], str]) -> list[str]:
    """Replace each query's id by the name of its video, and return those names."""
    for query in chain(*splits.values()):
        query.video = find(query.video, query.place)
    return sorted({query.video for query in chain(*splits.values())})


def _decode(
    videos: Path,
    splits: Splits,
    out: Location,
    sampling: Sampling,
    max_skipped: float,
    decoder: Decoder,
) -> ShardSet:
    files = _resolve(splits, MediaFolder(videos).find)
    dataset.begin(out, str(videos), files, asdict(sampling))
    return write_frame_shards(out / "frames", videos, files, sampling, max_skipped, decoder)


def _finish(
    out: Location, kind: str, splits: Splits, stored: ShardSet, sampling: Sampling | None
) -> None:
    if "val" not in splits and (held_out := dataset.carve(q.video for q in splits["train"])):
        splits["val"] = [query for query in splits["train"] if query.video in held_out]
        splits["train"] = [query for query in splits["train"] if query.video not in held_out]
    dataset.finish(
        out,
        kind,
        stored,
        {split: map(Query.to_json, queries) for split, queries in splits.items()},
        sampling=sampling and asdict(sampling),
        faulty_windows=report_faulty_windows(chain(*splits.values()), stored),
        overlap=dataset.report_overlap(
            {split: {query.video for query in queries} for split, queries in splits.items()}
        ),
    )


def report_faulty_windows(queries: Iterable[Query], frames: ShardSet) -> dict[str, list[str]]:
    faults = defaultdict(list)
    for query in queries:
        if query.video in frames.entries:
            duration = frames.entries[query.video].facts["duration"]
            for start, end in query.windows:
                if fault := window_fault((start, end), duration):
                    faults[fault].append(f"{query.place}: {start:g} to {end:g} of {duration:g} s")
    for fault, places in faults.items():
        effect = "clipped for" if fault == "overrunning" else "left out of"
        say_some(f"{fault.capitalize()} windows, {effect} training", places, shown=3)
    return faults
