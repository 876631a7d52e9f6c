"""Start a run's workers: in this process, under torchrun, or through Ray."""

import os
from typing import Any

import torch
import torch.distributed as dist

from crossreel.cluster import environment, meeting
from crossreel.cluster.workers import ClusterConfig, StopRequest, Work
from crossreel.core.runtime.errors import require


def launch(work: Work, workers: int | None, config: ClusterConfig, every_node: bool = False) -> Any:
    """Run `work` on every worker, and return the first one's result.

    With `every_node`, a cluster without GPUs gets a worker on each node, not one in all.
    """
    if environment.under_torchrun():
        given = int(os.environ["WORLD_SIZE"])
        require(workers in (None, given), f"torchrun started {given} workers. Drop --workers.")
    elif _needs_ray(workers):
        environment.keep_private_cluster_on_loopback()
        from crossreel.cluster.on_ray import ray_train

        return ray_train.launch(work, workers, config, every_node)
    meeting.check_device()
    store, rank, size, head, number = dist.HashStore(), 0, 1, "127.0.0.1", 0
    if environment.under_torchrun():
        store, rank, size = next(dist.rendezvous("env://"))
        head, number = os.environ["MASTER_ADDR"], int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", number) if torch.cuda.is_available() else torch.device("cpu")
    with meeting.joined(store, rank, size, device, config, head) as world:
        return work(world, StopRequest())


def _needs_ray(workers: int | None) -> bool:
    if environment.inside_ray_worker():  # which has been given its device
        return (workers or 1) > 1
    return environment.has_ray_cluster() or (workers or torch.cuda.device_count()) > 1
