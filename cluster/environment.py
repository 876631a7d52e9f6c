"""What started this process, and what follows from that."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from crossreel.core.runtime import storage
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_ray_cluster() -> bool:
    """True in a Ray job too, since Ray gives each job the cluster's address."""
    return bool(os.environ.get("RAY_ADDRESS"))


def inside_ray_worker() -> bool:
    """In a task or an actor, such as a trial of Ray Tune."""
    ray = sys.modules.get("ray")
    return bool(
        ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    )


def keep_private_cluster_on_loopback() -> None:
    """Call before importing Ray, which otherwise finds its address by a route to the internet."""
    if not has_ray_cluster():
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def output_location(output: str | Location) -> Location:
    """Where an output should go. A job's uploaded working directory is deleted after it."""
    path = storage.locate(output)
    if not isinstance(path, Path) or "working_dir_files" not in path.parts:
        return path
    moved = Path.home().joinpath(
        "crossreel", *path.parts[path.parts.index("working_dir_files") + 2 :]
    )
    say(f"The job's working directory is temporary, so {output} goes to {moved}.")
    return moved


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block, leaving a calling program's as they were."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
