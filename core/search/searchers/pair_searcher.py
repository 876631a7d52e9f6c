"""What an index holds of images and texts, and how each finds the other."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.formats import text_files
from crossreel.core.inference.pair_encoder import PairEncoder
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.text import read_text
from crossreel.core.search.hits import ImageHit, TextHit, ranking, shared_concepts
from crossreel.core.search.query import Query
from crossreel.core.search.segment import Encoded
from crossreel.core.search.shortlist import Candidate, Shortlist

_SHORTLISTED_ROWS = 50


class PairSearcher:
    """Images by text, and the lines of .txt files by image."""

    sources = ("pairs",)

    def __init__(self, model: Location, backbone: str | None) -> None:
        self.model = PairEncoder(str(model), backbone)
        self.encoder = self.model.files.encoder

    def encode(self, kind: str, paths: Sequence[Path]) -> Iterator[Encoded | str]:
        if kind == "text":
            yield from map(self._encode_lines, paths)
            return
        for group in batched(self.model.files.encode(paths), 256):
            rows = [item.arrays["embedding"] for item in group if not isinstance(item, str)]
            vectors = iter(self.model.encode_images(np.concatenate(rows)) if rows else [])
            for item in group:
                if isinstance(item, str):
                    yield item
                else:
                    yield Encoded(shards.Sample("", {}), next(vectors)[None])

    def _encode_lines(self, path: Path) -> Encoded | str:
        try:
            lines = [line for _, line in text_files.numbered_lines(path, read_text(path))]
            sample = shards.Sample("", {"txt": "\n".join(lines).encode()})
            return Encoded(sample, self.model.encode_texts(lines))
        except UserError as error:
            return str(error)

    def query_vectors(self, query: Query) -> dict[str, np.ndarray]:
        return dict.fromkeys(("image", "text"), self._embed(query))

    def _embed(self, query: Query) -> np.ndarray:
        if query.picture:
            return self.model.encode_images([query.picture])[0]
        if self.model.saved.config["vocabulary"]:
            return self.model.encode_texts([query.text])[0]
        return self.model.encode_texts(query.encode_text(self.encoder)["embedding"][None])[0]

    def search(self, query: Query, shortlist: Shortlist) -> list[list[Any]]:
        """A picture finds texts, or else images where the index has no texts."""
        kind = "text" if query.picture and shortlist.store.of_kind("text") else "image"
        asked = self._embed(query)

        def hits_of(rows: list[tuple[Candidate, int]]) -> Iterator[ImageHit | TextHit]:
            for candidate, row in rows:
                vector = candidate.entry.vectors[row].astype(np.float32)
                own, theirs = self.model.label_probs(np.stack([asked, vector]))
                score = round(float(asked @ vector), 6)
                concepts = shared_concepts(own, theirs, self.model.labels)
                # The probability that they share a label, where the model predicts labels.
                match = float(np.clip(1 - np.prod(1 - own * theirs) if len(own) else score, 0, 1))
                for path in candidate.paths:
                    if kind == "text":
                        yield TextHit(candidate.entry.lines[row], path, score, concepts, match)
                    else:
                        yield ImageHit(path, score, concepts, match)

        return [ranking(query, shortlist.rows(kind, asked), hits_of, _SHORTLISTED_ROWS)]
