"""RUN/report.html: one self-contained page. Tasks hand it data, and the template escapes it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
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


def _curves(rows: Sequence[dict[str, Any]], keys: Sequence[str]) -> Curves:
    found = {key: [row for row in rows if key in row] for key in keys}
    return {
        key.rpartition("/")[2]: ([row["step"] for row in own], [row[key] for row in own])
        for key, own in found.items()
        if own
    }


def render(
    run_name: str,
    kind: str,
    results: Mapping[str, Mapping[str, float]],
    headline: Sequence[str],
    rows: Sequence[dict[str, Any]],
    seconds: Mapping[str, float],
    settings: str,
    findings: Findings,
) -> bytes:
    terms = list(dict.fromkeys(key for row in rows for key in row if key.startswith("loss")))
    charts = [
        chart("Training loss", "step", _curves(rows, terms)),
        chart("Validation", "step", _curves(rows, [f"val/{name}" for name in headline])),
        chart("Samples a second", "step", _curves(rows, ["samples_per_second"])),
    ]
    columns = dict(
        sorted({**results, **findings.baselines}.items(), key=lambda c: c[0].startswith("test"))
    )
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True)
    environment.tests["picture"] = lambda value: isinstance(value, Picture)
    page = environment.from_string(template).render(
        run_name=run_name,
        kind=kind,
        columns=columns,
        metrics=list(dict.fromkeys(name for column in columns.values() for name in column)),
        headline=headline,
        charts=charts + findings.charts,
        seconds=seconds,
        examples=findings.examples,
        settings=settings,
    )
    return page.encode(errors="replace")
