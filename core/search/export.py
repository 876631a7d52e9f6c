"""An index's vectors as a Parquet table, for other tools."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.search.index import Library
from crossreel.core.search.segment import Encoded, Segment

_MARK, _VERSION = b"crossreel", 1
_COLUMNS = {
    "kind": pa.string(),
    "file": pa.string(),
    "start": pa.float64(),
    "end": pa.float64(),
    "text": pa.string(),
    "vector": pa.list_(pa.float32()),
}


def export_index(library: Library, out: Location) -> None:
    require(
        not storage.exists(out) or _is_export(out),
        f"{out} exists and is not an earlier export. Choose another --out.",
    )
    store, rows = library.store, 0
    facts = {"version": _VERSION} | {name: store.manifest[name] for name in ("backbone", "models")}
    schema = pa.schema(_COLUMNS, metadata={_MARK: json.dumps(facts)})
    with storage.atomic_writer(out) as file, pq.ParquetWriter(file, schema) as writer:
        for segment in store.segments.values():
            table = pa.Table.from_batches(list(_batches(library, segment)), pa.schema(_COLUMNS))
            writer.write_table(table.combine_chunks())
            rows += len(table)
            require(
                not segment.damaged,
                f"{store.folder} is damaged, or was updated meanwhile. Run `crossreel index` to "
                "its end, and export again.",
            )
    say(f"{out}: {rows} vectors")


def _is_export(path: Location) -> bool:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return _MARK in (pq.read_schema(file).metadata or {})
    return False


def _batches(library: Library, segment: Segment) -> Iterator[pa.RecordBatch]:
    """Of the files that the last update saw. They need not be on this machine."""
    store, kind = library.store, segment.kind
    for entry in store.entries(segment):
        count, width = entry.vectors.shape
        paths = [p for p in store.paths[kind, entry.sample.id] if not store.files[p].absence]
        for path in paths if count else ():
            starts, ends = zip(*_times(library, kind, entry), strict=True)
            name = os.fsencode(path).decode(errors="backslashreplace")  # Parquet holds only UTF-8
            values = entry.vectors.astype(np.float32).ravel()
            vectors = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, values)
            texts = entry.lines if "txt" in entry.sample.fields else [None] * count
            columns = [[kind] * count, [name] * count, starts, ends, texts, vectors]
            yield pa.record_batch(columns, schema=pa.schema(_COLUMNS))


def _times(library: Library, kind: str, entry: Encoded) -> list[Any]:
    if kind == "video":
        return library.searcher.clip_times(entry)
    if kind == "speech":
        return entry.arrays["times"].tolist()
    return [(None, None)] * len(entry.vectors)
