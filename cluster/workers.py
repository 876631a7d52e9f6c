"""What a run's workers are given, however they were started."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from crossreel.cluster import environment
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.world import World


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


def current_world(device: torch.device, node: str | None = None) -> World:
    """The world of the process group that this worker has joined."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return World(device=device)
    control = dist.new_group(backend="gloo", timeout=environment.WAIT_FOR_PEERS)
    nodes = World(rank, size, device, control=control).gather(node or socket.gethostname())
    return World(rank, size, device, len(set(nodes)), control)
