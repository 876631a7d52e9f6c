"""Start a run's workers: in this process, under torchrun, or through Ray."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from crossreel.cluster import environment
from crossreel.core import hardware
from crossreel.core.errors import require
from crossreel.core.progress import say
from crossreel.core.world import World


@dataclass
class ClusterConfig:
    """Failures and elasticity.

    Args:
        min_workers: Go on with as few workers as this when nodes are lost. Default: 1 on a cluster
            of several nodes.
        max_failures: Restarts after the death of a worker or a node.
        wait_minutes: How long to wait for enough workers before giving up.
        local_cache_gigabytes: Disk that each node may fill with samples from an object store.
    """

    min_workers: int | None = None
    max_failures: int = 20
    wait_minutes: float = 20.0
    local_cache_gigabytes: float = 20.0


class StopRequest(threading.Event):
    """Set when the run should save and end."""

    def __init__(self) -> None:
        super().__init__()
        self.watched = threading.Event()

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Inside the block, a first SIGTERM or Ctrl-C sets this, and a second acts as usual."""
        self.watched.set()
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

        def restore() -> None:
            for number, handler in usual.items():
                signal.signal(number, handler)

        def request(number: int, frame: Any) -> None:
            say("Stopping after a checkpoint. Signal again to stop at once.")
            self.set()
            signal.signal(number, usual[signal.Signals(number)])

        for number in usual:
            signal.signal(number, request)
        try:
            yield
        finally:
            restore()


Work: TypeAlias = Callable[[World, StopRequest], Any]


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


def current_world(device: torch.device, node: str | None = None) -> World:
    """The world of the process group that this worker has joined."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return World(device=device)
    control = dist.new_group(backend="gloo", timeout=environment.WAIT_FOR_PEERS)
    nodes = World(rank, size, device, control=control).gather(node or socket.gethostname())
    return World(rank, size, device, len(set(nodes)), control)
