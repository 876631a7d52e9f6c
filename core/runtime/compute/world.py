"""The workers of one run, and what they exchange."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from crossreel.core.runtime.errors import UserError

Item = TypeVar("Item")
# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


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
        return self.vote(*flags)()

    def vote(self, *flags: bool) -> Callable[[], list[bool]]:
        """Start `any` in the background. Calling the result waits for its answer."""
        if self.size == 1:
            return lambda: list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        pending = dist.all_reduce(counts, group=self.control, async_op=True)

        def answer() -> list[bool]:
            pending.wait()
            return [count > 0 for count in counts.tolist()]

        return answer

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
        return self.sum_each(tensor)[0]

    def sum_each(self, *tensors: Tensor, used_alike: bool = False) -> Sequence[Tensor]:
        """The sum of each, in one collective forward and one backward.

        With `used_alike`, every worker derives the same loss from the sums alone. Their gradients
        are then equal, so the backward pass exchanges nothing.
        """
        return tensors if self.size == 1 else _sum_each(tensors, used_alike)

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Replace each gradient by its sum over workers, in three launches in all."""
        if self.size == 1:
            return
        gradients = []
        for parameter in parameters:
            if parameter.grad is None:  # another worker may have used it
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        torch._foreach_copy_(gradients, list(self.sum_each(*gradients)))

    def concatenate(self, rows: Tensor) -> Tensor:
        """All workers' equally many rows, by rank, with gradients."""
        return self.concatenate_each(rows)[0]

    def concatenate_each(self, *tensors: Tensor) -> Sequence[Tensor]:
        """`concatenate` for each, in one collective forward and one backward."""
        return tensors if self.size == 1 else _concatenate_each(tensors)


# Collectives stay outside compiled graphs. Workers pad to different shapes, so one could be
# recording a CUDA graph while another replays, which NCCL forbids. The public decorator would add
# a second to every import.
@torch._disable_dynamo
def _sum_each(tensors: Sequence[Tensor], used_alike: bool) -> list[Tensor]:
    return _unpack(_AllReduce.apply(_pack(tensors), used_alike), tensors)


@torch._disable_dynamo
def _concatenate_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part.flatten(0, 1) for part in _unpack(_AllGather.apply(_pack(tensors)), tensors)]


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """One new vector, of the widest of their types."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split([tensor.numel() for tensor in like], -1) if len(like) > 1 else [packed]
    return [
        part.view(packed.shape[:-1] + own.shape).to(own.dtype)
        for part, own in zip(parts, like, strict=True)
    ]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, used_alike: bool) -> Tensor:
        ctx.used_alike = used_alike
        ctx.mark_dirty(packed)
        dist.all_reduce(packed)
        return packed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.used_alike:
            return gradient * dist.get_world_size(), None
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor) -> Tensor:
        everyones = packed.new_empty(dist.get_world_size(), len(packed))
        _all_gather(everyones.flatten(), packed)
        return everyones

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).contiguous()
        own = wide.new_empty(wide.shape[1])
        _reduce_scatter(own, wide.flatten())
        return own
