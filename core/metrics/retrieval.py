"""Cross-modal retrieval metrics, in blocks of bounded memory.

Ties never flatter: they are broken by a fixed shuffle of the gallery, so constant scores give
chance, however the gallery is ordered.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from crossreel.core.runtime.compute.parallel import map_ahead, usable_cores

RECALL_AT = (1, 5, 10)
RECALL_LEVELS = np.arange(1, 21) / 20
_SCORES_PER_PRODUCT = 1 << 25
_SCORES_PER_SORT = 1 << 17
_MOST_THREADS = 16


@dataclass
class Precision:
    mean_average: float
    mean_average_at_k: float
    """Over the relevant items among the first k, as the hashing literature reports it."""
    at_recall: list[float]
    """Mean precision where each of RECALL_LEVELS is reached."""
    by_query: np.ndarray
    """Each query's average precision."""


def _inverse_lengths(rows: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-12)


def _label_bits(labels: np.ndarray) -> np.ndarray:
    """[words, items] of 64 labels each."""
    padded = np.pad(labels.astype(bool), ((0, 0), (0, -labels.shape[1] % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1).view(np.uint64).T)


def _precisions(
    scores: np.ndarray, relevant: np.ndarray, tie_keys: np.ndarray, k: int
) -> np.ndarray:
    """For each query: AP, AP@k, and precision at each recall level."""
    # One integer carries the score, the tie-break and the relevance, so a plain vectorised sort
    # does the work of an argsort and a gather.
    bits = (0.0 - scores).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= tie_keys
    keys |= relevant
    keys.sort(axis=1)
    counts = np.count_nonzero(relevant, axis=1)
    found = np.flatnonzero((keys.astype(np.uint8) & 1).view(bool))
    results, answered = np.zeros((len(scores), 2 + len(RECALL_LEVELS))), np.flatnonzero(counts)
    row_starts, counts = answered * scores.shape[1], counts[answered]
    firsts = counts.cumsum() - counts
    ranks = found - np.repeat(row_starts - 1, counts)
    precision = (np.arange(1, len(found) + 1) - np.repeat(firsts, counts)) / ranks
    running = np.append(0, precision.cumsum())
    in_top = np.searchsorted(found, row_starts + min(k, scores.shape[1])) - firsts
    averages = [(running[firsts + n] - running[firsts]) / n.clip(1) for n in (counts, in_top)]
    reached = np.ceil(counts[:, None] * RECALL_LEVELS - 1e-9).astype(int) - 1
    results[answered] = np.column_stack([*averages, precision[firsts[:, None] + reached]])
    return results


def label_precision(
    queries: np.ndarray,
    query_labels: np.ndarray,
    gallery: np.ndarray,
    gallery_labels: np.ndarray,
    k: int = 50,
    missed: int = 0,
) -> Precision:
    """Rank the gallery by cosine. An item is relevant if it shares a label with the query.

    A query with no relevant item scores zero, as does each of `missed` further queries.
    """
    queries, gallery = (np.asarray(rows, dtype=np.float32) for rows in (queries, gallery))
    scale = _inverse_lengths(gallery)  # a query's own length does not change its ranking
    asked, held = _label_bits(query_labels), _label_bits(gallery_labels)
    tie_keys = np.random.default_rng(0).permutation(len(gallery)) << 1
    per_product, per_sort = (
        max(1, n // len(gallery)) for n in (_SCORES_PER_PRODUCT, _SCORES_PER_SORT)
    )

    def score(block: tuple[np.ndarray, int]) -> np.ndarray:
        scores, first = block
        own = asked[:, first : first + len(scores), None]
        relevant = ((own & held[:, None]) != 0).any(0)
        return _precisions(scores * scale, relevant, tie_keys, k)

    found: list[np.ndarray] = []
    for start in range(0, len(queries), per_product):
        scores = queries[start : start + per_product] @ gallery.T
        blocks = (
            (scores[at : at + per_sort], start + at) for at in range(0, len(scores), per_sort)
        )
        found += map_ahead(score, blocks, min(usable_cores(), _MOST_THREADS))
    by_query = np.concatenate(found)
    means = (by_query.sum(0) / (len(queries) + missed)).tolist()
    return Precision(means[0], means[1], means[2:], by_query[:, 0])


def first_hit_ranks(scores: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """For each query, the rank, from 1, of its best relevant item."""
    tie_break = np.random.default_rng(0).permutation(scores.shape[1])
    best = np.where(relevant, scores, -np.inf).max(1, keepdims=True)
    tied = scores == best
    first_tied = np.where(tied & relevant, tie_break, scores.shape[1]).min(1, keepdims=True)
    return 1 + ((scores > best) | (tied & (tie_break < first_tied))).sum(1)


def own_ranks(
    queries: np.ndarray, query_owners: np.ndarray, gallery: np.ndarray, gallery_owners: np.ndarray
) -> np.ndarray:
    """For each query, the rank, by inner product, of the best item that has the same owner."""
    step = max(1, _SCORES_PER_PRODUCT // 8 // len(gallery))
    blocks = (slice(start, start + step) for start in range(0, len(queries), step))
    return np.concatenate(
        [
            first_hit_ranks(queries[rows] @ gallery.T, query_owners[rows, None] == gallery_owners)
            for rows in blocks
        ]
    )


def chance_recall(items: int, right: np.ndarray, k: int) -> np.ndarray:
    """For each query, the chance that a random k of the items hold one of its `right` ones."""
    counts, count_of = np.unique(right, return_inverse=True)
    drawn = np.arange(min(k, items))
    all_wrong = [((items - count - drawn).clip(0) / (items - drawn)).prod() for count in counts]
    return 1 - np.array(all_wrong)[count_of]


def chance_median_rank(items: int, right: np.ndarray) -> float:
    def is_past_half(k: int) -> bool:
        return chance_recall(items, right, k).mean() >= 0.5 - 1e-9

    return float(bisect_left(range(items + 1), True, key=is_past_half))


def recall_metrics(ranks: np.ndarray) -> dict[str, float]:
    recalls = {f"R@{k}": round(100 * float(np.mean(ranks <= k)), 2) for k in RECALL_AT}
    return recalls | {"MedR": float(np.median(ranks))}
