"""The splits that files name themselves, and Hugging Face's folder for each."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say
from crossreel.core.types import Query

_SPLITS = {
    "train": "train|training|restval|trainval",
    "val": "val|valid|validate|validation|dev",
    "test": "test|testing|query|eval|evaluation",
    "database": "database|db|retrieval|gallery",
}
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@lru_cache(256)
def split_named(name: str) -> str:
    """The split that 'Validation', 'val_1' or 'train2017' means, or nothing."""
    stem = re.sub(
        r"[-_ ]?(\d+|set|public)$", "", unicodedata.normalize("NFKC", name).strip(" .").lower()
    )
    return next((split for split, names in _SPLITS.items() if re.fullmatch(names, stem)), "")


def parse_split(value: Any) -> str:
    """Nothing for a blank."""
    name = "" if value is None else str(value).strip()
    if name and not split_named(name):
        raise ValueError(
            f"the split '{name}' is none of {', '.join(_SPLITS)}; if the column holds something "
            "else, pass it over with --columns 'ignore=COLUMN'"
        )
    return split_named(name)


def metadata_files(folder: Path) -> list[tuple[Path, str, str]]:
    """(file, what to put before its file names, its split) for a Hugging Face folder."""
    found = []
    for pattern in ("", "*/", "*/*/"):
        for file in sorted(f for name in _METADATA for f in folder.glob(pattern + name)):
            parts = file.parent.relative_to(folder).parts
            if not any(part.startswith(".") for part in parts):
                split = next(filter(None, map(split_named, parts)), "")
                found.append((file, "".join(f"{part}/" for part in parts), split))
    folders = [file.parent for file, _, _ in found]
    for parent in folders:
        require(folders.count(parent) == 1, f"{parent} has two metadata files. Keep one.")
    return found


def assign_splits(
    files: Mapping[str, Path], read: Callable[[Path], list[tuple[str, Query]]], what: str
) -> dict[str, list[Query]]:
    """Each split's queries. A file that names several splits also supplies those not given."""
    splits: dict[str, list[Query]] = {split: [] for split in files}
    read, supplied = cache(read), set()
    for given, path in files.items():
        rows = read(path)
        named = {own for own, _ in rows}
        require("database" not in named, f"{path}: only pairs have a database split. Rename it.")
        as_given = len(named) == 1 and (given != "train" or named == {"train"})
        for own in sorted(named):
            part = [query for split, query in rows if split == own]
            unnamed_is_here = given == "train" or path != files.get("train")
            if as_given or own == given or (own == "" and unnamed_is_here):
                splits[given] += map(copy, part) if path in supplied else part
            elif own and own not in files and path not in supplied:
                splits.setdefault(own, []).extend(part)
            elif own in files and files[own] != path:
                say(f"{path}: {len(part):,} {own} rows are left out, as {files[own]} is given.")
        supplied.add(path)
        others = f", only {' and '.join(sorted(named))}" if named else ""
        remedy = ", or pass its splits over with --columns 'ignore=COLUMN'" if named else ""
        require(
            splits[given],
            f"{path} holds no {given} {what}{others}. Check that it is the right file{remedy}.",
        )
    return splits
