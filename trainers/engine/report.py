"""RUN/report.html: one self-contained page. Tasks hand it data, and the template escapes it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL import Image

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


@dataclass
class Card:
    """An example: a line of text over some pictures or sentences."""

    title: str
    note: str = ""
    pictures: list[str] = field(default_factory=list)
    marked: list[tuple[str, bool]] = field(default_factory=list)
    """Results, each a `picture` or a sentence, and whether it is right."""


@dataclass
class Findings:
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    """Further columns of the metrics table."""
    charts: list[str] = field(default_factory=list)
    examples: dict[str, list[Card]] = field(default_factory=dict)


class Picture(str):
    """A data URL made here, as opposed to a user's text."""


def _data_url(kind: str, content: bytes) -> Picture:
    return Picture(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def picture(image: Image.Image) -> Picture:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=85, method=1)
    return _data_url("webp", buffer.getvalue())


def chart(title: str, x_label: str, curves: Curves) -> Picture:
    from matplotlib.figure import Figure

    figure, buffer = Figure((4.0, 2.7)), io.BytesIO()
    axes = figure.add_axes((0.15, 0.18, 0.82, 0.71))
    axes.set(title=title, xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    for name, (x, y) in curves.items():
        axes.plot(x, y, label=name, marker="." if len(x) < 30 else None)
    if len(curves) > 1:
        axes.legend(fontsize=8, frameon=False)
    figure.savefig(buffer, format="svg")
    return _data_url("svg+xml", buffer.getvalue())
