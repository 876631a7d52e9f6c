"""Features that stay on the device, so that a step neither reads nor copies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from crossreel.core.shards import ShardSet


class ResidentShards:
    """Each sample moves to the device when it is first read."""

    def __init__(self, shards: ShardSet, device: torch.device) -> None:
        self.shards, self.device = shards, device
        self._kept: dict[str, dict[str, Tensor]] = {}

    def read_arrays(self, ids: Sequence[str]) -> list[dict[str, Tensor]]:
        new = [id_ for id_ in ids if id_ not in self._kept]
        for id_, arrays in zip(new, self.shards.read_arrays(new), strict=True):
            own = {name: torch.tensor(rows, device=self.device) for name, rows in arrays.items()}
            self._kept.setdefault(id_, own)  # another thread's may be in use
        return [self._kept[id_] for id_ in ids]


Features: TypeAlias = ShardSet | ResidentShards


@dataclass
class DeviceBudget:
    """The device memory that is left for features. What does not fit is read in every step."""

    device: torch.device
    free_bytes: float

    @classmethod
    def on(cls, device: torch.device, gigabytes: float | None) -> "DeviceBudget":
        if gigabytes is not None:
            return cls(device, gigabytes * 1e9)
        return cls(device, torch.cuda.mem_get_info(device)[0] / 4 if device.type == "cuda" else 0)

    def _claim(self, size: int) -> bool:
        fits = size <= self.free_bytes
        self.free_bytes -= size * fits
        return fits

    def shards(self, shards: ShardSet) -> Features:
        size = sum(entry.size for entry in shards.entries.values())
        return ResidentShards(shards, self.device) if self._claim(size) else shards

    def table(self, table: np.ndarray) -> np.ndarray | Tensor:
        return torch.tensor(table, device=self.device) if self._claim(table.nbytes) else table
