"""`crossreel prepare pairs`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.data import dataset
from crossreel.core.data.frame_shards import Decoder, check_skipped, content_of, write_frame_shards
from crossreel.core.formats import pair_sources
from crossreel.core.formats.pair_sources import LabelledPair
from crossreel.core.media.listing import IMAGE_SUFFIXES, MediaFolder
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import ShardSet

_ROWS_PER_SAMPLE, _SAMPLES_PER_SHARD = 256, 32
MOST_CARVED = 2000


def prepare_pairs(
    source: Path,
    images: Path | None,
    out: Location,
    frame_size: int,
    max_skipped: float,
    decoder: Decoder,
    columns: str | None = None,
) -> None:
    require(source.exists(), f"{source} does not exist. Check --source.")
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    if mats := [file for file in files if file.suffix.lower() == ".mat"]:
        require(not columns, f"{mats[0]} has no columns. Drop --columns.")
        return _prepare_features(mats, out)
    pairs, folder = pair_sources.read_pairs(source, columns)
    require(
        any(pair.split == "train" for pair in pairs),
        f"{source} has no training sample. Check its splits.",
    )
    media, sampling = MediaFolder(images or folder, IMAGE_SUFFIXES), Sampling(None, frame_size)
    missing: dict[str, str] = {}
    for pair in pairs:
        if name := media.lookup(pair.image, pair.place):
            pair.image = name
        else:
            why = f"no file in {media.folder} ({pair.place}).{media.hint(pair.image)}"
            missing.setdefault(pair.image, why.rstrip("."))
    names = {pair.image for pair in pairs}
    check_skipped(missing, len(names), max_skipped)
    with dataset.preparing(out):
        frames = write_frame_shards(
            out / "frames",
            media.folder,
            names - {*missing},
            sampling,
            max_skipped,
            decoder,
            missing,
        )
        frames.skipped |= missing
        say_some("Images skipped", [f"{name}: {why}" for name, why in frames.skipped.items()])
        _finish(out, pairs, frames, content_of(frames, frames.entries), sampling=asdict(sampling))


def _carve(pairs: list[LabelledPair], split: str, content: dict[str, str]) -> None:
    train = [pair for pair in pairs if pair.split == "train"]
    held_out = dataset.carve(
        {p.image: content[p.image] for p in train if p.image in content}, split, MOST_CARVED
    )
    for pair in train:
        if pair.image in held_out:
            pair.split = split


def _finish(
    out: Location,
    pairs: list[LabelledPair],
    stored: ShardSet,
    content: dict[str, str],
    **facts: Any,
) -> None:
    if not any(pair.split == "val" for pair in pairs):
        _carve(pairs, "val", content)
    splits: dict[str, list[dict[str, Any]]] = {}
    for pair in pairs:
        row = {"image": pair.image, "captions": pair.captions, "labels": pair.labels}
        splits.setdefault(pair.split, []).append(row)
    overlap = dataset.report_overlap(
        {
            s: {row["image"]: content[row["image"]] for row in rows if row["image"] in content}
            for s, rows in splits.items()
        }
    )
    dataset.finish(out, "pairs", [stored], splits, overlap=overlap, **facts)


def _prepare_features(files: list[Path], out: Location) -> None:
    from crossreel.core.formats.features.mat_features import UNSPLIT, read_mat

    parts = read_mat(files)
    pairs: list[LabelledPair] = []
    for part in parts:
        split = "train" if part.split == UNSPLIT else part.split
        for row, labels in enumerate(part.labels, 1):
            pairs.append(
                LabelledPair(str(len(pairs)), labels, split, place=f"{part.split}, row {row}")
            )
    broken: list[int] = []
    content: dict[str, str] = {}

    def blocks() -> Iterator[shards.Sample]:
        first = 0
        for part in parts:
            for start in range(0, len(part.labels), _ROWS_PER_SAMPLE):
                with np.errstate(over="ignore"):
                    image, text = (
                        rows[start : start + _ROWS_PER_SAMPLE].astype(np.float32)
                        for rows in (part.images, part.texts)
                    )
                finite = np.isfinite(image).all(1) & np.isfinite(text).all(1)
                broken.extend((first + np.flatnonzero(~finite)).tolist())
                for row in np.flatnonzero(finite):
                    content[str(first + row)] = storage.digest(image[row].tobytes())
                yield shards.array_sample(str(first), {"image": image, "text": text})
                first += len(image)

    with dataset.preparing(out):
        stored = shards.write_shards(out / "features", blocks(), _SAMPLES_PER_SHARD)
        say_some(
            "Samples with NaN or infinite features, skipped",
            [pairs[row].place for row in broken],
        )
        stored.skipped = {str(row): "its features are not finite" for row in broken}
        if parts[0].split == UNSPLIT:
            _carve(pairs, "test", content)
        _finish(out, pairs, stored, content, sampling=None, rows=len(pairs))
