"""The timed rows that have a target, as bars."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


def draw(rows: Sequence[Mapping[str, Any]], png: Path) -> None:
    shown = [row for row in rows if row["target"] and row["unit"] == "s"][::-1]
    figure = Figure((8, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        ratio, target = row["ratio"], row["target"]
        axes.barh(place, ratio - 1, 0.6, 1, color="#2a78b5" if ratio >= target else "#d9822b")
        axes.plot(target, place, "k|", markersize=14)
        axes.text(1.06 * max(ratio, target, 1), place, f"{ratio:.3g}×", va="center")
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5×", "1×", "2×", "5×", "10×", "20×"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(shown)), [row["name"] for row in shown])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set_xlabel("Speed against the baseline. A tick is the target; orange misses it.")
    axes.set_title(rows[0]["device"] if rows else "")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(png, dpi=100)
