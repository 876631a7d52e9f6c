"""Spread `prepare`'s decoding over a Ray cluster, a shard to a task."""

import socket
from collections.abc import Iterator, Sequence

import ray

from crossreel.cluster.on_ray import ray_session
from crossreel.core.data.frame_shards import ShardJob, decode_here
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress


def _decode(job: ShardJob) -> UserError | None:
    try:
        for folder in (job.folder, job.shard.parent.parent):
            require(
                storage.exists(folder),
                f"The node {socket.gethostname()} does not share {folder} with the driver. Use "
                "folders that every node mounts at the same path; --out may also be a URL.",
            )
        list(decode_here([job], Progress("", len(job.files), visible=False), threads=1))
    except UserError as error:
        return error
    return None


def decode_on_cluster(jobs: Sequence[ShardJob], progress: Progress) -> Iterator[ShardJob]:
    """Ray runs a task again if its node dies; shards are atomic, so that is safe."""
    with ray_session.connected():
        task = ray.remote(_decode).options(num_cpus=1, scheduling_strategy="SPREAD")
        running = {task.remote(job): job for job in jobs}
        while running:
            (done,), _ = ray.wait(list(running))
            if error := ray.get(done):
                raise error
            progress.advance(len(running[done].files))
            yield running.pop(done)
