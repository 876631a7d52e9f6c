"""Image-text retrieval: recall of a query's own pair, and mAP by shared labels."""

from dataclasses import dataclass

import numpy as np

from crossreel.core.metrics.retrieval import (
    RECALL_AT,
    Precision,
    chance_recall,
    label_precision,
    own_ranks,
)
from crossreel.core.types import Outcome


@dataclass
class Embedded:
    """A split's samples, as unit vectors."""

    images: np.ndarray
    texts: np.ndarray
    """Each sample's captions, taken as one text."""
    captions: np.ndarray
    owners: np.ndarray
    """Each caption's sample."""
    labels: np.ndarray
    """[samples, labels]. Rows may be empty."""


def _by_sample(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For a mean over queries, of which a sample has any number: a value for each sample, with
    that mean and, to first order, the same error under resampling."""
    mean = sums.sum() / counts.sum()
    return mean + (sums - mean * counts) / counts.mean()


def precisions(asked: Embedded, gallery: Embedded, top: int, missed: int) -> dict[str, Precision]:
    """Among the samples that have labels."""

    def labelled(split: Embedded, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept = split.labels.any(1)
        return (rows, split.labels) if kept.all() else (rows[kept], split.labels[kept])

    if not (asked.labels.any() and gallery.labels.any()):
        return {}
    sides = {"i2t": (asked.images, gallery.texts), "t2i": (asked.texts, gallery.images)}
    return {
        direction: label_precision(
            *labelled(asked, queries), *labelled(gallery, items), top, missed
        )
        for direction, (queries, items) in sides.items()
    }


def pair_outcome(
    split: Embedded,
    found: dict[str, Precision],
    top: int,
    missed: list[tuple[int, bool]],
    by_chance: bool = False,
) -> Outcome:
    """Each caption is a query for its image, and each image a query for any of its captions.

    `missed` holds, for each sample that could not be read, its number of captions and whether it
    has labels. Its queries score zero. `by_chance` gives the recall expected of random rankings.
    """
    samples, everyone = np.arange(len(split.images)), len(split.images) + len(missed)
    texts, pictures = (split.captions, split.owners), (split.images, samples)
    by_query = {}
    for direction, (queries, owners), (gallery, gallery_owners), missed_queries in (
        ("t2i", texts, pictures, [count for count, _ in missed]),
        ("i2t", pictures, texts, [1] * len(missed)),
    ):
        if by_chance:
            right = np.bincount(gallery_owners)[owners]
            hits = [chance_recall(len(gallery), right, k) for k in RECALL_AT]
        else:
            ranks = own_ranks(queries, owners, gallery, gallery_owners)
            hits = [ranks <= k for k in RECALL_AT]
        counts = np.append(np.bincount(owners), missed_queries)
        for k, own in zip(RECALL_AT, hits, strict=True):
            sums = np.bincount(owners, own, everyone)
            by_query[f"{direction}_R@{k}"] = 100 * _by_sample(sums, counts)
    by_query["mR"] = np.mean(list(by_query.values()), 0)
    metrics = {name: round(float(own.mean()), 2) for name, own in by_query.items()}
    has_labels = np.append(split.labels.any(1), [has for _, has in missed])
    for direction, precision in found.items():
        sums = np.bincount(np.flatnonzero(split.labels.any(1)), precision.by_query, everyone)
        by_query[f"{direction}_mAP"] = _by_sample(sums, has_labels)
        metrics[f"{direction}_mAP"] = round(precision.mean_average, 5)
    metrics |= {f"{d}_mAP@{top}": round(p.mean_average_at_k, 5) for d, p in found.items()}
    return Outcome(metrics, np.arange(everyone), by_query)
