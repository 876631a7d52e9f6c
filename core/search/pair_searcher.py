"""What an index holds of images and texts, and how each finds the other."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.formats import text_files
from crossreel.core.inference.pair_encoder import PairEncoder
from crossreel.core.media.listing import IMAGE_SUFFIXES
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.text import read_text
from crossreel.core.search.hits import ImageHit, Nearest, TextHit, shared_concepts
from crossreel.core.search.store import IndexedFile


class PairSearcher:
    """Images by text, and the lines of .txt files by image."""

    suffixes = {"image": IMAGE_SUFFIXES, "text": frozenset([".txt"])}  # noqa: RUF012

    def __init__(self, model: str, backbone: str | None) -> None:
        self.encoder = PairEncoder(model, backbone)
        self.files = self.encoder.files

    def encode(self, kind: str, paths: Sequence[Path]) -> Iterator[IndexedFile | str]:
        if kind == "text":
            yield from map(self._encode_lines, paths)
            return
        for group in batched(self.files.encode(paths), 256):
            rows = [item.arrays["embedding"] for item in group if not isinstance(item, str)]
            vectors = iter(self.encoder.encode_images(np.concatenate(rows)) if rows else [])
            for item in group:
                yield (
                    item
                    if isinstance(item, str)
                    else IndexedFile(shards.Sample("", {}), next(vectors)[None])
                )

    def _encode_lines(self, path: Path) -> IndexedFile | str:
        try:
            lines = [line for _, line in text_files.numbered_lines(path, read_text(path))]
            return IndexedFile(
                shards.Sample("", {"txt": "\n".join(lines).encode()}),
                self.encoder.encode_texts(lines),
            )
        except UserError as error:
            return str(error)

    def search(self, query: str | Path, top: int, folder: Path, nearest: Nearest) -> list[Any]:
        """A Path is an image to find texts for."""
        by_image = isinstance(query, Path)
        asked = (
            self.encoder.encode_images([query])
            if by_image
            else self.encoder.encode_texts([str(query)])
        )[0]
        hits: list[Any] = []
        for segment, name, row in nearest("text" if by_image else "image", asked, top):
            vector = segment.vector(name, row)
            own, theirs = self.encoder.label_probs(np.stack([asked, vector]))
            rest = (
                str(folder / name),
                round(float(asked @ vector), 6),
                shared_concepts(own, theirs, self.encoder.labels),
            )
            if by_image:
                hits.append(
                    TextHit(str(segment.samples.read(name)["txt"], "utf-8").split("\n")[row], *rest)
                )
            else:
                hits.append(ImageHit(*rest))
        return hits
