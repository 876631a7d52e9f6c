"""Start a run's workers: in this process, under torchrun, or through Ray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from crossreel.cluster import environment
from crossreel.cluster.workers import ClusterConfig, StopRequest, Work, current_world
from crossreel.core.runtime import hardware
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.world import World


def launch(work: Work, workers: int | None, config: ClusterConfig, every_node: bool = False) -> Any:
    """Run `work` on every worker, and return the first one's result.

    With `every_node`, a cluster without GPUs gets a worker on each node, not one in all.
    """
    if environment.under_torchrun():
        given = int(os.environ["WORLD_SIZE"])
        require(workers in (None, given), f"torchrun started {given} workers. Drop --workers.")
    elif environment.has_ray_cluster() or (workers or torch.cuda.device_count()) > 1:
        environment.keep_private_cluster_on_loopback()
        from crossreel.cluster import ray_train

        return ray_train.launch(work, workers, config, every_node)
    with _process_group() as world:
        return work(world, StopRequest())


@contextmanager
def _process_group() -> Iterator[World]:
    device = hardware.default_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}  # DeepSpeed reads these
    if Path("/sys/class/net/lo").exists():
        alone["GLOO_SOCKET_IFNAME"] = "lo"  # no look-up of the host's name, and no open port
    with environment.variables({} if environment.under_torchrun() else alone):
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if environment.under_torchrun():
            dist.init_process_group(backend, timeout=environment.COLLECTIVE_TIMEOUT)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield current_world(device)
        finally:
            dist.destroy_process_group()
