"""Where a model that finds images by text, and texts by image, goes wrong."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from crossreel.trainers.reports.findings import Card, Findings, Item, Section
from crossreel.trainers.reports.mistakes import ROW, ranking
from crossreel.trainers.reports.mistakes.ranking import Answer

_CONFUSIONS_NAMED = 5
Picture = Callable[[dict[str, Any]], Image.Image]


@dataclass
class Side:
    """A split's images, or its texts."""

    split: str
    rows: Sequence[dict[str, Any]]
    """For each embedding: its `image`, the `captions` that it stands for, and its `labels`."""
    embeddings: np.ndarray


def _labels(row: Mapping[str, Any]) -> str:
    return ", ".join(f"class {name}" if name.isdigit() else name for name in row["labels"])


class _Search:
    """An item is right if it shares a label with the query or, with no labels, is its own pair."""

    def __init__(self, picture: Picture | None, direction: str, asked: Side, held: Side) -> None:
        self.picture, self.direction, self.asked, self.held = picture, direction, asked, held
        names = sorted({name for side in (asked, held) for r in side.rows for name in r["labels"]})
        self.by_label = bool(names)
        wanted, had = (
            np.array([[name in row["labels"] for name in names] for row in side.rows], "f")
            for side in (asked, held)
        )
        ids = [row["image"] for side in (asked, held) for row in side.rows]
        own, of_item = np.split(np.unique(ids, return_inverse=True)[1], [len(asked.rows)])
        queries, gallery = (
            F.normalize(torch.tensor(side.embeddings).float()).numpy() for side in (asked, held)
        )

        def judge(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            right = wanted[rows] @ had.T > 0 if names else own[rows, None] == of_item
            return queries[rows] @ gallery.T, right

        self.answers = ranking.answers(len(queries), len(gallery), judge)

    def _name(self, side: Side, number: int) -> str:
        """Ready features have no files, and are counted within their split."""
        return side.rows[number]["image"] if self.picture else f"{side.split} sample {number + 1}"

    def lines(self) -> list[dict[str, Any]]:
        def named(side: Side, number: int, is_text: bool) -> dict[str, Any]:
            row = side.rows[number]
            captions = {"captions": row["captions"]} if is_text and row["captions"] else {}
            return {"sample": self._name(side, number), **captions, "labels": row["labels"]}

        return [
            {
                "direction": self.direction,
                **named(self.asked, answer.query, self.direction == "t2i"),
                "rank": answer.rank or None,
                "found": [
                    [self._name(self.held, item), score, is_right]
                    for item, score, is_right in zip(
                        answer.found, answer.scores, answer.are_right, strict=True
                    )
                ],
            }
            for answer in self.answers
        ]

    def _text(self, side: Side, number: int) -> str:
        captions = list(dict.fromkeys(side.rows[number]["captions"]))
        return " / ".join(captions) or f"The text of {self._name(side, number)}"

    def _item(self, side: Side, number: int, is_image: bool, mark: Any = "") -> Item:
        row = side.rows[number]
        if is_image and self.picture:
            return Item(_labels(row), self.picture(row), mark)
        text = f"The image of {self._name(side, number)}" if is_image else self._text(side, number)
        return Item(f"{text} ({_labels(row)})" if row["labels"] else text, None, mark)

    def _card(self, answer: Answer) -> Card:
        by_text, row = self.direction == "t2i", self.asked.rows[answer.query]
        rows = {}
        if self.picture:
            label = "Its own image" if by_text else "The query"
            rows[label] = [self._item(self.asked, answer.query, is_image=True)]
        rows["Found, best first"] = [
            self._item(self.held, item, by_text, "right" if is_right else "wrong")
            for item, is_right in zip(answer.found[:ROW], answer.are_right, strict=False)
        ]
        name = self._name(self.asked, answer.query)
        title = self._text(self.asked, answer.query) if by_text else f"The image of {name}"
        rank = f"the first right one is at rank {answer.rank}" if answer.rank else "none is right"
        return Card(title, _labels(row), rank, rows)

    def _confusion(self, answer: Answer) -> str:
        asked, first = self.asked.rows[answer.query], self.held.rows[answer.found[0]]
        return f"“{_labels(asked)}” found “{_labels(first)}”"

    def sections(self) -> list[Section]:
        confusions = Counter(self._confusion(a) for a in self.answers if a.rank != 1)
        rule = "shares a label with the query" if self.by_label else "is the query's own pair"
        explanation = f"A result is right if it {rule}. Shown are the mistakes where a wrong "
        explanation += "result led every right one by most."
        if any(len(row["captions"]) > 1 for row in (*self.asked.rows, *self.held.rows)):
            explanation += " Captions joined by / are ranked as one text, by their mean."
        usual = [f"{name} ({n})" for name, n in confusions.most_common(_CONFUSIONS_NAMED) if n > 1]
        if self.by_label and usual:
            explanation += f" The commonest confusions: {'; '.join(usual)}."
        subject = "images found by text" if self.direction == "t2i" else "texts found by image"
        return ranking.sections(
            subject,
            explanation,
            self.answers,
            Answer.kind,
            lambda answer: self.asked.rows[answer.query]["image"],
            self._card,
        )


class PairReview:
    def __init__(
        self, picture: Picture | None, t2i: tuple[Side, Side], i2t: tuple[Side, Side]
    ) -> None:
        """Each direction's queries, and what they search. Ready features have no `picture`."""
        self._searches = [_Search(picture, "t2i", *t2i), _Search(picture, "i2t", *i2t)]

    def predictions(self) -> bytes:
        return ranking.json_lines(line for search in self._searches for line in search.lines())

    def findings(self) -> Findings:
        return Findings([section for search in self._searches for section in search.sections()])
