"""Arrays by id, from shards or from the device that they were moved to.

A video's rows are stored in pieces, so that a stretch costs the same however long the video is.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from crossreel.core import shards
from crossreel.core.shards import Sample, ShardSet
from crossreel.core.types import Arrays

Stretches = Sequence[slice] | None
"""For each id, the rows that are wanted. None for all."""


class Features(Protocol):
    @property
    def nbytes(self) -> int: ...

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[dict[str, Any]]:
        """Arrays, or tensors where features are kept on the device."""


def in_pieces(id_: str, arrays: Arrays, size: int = 256, **facts: Any) -> Iterator[Sample]:
    rows = len(next(iter(arrays.values())))
    for first in range(0, rows, size):
        piece = {name: array[first : first + size] for name, array in arrays.items()}
        own = {} if first else {**facts, "frames": rows, "piece": size}
        yield shards.array_sample(_piece_id(id_, first), piece, **own)


def _piece_id(id_: str, first: int) -> str:
    return f"{id_}\0{first}" if first else id_


def piece_ids(stored: ShardSet, id_: str, rows: slice = slice(None)) -> list[str]:
    facts = stored.entries[id_].facts
    if "piece" not in facts:
        return [id_]
    size, (first, stop, _) = facts["piece"], rows.indices(facts["frames"])
    return [_piece_id(id_, start) for start in range(first - first % size, stop, size)]


@dataclass
class StoredFeatures:
    shards: ShardSet

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self.shards.entries.values())

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[Arrays]:
        wanted = list(zip(ids, stretches or [slice(None)] * len(ids), strict=True))
        names = [piece_ids(self.shards, id_, rows) for id_, rows in wanted]
        pieces, found = iter(self.shards.read_arrays([n for own in names for n in own])), []
        for (id_, rows), own in zip(wanted, names, strict=True):
            arrays, *more = (next(pieces) for _ in own)
            if more:
                arrays = {n: np.concatenate([p[n] for p in (arrays, *more)]) for n in arrays}
            if rows.stop is not None:
                size = self.shards.entries[id_].facts.get("piece", rows.stop)
                first = rows.start % size
                arrays = _cut(arrays, slice(first, first + rows.stop - rows.start))
            found.append(arrays)
        return found


def _cut(arrays: Mapping[str, Any], rows: slice) -> dict[str, Any]:
    return {name: array[rows] for name, array in arrays.items()}


class ResidentFeatures:
    """Each sample moves to the device when it is first read."""

    def __init__(self, source: Features, device: torch.device) -> None:
        self.source, self.device, self.nbytes = source, device, source.nbytes
        self._kept: dict[str, dict[str, Tensor]] = {}

    def keep(self, ids: Sequence[str]) -> None:
        new = [id_ for id_ in dict.fromkeys(ids) if id_ not in self._kept]
        for id_, arrays in zip(new, self.source.read_arrays(new), strict=True):
            own = {name: torch.tensor(rows, device=self.device) for name, rows in arrays.items()}
            self._kept.setdefault(id_, own)  # another thread's may be in use

    def read_arrays(
        self, ids: Sequence[str], stretches: Stretches = None
    ) -> list[dict[str, Tensor]]:
        self.keep(ids)
        kept = [self._kept[id_] for id_ in ids]
        return list(map(_cut, kept, stretches)) if stretches else kept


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

    def features(self, source: Features, ids: Sequence[str]) -> Features:
        """Every worker takes all of `ids` at once, since each epoch deals it other samples."""
        if not self._claim(source.nbytes):
            return source
        resident = ResidentFeatures(source, self.device)
        for start in range(0, len(ids), 256):
            resident.keep(ids[start : start + 256])
        return resident

    def table(self, table: np.ndarray) -> np.ndarray | Tensor:
        return torch.tensor(table, device=self.device) if self._claim(table.nbytes) else table
