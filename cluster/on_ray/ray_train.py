"""Workers through Ray Train. They are restarted after a failure, and resume from RUN."""

import asyncio
import math
import os
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import ControllerError, FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from crossreel.cluster import meeting
from crossreel.cluster.on_ray import ray_session
from crossreel.cluster.workers import ClusterConfig, StopRequest, Work
from crossreel.core.runtime import process
from crossreel.core.runtime.errors import Stopped, UserError, require
from crossreel.core.runtime.progress import logger, say
from crossreel.kernels import dispatch

_SECONDS_BETWEEN_GROWTH = 10
_TIME_TO_CONNECT = timedelta(minutes=2)
_RAY_DEFAULTS = {
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # then the live nodes are counted again
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it serves Ray's own checkpoints
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each line twice
}
_FAILED_STARTS = 3  # in a row. One may be a node's death; more are a fault of the set-up.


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
    """The workers meet by themselves. Ray's way fails on hosts whose names resolve to loopback,
    and opens a port to the network even on one machine."""

    share_cuda_visible_devices = True


class _OwnMeeting(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous


def _open_store(rank: int, size: int, file: str | None) -> tuple[dist.Store, str]:
    """Where the workers meet, and its address. On one machine that is a file."""
    if file:
        return dist.FileStore(file, size), "127.0.0.1"
    if rank > 0:
        head, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(head, port, size, timeout=_TIME_TO_CONNECT), head
    head = ray.util.get_node_ip_address()
    store = dist.TCPStore(head, 0, size, True, _TIME_TO_CONNECT, wait_for_workers=False)
    broadcast_from_rank_zero((head, store.port))
    return store, head


def _worker(
    work: Work, config: ClusterConfig, mailbox: Any, meeting_file: str | None, has_gpu: bool
) -> None:
    process.tune_for_throughput()
    context, stop = ray.train.get_context(), StopRequest()
    rank, size = context.get_world_rank(), context.get_world_size()

    def listen() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(mailbox.begin.remote())
            stop.watched.wait()
            ray.get(mailbox.await_stop.remote())
            stop.set()

    def post(outcome: Any) -> None:
        if rank == 0 or isinstance(outcome, Exception):
            ray.get(mailbox.post.remote(outcome))

    with ExitStack() as stack:  # an outcome is posted before leaving makes the others fail
        try:
            meeting.check_device()
            device, node = get_device(), ray.get_runtime_context().get_node_id()
            require(
                device.type == "cuda" or not has_gpu,
                f"Ray gave worker {rank} a GPU that its PyTorch, {torch.__version__}, cannot use. "
                "Install a CUDA build on every node.",
            )
            store, head = _open_store(rank, size, meeting_file)
            world = stack.enter_context(
                meeting.joined(store, rank, size, device, config, head, node)
            )
            if world.is_leader:
                threading.Thread(target=listen, daemon=True).start()
            post(work(world, stop))
        except Exception as error:
            if meeting.is_lost_peer(error):
                raise
            if not isinstance(error, UserError | Stopped):
                logger.exception("Worker %d failed", rank)
                error = RuntimeError(f"Worker {rank} failed: {error!r}")
            post(error)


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

    def __init__(
        self, work: Work, config: ClusterConfig, pool: _WorkerPool, scratch: str, is_private: bool
    ) -> None:
        self.size, self.ended = pool.size_now(), threading.Event()
        self.failure: Exception | None = None
        mailbox = self.mailbox = (
            ray.remote(_Mailbox).options(**ray_session.beside_driver()).remote()
        )
        name = uuid.uuid4().hex  # Ray silently resumes a name that it has seen
        meeting_file = f"{scratch}/{name}.meeting" if is_private else None
        variables = {"OMP_NUM_THREADS": str(max(1, int(pool.needs["CPU"])))}
        if setting := os.environ.get(dispatch.SETTING):  # workers do not inherit the driver's
            variables[dispatch.SETTING] = setting
        has_gpu = "GPU" in pool.needs
        self._trainer = TorchTrainer(
            lambda: _worker(work, config, mailbox, meeting_file, has_gpu),
            torch_config=_OwnMeeting(),
            scaling_config=ScalingConfig(
                num_workers=self.size, use_gpu=has_gpu, resources_per_worker=pool.needs
            ),
            run_config=RunConfig(
                name=name,
                logging_config=LoggingConfig("ERROR"),
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
                worker_runtime_env={"env_vars": variables},
            ),
        )
        say(f"Starting {self.size} {'GPU' if has_gpu else 'CPU'} worker(s) on Ray.")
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


@dataclass
class Failures:
    """Which failures are worth another attempt."""

    allowed: int
    count: int = 0
    failed_starts: int = 0

    def add(self, failure: BaseException | None, had_met: bool) -> None:
        """Raises, with the cause, if the run should end."""
        if isinstance(failure, ControllerError):
            failure = failure.controller_failure
            kind = type(failure).__name__  # Ray keeps these classes private
            if kind == "WorkerGroupStartupTimeoutError":
                return  # too few nodes, for now
            require(
                kind == "WorkerGroupStartupFailedError",
                f"Ray could not start the workers. {kind}: {_summary(failure)}",
            )
        causes = getattr(failure, "worker_failures", None) or {0: failure}
        cause = " ".join(dict.fromkeys(map(_summary, causes.values())))[:1500]
        self.count, self.failed_starts = self.count + 1, 0 if had_met else self.failed_starts + 1
        require(self.failed_starts < _FAILED_STARTS, f"The workers cannot start. {cause}")
        require(self.count <= self.allowed, f"Workers were lost {self.count} time(s). {cause}")
        say(f"A worker was lost (failure {self.count}; {self.allowed} are allowed). {cause}")


def _summary(error: Any) -> str:
    """Ray wraps the error of a worker that died in its own."""
    for wrapped in ("health_check_failure", "__cause__"):
        if not isinstance(error, UserError):
            error = getattr(error, wrapped, None) or error
    return " ".join(str(error).split())[-600:]


def launch(work: Work, workers: int | None, config: ClusterConfig, every_node: bool) -> Any:
    """Elasticity is handled here. Ray's own resizes with no checkpoint, and after a killed driver
    it keeps the cluster reserved for minutes."""
    for name, value in _RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    stop, failures = StopRequest(), Failures(config.max_failures)
    with (
        ray_session.connected() as is_private,
        tempfile.TemporaryDirectory() as scratch,
        stop.on_signals(),
    ):
        pool, waiting_since = _WorkerPool.for_cluster(workers, config, every_node), time.monotonic()
        while True:
            attempt = _Attempt(work, config, pool, scratch, is_private)
            stage, outcomes = attempt.watch(pool, stop)
            ray.kill(attempt.mailbox)
            if outcomes and not isinstance(outcomes[0], Exception):
                return outcomes[0]
            if outcomes and (stop.is_set() or not isinstance(outcomes[0], Stopped)):
                raise outcomes[0]
            if stage != "waiting":
                waiting_since = time.monotonic()
            if not outcomes:
                failures.add(attempt.failure, had_met=stage != "waiting")
            require(
                time.monotonic() - waiting_since < 60 * config.wait_minutes,
                f"{attempt.size} worker(s) could not start within {config.wait_minutes:g} minutes. "
                "Lower --workers, add nodes, or raise cluster.wait_minutes.",
            )
