"""Copies to a GPU that never make it wait."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Batch = TypeVar("Batch")


def move(batch: Any, device: torch.device) -> Any:
    """Queue copies of nested tensors, from pinned memory."""
    if device.type == "cpu":
        return batch
    return tree_map_only(
        Tensor, lambda t: t.pin_memory().to(device, non_blocking=True) if t.is_cpu else t, batch
    )


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def in_background(make: Callable[[], Batch], device: torch.device) -> Batch:
    """For a loader thread: make a batch and move it, beside the GPU's work and not after it."""
    if device.type == "cpu":
        return make()
    stream = _copy_stream(device)
    torch.cuda.set_device(stream.device)  # a new thread would otherwise open GPU 0
    with torch.cuda.stream(stream):
        batch = move(make(), device)
    stream.synchronize()
    # Or their memory could go to the next batch while the model still reads it.
    tree_map_only(Tensor, lambda t: t.record_stream(torch.cuda.default_stream(device)), batch)
    return batch
