"""The MATLAB feature files of the cross-modal literature, v5 and v7.3."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from crossreel.core.formats.splits import split_named
from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.runtime.text import memory_bytes

UNSPLIT = "all"
MAX_VALUES = 1 << 33
_SPLITS = {"tr": "train", "va": "val", "te": "test", "all": UNSPLIT}
_ROLES = {
    "images": "i|img|imgs|image|images",
    "texts": "t|txt|txts|text|texts",
    "labels": "l|((img|txt|image|text)_)?(lab|labs|label|labels)",
}
_UNSPLIT_NAMES = {"XAll": "images", "YAll": "texts", "LAll": "labels"}
_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2 << 20, 512 << 20
_BYTES_PER_ROW = 1000  # a sample's labels and its line in DATA


class Matrix:
    """A variable, whose rows are read, or made dense, only when they are sliced."""

    def __init__(self, file: Path, name: str, stored: Any, turned: bool = False) -> None:
        self.file, self.name, self._stored, self._turned = file, name, stored, turned
        self.shape: tuple[int, ...] = stored.shape[::-1] if turned else stored.shape
        self._first, self._block = 0, np.empty((0, 0))

    def __len__(self) -> int:
        return self.shape[0]

    def transposed(self) -> "Matrix":
        return Matrix(self.file, self.name, self._stored, not self._turned)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        if not self._first <= start <= stop <= self._first + len(self._block):
            # Reading ahead by a whole chunk spares unpacking that chunk for each slice.
            row_bytes = self.shape[1] * self._stored.dtype.itemsize
            chunk = (getattr(self._stored, "chunks", None) or (1, 1))[self._turned]
            ahead = min(max(_BLOCK_BYTES, chunk * row_bytes), _MOST_BLOCK_BYTES) // row_bytes
            span = slice(start, max(stop, start + ahead))
            with _reading(self.file):
                block = self._stored[:, span].T if self._turned else self._stored[span]
                self._block = block.toarray() if scipy.sparse.issparse(block) else block
            self._first = start
        wanted = self._block[start - self._first : stop - self._first]
        if stop == len(self):
            self._block = np.empty((0, 0))
        return wanted


class Part(NamedTuple):
    split: str
    images: Matrix
    texts: Matrix
    labels: list[list[str]]


def read_mat(files: list[Path]) -> list[Part]:
    source = files[0] if len(files) == 1 else files[0].parent
    found: dict[str, dict[str, list[Matrix]]] = {}
    unread: list[str] = []
    for file in files:
        for name, matrix in _variables(file):
            split, role = _meaning(name)
            if matrix is None:
                unread.append(name)
                continue
            others = found.setdefault(split, {}).setdefault(role, [])
            for other in others:
                require(
                    role == "labels" and other.name != name,
                    f"{name} in {file} and {other.name} in {other.file} are both the {split} "
                    f"{role}. Keep one.",
                )
            others.append(matrix)
    names = [m.name for roles in found.values() for own in roles.values() for m in own]
    require(
        list(found) == [UNSPLIT] or ("train" in found and UNSPLIT not in found),
        f"{source}: expected one of I_tr/T_tr/L_tr, train_img/train_txt/train_lab and "
        f"XAll/YAll/LAll, and found {', '.join([*names, *unread][:20]) or 'no variables'}.",
    )
    for name in unread:
        split = _meaning(name)[0]
        require(
            split in ("", UNSPLIT, *found),
            f"{source}: {name} is about the {split} split, and is not read. Store that split as "
            f"{split}_img, {split}_txt and {split}_lab, or remove the variable.",
        )
    order = [split for split in ("train", "val", "test", "database", UNSPLIT) if split in found]
    parts, widths = zip(*(_part(source, split, found[split]) for split in order), strict=True)
    for part, own in zip(parts, widths, strict=True):
        require(
            own == widths[0],
            f"{source}: image, text and label widths are {own} in {part.split} and {widths[0]} in "
            f"{order[0]}. Use features from one extractor, and labels in one form.",
        )
    return list(parts)


def _meaning(name: str) -> tuple[str, str]:
    """The split and the role that a name such as I_tr or test_img_lab gives, as far as it does."""
    if name in _UNSPLIT_NAMES:
        return UNSPLIT, _UNSPLIT_NAMES[name]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().split("_")
    for position, word in enumerate(words):
        if split := _SPLITS.get(word) or split_named(word):
            rest = "_".join(words[:position] + words[position + 1 :])
            return split, next((r for r, names in _ROLES.items() if re.fullmatch(names, rest)), "")
    return "", ""


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"Cannot read {file}: {first_line(error)}. Check the file.") from error


def _variables(file: Path) -> Iterator[tuple[str, Matrix | None]]:
    """Each name, with its matrix if the name is understood."""
    with _reading(file):
        if is_hdf5 := h5py.is_hdf5(file):
            group = h5py.File(file)  # it closes when its last matrix is dropped
            names = list(group)
            stored = {name: _from_hdf5(group, name) for name in names if all(_meaning(name))}
        else:
            names = [name for name, _, _ in scipy.io.whosmat(file)]
            stored = scipy.io.loadmat(file, variable_names=[n for n in names if all(_meaning(n))])
    for name in names:
        if (array := stored.get(name)) is None:
            yield name, None
            continue
        require(
            array.ndim == 2 and all(array.shape) and array.dtype.kind in "biuf",
            f"{file}: {name} is not a matrix of numbers. Give features, one row a sample.",
        )
        require(
            np.prod(array.shape, dtype=float) <= MAX_VALUES,
            f"{file}: {name} has over {MAX_VALUES:,} values. Use fewer samples or features.",
        )
        if scipy.sparse.issparse(array):
            yield name, Matrix(file, name, array.tocsr())
        else:
            yield name, Matrix(file, name, array, turned=is_hdf5)  # MATLAB stores columns first


def _from_hdf5(group: Any, name: str) -> Any:
    item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if isinstance(item, h5py.Group):
        data, rows, starts = (_from_hdf5(item, part)[()].ravel() for part in ("data", "ir", "jc"))
        shape = int(item.attrs["MATLAB_sparse"]), len(starts) - 1
        matrix = scipy.sparse.csc_matrix((data, rows.astype(int), starts.astype(int)), shape)
        matrix.check_format()
        return matrix
    if item is None or item.external or item.is_virtual:
        raise ValueError(f"{name} refers to another file")
    return item


def _part(source: Path, split: str, roles: dict[str, list[Matrix]]) -> tuple[Part, list[int]]:
    """A split, and the widths of its three matrices."""
    beside = " and ".join(own[0].name for own in roles.values())
    for role in _ROLES:
        require(
            role in roles,
            f"{source}: the {role} that go with {beside} are missing. Add them, or give the "
            "folder that holds all the files.",
        )
    stored = [matrix for role in _ROLES for matrix in roles[role]]
    for turns in sorted(product((False, True), repeat=len(stored)), key=sum):  # as stored first
        fitted = [m.transposed() if turn else m for m, turn in zip(stored, turns, strict=True)]
        if len({len(matrix) for matrix in fitted}) == 1:
            images, texts, *labels = fitted
            names, *others = map(_label_names, labels)
            require(
                all(other == names for other in others),
                f"{source}: {labels[0].name} and {labels[-1].name} differ, so the rows are not "
                "pairs. Put images and texts in the same order.",
            )
            return Part(split, images, texts, names), [matrix.shape[1] for matrix in fitted[:3]]
    shapes = ", ".join(f"{matrix.name} is {matrix.shape}" for matrix in stored)
    raise UserError(f"{source}: the rows do not line up: {shapes}. Give each one row a sample.")


def _label_names(labels: Matrix) -> list[list[str]]:
    place, most = f"{labels.file}: {labels.name}", memory_bytes() // _BYTES_PER_ROW
    require(len(labels) <= most, f"{place}: over {most:,} rows do not fit in memory. Use fewer.")
    names: list[list[str]] = []
    for start in range(0, len(labels), 4096):
        block = labels[start : start + 4096]
        if block.shape[1] == 1:
            known = block[np.isfinite(block)].astype(float)
            require((known == known.round()).all(), f"{place} must hold whole class numbers.")
            names += [[str(int(label))] if np.isfinite(label) else [] for label in block[:, 0]]
        else:
            require(
                np.isin(np.nan_to_num(block), (-1, 0, 1)).all(),
                f"{place} must be one column of class numbers, or a 0 or 1 for each class.",
            )
            names += [[str(column) for column in np.flatnonzero(row > 0)] for row in block]
    return names
