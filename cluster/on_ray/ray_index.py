"""Spread `index`'s encoding over a Ray cluster. The driver alone writes the index."""

import socket
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache

import ray

from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.search.index import Library, Source
from crossreel.core.search.segment import Encoded
from crossreel.core.search.store import MANIFEST

_FILES_A_TASK = {"video": 4, "speech": 4, "image": 256, "text": 16}
_TASKS_AHEAD_A_WORKER = 4


@lru_cache(maxsize=1)  # Ray gives a worker process one task after another
def _library(index: str, backbone: str | None) -> Library:
    return Library(index, backbone)


def _encode(
    index: str, backbone: str | None, kind: str, sources: list[Source]
) -> list[Encoded | str] | UserError:
    try:
        for shared in (storage.locate(index) / MANIFEST, sources[0].path.parent):
            require(
                storage.exists(shared),
                f"The node {socket.gethostname()} does not share {shared} with the driver. Use "
                "folders that every node mounts at the same path; --out may also be a URL.",
            )
        return list(_library(index, backbone).encode(kind, sources))
    except UserError as error:
        return error


def encode_on_cluster(
    library: Library, kind: str, sources: Sequence[Source]
) -> Iterator[Encoded | str]:
    """A task takes a GPU if the cluster has any, else a core. Ray reruns it if its node dies."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = gpus or max(1, int(ray.cluster_resources().get("CPU", 0)))
    # By default Ray ends a process after a task with a GPU, and the models would load again.
    remote = ray.remote(num_cpus=1, num_gpus=min(gpus, 1), max_calls=0)(_encode)
    task = remote.options(scheduling_strategy="SPREAD")
    running: deque[ray.ObjectRef] = deque()

    def oldest() -> list[Encoded | str]:
        result = ray.get(running.popleft())
        if isinstance(result, UserError):
            raise result
        return result

    for group in batched(sources, min(_FILES_A_TASK[kind], -(-len(sources) // workers))):
        place = str(library.folder), library.moved_backbone
        running.append(task.remote(*place, kind, group))
        if len(running) > _TASKS_AHEAD_A_WORKER * workers:
            yield from oldest()
    while running:
        yield from oldest()
