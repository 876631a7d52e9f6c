"""Workers through Ray Train. They are restarted after a failure, and resume from RUN."""

import asyncio
import logging
import math
import os
import re
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.train import ControllerError, FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from crossreel.cluster import ray_session
from crossreel.cluster.workers import ClusterConfig, StopRequest, Work, current_world
from crossreel.core.runtime.errors import Stopped, UserError, first_line, require
from crossreel.core.runtime.progress import say

_SECONDS_BETWEEN_GROWTH = 10
_RAY_DEFAULTS = {
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # then the live nodes are counted again
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it serves Ray's own checkpoints
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each line twice
}
_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe|timed out", re.IGNORECASE)


class _Mailbox:
    """Carries a stop request to the workers, and their outcome to the driver. An error
    posted here cannot succeed on a retry, so it ends the run at once."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.stage = "waiting"
        self.outcomes: list[Any] = []

    async def request_stop(self) -> None:
        self.stop.set()

    async def await_stop(self) -> None:
        self.stage = "training"
        await self.stop.wait()

    async def begin(self) -> None:
        self.stage = "preparing"

    async def post(self, outcome: Any) -> None:
        self.outcomes.append(outcome)

    async def read(self) -> tuple[str, list[Any]]:
        return self.stage, self.outcomes


class _NoRendezvous(Backend):
    """On one machine the workers meet through a file. Ray's usual way opens a port to the network,
    and PyTorch then asks DNS for the name of each peer."""

    share_cuda_visible_devices = True


class _OneMachine(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous


def _meet(file: str) -> None:
    context, device = ray.train.get_context(), get_device()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{file}", rank=rank, world_size=size)


def _worker(work: Work, mailbox: Any, meeting_file: str | None) -> None:
    if meeting_file:
        _meet(meeting_file)
    stop = StopRequest()

    def listen() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(mailbox.begin.remote())
            stop.watched.wait()
            ray.get(mailbox.await_stop.remote())
            stop.set()

    if (device := get_device()).type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes its GPU from this
    world = current_world(device, ray.get_runtime_context().get_node_id())
    if world.is_leader:
        threading.Thread(target=listen, daemon=True).start()
    try:
        outcome = work(world, stop)
    except (UserError, Stopped) as error:
        outcome = error
    except Exception as error:
        if isinstance(error, torch.distributed.DistError) or _LOST_PEER.search(first_line(error)):
            raise
        logging.getLogger(__name__).exception("Worker %d failed", world.rank)
        outcome = RuntimeError(f"Worker {world.rank} failed: {error!r}")
    if world.is_leader or isinstance(outcome, Exception):
        ray.get(mailbox.post.remote(outcome))


@dataclass
class _WorkerPool:
    """How many workers the run wants, and what each needs."""

    fewest: int
    most: float
    needs: dict[str, float]

    @classmethod
    def for_cluster(
        cls, workers: int | None, config: ClusterConfig, every_node: bool
    ) -> "_WorkerPool":
        kind = "GPU" if any(node.get("GPU") for node in _live_nodes()) else "CPU"
        nodes = [node for node in _live_nodes() if node.get(kind)]
        require(nodes, "The Ray cluster has no node with a CPU to spare. Start its workers first.")
        if kind == "GPU":
            most = workers or math.inf
            cores = min(node.get("CPU", 0) / node["GPU"] for node in nodes)
        else:
            most = workers or (len(nodes) if every_node else 1)
            cores = min(node["CPU"] for node in nodes) / math.ceil(most / len(nodes))
        cores = math.floor(cores) or math.floor(100 * cores) / 100  # Ray has fractions only below 1
        fewest = config.min_workers or (workers if workers and len(nodes) == 1 else 1)
        return cls(
            int(min(fewest, most)), most, {"CPU": cores} | ({"GPU": 1} if kind == "GPU" else {})
        )

    def size_now(self) -> int:
        """What fits on the live nodes. Asking for more than that is what wakes an autoscaler."""
        needs = {name: amount for name, amount in self.needs.items() if amount}
        fit = sum(min(node.get(name, 0) // needs[name] for name in needs) for node in _live_nodes())
        return int(max(self.fewest, min(fit, self.most)))


def _live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class _Attempt:
    """One set of workers, from their start until they end or one is lost."""

    def __init__(self, work: Work, pool: _WorkerPool, scratch: str, is_private: bool) -> None:
        self.size, self.ended = pool.size_now(), threading.Event()
        self.failure: Exception | None = None
        mailbox = self.mailbox = (
            ray.remote(_Mailbox).options(**ray_session.beside_driver()).remote()
        )
        name = uuid.uuid4().hex  # Ray silently resumes a name that it has seen
        meeting_file = f"{scratch}/{name}.meeting" if is_private else None
        threads = str(max(1, int(pool.needs["CPU"])))
        self._trainer = TorchTrainer(
            lambda: _worker(work, mailbox, meeting_file),
            torch_config=_OneMachine() if meeting_file else TorchConfig(),
            scaling_config=ScalingConfig(
                num_workers=self.size, use_gpu="GPU" in pool.needs, resources_per_worker=pool.needs
            ),
            run_config=RunConfig(
                name=name,
                logging_config=LoggingConfig("ERROR"),
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
                worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
            ),
        )
        say(f"Starting {self.size} {'GPU' if 'GPU' in pool.needs else 'CPU'} worker(s) on Ray.")
        # Off the main thread, where Ray would take Ctrl-C over and not save.
        threading.Thread(target=self._fit, daemon=True).start()

    def _fit(self) -> None:
        try:
            self._trainer.fit()
        except Exception as error:
            self.failure = error
        self.ended.set()

    def watch(self, pool: _WorkerPool, stop: StopRequest) -> tuple[str, list[Any]]:
        """How far the workers got, and their outcomes; none if a worker was lost."""
        look_at = time.monotonic() + _SECONDS_BETWEEN_GROWTH
        while True:
            has_ended = self.ended.wait(0.2)
            stage, outcomes = ray.get(self.mailbox.read.remote())
            if has_ended or outcomes:
                self.ended.wait(10)  # lets the workers' last lines arrive
                return stage, outcomes
            if stop.is_set() and stage != "training":
                raise Stopped("Stopped before training. The same command goes on from here.")
            can_grow = False
            if time.monotonic() > look_at:
                can_grow, look_at = pool.size_now() > self.size, look_at + _SECONDS_BETWEEN_GROWTH
            if stop.is_set() or can_grow:
                self.mailbox.request_stop.remote()


def launch(work: Work, workers: int | None, config: ClusterConfig, every_node: bool) -> Any:
    """Elasticity is handled here. Ray's own resizes with no checkpoint, and after a killed driver
    it keeps the cluster reserved for minutes."""
    for name, value in _RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    stop, failures = StopRequest(), 0
    with (
        ray_session.connected() as is_private,
        tempfile.TemporaryDirectory() as scratch,
        stop.on_signals(),
    ):
        pool, waiting_since = _WorkerPool.for_cluster(workers, config, every_node), time.monotonic()
        while True:
            attempt = _Attempt(work, pool, scratch, is_private)
            stage, outcomes = attempt.watch(pool, stop)
            ray.kill(attempt.mailbox)
            if outcomes and not isinstance(outcomes[0], Exception):
                return outcomes[0]
            if outcomes and (stop.is_set() or not isinstance(outcomes[0], Stopped)):
                raise outcomes[0]
            if stage != "waiting":
                waiting_since = time.monotonic()
            if not outcomes and not isinstance(attempt.failure, ControllerError):
                failures += 1
                say(f"A worker was lost (failure {failures}; {config.max_failures} are allowed).")
            if failures > config.max_failures:
                raise RuntimeError("Too many workers were lost") from attempt.failure
            require(
                time.monotonic() - waiting_since < 60 * config.wait_minutes,
                f"{attempt.size} worker(s) could not start within {config.wait_minutes:g} minutes. "
                "Lower --workers, add nodes, or raise cluster.wait_minutes.",
            )
