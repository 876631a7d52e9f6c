"""Some entries of one kind, in files that never change: a shard, and a matrix of vectors."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, first_line
from crossreel.core.runtime.storage import Location

_ILL_FORMED = (ValueError, EOFError, LookupError, TypeError, SyntaxError, TokenError)


@dataclass
class Encoded:
    """What an index holds of one content."""

    sample: shards.Sample
    """What search needs of it once it is shortlisted. Its id is the content's key."""
    vectors: np.ndarray
    """One row for each of its clips, or lines, for the shortlist. There may be none."""

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(content))
            for name, content in self.sample.fields.items()
            if name.endswith(".npy")
        }

    @cached_property
    def lines(self) -> list[str]:
        return str(self.sample.fields["txt"], "utf-8").split("\n")


def _checksum(vectors: np.ndarray) -> str:
    return storage.digest(vectors.reshape(-1).view(np.uint8).data)[:16]


@dataclass(eq=False)
class Segment:
    shard: Location
    kind: str
    keys: list[str]
    rows: list[int]
    checksums: list[str] | None
    """Of each entry's vectors. Version 1 kept none."""
    damaged: set[int] = field(default_factory=set)
    """The positions of the entries found so far to be damaged."""

    @classmethod
    def write(cls, shard: Location, kind: str, entries: Sequence[Encoded]) -> "Segment":
        matrices = [np.ascontiguousarray(entry.vectors, np.float16) for entry in entries]
        filled = [own for own in matrices if len(own)] or [np.empty((0, 0), np.float16)]
        shards.write_shard(shard, (entry.sample for entry in entries))
        with storage.atomic_writer(shard.with_suffix(".npy")) as out:
            np.save(out, np.concatenate(filled))
        keys = [entry.sample.id for entry in entries]
        return cls(shard, kind, keys, [*map(len, matrices)], [*map(_checksum, matrices)])

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "keys", "rows", "checksums")}

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.rows])

    @contextmanager
    def _noting_damage(self, positions: Iterable[int]) -> Iterator[None]:
        """An outage or a refusal is no damage: an update would throw good entries away."""
        try:
            yield
        except (*_ILL_FORMED, OSError, UserError) as error:
            cause = error.__cause__ or error
            if not isinstance(cause, (*_ILL_FORMED, FileNotFoundError, UserError)):
                raise UserError(
                    f"Cannot read {self.shard.with_suffix('.*')}: {first_line(error)}. Check its "
                    "disk, or delete those files and run `crossreel index` to make them again."
                ) from error
            self.damaged.update(positions)

    @cached_property
    def vectors(self) -> np.ndarray:
        """Read whole, so that they stay as checked whatever then happens to the file. No rows if
        it is damaged."""
        path = self.shard.with_suffix(".npy")
        with self._noting_damage(range(len(self.keys))):
            if isinstance(path, Path):  # a map refuses a header that claims more than is there
                np.load(path, mmap_mode="r")
            matrix = np.load(
                path if isinstance(path, Path) else io.BytesIO(storage.read_bytes(path))
            )
            if matrix.dtype != np.float16 or matrix.ndim != 2 or len(matrix) != self.offsets[-1]:
                raise ValueError("not the matrix that was written")
            for position, own in enumerate(np.split(matrix, self.offsets[1:-1])):
                if self.checksums and _checksum(own) != self.checksums[position]:
                    self.damaged.add(position)
            if len(self.damaged) < len(self.keys):
                return matrix
        return np.empty((0, 0), np.float16)

    @cached_property
    def _samples(self) -> tuple[shards.ShardSet, list[str]]:
        samples = shards.ShardSet([self.shard])
        return samples, list(samples.entries)

    def read(self, position: int) -> Encoded | None:
        """None if the entry is damaged."""
        vectors = self.vectors[self.offsets[position] : self.offsets[position + 1]]
        if position not in self.damaged:
            with self._noting_damage(range(len(self.keys))):
                samples, ids = self._samples
                with self._noting_damage([position]):
                    fields = {name: bytes(own) for name, own in samples.read(ids[position]).items()}
                    facts = samples.entries[ids[position]].facts
                    return Encoded(shards.Sample(self.keys[position], fields, facts), vectors)
        return None

    def unloaded(self) -> "Segment":
        """To walk over an index that is larger than memory."""
        return replace(self, damaged=self.damaged)
