"""Loss and throughput since the last logged step. Only `read` waits for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from crossreel.core.runtime.errors import require
from crossreel.core.runtime.world import World
from crossreel.trainers.engine.checkpoints import Position


class Meter:
    def __init__(self, world: World) -> None:
        self.world, self.detail = world, ""
        self.restart()

    def restart(self) -> None:
        self.terms: dict[str, Tensor] = {}
        self.steps, self.samples, self.flops, self.waited = 0, 0, 0.0, 0.0
        self.started = time.perf_counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waited += time.perf_counter() - started

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.started += time.perf_counter() - started

    def add(self, terms: dict[str, Tensor], samples: int, flops: float) -> None:
        self.terms = {name: self.terms.get(name, 0) + term for name, term in terms.items()}
        self.steps, self.samples = self.steps + 1, self.samples + samples
        self.flops += flops

    @staticmethod
    def divergence(position: Position) -> str:
        return (
            f"The loss or the weights were no longer finite by step {position.step}, so nothing "
            "more was saved. Lower optimizer.lr, and add --resume to go on from a checkpoint."
        )

    def mean_terms(self, position: Position) -> dict[str, float]:
        """Each loss term's mean over the steps. Raises on every worker if one is not finite."""
        if not self.terms:
            return {}
        means = self.world.sum(torch.stack(list(self.terms.values())).float()) / self.steps
        require(means.isfinite().all(), self.divergence(position))
        return dict(zip(self.terms, means.tolist(), strict=True))

    def read(self, position: Position) -> dict[str, Any]:
        terms = self.mean_terms(position)
        seconds, waited = time.perf_counter() - self.started, max(self.world.gather(self.waited))
        position.spend("steps", seconds - waited)
        position.spend("waiting for data", waited)
        self.detail = f"loss {sum(terms.values()):.4g}  {self.samples / seconds:.0f} samples/s"
        return {
            "loss": sum(terms.values()),
            **{f"loss/{name}": value for name, value in terms.items()},
            "samples": self.samples,
            "samples_per_second": self.samples / seconds,
            "data_wait_fraction": waited / seconds,
            "flops_per_second": self.flops / seconds,
            "workers": self.world.size,
        }
