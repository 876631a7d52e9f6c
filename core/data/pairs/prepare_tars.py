"""`crossreel prepare pairs` on WebDataset tars: check every pair, and write an index of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.data import dataset
from crossreel.core.data.frame_shards import check_skipped
from crossreel.core.data.pairs import tars
from crossreel.core.data.pairs.prepare import MOST_CARVED
from crossreel.core.formats.tar_pairs import TarPair, read_tar
from crossreel.core.media import images
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import map_ahead, usable_cores
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import Sample, ShardSet

_PAIRS_PER_BLOCK, _BYTES_PER_BLOCK = 1024, 1 << 26
_CHECKED_SIDE = 16  # a JPEG is then decoded at an eighth of its size


def prepare_tars(
    sources: Mapping[Location, str], out: Location, frame_size: int, max_skipped: float
) -> None:
    """`sources` gives each tar's split, where its name says one."""
    sampling, progress = Sampling(None, frame_size), Progress("Indexing tars", len(sources))
    states = dict(zip(sources, map_ahead(_state, sources, 32), strict=True))
    places = {out / "tars" / f"{number:06d}.tar": tar for number, tar in enumerate(sources)}

    def index_one(shard: Location) -> None:
        tar = places[shard]
        facts = {"tar": str(tar), "state": states[tar]}
        if not _is_current(shard, facts):
            skipped: dict[str, str] = {}
            blocks = _blocks(shard.stem, _usable(tar, sources[tar], skipped), facts)
            shards.write_shard(shard, blocks, skipped)

    with dataset.preparing(out):
        for _ in map_ahead(index_one, places, usable_cores()):
            progress.advance()
        index = ShardSet(list(places))
        blocks = {id_: entry.facts["pairs"] for id_, entry in index.entries.items() if entry.facts}
        total = sum(blocks.values()) + len(index.skipped)
        require(total, f"{next(iter(sources))} holds no samples. Check --source.")
        check_skipped(index.skipped, total, max_skipped)
        say_some("Samples skipped", [f"{name}: {why}" for name, why in index.skipped.items()])
        finish_index(out, index, list(blocks), sampling)


def _state(tar: Location) -> str:
    require(storage.exists(tar), f"{tar} does not exist. Check --source.")
    return storage.file_state(tar) if isinstance(tar, Path) else str(tar.fs.ukey(tar.path))


def _is_current(shard: Location, facts: Mapping[str, str]) -> bool:
    """Whether an interrupted run has indexed this tar, as it is now."""
    with suppress(UserError):
        return any(facts.items() <= own.facts.items() for own in ShardSet([shard]).entries.values())
    return False


def _usable(tar: Location, split: str, skipped: dict[str, str]) -> Iterator[TarPair]:
    for pair in read_tar(tar, split):
        if isinstance(pair, tuple):
            skipped[f"{tar}, {pair[0]}"] = pair[1]
            continue
        try:
            images.read_image(pair.image, _CHECKED_SIDE)
        except images.Unreadable as error:
            skipped[f"{tar}, {pair.key}"] = str(error)
        else:
            yield pair


def _blocks(name: str, pairs: Iterator[TarPair], facts: Mapping[str, str]) -> Iterator[Sample]:
    """A block spans few enough bytes to be fetched by one request."""
    for number, first in enumerate(pairs):
        rows, texts = [], []
        sets: dict[tuple[str, ...], int] = {}
        for pair in chain([first], pairs):
            label_set = sets.setdefault(tuple(pair.labels), len(sets))
            place = pair.offset, len(pair.image), tars.content_number(pair.image)
            rows.append((*place, len(pair.captions), label_set, tars.SPLITS.index(pair.split)))
            texts.append([pair.key, pair.captions])
            if len(rows) == _PAIRS_PER_BLOCK or pair.offset - first.offset > _BYTES_PER_BLOCK:
                break
        records = np.array(rows, tars.RECORD)
        yield from tars.block_samples(
            f"{name}-{number}", records, list(sets), texts, pairs=len(rows), **facts
        )


def finish_index(out: Location, index: ShardSet, blocks: Sequence[str], sampling: Sampling) -> None:
    carved_below = _carve(index, blocks)
    splits: dict[str, list[dict[str, Any]]] = defaultdict(list)
    contents: dict[str, dict[str, str]] = defaultdict(dict)
    for block, (records, _) in zip(
        blocks, tars.read_blocks(index, blocks, carved_below), strict=True
    ):
        for number in np.unique(records["split"]):
            split, own = tars.SPLITS[number], np.flatnonzero(records["split"] == number)
            splits[split].append({"block": block, "pairs": len(own)})
            if split == "test" or (split == "val" and not carved_below):
                tar, texts = index.entries[block].facts["tar"], tars.read_texts(index, block)
                contents[split] |= {
                    f"{tar}, {texts[n][0]}": str(records["content"][n]) for n in own
                }
    require("train" in splits, "The tars have no training sample. Check their splits.")
    evaluated = {int(content) for own in contents.values() for content in own.values()}
    trained = {
        str(content): str(content)
        for records, _ in tars.read_blocks(index, blocks if evaluated else [], carved_below)
        for content in evaluated.intersection(records["content"][records["split"] == 0].tolist())
    }
    dataset.finish(
        out,
        "pairs",
        [index],
        {split: splits[split] for split in tars.SPLITS if split in splits},
        sampling=asdict(sampling),
        carved_below=carved_below,
        overlap=dataset.report_overlap({"train": trained, **contents}),
    )


def _carve(index: ShardSet, blocks: Sequence[str]) -> int:
    """With no val split, the content number below which lie a tenth of the training images."""
    smallest = np.empty(0, np.uint64)
    for records, _ in tars.read_blocks(index, blocks):
        if (records["split"] == tars.SPLITS.index("val")).any():
            return 0
        own = records["content"][records["split"] == 0]
        is_full = len(smallest) == 10 * MOST_CARVED
        smallest = np.union1d(smallest, own[own < smallest[-1]] if is_full else own)[
            : 10 * MOST_CARVED
        ]
    if len(smallest) < 2:
        return 0
    count = max(1, round(len(smallest) / 10))
    say(f"No val split was given: holding out {count} images.")
    return int(smallest[count])
