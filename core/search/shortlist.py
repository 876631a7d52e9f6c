"""The rows with the largest inner product: exactly, or through Faiss where that is too slow."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, first_line
from crossreel.core.runtime.progress import Progress
from crossreel.core.search.store import Segment, Store

EXACT_UP_TO = 100_000
"""Rows. An exact scan of these takes some tens of milliseconds."""
_PROBED_FRACTION = 1 / 8
_ROWS_A_LIST_TO_TRAIN = 40
_RETRAIN_AT_GROWTH = 4


def _path(store: Store, number: int) -> Path:
    return store.folder / "segments" / f"{number:06d}.faiss"


def _read(store: Store, facts: dict[str, Any]) -> Any:
    import faiss

    try:
        return faiss.read_index(str(_path(store, facts["number"])))
    except RuntimeError as error:
        raise UserError(
            f"{store.folder} is damaged ({first_line(error)}). Build it anew."
        ) from error


def update_approximate(store: Store, kind: str) -> None:
    """Add the segments that the inverted lists lack. Removed rows are filtered at search."""
    segments, facts = store.of_kind(kind), store.manifest["approximate"].get(kind)
    rows = sum(len(segment.live_rows()) for segment in segments)
    if rows <= EXACT_UP_TO:
        store.manifest["approximate"].pop(kind, None)
        return
    import faiss

    if facts and rows < _RETRAIN_AT_GROWTH * facts["trained_on"] and facts["rows"] < 2 * rows:
        segments = [segment for segment in segments if segment.number > facts["number"]]
        if not segments:
            return
        lists, trained_on = _read(store, facts), facts["trained_on"]
    else:
        count, rng = int(math.sqrt(rows)), np.random.default_rng(0)
        share = count * _ROWS_A_LIST_TO_TRAIN / rows
        sample = np.concatenate([s.vectors[rng.random(s.facts["rows"]) < share] for s in segments])
        lists = faiss.index_factory(sample.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
        lists.cp.min_points_per_centroid = 1
        lists.train(sample.astype(np.float32))
        trained_on = rows
    progress = Progress("Clustering segments", len(segments))
    for segment in segments:
        live = segment.live_rows()
        lists.add_with_ids(segment.vectors[live].astype(np.float32), segment.ids(live))
        progress.advance()
    number = store.new_number()
    with storage.atomic_writer(_path(store, number)) as out:
        faiss.write_index(lists, faiss.PyCallbackIOWriter(out.write))
    store.manifest["approximate"][kind] = {
        "number": number,
        "rows": lists.ntotal,
        "trained_on": trained_on,
    }


class Shortlist:
    def __init__(self, store: Store, kind: str) -> None:
        facts, segments = store.manifest["approximate"].get(kind), store.of_kind(kind)
        self.lists = _read(store, facts) if facts else None
        self.store = store
        # Segments that an interrupted update left outside the lists are scanned.
        scanned = [s for s in segments if not facts or s.number > facts["number"]]
        self.scanned_ids = _live_ids(scanned)
        self.scanned = (
            np.concatenate([s.vectors[s.live_rows()] for s in scanned]) if scanned else None
        )
        if self.lists is not None:
            import faiss

            listed = _live_ids([s for s in segments if s not in scanned])
            self.only = faiss.IDSelectorBatch(listed) if len(listed) < self.lists.ntotal else None
            probes = math.ceil(self.lists.nlist * _PROBED_FRACTION)
            self.options = faiss.SearchParametersIVF(nprobe=probes, sel=self.only)

    def nearest(self, query: np.ndarray, count: int) -> list[int]:
        """Ids, best first."""
        ids, scores = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        if self.scanned is not None:
            blocks = torch.from_numpy(self.scanned).split(1024)
            ids.append(self.scanned_ids)
            scores.append(
                torch.cat([block.float() @ torch.from_numpy(query) for block in blocks]).numpy()
            )
        if self.lists is not None:
            found = self.lists.search(query[None], 2 * count + 50, params=self.options)[1][0]
            if len(found := np.sort(found[found >= 0])):
                ids.append(found)
                scores.append(self.store.vectors_of(found) @ query)  # the lists hold only 8 bits
        every = torch.from_numpy(np.concatenate(scores))
        return np.concatenate(ids)[every.topk(min(count, len(every))).indices.numpy()].tolist()


def _live_ids(segments: list[Segment]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(s.ids(s.live_rows()) for s in segments)])
