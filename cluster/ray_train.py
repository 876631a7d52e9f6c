"""Workers through Ray Train. It restarts them after a failure; they resume from RUN themselves."""

import asyncio
import logging
import math
import os
import re
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device

from crossreel.cluster import ray_session
from crossreel.cluster.launch import ClusterConfig, StopRequest, Work, current_world
from crossreel.core.errors import Stopped, UserError, first_line, require
from crossreel.core.progress import say

_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe|timed out", re.IGNORECASE)


class _Mailbox:
    """Carries a stop request to the workers, and their outcome to the driver. Ray Train would
    retry an error that cannot succeed; one posted here ends the run at once."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.started = False
        self.outcomes: list[Any] = []

    async def request_stop(self) -> None:
        self.stop.set()

    async def await_stop(self) -> None:
        self.started = True
        await self.stop.wait()

    async def post(self, outcome: Any) -> None:
        self.outcomes.append(outcome)

    async def read(self) -> tuple[bool, list[Any]]:
        return self.started, self.outcomes


def _worker(work: Work, mailbox: Any) -> None:
    stop = StopRequest()

    def listen() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(mailbox.await_stop.remote())
            stop.set()

    world = current_world(get_device(), ray.get_runtime_context().get_node_id())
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


def _scaling(workers: int | None, config: ClusterConfig, every_node: bool) -> ScalingConfig:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    usable = [node for node in nodes if node.get("GPU" if gpus else "CPU")]
    require(usable, "The Ray cluster has no node with a CPU to spare. Start its workers first.")
    most = workers or gpus or (len(usable) if every_node else 1)
    fewest = min(most, config.min_workers or (1 if len(usable) > 1 and not every_node else most))
    if gpus:
        cores = min(node.get("CPU", 0) / node["GPU"] for node in usable)
    else:
        cores = min(node["CPU"] for node in usable) / math.ceil(most / len(usable))
    cores = math.floor(cores) or math.floor(100 * cores) / 100  # Ray allows fractions only below 1
    say(f"Starting {most} {'GPU' if gpus else 'CPU'} worker(s) on {len(usable)} Ray node(s).")
    return ScalingConfig(
        num_workers=most if fewest == most else (fewest, most),
        use_gpu=gpus > 0,
        resources_per_worker={"CPU": cores} | ({"GPU": 1} if gpus else {}),
    )


def launch(work: Work, workers: int | None, config: ClusterConfig, every_node: bool) -> Any:
    # After a node is lost, Ray first waits this long for the old number of workers.
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20")
    with ray_session.connected(), tempfile.TemporaryDirectory() as scratch:
        mailbox = ray.remote(_Mailbox).options(**ray_session.beside_driver()).remote()
        scaling = _scaling(workers, config, every_node)
        threads = max(1, int(scaling.resources_per_worker["CPU"]))
        trainer = TorchTrainer(
            lambda: _worker(work, mailbox),
            scaling_config=scaling,
            run_config=RunConfig(
                name=uuid.uuid4().hex,  # Ray silently resumes a name that it has seen
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=config.max_failures),
                worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": str(threads)}},
            ),
        )
        return _supervise(trainer, mailbox, config)


def _supervise(trainer: TorchTrainer, mailbox: Any, config: ClusterConfig) -> Any:
    fitted: Future[Any] = Future()

    def fit() -> None:  # off the main thread, where Ray would take Ctrl-C over and not save
        try:
            fitted.set_result(trainer.fit())
        except Exception as error:
            fitted.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    stop, deadline = StopRequest(), time.monotonic() + 60 * config.wait_minutes
    with stop.on_signals():
        while True:
            ended = fitted.done()
            started, outcomes = ray.get(mailbox.read.remote())
            if outcomes:
                with suppress(Exception):  # lets the workers' last lines arrive
                    fitted.result(timeout=10)
                if isinstance(outcomes[0], Exception):
                    raise outcomes[0]
                return outcomes[0]
            if ended:
                raise RuntimeError("Ray gave up on the run") from fitted.exception()
            if stop.is_set() and not started:
                raise Stopped("Stopped before training began.")
            if stop.is_set():
                mailbox.request_stop.remote()
            require(
                started or time.monotonic() < deadline,
                f"The cluster had no room for the workers within {config.wait_minutes:g} minutes. "
                "Lower --workers, add nodes, or raise cluster.wait_minutes.",
            )
            time.sleep(0.2)
