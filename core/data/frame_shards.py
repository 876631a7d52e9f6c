"""Decode videos or images into frame shards: in parallel, each file once, resumably."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from crossreel.core import shards
from crossreel.core.media import images
from crossreel.core.media.sampling import DECODER_VERSION, Sampling
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.progress import Progress
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import Sample, ShardSet

_MAX_VIDEOS_PER_SHARD = 64
_MAX_IMAGES_PER_SHARD = 4096
_FEWEST_SHARDS = 16
_FAILURES_ALWAYS_ALLOWED, _NAMED = 3, 8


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
    def decode(task: tuple[ShardJob, str]) -> Sample | str:
        job, file = task
        try:
            source = _source(job, file)  # first, so that a change during decoding is noticed
            return frame_sample(file, job.sampling.read(job.folder / file, threads_a_file), source)
        except (images.Unreadable, OSError) as error:
            return getattr(error, "strerror", None) or str(error)

    def samples(job: ShardJob, skipped: dict[str, str]) -> Iterator[Sample]:
        for file, sample in zip(job.files, islice(decoded, len(job.files)), strict=True):
            progress.advance()
            if isinstance(sample, str):
                skipped[file] = sample
            else:
                yield sample

    # One stream across all the shards, so that no core idles at the end of each.
    threads = threads or usable_cores()
    threads_a_file = max(1, threads // max(1, sum(len(job.files) for job in jobs)))
    tasks = ((job, file) for job in jobs for file in job.files)
    decoded = map_ahead(decode, tasks, threads, ahead=4 * threads)
    for job in jobs:
        skipped: dict[str, str] = {}
        shards.write_shard(job.shard, samples(job, skipped), skipped)
        yield job


def _source(job: ShardJob, file: str) -> str:
    """Names all that decides a file's frames."""
    return storage.digest_of(
        storage.file_digest(job.folder / file), asdict(job.sampling), DECODER_VERSION
    )


def frame_sample(file: str, frames: images.Frames, source: str = "") -> Sample:
    facts = {"frames": len(frames.jpegs), "duration": frames.duration}
    fields = {f"{number:06d}.jpg": jpeg for number, jpeg in enumerate(frames.jpegs)}
    fields = {"json": json.dumps({"id": file, **facts}).encode(), **fields}
    content = storage.digest(b"".join(frames.jpegs))
    return Sample(file, fields, facts | {"source": source, "content": content})


def jpegs_in(fields: Mapping[str, memoryview]) -> list[memoryview]:
    return [content for name, content in fields.items() if name.endswith(".jpg")]


def stored_jpegs(frames: ShardSet, id_: str) -> list[memoryview]:
    return jpegs_in(frames.read(id_))


def content_of(stored: ShardSet, ids: Iterable[str]) -> dict[str, str]:
    """A name that copies share. Version 1 did not record it, so there the frames are read."""
    return {
        id_: stored.entries[id_].facts.get("content")
        or storage.digest(b"".join(stored_jpegs(stored, id_)))
        for id_ in ids
    }


def write_frame_shards(
    out: Location,
    folder: Path,
    files: Iterable[str],
    sampling: Sampling,
    max_skipped: float,
    decoder: Decoder = decode_here,
    missing: Mapping[str, str] | None = None,
) -> ShardSet:
    """Write the shards that `out` does not have yet. Unreadable files are skipped and listed, and
    count against `max_skipped` together with the `missing` ones."""
    ordered, skipped = sorted(set(files)), dict(missing or {})
    total = len(ordered) + len(skipped)
    most = _MAX_VIDEOS_PER_SHARD if sampling.fps else _MAX_IMAGES_PER_SHARD
    # Shards are the unit that workers share out and resume by, so even a small set gets several.
    size = max(1, min(most, len(ordered) // _FEWEST_SHARDS))
    jobs = {
        f"{number:06d}": ShardJob(out / f"{number:06d}.tar", folder, group, sampling)
        for number, group in enumerate(batched(ordered, size))
    }
    done = set()
    for name in shards.complete_in(out):
        if name in jobs and _is_current(jobs[name]):
            done.add(name)
        else:
            shards.remove(out / f"{name}.tar")
    to_do = [job for name, job in jobs.items() if name not in done]
    left = sum(len(job.files) for job in to_do)
    for job in decoder(to_do, Progress("Decoding", len(ordered), len(ordered) - left)):
        skipped |= ShardSet([job.shard]).skipped
        check_skipped(skipped, total, max_skipped)
    return ShardSet([job.shard for job in jobs.values()])


def _is_current(job: ShardJob) -> bool:
    """Whether a shard from an interrupted run holds all of its files, as they are now."""
    try:
        stored = {id_: e.facts.get("source") for id_, e in ShardSet([job.shard]).entries.items()}
        return stored == {file: _source(job, file) for file in job.files}
    except (UserError, OSError):
        return False


def check_skipped(skipped: Mapping[str, str], total: int, max_skipped: float) -> None:
    allowed = min(max(_FAILURES_ALWAYS_ALLOWED, max_skipped * total), total - 1)
    if len(skipped) > (allowed if max_skipped else 0):
        reasons = [f"{file}: {reason}" for file, reason in islice(skipped.items(), _NAMED)]
        raise UserError(
            f"Too many files cannot be used ({len(skipped)} of {total} so far): "
            f"{'; '.join(reasons)}. Add or repair them, or raise --max_skipped."
        )
