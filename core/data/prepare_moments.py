"""`crossreel prepare moments`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from crossreel.core.data import dataset
from crossreel.core.data.annotations import Query, read_queries, window_fault
from crossreel.core.data.frame_shards import Decoder, Sampling, write_frame_shards
from crossreel.core.data.media import MediaFolder
from crossreel.core.data.shards import ShardSet
from crossreel.core.errors import require
from crossreel.core.progress import say_some
from crossreel.core.storage import Location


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
    folder = MediaFolder(videos)
    queries = [query for split in splits.values() for query in split]
    for query in queries:
        query.video = folder.find(query.video, query.place)
    files = sorted({query.video for query in queries})

    dataset.begin(out, str(videos), files, asdict(sampling))
    frames = write_frame_shards(out / "frames", videos, files, sampling, max_skipped, decoder)
    if "val" not in splits:
        held_out = dataset.carve(query.video for query in splits["train"])
        if held_out:
            splits["val"] = [query for query in splits["train"] if query.video in held_out]
            splits["train"] = [query for query in splits["train"] if query.video not in held_out]
    dataset.finish(
        out,
        "moments",
        frames,
        {split: map(Query.to_json, queries) for split, queries in splits.items()},
        sampling=asdict(sampling),
        faulty_windows=report_faulty_windows(queries, frames),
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
