"""Ready features of videos and of queries, in the layouts that the field distributes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from crossreel.core.formats.features import array_files
from crossreel.core.formats.features.array_files import ARRAY_SUFFIXES
from crossreel.core.formats.features.bigfile import BigFile, is_bigfile
from crossreel.core.media.images import Unreadable
from crossreel.core.media.listing import VIDEO_SUFFIXES, list_files, normal_name
from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.types import Arrays

_VIDEO_KEYS = ("features", "feature", "feats", "c3d_features", "embedding", "embeddings")
_TOKEN_KEYS = ("last_hidden_state", "token", "tokens", *_VIDEO_KEYS)
_SENTENCE_KEYS = ("pooler_output", "text_embeds")
# ActivityNet's ids come with and without v_, and TACoS's with and without their camera.
_DECORATION = re.compile(r"^(v_|qid)|-cam-002$")


class Names:
    """Finds what an annotation's id means among names that are spelled a little differently."""

    def __init__(self, names: Iterable[str], source: Path) -> None:
        self.source = source
        self._by_spelling: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in names:
            for spelling in self._spellings(name):
                self._by_spelling[spelling].append(name)

    @staticmethod
    def _spellings(name: str) -> Iterable[tuple[int, str]]:
        """From the closest to the loosest."""
        path = normal_name(name)
        stem, _, suffix = path.rpartition(".")
        bare = stem if f".{suffix.lower()}" in VIDEO_SUFFIXES else path
        last = bare.rpartition("/")[2]
        return enumerate([path, bare.replace("/", "_"), last, _DECORATION.sub("", last)])

    def find(self, id_: str) -> str | None:
        for spelling in self._spellings(id_):
            if found := self._by_spelling.get(spelling):
                require(
                    len(found) == 1,
                    f"'{id_}' could be {found[0]} or {found[-1]} in {self.source}. Remove one.",
                )
                return found[0]
        return None


class FeatureFiles:
    """A folder with a file for each video or query, an HDF5 file, or BigFile."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name if path.is_dir() else path.stem
        self._readers: dict[str, Callable[[], Arrays]] = {}
        require(path.exists(), f"{path} does not exist. Check the path.")
        if is_bigfile(path):
            big = BigFile(path)
            self._readers = {video: partial(big.read, video) for video in big.rows}
        elif path.is_dir():
            for file in list_files(path, ARRAY_SUFFIXES):
                stem = file.rpartition(".")[0]
                require(stem not in self._readers, f"{path} has two files for '{stem}'. Keep one.")
                self._readers[stem] = partial(array_files.read_arrays, path / file)
        else:
            import h5py

            if h5py.is_hdf5(path):
                stored = h5py.File(path)
                self._readers = {key: partial(array_files.read_hdf5, stored, key) for key in stored}
        require(
            self._readers,
            f"{path} holds no features. Give an HDF5 file, a BigFile folder, or a folder of "
            f"{', '.join(sorted(ARRAY_SUFFIXES))} files.",
        )
        self.find = Names(self._readers, path).find

    def video(self, key: str) -> np.ndarray:
        with _blaming(f"{self.name}/{key}"):
            return _video_rows(self._readers[key]())

    def query(self, id_: object, place: str) -> Arrays:
        key = self.find(str(id_))
        require(key, f"{place}: {self.path} has no features for qid '{id_}'. Add them.")
        return _query(f"{self.path / str(key)}", self._readers[str(key)])


def read_video(file: Path) -> np.ndarray:
    with _blaming(file.name):
        return _video_rows(array_files.read_arrays(file))


def read_query(file: Path) -> Arrays:
    return _query(str(file), partial(array_files.read_arrays, file))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise nearly anything
        raise Unreadable(f"{name}: {first_line(error)}") from error


def _pick(arrays: Arrays, keys: Iterable[str]) -> np.ndarray:
    matrices = [name for name, array in arrays.items() if array.ndim > 1] or list(arrays)
    named = [key for key in keys if key in arrays] or matrices
    if len(named) != 1 and named is matrices:
        raise ValueError(f"of its arrays ({', '.join(arrays)}), none is named '{next(iter(keys))}'")
    array = arrays[named[0]]
    if array.dtype.kind != "f" or not array.size:
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}, which are no features")
    return array


def unit_rows(array: np.ndarray) -> np.ndarray:
    """In half precision, as all streams are kept. Rows of zeros stay so."""
    rows = np.asarray(array, np.float64)
    if not np.isfinite(rows).all():
        raise ValueError("its features are not finite")
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-30)).astype(np.float16)


def _video_rows(arrays: Arrays) -> np.ndarray:
    """[rows, width]. Further axes, such as crops or layers, are laid side by side."""
    rows = np.atleast_2d(_pick(arrays, _VIDEO_KEYS))
    if rows.ndim == 3 and len(rows) == 1:  # a batch of one
        rows = rows[0]
    if rows.ndim == 4 and min(rows.shape[2:]) > 1:  # R2-Tuning: each layer's class token is first
        rows = rows[:, :, 0]
    return unit_rows(rows.reshape(len(rows), -1))


def _query(name: str, read: Callable[[], Arrays]) -> Arrays:
    """As a backbone gives them: a unit-length embedding, and standardised tokens."""
    try:
        with _blaming(name):
            arrays = read()
            tokens = np.atleast_2d(_pick(arrays, _TOKEN_KEYS)).astype(np.float64)
            if tokens.ndim == 3:  # a batch of one, or R2-Tuning's [tokens, layers, width]
                tokens = tokens[0] if len(tokens) == 1 else tokens[:, -1]
            tokens = tokens[tokens.any(1)]  # less any padding
            if not len(tokens):
                raise ValueError("it holds only zeros")
            pooled = next((arrays[key] for key in _SENTENCE_KEYS if key in arrays), tokens.mean(0))
            centred = unit_rows(tokens - tokens.mean(1, keepdims=True))
            return {
                "embedding": unit_rows(pooled.ravel()),
                "tokens": centred * tokens.shape[1] ** 0.5,
            }
    except Unreadable as error:
        raise UserError(f"Cannot read the query's features in {error}. Check the file.") from error
