"""Self-contained HTML pages. Charts are inline SVG: it follows the page's width and colours, and
takes milliseconds, where a plotting library would hold the interpreter while steps wait."""

import math
import time
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from crossreel.core.inference.timeline import clock
from crossreel.trainers.reports import results
from crossreel.trainers.reports.findings import Chart

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 326, 8, 158
_MOST_POINTS = 280


def _axis(values: np.ndarray, start: int, end: int, whole: bool = False) -> tuple[Any, Any]:
    """A map from values to the drawing, and some round values with their places."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 0), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 5 >= high - low), whole)

    def place(value: Any) -> Any:
        return np.round(start + (np.asarray(value) - low) / (high - low) * (end - start), 1)

    ticks = step * np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return place, [(place(t), f"{t / 1000:g}k" if step >= 1000 else f"{t:.6g}") for t in ticks]


def _thinned(line: Any) -> np.ndarray:
    """[points, 2], as the means of neighbours where there are more than can be seen."""
    points = np.array(line, float).T
    points = points[np.isfinite(points).all(1)]
    if len(points) <= _MOST_POINTS:
        return points
    return np.stack([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])


def _layout(chart: Chart) -> dict[str, Any] | None:
    lines = {name: points for name, line in chart.lines.items() if len(points := _thinned(line))}
    if not lines:
        return None
    xs, ys = np.concatenate(list(lines.values())).T
    xs, ys = np.append(xs, list(chart.marks.values())), np.append(ys, list(chart.levels.values()))
    x, x_ticks = _axis(xs, _LEFT, _RIGHT, whole=bool(np.ptp(xs) >= 1))
    y, y_ticks = _axis(ys, _BOTTOM, _TOP)
    return {
        "lines": {n: np.c_[x(own[:, 0]), y(own[:, 1])].tolist() for n, own in lines.items()},
        "levels": {name: y(value) for name, value in chart.levels.items()},
        "marks": {name: x(value) for name, value in chart.marks.items()},
        "x_ticks": x_ticks,
        "y_ticks": y_ticks,
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
    }


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"layout": _layout, "clock": clock, "short": results.short}
    return environment


def render(template: str, **values: Any) -> bytes:
    date = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    page = (
        _environment()
        .get_template(f"{template}.html.jinja")
        .render(values, date=date, page=template)
    )
    return page.encode(errors="replace")
