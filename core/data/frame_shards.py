"""Decode videos or images into frame shards: in parallel, each file once, resumably."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from crossreel.core import shards
from crossreel.core.media import images
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.parallel import map_ahead, usable_cores
from crossreel.core.runtime.progress import Progress, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import Sample, ShardSet

_MAX_VIDEOS_PER_SHARD = 64
_MAX_IMAGES_PER_SHARD = 4096
_FEWEST_SHARDS = 16
_FAILURES_ALWAYS_ALLOWED = 3


@dataclass(frozen=True)
class ShardJob:
    shard: Location
    folder: Path
    files: Sequence[str]
    sampling: Sampling


Decoder = Callable[[Sequence[ShardJob], Progress], Iterator[ShardJob]]
"""Writes the jobs' shards, and yields each job once it is done."""


def decode_here(
    jobs: Sequence[ShardJob], progress: Progress, threads: int = 0
) -> Iterator[ShardJob]:
    def decode(task: tuple[ShardJob, str]) -> images.Frames | str:
        job, file = task
        try:
            return job.sampling.read(job.folder / file, threads_a_file)
        except images.Unreadable as error:
            return str(error)

    def samples(job: ShardJob, skipped: dict[str, str]) -> Iterator[Sample]:
        for file, frames in zip(job.files, islice(decoded, len(job.files)), strict=True):
            progress.advance()
            if isinstance(frames, str):
                skipped[file] = frames
            else:
                yield frame_sample(file, frames)

    # One stream across all the shards, so that no core idles at the end of each.
    threads = threads or usable_cores()
    threads_a_file = max(1, threads // max(1, sum(len(job.files) for job in jobs)))
    tasks = ((job, file) for job in jobs for file in job.files)
    decoded = map_ahead(decode, tasks, threads, ahead=4 * threads)
    for job in jobs:
        skipped: dict[str, str] = {}
        shards.write_shard(job.shard, samples(job, skipped), skipped)
        yield job


def frame_sample(file: str, frames: images.Frames) -> Sample:
    facts = {"frames": len(frames.jpegs), "duration": frames.duration}
    fields = {f"{number:06d}.jpg": jpeg for number, jpeg in enumerate(frames.jpegs)}
    return Sample(file, {"json": json.dumps({"id": file, **facts}).encode(), **fields}, facts)


def stored_jpegs(frames: ShardSet, id_: str) -> list[memoryview]:
    return [content for name, content in frames.read(id_).items() if name.endswith(".jpg")]


def write_frame_shards(
    out: Location,
    folder: Path,
    files: Iterable[str],
    sampling: Sampling,
    max_skipped: float,
    decoder: Decoder = decode_here,
) -> ShardSet:
    """Write the shards that `out` does not have yet. Unreadable files are skipped and listed."""
    ordered = sorted(set(files))
    most = _MAX_VIDEOS_PER_SHARD if sampling.fps else _MAX_IMAGES_PER_SHARD
    # Shards are the unit that workers share out and resume by, so even a small set gets several.
    size = max(1, min(most, len(ordered) // _FEWEST_SHARDS))
    jobs = [
        ShardJob(out / f"{number:06d}.tar", folder, ordered[start : start + size], sampling)
        for number, start in enumerate(range(0, len(ordered), size))
    ]
    complete = shards.complete_in(out)
    to_do = [job for job in jobs if job.shard.stem not in complete]
    allowed = min(max(_FAILURES_ALWAYS_ALLOWED, max_skipped * len(ordered)), len(ordered) - 1)
    left = sum(len(job.files) for job in to_do)
    skipped = ShardSet([job.shard for job in jobs if job.shard.stem in complete]).skipped
    for job in decoder(to_do, Progress("Decoding", len(ordered), len(ordered) - left)):
        skipped |= ShardSet([job.shard]).skipped
        if len(skipped) > (allowed if max_skipped else 0):
            _give_up(jobs, skipped, folder)
    say_some("Unreadable files skipped", _reasons(skipped))
    return ShardSet([job.shard for job in jobs])


def _reasons(skipped: dict[str, str]) -> list[str]:
    return [f"{file}: {reason}" for file, reason in skipped.items()]


def _give_up(jobs: Sequence[ShardJob], skipped: dict[str, str], folder: Path) -> None:
    for job in jobs:  # so that the next attempt reads these files again
        if not skipped.keys().isdisjoint(job.files):
            shards.remove(job.shard)
    raise UserError(
        f"Too many files in {folder} cannot be read ({len(skipped)} so far): "
        f"{'; '.join(_reasons(skipped)[:5])}. Repair them, or raise --max_skipped."
    )
