"""Loss, throughput and where the time goes. Only `settle` waits for the device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import require
from crossreel.trainers.engine.checkpoints import Position


class Meter:
    """Totals are kept in the position, so a resumed run logs every step once."""

    def __init__(self, world: World, position: Position, started: float) -> None:
        self.world, self.position, self._lap_started = world, position, started
        self._terms: dict[str, Tensor] = {}
        self._counts: dict[str, float] = defaultdict(int)

    def lap(self, activity: str) -> float:
        """Put all the time since the last lap down to `activity`, so that none is in no row."""
        seconds = time.perf_counter() - self._lap_started
        self._lap_started += seconds
        self.position.spend(activity, seconds)
        return seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._counts["waited"] += time.perf_counter() - started

    def add(self, terms: dict[str, Tensor], samples: int, flops: float) -> None:
        self._terms = {name: self._terms.get(name, 0) + term for name, term in terms.items()}
        for name, count in (("steps", 1), ("samples", samples), ("flops", flops)):
            self._counts[name] += count

    @property
    def divergence(self) -> str:
        return (
            f"The loss or the weights were no longer finite by step {self.position.step}, so "
            "nothing more was saved. Lower optimizer.lr, and add --resume to go on from a "
            "checkpoint."
        )

    def settle(self) -> None:
        """Total the latest steps over all workers. Raises on each if a loss is not finite."""
        if not self._terms:
            return
        sums = self.world.sum(torch.stack(list(self._terms.values())).float())
        require(sums.isfinite().all(), self.divergence)
        totals = {f"loss/{name}": s for name, s in zip(self._terms, sums.tolist(), strict=True)}
        waited = max(self.world.gather(self._counts["waited"]))
        totals |= {**self._counts, "waited": waited, "seconds": self.lap("steps")}
        self.position.spend("steps", -waited)
        self.position.spend("waiting for data", waited)
        for name, total in totals.items():
            self.position.unlogged[name] = self.position.unlogged.get(name, 0) + total
        self._terms, self._counts = {}, defaultdict(int)

    def read(self) -> dict[str, Any]:
        """Means over the settled steps that no line of the log covers yet."""
        totals = self.position.unlogged
        terms = {name: totals[name] / totals["steps"] for name in totals if "/" in name}
        return {
            "loss": sum(terms.values()),
            **terms,
            "samples": totals["samples"],
            "samples_per_second": totals["samples"] / totals["seconds"],
            "data_wait_fraction": totals["waited"] / totals["seconds"],
            "flops_per_second": totals["flops"] / totals["seconds"],
            "workers": self.world.size,
        }
