"""Features that are computed as they are read, by towers that are being tuned.

They stand in for cached features, so a task makes its batches and evaluates as it always does.
Gradients are cached: a batch goes through a tower in passes that keep only their outputs, the loss
is taken over all of them, and each pass is then run again for its own backward. So memory depends
on the pass, and not on the batch.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from crossreel.core import shards
from crossreel.core.backbones.backbone import Side
from crossreel.core.backbones.encoder import Jpeg
from crossreel.core.backbones.towers import FrameStates, Tokens
from crossreel.core.backbones.tuning import TunedBackbone
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache, cache_limit
from crossreel.core.data.features import Features, Stretches, in_pieces
from crossreel.core.data.frame_shards import jpegs_in
from crossreel.core.media import images
from crossreel.core.models.packing import pack
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.shards import Sample, ShardSet
from crossreel.core.types import Arrays

Frame = tuple[str, int]
"""A video or image, and the number of a frame of it."""
_STATES_PER_PIECE, _LOWER_BATCH = 4, 16


class Frames(Protocol):
    """Where the image tower's input comes from."""

    def count(self, id_: str) -> int: ...

    def jpegs(self, ids: Sequence[str]) -> Iterable[Sequence[Jpeg]]: ...

    def first(self) -> str:
        """The id of any one."""


@dataclass
class StoredFrames:
    shards: ShardSet

    def count(self, id_: str) -> int:
        return self.shards.entries[id_].facts["frames"]

    def jpegs(self, ids: Sequence[str]) -> Iterable[Sequence[Jpeg]]:
        return map(jpegs_in, self.shards.read_ahead(ids))

    def first(self) -> str:
        return next(iter(self.shards.entries))


@dataclass
class Tuner:
    cache: FeatureCache
    frames: Frames
    pass_size: int
    """Frames, or texts, that go through a tower at a time."""
    in_lockstep: bool = False
    """Whether all workers must make equally many passes, as under ZeRO 3."""
    augment_seed: int | None = None

    def __post_init__(self) -> None:
        self.encoder, self.world = self.cache.encoder, self.cache.world
        self.towers: TunedBackbone | None = None
        self.epoch: int | None = None
        self.states: dict[Side, CachedFeatures] = {}

    @contextmanager
    def using(self, towers: TunedBackbone | None, epoch: int | None = None) -> Iterator[None]:
        """Give `epoch` for a training step. With no towers, reads give the frozen features."""
        before, self.towers, self.epoch = (self.towers, self.epoch), towers, epoch
        try:
            yield
        finally:
            self.towers, self.epoch = before

    def cache_lower_layers(
        self, towers: TunedBackbone, keys: dict[str, str], texts: Sequence[str]
    ) -> None:
        """Run the layers that stay frozen once, where their output fits the cache."""
        folder = self.cache.folder
        if not isinstance(folder, Path):
            return
        room = self.world.on_leader(lambda: min(cache_limit(), _free_bytes(folder)) / 2)

        def lower_frames(ids: Sequence[str]) -> Iterator[Iterator[Sample]]:
            frames = (jpeg for own in self.frames.jpegs(ids) for jpeg in own)
            rows = (
                row
                for batch in batched(frames, _LOWER_BATCH)
                for row in zip(
                    *self._lower(towers.frozen_frames, self.encoder.pixels(batch)),
                    strict=True,
                )
            )
            for id_ in ids:
                own = [next(rows) for _ in range(self.frames.count(id_))]
                arrays = dict(
                    zip(FrameStates._fields, map(np.stack, zip(*own, strict=True)), strict=True)
                )
                yield in_pieces(keys[id_], arrays, _STATES_PER_PIECE)

        def lower_texts(own: Sequence[str]) -> Iterator[list[Sample]]:
            for batch in batched(own, _LOWER_BATCH):
                (states,) = self._lower(
                    lambda t: [towers.frozen_texts(t)], self.encoder.tokenize(batch)
                )
                for text, hidden in zip(batch, states, strict=True):
                    yield [shards.array_sample(text, {"hidden": hidden})]

        def fill(side: Side, keys: dict[str, str], encode: Any, counts: dict[str, int]) -> None:
            nonlocal room
            smallest = min(counts, key=counts.__getitem__)
            sample = sum(len(f) for own in next(encode([smallest])) for f in own.fields.values())
            if (size := sample / counts[smallest] * sum(counts.values())) <= room:
                room -= size
                made_by = self.encoder.key(
                    self.encoder.taps, self.encoder.max_tokens, towers.splits[side]
                )
                stored = CachedFeatures(
                    self.cache, folder / f"{side}-states-{made_by}", keys, encode
                )
                per_shard = max(1, 1024 * len(counts) // sum(counts.values()))
                self.states[side] = stored.fill(f"the frozen {side} layers", per_shard, self.world)

        if towers.splits.get("vision") and keys and self.augment_seed is None:
            counts = {id_: self.frames.count(id_) for id_ in keys}
            fill("vision", keys, lower_frames, counts)
        if towers.splits.get("text") and texts:
            by_length = sorted(set(texts), key=lambda text: (-len(text), text))
            fill(
                "text", {text: text for text in by_length}, lower_texts, dict.fromkeys(by_length, 1)
            )

    def _lower(self, run: Callable[[Any], Sequence[Tensor]], inputs: Any) -> list[np.ndarray]:
        device = self.encoder.device
        with torch.no_grad(), hardware.autocast(device, self.encoder.bf16):
            return [own.half().cpu().numpy() for own in run(move(inputs, device))]

    def read_videos(self, ids: Sequence[str], stretches: Stretches) -> list[dict[str, Any]]:
        """A frame that several samples share goes through the tower once."""
        wanted = [
            [(id_, number) for number in range(self.frames.count(id_))[rows]]
            for id_, rows in zip(ids, stretches or [slice(None)] * len(ids), strict=True)
        ]
        distinct = sorted({frame for own in wanted for frame in own})
        row_of = {frame: row for row, frame in enumerate(distinct)}
        inputs = self._frame_states if "vision" in self.states else self._pixels(distinct)
        embedding, taps = self._in_passes(self._tower.encode_frames, inputs, distinct)
        rows = [slice(row_of[own[0]], row_of[own[-1]] + 1) for own in wanted]
        return [{"embedding": embedding[own], "taps": taps[own]} for own in rows]

    def _pixels(self, frames: Sequence[Frame]) -> Callable[[Sequence[Frame]], tuple[Tensor]]:
        ids, epoch = list(dict.fromkeys(id_ for id_, _ in frames)), self.epoch
        wanted = set(frames)
        jpegs: dict[Frame, bytes] = {}
        for id_, own in zip(ids, self.frames.jpegs(ids), strict=True):
            numbered = (((id_, number), jpeg) for number, jpeg in enumerate(own))
            jpegs |= {frame: bytes(jpeg) for frame, jpeg in numbered if frame in wanted}

        def decode(frame: Frame) -> Tensor:
            if epoch is None or self.augment_seed is None:
                return self.encoder.pixels([jpegs[frame]])
            video = int(storage.digest(os.fsencode(frame[0])), 16)
            rng = np.random.default_rng([self.augment_seed, epoch, video])
            return self.encoder.pixels([jpegs[frame]], images.random_alteration(rng))

        return lambda some: (torch.cat(list(map_ahead(decode, some, usable_cores()))),)

    def _frame_states(self, frames: Sequence[Frame]) -> tuple[FrameStates]:
        ids, rows = [id_ for id_, _ in frames], [slice(n, n + 1) for _, n in frames]
        arrays = self.states["vision"].read_arrays(ids, rows)
        return (
            FrameStates(*(pack([own[name] for own in arrays]) for name in FrameStates._fields)),
        )

    def read_texts(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        distinct = list(dict.fromkeys(texts))
        tokens, stored = self.encoder.tokenize(distinct), self.states.get("text")

        def inputs(rows: Sequence[int]) -> tuple[Tokens, Tensor | None]:
            own = Tokens(*(part[list(rows)] for part in tokens))
            if not stored:
                return own, None
            width, arrays = own.ids.shape[1], stored.read_arrays([distinct[row] for row in rows])
            return own, torch.stack([pack([found["hidden"][:width]], width) for found in arrays])

        embedding, states = self._in_passes(self._tower.encode_texts, inputs, range(len(distinct)))
        found = {
            text: {"embedding": embedding[row], "tokens": states[row, :length]}
            for row, (text, length) in enumerate(
                zip(distinct, tokens.attended.sum(1).tolist(), strict=True)
            )
        }
        return [found[text] for text in texts]

    @property
    def _tower(self) -> TunedBackbone:
        assert self.towers
        return self.towers

    def _in_passes(
        self,
        tower: Callable[..., Sequence[Tensor]],
        inputs: Callable[[Any], Any],
        items: Sequence[Any],
    ) -> list[Any]:
        """In a step, tensors with gradients. Otherwise arrays, as the cache would hold them."""
        device, is_step = self.encoder.device, self.epoch is not None
        passes = -(-len(items) // self.pass_size)
        if is_step and self.in_lockstep:
            passes = max(self.world.gather(passes))

        def run(some: Sequence[Any]) -> tuple[Tensor, ...]:
            with hardware.autocast(device, self.encoder.bf16):
                outputs = tower(*move(inputs(some or items[:1]), device))
            return tuple(own[: len(some)] for own in outputs)

        edges = [number * len(items) // passes for number in range(passes + 1)]
        with torch.set_grad_enabled(is_step):
            again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            # The last pass's backward comes first, so its activations may as well stay.
            parts = [
                (again if is_step and b < len(items) else run)(items[a:b])
                for a, b in pairwise(edges)
            ]
            outputs = [torch.cat(part) for part in zip(*parts, strict=True)]
        return outputs if is_step else [own.half().cpu().numpy() for own in outputs]


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


@dataclass
class TunedFeatures:
    """One tower's."""

    tuner: Tuner
    side: Side
    frozen: Features
    nbytes = 2**62  # they change with every step, so no device may keep them

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[Arrays]:
        if not self.tuner.towers or self.side not in self.tuner.towers.splits or not len(ids):
            return self.frozen.read_arrays(ids, stretches)
        return (
            self.tuner.read_texts(ids)
            if self.side == "text"
            else self.tuner.read_videos(ids, stretches)
        )
