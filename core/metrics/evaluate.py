"""Score predictions in QVHighlights' submission format against annotations."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.annotations import read_queries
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


def evaluate_files(predictions: Path, annotations: Path) -> dict[str, float]:
    queries = read_queries(annotations)
    require(
        any(query.windows for query in queries),
        f"{annotations} has no windows to compare with. Give a labelled split.",
    )
    by_qid = {str(query.qid): query for query in queries}
    found: dict[str, Prediction] = {}
    for place, line in text_files.json_values(predictions, read_text(predictions)):
        with text_files.reading(place, "qid and pred_relevant_windows of [start, end, score]"):
            qid, prediction = str(line["qid"]), _parse(line)
            video = _stem(str(line.get("vid", "")))
        require(qid not in found, f"{place}: qid {qid} is predicted twice. Keep one line.")
        require(
            qid in by_qid and (not video or video == _stem(by_qid[qid].video)),
            f"{place}: {annotations} has no qid {qid} for this video. Check that the two files "
            "are of the same split.",
        )
        found[qid] = prediction
    require(found, f"{predictions} holds no predictions. Check that it is the right file.")
    say_some("Queries with no prediction, counted as misses", [q for q in by_qid if q not in found])
    return score(queries, [found.get(qid, MISS) for qid in by_qid])


def _stem(video: str) -> str:
    """What all the spellings of one video's id have in common."""
    return video.replace("\\", "/").rpartition("/")[2].partition(".")[0]


def _parse(line: dict[str, Any]) -> Prediction:
    windows = [[float(a), float(b), float(c)] for a, b, c in line["pred_relevant_windows"]]
    saliency = line.get("pred_saliency_scores") or []
    if not math.isfinite(sum(map(sum, windows)) + sum(saliency)):
        raise ValueError("a number is NaN or infinite")
    return Prediction(windows, saliency)
