"""What a task hands to the report. It is all data, which the template escapes."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from PIL import Image

_PICTURE = (240, 180)


@dataclass
class Item:
    """A frame, a picture or a sentence."""

    text: str = ""
    image: Image.Image | None = None
    mark: Literal["right", "wrong", ""] = ""

    @property
    def data_url(self) -> str:
        assert self.image
        small, buffer = self.image.copy(), io.BytesIO()
        small.thumbnail(_PICTURE)
        small.save(buffer, "WEBP", quality=80, method=1)
        return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass
class Timeline:
    duration: float
    true: Sequence[Sequence[float]]
    predicted: Sequence[Sequence[float]]
    saliency: Sequence[float] = ()


@dataclass
class Card:
    """An example: a query, and labelled rows of what was wanted and what was found."""

    query: str
    source: str = ""
    note: str = ""
    rows: dict[str, list[Item]] = field(default_factory=dict)
    timeline: Timeline | None = None


@dataclass
class Section:
    heading: str
    explanation: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    """All of the split's queries, by what became of them."""
    cards: list[Card] = field(default_factory=list)


@dataclass
class Chart:
    title: str
    x_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    levels: dict[str, float] = field(default_factory=dict)
    """Horizontal lines."""
    marks: Mapping[str, float] = field(default_factory=dict)
    """Vertical lines."""


@dataclass
class Findings:
    sections: list[Section] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)


class Review(Protocol):
    """A model's answers to one split's queries."""

    def predictions(self) -> bytes: ...

    def findings(self) -> Findings: ...
