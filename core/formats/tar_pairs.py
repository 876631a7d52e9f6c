"""Image-text pairs in WebDataset tars, as img2dataset writes them.

Members are grouped by `webdataset`. Its openers and decoders, which can run a shell and unpickle,
are never used.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from crossreel.core.formats.pair_sources import parse_labels
from crossreel.core.formats.splits import parse_split, split_named
from crossreel.core.formats.text_files import parse_texts
from crossreel.core.media.listing import IMAGE_SUFFIXES
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location

_MOST_TARS = 1_000_000
_LARGEST_MEMBER = 1 << 28
_COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
_CAPTION_KEYS = ("captions", "caption", "text")


@dataclass
class TarPair:
    key: str
    image: bytes
    offset: int
    """The image's, in the tar."""
    captions: list[str]
    labels: list[str]
    split: str


def find_tars(source: str) -> dict[Location, str]:
    """The tars that `source` names, each with the split that its name gives. Empty for a
    source of another kind."""
    require(
        not source.startswith("pipe:"),
        f"'{source}' is a command, and none is run. Give the tars' folder, pattern or URL.",
    )
    require(
        not source.lower().endswith(_COMPRESSED),
        f"{source} is compressed, so its images cannot be read where they lie. Decompress it.",
    )
    if not source.lower().removesuffix("}").endswith(".tar"):
        folder = storage.locate(source)
        tars = _tars_in(folder) if storage.exists(folder) and folder.is_dir() else []
    else:
        try:
            names = list(islice(braceexpand(source, escape=False), _MOST_TARS + 1))
        except ValueError:  # a lone brace is part of the name
            names = [source]
        require(len(names) <= _MOST_TARS, f"{source} names over {_MOST_TARS:,} tars. Check it.")
        tars = [storage.locate(name) for name in dict.fromkeys(names)]
    splits = {tar: _split_of(tar) for tar in tars}
    if len(named := {*splits.values()}) == 1 and not named & {"", "train"}:
        say(f"All of {source} is named {named.pop()}, so it is taken as the training split.")
        return dict.fromkeys(tars, "")
    return splits


def _tars_in(folder: Location, is_top: bool = True) -> list[Location]:
    """Those in the folder, or in its train/, val/ and test/. A folder with a manifest has none:
    its tars are archives of something else."""
    names = [name for name in storage.names_in(folder) if not name.startswith(".")]
    stems = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    others = (name.rpartition(".") for name in names)
    if any(
        kind in ("jsonl", "csv", "tsv", "mat", "xlsx") and stem not in stems
        for stem, _, kind in others
    ):
        return []
    found = [folder / f"{stem}.tar" for stem in sorted(stems)]
    for name in names:
        if is_top and split_named(name) and (folder / name).is_dir():
            found += _tars_in(folder / name, is_top=False)
    return found


def _split_of(tar: Location) -> str:
    """From 'cc3m-validation-0003.tar', or else from 'val/00003.tar'."""
    words = re.split(r"[-_. ]", tar.stem)
    named = [split for split in map(split_named, words) if split not in ("", "database")]
    return named[-1] if named else split_named(tar.parent.name)


class _Ranges(io.RawIOBase):
    """A file, read from start to end by requests that ride out a store's outage."""

    def __init__(self, path: Location) -> None:
        self.path, self.size, self.position = path, storage.size_of(path), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self.size - self.position)
        content = storage.read_range(self.path, self.position, size) if size else b""
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def _members(path: Location) -> Iterator[dict[str, Any]]:
    """In the form that `group_by_keys` takes. Each one's data is its offset and its content."""
    stream = io.BufferedReader(_Ranges(path), 1 << 23)
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or it keeps them all
            name = member.name.rpartition("/")[2]
            if member.isreg() and not member.issparse() and not name.startswith((".", "__")):
                file = tar.extractfile(member) if member.size <= _LARGEST_MEMBER else None
                data = member.offset_data, file.read() if file else b""
                yield {"fname": member.name, "data": data, "__url__": str(path)}
        # tarfile takes a cut between members, or a damaged header, for the end.
        if storage.read_range(path, tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")


def read_tar(path: Location, split: str) -> Iterator[TarPair | tuple[str, str]]:
    """Each pair, or a sample's key and why it is none. A sample's own split comes first."""
    from webdataset.tariterators import group_by_keys

    try:
        for sample in group_by_keys(_members(path)):
            key, members = sample["__key__"], {n: own for n, own in sample.items() if n[:2] != "__"}
            try:
                yield _pair(key, members, split)
            except (ValueError, TypeError, RecursionError) as error:
                yield key, first_line(error)
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist. Check --source.") from error
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"{path} is no whole, uncompressed tar of samples: {first_line(error)[:200]}. Make or "
            "copy it again, or leave it out of --source."
        ) from error


def _pair(key: str, members: Mapping[str, tuple[int, bytes]], split: str) -> TarPair:
    pictures = [name for name in members if f".{name}" in IMAGE_SUFFIXES]
    if len(pictures) != 1:
        raise ValueError(f"it has {len(pictures)} images among its members {', '.join(members)}")
    texts = {
        n: members[n][1].decode("utf-8-sig").strip() for n in ("txt", "json", "cls") if n in members
    }
    facts = json.loads(texts.get("json") or "{}")
    if not isinstance(facts, dict):
        raise ValueError("its json is no object")
    stated = next((facts[name] for name in _CAPTION_KEYS if facts.get(name)), "")
    # img2dataset repeats its one caption in the json. Other writers put a caption on each line.
    if (text := texts.get("txt")) and text != str(stated).strip():
        stated = [line for line in text.splitlines() if line.strip()]
    if not stated:
        raise ValueError("it has no caption, in a txt or in its json")
    labels = parse_labels(facts.get("labels", facts.get("label", texts.get("cls"))))
    if len(labels) > 1 and {*labels} <= {"-1", "0", "1"}:  # a flag for each class
        labels = [str(number) for number, flag in enumerate(labels) if flag == "1"]
    offset, image = members[pictures[0]]
    captions = parse_texts(stated, "caption", in_cell=False)
    split = parse_split(facts.get("split")) or split or "train"
    return TarPair(key, image, offset, captions, sorted({*labels}), split)
