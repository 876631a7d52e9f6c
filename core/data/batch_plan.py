"""Which samples each step trains on. It follows from the seed alone, whatever the worker count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from crossreel.core.types import Share


@dataclass(frozen=True)
class BatchPlan:
    costs: np.ndarray
    """Each sample's work, such as its number of frames."""
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.costs) / self.batch_size)

    def shares(
        self, steps: range, rank: int = 0, workers: int = 1, passes: int = 1
    ) -> Iterator[list[Share]]:
        """For each step, the worker's share of each of its forward passes."""
        order, shuffled_for = np.empty(0, dtype=int), -1
        for step in steps:
            epoch, number = divmod(step, self.steps_per_epoch)
            if epoch != shuffled_for:
                order = np.random.default_rng([self.seed, epoch]).permutation(len(self.costs))
                shuffled_for = epoch
            batch = order[number * self.batch_size : (number + 1) * self.batch_size]
            parts = deal(self.costs[batch], workers * passes)
            yield [Share(batch, part, parts, epoch) for part in parts[rank::workers]]


def deal(costs: np.ndarray, hands: int) -> list[np.ndarray]:
    """Deal the costliest first, back and forth, so hands get like counts and like totals."""
    by_cost = np.argsort(-costs, kind="stable")
    turn = np.arange(len(costs)) % (2 * hands)
    hand_of = np.minimum(turn, 2 * hands - 1 - turn)
    return [by_cost[hand_of == hand] for hand in range(hands)]
