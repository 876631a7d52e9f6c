"""The MATLAB feature files of the cross-modal literature, v5 and v7.3."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from crossreel.core.runtime.errors import UserError, first_line, require

UNSPLIT = "all"
_NAMES = {
    "train": [("I_tr", "T_tr", "L_tr"), ("train_img", "train_txt", "train_lab")],
    "val": [("I_va", "T_va", "L_va"), ("val_img", "val_txt", "val_lab")],
    "test": [("I_te", "T_te", "L_te"), ("test_img", "test_txt", "test_lab")],
    "database": [("I_db", "T_db", "L_db"), ("database_img", "database_txt", "database_lab")],
    UNSPLIT: [("XAll", "YAll", "LAll")],
}
_KNOWN = [name for triples in _NAMES.values() for triple in triples for name in triple]
MAX_VALUES = 1 << 33


class Part(NamedTuple):
    split: str
    images: np.ndarray
    texts: np.ndarray
    labels: list[list[str]]


def read_mat(files: list[Path]) -> list[Part]:
    variables: dict[str, np.ndarray] = {}
    for file in files:
        for name, array in _variables(file):
            require(name not in variables, f"{name} is in {file} and in another file. Keep one.")
            require(
                array.ndim == 2 and array.size and array.dtype.kind in "biuf",
                f"{file}: {name} is not a matrix of numbers. Give features, one row a sample.",
            )
            variables[name] = array
    source = files[0] if len(files) == 1 else files[0].parent
    parts = [
        _part(source, split, triple, variables)
        for split, triples in _NAMES.items()
        for triple in triples
        if not variables.keys().isdisjoint(triple)
    ]
    splits = [part.split for part in parts]
    require(
        splits == [UNSPLIT] or ("train" in splits and len(set(splits) - {UNSPLIT}) == len(splits)),
        f"{source}: expected one of I_tr/T_tr/L_tr, train_img/train_txt/train_lab and "
        f"XAll/YAll/LAll, and found {', '.join(variables) or 'none of them'}.",
    )
    for part in parts:
        widths = [(p.images.shape[1], p.texts.shape[1]) for p in (part, parts[0])]
        require(
            widths[0] == widths[1],
            f"{source}: image and text widths are {widths[0]} in {part.split} and {widths[1]} in "
            f"{parts[0].split}. Use features from one extractor.",
        )
    return parts


def _variables(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    try:
        if h5py.is_hdf5(file):
            with h5py.File(file) as stored:
                yield from ((name, _from_hdf5(stored, name)) for name in _KNOWN if name in stored)
        else:
            for name, value in scipy.io.loadmat(file, variable_names=_KNOWN).items():
                if name in _KNOWN:
                    yield name, _dense(value)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"Cannot read {file}: {first_line(error)}. Check the file.") from error


def _dense(matrix: Any) -> np.ndarray:
    if np.prod(matrix.shape, dtype=float) > MAX_VALUES:
        raise ValueError(f"a matrix has over {MAX_VALUES:,} values")
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix[()]


def _from_hdf5(group: Any, name: str) -> np.ndarray:
    """MATLAB stores columns first."""
    item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if isinstance(item, h5py.Group):
        data, rows, starts = (_from_hdf5(item, part).ravel() for part in ("data", "ir", "jc"))
        shape = int(item.attrs["MATLAB_sparse"]), len(starts) - 1
        matrix = scipy.sparse.csc_matrix((data, rows.astype(int), starts.astype(int)), shape)
        matrix.check_format()
        return _dense(matrix)
    if item is None or item.external or item.is_virtual:
        raise ValueError(f"{name} refers to another file")
    return _dense(item).T


def _part(
    source: Path, split: str, names: tuple[str, ...], variables: dict[str, np.ndarray]
) -> Part:
    missing = [name for name in names if name not in variables]
    require(not missing, f"{source}: {', '.join(missing)} is missing. Add it, or name its folder.")
    arrays = [variables[name] for name in names]
    for turned in sorted(product((False, True), repeat=3), key=sum):  # as stored, if that fits
        images, texts, labels = (a.T if turn else a for a, turn in zip(arrays, turned, strict=True))
        if len(images) == len(texts) == len(labels):
            return Part(split, images, texts, _label_names(labels, f"{source}: {names[2]}"))
    shapes = ", ".join(
        f"{name} is {array.shape}" for name, array in zip(names, arrays, strict=True)
    )
    raise UserError(f"{source}: the rows do not line up: {shapes}. Give each one row a sample.")


def _label_names(labels: np.ndarray, place: str) -> list[list[str]]:
    if labels.shape[1] == 1:
        known = labels[np.isfinite(labels)]
        require((known == known.round()).all(), f"{place} must hold whole class numbers.")
        return [[str(int(label))] if np.isfinite(label) else [] for label in labels[:, 0]]
    require(
        np.isin(np.nan_to_num(labels), (-1, 0, 1)).all(),
        f"{place} must be one column of class numbers, or a 0 or 1 for each class.",
    )
    return [[str(column) for column in np.flatnonzero(row > 0)] for row in labels]
