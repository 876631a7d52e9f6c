"""The workers of one run, and what they exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.runtime.errors import UserError

Item = TypeVar("Item")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    nodes: int = 1
    control: Any = None
    """A Gloo group for messages between hosts, which must not wait on a GPU's queue."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather(self, item: Item) -> list[Item]:
        """Every worker's item, by rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.control)
        return items

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any worker has it set."""
        counts = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(counts, group=self.control)
        return [count > 0 for count in counts.tolist()]

    def together(self, action: Callable[[], Item]) -> list[Item]:
        """Run `action` on every worker. A user's error on one is raised on all, so none hangs."""
        outcome: Any
        try:
            outcome = action()
        except UserError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def on_leader(self, action: Callable[[], Item]) -> Item:
        """Run `action` on rank 0, and give every worker its result or its error."""
        results: list[Any] = self.together(lambda: action() if self.is_leader else None)
        return results[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over workers, with gradients."""
        return tensor if self.size == 1 else _SumOverWorkers.apply(tensor)

    def concatenate(self, rows: Tensor) -> Tensor:
        """All workers' equally many rows, by rank, with gradients."""
        if self.size == 1:
            return rows
        around = len(rows) * self.rank, len(rows) * (self.size - 1 - self.rank)
        return self.sum(F.pad(rows.float(), (*[0, 0] * (rows.ndim - 1), *around))).to(rows.dtype)


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverWorkers.forward(ctx, gradient)
