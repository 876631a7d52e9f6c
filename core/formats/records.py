"""Any annotation file as flat records: a table, nested JSON, or lines of text."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from crossreel.core.formats import tables, text_files
from crossreel.core.formats.columns import KEY, Columns, Plan, plain
from crossreel.core.formats.splits import split_named
from crossreel.core.formats.tables import Rows
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say, say_some
from crossreel.core.runtime.text import memory_bytes, read_text

_BYTES_PER_ROW = 1500  # about twice what a row takes, to leave room for the work that follows
_LINES = {
    "VIDEO START END##sentence": (
        r"(?P<file>.*?\S)\s++(?P<start>\S++)\s++(?P<end>[^\s#]++)\s*+##(?P<text>.*)"
    ),
    "NAME#enc#NUMBER sentence": r"(?P<file>[^\s#,;]+)#(?:[^\s#]+#)?\d+\s+(?P<text>.*)",
    "VIDEO_START_END sentence": r"(?P<file>[\w-]{11}_\d+_\d+)\s+(?P<text>.*)",
}
_NESTS = {
    *("database", "data", "videos", "images", "clips", "annotations", "segments", "events"),
    *("moments", "queries", "language_queries", "sentences", "captions", "descs"),
}
_NO_TIME = re.compile(r"(id|idx|index|width|height|size|shape|resolution|category|^unnamed.*)$")
# A list of texts, the list that it refers to, their two keys, and what the texts take from it.
_JOINS = [
    ("sentences", "videos", "video_id", "video_id", ("split",)),  # MSR-VTT
    ("annotations", "images", "image_id", "id", ("file_name", "split")),  # COCO
]
# Ego4D gives a clip's own times under the names of a query's.
_INHERITS_ONLY = {"language_queries": ("video_uid", "clip_uid", "split")}


class Records:
    """Yields (place, fields, plan) for each row of a file."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path, self._columns = path, columns
        self._suffix = path.suffix.lower()
        self._text, self.line_form, self._delimiter, self._above = "", "", "", 0
        self.is_table = self._suffix in (".xlsx", ".xlsm")
        if not self.is_table and self._suffix != ".parquet":
            self._text = read_text(path)
            if self._text.strip() and not text_files.is_json(path, self._text):
                self._recognise()

    def _recognise(self) -> None:
        first = re.search(r"^[^\S\n]*([^\s#].{0,2000})", self._text, re.MULTILINE)
        forms = [form for form in _LINES if first and re.fullmatch(_LINES[form], first[1])]
        try:
            self._delimiter, self._above = tables.find_header(self.path, self._text, self._columns)
            self.is_table = True
        except UserError:
            if not forms and not (first and "##" in first[1]):
                raise
            self.line_form = [*forms, *_LINES][0]

    def _rows(self) -> Rows:
        if self._delimiter:
            yield from tables.csv_rows(self.path, self._text, self._delimiter, self._above)
        elif self.is_table:
            yield from tables.excel_rows(self.path, self._columns)
        elif self.line_form:
            yield from self._lines()
        else:
            values = text_files.json_values(self.path, self._text)
            if self._suffix == ".parquet":
                values = tables.parquet_rows(self.path)
            for place, value in values:
                try:
                    yield from self._flatten(place, value, {})
                except RecursionError as error:
                    raise UserError(f"{place}: nested too deeply. Flatten it.") from error

    def _lines(self) -> Rows:
        pattern = re.compile(_LINES[self.line_form])
        for place, line in text_files.numbered_lines(self.path, self._text):
            if match := pattern.fullmatch(line):
                yield place, match.groupdict()
            elif not line.startswith("#"):
                raise UserError(f"{place}: a part is missing. Expected '{self.line_form}'.")

    def _holds_text(self, value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and self._holds_text(value[0])
        return isinstance(value, dict) and any(
            self._columns.is_text(key) or self._holds_text(inner) for key, inner in value.items()
        )

    def _nests(self, value: dict[str, Any], has_text: bool) -> list[str]:
        """The keys under which an object holds rows."""
        nested = [key for key, inner in value.items() if _is_nested(inner)]
        known = [key for key in nested if key in _NESTS and not self._is_row(value[key])]
        if has_text:
            return [key for key in known if self._holds_text(value[key])]
        if known:  # an object beside these, such as `info`, only describes them
            nested = [key for key in nested if not self._is_row(value[key])]
        return [key for key in nested if key in known or self._holds_text(value[key])]

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and any(
            self._columns.is_text(key) or not isinstance(inner, dict | list)
            for key, inner in value.items()
        )

    def _flatten(self, place: str, value: Any, outer: dict[str, Any]) -> Rows:
        """The innermost objects that hold text, each with the fields of those around it."""
        if not isinstance(value, dict):
            raise UserError(f"{place}: expected an object with named fields, not {value!r:.40}.")
        is_text = self._columns.is_text
        has_text = any(is_text(key) and not _is_nested(inner) for key, inner in value.items())
        if not (nests := self._nests(value, has_text)):
            yield from self._innermost(place, value, outer, has_text)
            return
        if joined := _joined(place, value, nests):
            value, nests = joined, list(joined)
        outer = outer | {k: v for k, v in value.items() if not _is_nested(v) and not is_text(k)}
        has_splits = any(split_named(key) for key in nests if key not in _NESTS)
        by_name = all(isinstance(inner, dict | list) for inner in value.values()) and any(
            key not in _NESTS or self._is_row(value[key]) for key in nests
        )
        for key in value if by_name else nests:
            own = {k: outer[k] for k in _INHERITS_ONLY.get(key, outer) if k in outer}
            inner = value[key]
            if has_splits and split_named(key) and not self._is_row(inner):
                own["split"] = key
            elif by_name:
                own[KEY] = key
            if isinstance(inner, dict):
                yield from self._flatten(f"{place.removesuffix(', line 1')}, {key}", inner, own)
            else:
                for number, item in enumerate(inner, 1):
                    yield from self._flatten(f"{place}, {key} {number}", item, own)

    def _innermost(
        self, place: str, value: dict[str, Any], outer: dict[str, Any], has_text: bool
    ) -> Rows:
        if outer and (around := self._columns.plan(outer).times):
            require(
                not self._columns.plan(value).times,
                f"{place} has times, and so has the object around it, under '{around[0]}'. They "
                "may count from its start or from the video's. Keep only times in the video.",
            )
        if value and not has_text and KEY not in outer and all(map(_is_texts, value.values())):
            for key, texts in value.items():
                yield f"{place}, {key}", outer | {KEY: key, "text": texts}
        elif has_text or not any(value[key] in ([], {}) for key in _NESTS & value.keys()):
            yield place, outer | value

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any], Plan]]:
        columns, text = self._columns, self._columns.schema.text
        most, left_out = memory_bytes() // _BYTES_PER_ROW, []
        headings: tuple[str, ...] | None = None
        unused: dict[str, None] = {}
        windows: list[tuple[str, ...]] = []
        for count, (place, row) in enumerate(self._rows()):
            if count == most:
                raise UserError(f"{self.path}: over {most:,} rows do not fit in memory. Split it.")
            if headings != (headings := tuple(row)):
                plan = columns.plan(headings)
                layout = columns.schema.layouts.get(plan.layout)
                fault = columns.missing(headings) or plan.fault
                columns.saw(headings)
                unused |= dict.fromkeys([] if layout else plan.unused)
            if count == 0 and not (layout or plan.times) and "start" in columns.schema.names:
                unknown = [h for h in plan.unused if not _NO_TIME.search(plain(h))]
                windows = [*pairwise(unknown), *zip(unknown)]
            windows = windows and [own for own in windows if _is_window(row, own)]
            fields = plan.fields(row)
            if layout and (
                (layout.has_blanks and not str(fields.get(text) or "").strip())
                or (layout.only and _cell(row, layout.only[0]) != layout.only[1])
            ):
                left_out.append(place)
            elif fault:
                raise UserError(f"{place}: {fault}")
            else:
                yield place, fields, plan
        for own in windows:
            mapped = f"start={own[0]},end={own[-1]}" if own[1:] else f"windows={own[0]}"
            raise UserError(
                f"{self.path}: every row seems to hold a start and an end under "
                f"{' and '.join(map(repr, own))}. Read them with --columns '{mapped}', or pass "
                f"them over with --columns 'ignore={'+'.join(own)}'."
            )
        say_some("Rows with no text, or in another language, left out", left_out)
        if unused:
            say(f"{self.path}: columns not used: {', '.join(list(unused)[:20])}.")

    @cached_property
    def decimal_comma(self) -> bool:
        """Whether the table writes 1,5 for one and a half. This takes a pass of its own."""
        if not self.is_table:
            return False
        times = (
            time
            for _, row in self._rows()
            for name in ("start", "end")
            for heading in self._columns.plan(row).headings.get(name, [])
            if isinstance(time := row[heading], str)
        )
        return text_files.uses_decimal_commas(times, self._delimiter)


def _is_nested(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def _joined(place: str, value: dict[str, Any], nests: list[str]) -> dict[str, Any] | None:
    for texts, listed, reference, id_, taken in _JOINS:
        if texts in nests and listed in nests:
            with text_files.reading(place, f"{listed} with {id_}, and {texts} with {reference}"):
                facts = {own[id_]: {k: own[k] for k in taken if k in own} for own in value[listed]}
                return {texts: [facts.get(row[reference], {}) | row for row in value[texts]]}
    return None


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _is_window(row: dict[str, Any], headings: tuple[str, ...]) -> bool:
    """Whether one column of pairs, or two columns, hold a time and then a later one."""
    try:
        cells = [row[heading] for heading in headings]
        pair = cells if len(cells) == 2 else text_files.unpacked(cells[0])
        start, end = pair if isinstance(pair, list) else []
        return text_files.parse_seconds(start, True) < text_files.parse_seconds(end, True)
    except (KeyError, ValueError, TypeError):
        return False


def _cell(row: dict[str, Any], heading: str) -> Any:
    return next(value for key, value in row.items() if plain(key) == heading)
