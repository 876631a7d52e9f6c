"""Score predictions in QVHighlights' submission format against annotations."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.annotations import MOMENTS, number_queries, read_rows
from crossreel.core.formats.columns import Columns
from crossreel.core.formats.splits import split_named
from crossreel.core.formats.text_files import parse_id
from crossreel.core.media.listing import normal_name
from crossreel.core.metrics.highlights import highlight_metrics
from crossreel.core.metrics.moments import moment_metrics
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.text import read_text
from crossreel.core.types import MISS, Prediction, Query


def submission(queries: Iterable[Query], predictions: Iterable[Prediction]) -> bytes:
    lines = (
        {
            "qid": query.qid,
            "query": query.text,
            "vid": query.video,
            "pred_relevant_windows": prediction.windows,
            "pred_saliency_scores": prediction.saliency,
        }
        for query, prediction in zip(queries, predictions, strict=True)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def is_submission(path: Location) -> bool:
    return path.is_file() and b'"pred_relevant_windows"' in storage.read_range(path, 0, 1 << 16)


def score(queries: Sequence[Query], predictions: Sequence[Prediction]) -> dict[str, float]:
    """The metrics of the labelled queries, whose windows are taken as published."""
    pairs = [pair for pair in zip(queries, predictions, strict=True) if pair[0].windows]
    if not pairs:
        return {}
    metrics = moment_metrics([p.windows for _, p in pairs], [query.windows for query, _ in pairs])
    rated = [(query, prediction.saliency) for query, prediction in pairs if query.saliency]
    if any(saliency for _, saliency in rated):
        metrics |= highlight_metrics([s for _, s in rated], [query for query, _ in rated])
    return metrics


def evaluate_files(
    predictions: Path, annotations: Path, columns: str | None = None, split: str | None = None
) -> dict[str, float]:
    """Of a file that names its splits, `split` is scored, or else the one that was predicted."""
    mapping = Columns(MOMENTS, columns)
    rows = read_rows(annotations, mapping)
    mapping.require_all_seen([annotations])
    pairing = _Pairing(annotations, rows)
    found: dict[int, Prediction] = {}
    for place, line in text_files.json_values(predictions, read_text(predictions)):
        with text_files.reading(place, "qid and pred_relevant_windows of [start, end, score]"):
            prediction, fitting = _parse(line), pairing.rows_for(line, place)
        free = [row for row in fitting if row not in found]
        require(free, f"{place}: this query is predicted twice. Keep one line.")
        found[free[0]] = prediction
    require(found, f"{predictions} holds no predictions. Check that it is the right file.")
    predicted = sorted({rows[row][0] for row in found})
    wanted = predicted[0] if len(predicted) == 1 else split_named(split or "")
    require(
        wanted in predicted and (len(predicted) == 1 or split),
        f"{predictions} covers the {' and '.join(filter(None, predicted))} rows of {annotations}. "
        "Choose one with --split, or score them all with --columns 'ignore=COLUMN'.",
    )
    require(
        not split or wanted in ("", split_named(split)) or len({own for own, _ in rows}) == 1,
        f"{predictions} covers the {wanted} rows of {annotations}, and none of {split}. "
        "Check --split.",
    )
    scored = {row: query for row, (own, query) in enumerate(rows) if own == wanted}
    require(
        any(query.windows for query in scored.values()),
        f"{annotations} has no windows to compare with. Give a labelled split.",
    )
    missed = [str(query.qid) for row, query in scored.items() if row not in found]
    say_some("Queries with no prediction, counted as misses", missed)
    return score(list(scored.values()), [found.get(row, MISS) for row in scored])


class _Pairing:
    """Which annotation a prediction answers. A position is no id: sorting a table changes it."""

    def __init__(self, annotations: Path, rows: list[tuple[str, Query]]) -> None:
        self._annotations, self._queries = annotations, [query for _, query in rows]
        self._has_ids = all(query.qid != "" for query in self._queries)
        self._by_qid: dict[str, list[int]] = defaultdict(list)
        self._by_text: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row, (_, query) in enumerate(number_queries(rows)):
            self._by_qid[str(query.qid)].append(row)
            for stem in {"", _stem(query.video)}:
                self._by_text[stem, _words(query.text)].append(row)

    def rows_for(self, line: dict[str, Any], place: str) -> list[int]:
        """The rows that a line may answer, likeliest first."""
        video, text = parse_id(line["vid"], "vid") if line.get("vid") else "", line.get("query")
        qid = parse_id(line["qid"], "qid") if "qid" in line or not text else ""

        def of_this_video(rows: list[int]) -> list[int]:
            return [row for row in rows if not video or _same(video, self._queries[row].video)]

        by_id = of_this_video(self._by_qid.get(qid, []))
        by_text = of_this_video(self._by_text.get((_stem(video), _words(text or "")), []))
        agreed = [row for row in by_id if row in by_text]
        if text and not (qid and self._has_ids):
            fitting = agreed + by_text
            is_clear = len({self._queries[row].video for row in by_text}) < 2 or video
            require(is_clear, f"{place}: several videos have this query. Add its 'vid'.")
        else:  # a system may reword its query, but not into another one
            fitting = agreed if text and by_text else by_id
        asked = f"qid {qid}" * bool(qid and (self._has_ids or not text))
        asked += f" '{text[:80]}'" if text else ""
        require(
            fitting,
            f"{place}: {self._annotations} has no {asked.strip()} for this video. Check that the "
            "two files are of the same split.",
        )
        return fitting


def _words(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(" .?!")


def _stem(video: str) -> str:
    """What all the spellings of one video's id have in common."""
    return normal_name(video).rpartition("/")[2].partition(".")[0]


def _same(one: str, other: str) -> bool:
    """Whether two ids differ only in leading folders or in an extension."""
    first, second = (
        {f"/{name}", re.sub(r"\.(?!\d+$)\w{2,4}$", "", f"/{name}")}
        for name in map(normal_name, (one, other))
    )
    return any(a.endswith(b) or b.endswith(a) for a in first for b in second)


def _parse(line: dict[str, Any]) -> Prediction:
    windows = [[float(a), float(b), float(c)] for a, b, c in line["pred_relevant_windows"]]
    saliency = line.get("pred_saliency_scores") or []
    if not math.isfinite(sum(map(sum, windows)) + sum(saliency)):
        raise ValueError("a number is NaN or infinite")
    return Prediction(windows, saliency)
