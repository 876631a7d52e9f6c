"""What a run's workers are given, however they were started."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say


@dataclass
class ClusterConfig:
    """Failures and elasticity.

    Args:
        min_workers: Go on with as few workers as this when nodes are lost. Default: 1 on a cluster
            of several nodes.
        max_failures: Restarts after the death of a worker or a node.
        wait_minutes: How long to wait for enough workers before giving up.
        silence_seconds: A worker whose node has not answered for this long counts as lost.
        local_cache_gigabytes: Disk that each node may fill with samples from an object store.
    """

    min_workers: int | None = None
    max_failures: int = 20
    wait_minutes: float = 20.0
    silence_seconds: int = 60
    local_cache_gigabytes: float = 20.0

    def __post_init__(self) -> None:
        require(1 <= self.silence_seconds <= 86_400, "cluster.silence_seconds must be 1 to 86400.")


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
