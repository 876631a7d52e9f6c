"""RUN/results.json: a model's figures beside its baselines', with confidence intervals."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.types import Outcome

MODEL = "model"
_RESAMPLES, _PERCENTILES = 1000, (2.5, 97.5)
_COLUMNS = 3
Table = dict[str, list[tuple[str, str]]]
Outcomes = Mapping[str, Mapping[str, Outcome]]
"""By split, then the model's and each baseline's."""


def intervals(by_query: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[columns, 2]: the 95% interval of each column's mean, by drawing whole groups again."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.stack([sizes, *(np.bincount(group_of, column) for column in by_query.T)], 1)
    rng, count = np.random.default_rng(0), len(sizes)
    draws = (np.bincount(rng.integers(0, count, count), minlength=count) for _ in range(_RESAMPLES))
    totals = np.stack([times @ sums for times in draws])
    return np.percentile(totals[:, 1:] / totals[:, :1], _PERCENTILES, axis=0).T


def _intervals_of(outcomes: Mapping[str, Outcome]) -> dict[str, dict[str, list[float]]]:
    """A gain is resampled query by query, so it is sharper than two intervals side by side."""
    model = outcomes.get(MODEL)
    columns = {name: (own.by_query, own.groups) for name, own in outcomes.items()}
    for name, own in outcomes.items():
        if model and own is not model and np.array_equal(own.groups, model.groups):
            shared = [metric for metric in model.by_query if metric in own.by_query]
            gains = {
                m: np.subtract(model.by_query[m], own.by_query[m], dtype=float) for m in shared
            }
            columns[gain_over(name)] = gains, own.groups
    found = {}
    for name, (by_query, groups) in columns.items():
        if by_query and len(np.unique(groups)) > 1:
            ends = intervals(np.stack(list(by_query.values()), 1), groups).round(4)
            found[name] = dict(zip(by_query, ends.tolist(), strict=True))
    return found


def gain_over(baseline: str) -> str:
    return f"gain over {baseline}"


def assemble(outcomes: Outcomes) -> dict[str, Any]:
    results: dict[str, Any] = {s: own[MODEL].metrics for s, own in outcomes.items() if MODEL in own}
    results |= {"baselines": {}, "intervals": {}}
    for split, own in outcomes.items():
        for name in [name for name in own if name != MODEL]:
            results["baselines"].setdefault(name, {})[split] = own[name].metrics
        for name, ends in _intervals_of(own).items():
            results["intervals"].setdefault(name, {})[split] = ends
    return results


def short(metric: str) -> str:
    return metric.removeprefix("MR-full-")


def figure(value: float, scale: float, sign: str = "") -> str:
    """`scale` is the metric's largest value in view: percentages need fewer decimals."""
    return f"{value:{sign}.{2 if scale > 1 else 3}f}"


def _table(results: Mapping[str, Any], split: str, metrics: Sequence[str]) -> Table:
    """For the model, each baseline and each gain: every metric's figure and its interval."""
    rows = {MODEL: results.get(split, {})}
    rows |= {name: own[split] for name, own in results["baselines"].items() if split in own}
    scale = {metric: max(own.get(metric, 0) for own in rows.values()) for metric in metrics}
    for name, own in list(rows.items())[1:]:
        rows[gain_over(name)] = {m: v - own[m] for m, v in rows[MODEL].items() if m in own}

    def cell(name: str, metric: str) -> tuple[str, str]:
        sign = "+" * name.startswith(gain_over(""))
        ends = results["intervals"].get(name, {}).get(split, {}).get(metric, [])
        value = figure(rows[name][metric], scale[metric], sign) if metric in rows[name] else ""
        return value, " to ".join(figure(end, scale[metric], sign) for end in ends)

    return {name: [cell(name, metric) for metric in metrics] for name in rows if rows[name]}


def tables(
    results: Mapping[str, Any], split: str, headline: Sequence[str]
) -> list[tuple[list[str], Table]]:
    """A few metrics at a time, so that each table fits a narrow window."""
    return [(some, _table(results, split, some)) for some in batched(headline, _COLUMNS)]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def for_terminal(results: Mapping[str, Any], split: str, headline: Sequence[str]) -> str:
    rows = []
    for metrics, own in tables(results, split, headline):
        rows.append([f"Best model, {split} (95% intervals)", *map(short, metrics)])
        for name, cells in own.items():
            rows.append([f"  {name}", *(f"{v} ({ends})" if ends else v for v, ends in cells)])
    return aligned(rows)
