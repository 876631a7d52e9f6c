"""JSON, JSON Lines and tables, as people and spreadsheets save them."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crossreel.core.runtime.errors import UserError, require

MAX_LINE_CHARACTERS = 16 << 20
_LINES_ABOVE_HEADER = 20


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """(place, line) for each line that is not blank."""
    for number, line in enumerate(text.split("\n"), 1):
        place = f"{path}, line {number}"
        require(len(line) <= MAX_LINE_CHARACTERS, f"{place}: over 16 million characters. Split it.")
        if stripped := line.strip():
            yield place, stripped


@contextmanager
def reading(place: str, expected: str) -> Iterator[None]:
    """Blame `place` for a missing key or an ill-formed value met inside the block."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{place}: {error} is missing. Expected {expected}.") from error
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{place}: {str(error)[:200]}. Expected {expected}.") from error


def json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """(place, value) for each line of JSON Lines, each item of a list, or one whole document."""
    decoder, blank = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    position, line, counted = 0, 1, 0
    while (position := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        place = f"{path}, line {line}"
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            at = f" (seen on line {error.lineno})" if error.lineno != line else ""
            raise UserError(f"{place}: not valid JSON: {error.msg}{at}. Correct it.") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{place}: nested too deeply, or a number is too long.") from error
        if isinstance(value, list):
            yield from ((f"{path}, item {count}", item) for count, item in enumerate(value, 1))
        else:
            yield place, value


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or bool(re.match(r"\s*(\{|\[\s*[{\]])", text))


@dataclass
class Row:
    place: str
    cells: dict[str, str]
    delimiter: str


def table_rows(
    path: Path, text: str, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> Iterator[Row]:
    """Rows of a CSV or TSV, keyed by `columns`, which maps each column to its other names."""
    canonical = {name: column for column, names in columns.items() for name in (column, *names)}
    lines = text.split("\n")
    delimiter, header_line, header = _find_header(path, lines, canonical, required)
    body = io.StringIO("\n".join(lines[header_line:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", header_line + reader.line_num + 1
            cells = [cell.strip() for cell in cells]
            if not any(cells) or [canonical.get(_heading(cell)) for cell in cells] == header:
                continue
            require(
                not any(cells[len(header) :]),
                f"{place}: {len(cells)} cells under {len(header)} headings. Put quotes around "
                f"any cell that holds a {delimiter!r}.",
            )
            cells += [""] * (len(header) - len(cells))
            yield Row(
                place,
                {name: cell for name, cell in zip(header, cells, strict=False) if name},
                delimiter,
            )
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check the quotes in this row.") from error


def _heading(cell: str) -> str:
    """'Start Time (s)' as 'start_time'. Any other unit stays, so it is not read as seconds."""
    bare = re.sub(r"[(\[](s|secs?|seconds)[)\]]", "", cell.lower())
    return "_".join(re.findall(r"[^\W_]+", bare))


def _find_header(
    path: Path, lines: list[str], canonical: dict[str, str], required: Sequence[str]
) -> tuple[str, int, list[str | None]]:
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1):
        for delimiter in ",;\t|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            header = [canonical.get(_heading(cell)) for cell in cells]
            if set(required) <= set(header):
                twice = [name for name in header if name and header.count(name) > 1]
                if twice:
                    raise UserError(f"{path}, line {number}: two '{twice[0]}' columns. Keep one.")
                for cell, name in zip(cells, header, strict=True):
                    meant = canonical.get(_heading(re.sub(r"[(\[].*|_ms$|_frames?$", "", cell)))
                    require(
                        name or not meant or meant in header,
                        f"{path}, line {number}: the unit of '{cell}' is not read. Name the "
                        f"column '{meant}', and give times in seconds.",
                    )
                return delimiter, number, header
    raise UserError(f"{path}: no header row. Add one with the columns {', '.join(required)}.")


_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)")


_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")


def uses_decimal_commas(times: Sequence[str], delimiter: str) -> bool:
    """Spreadsheets separate cells by semicolons exactly where the comma is the decimal mark."""
    if any(re.fullmatch(r"[\d.]*,\d+", time) and not _AMBIGUOUS.fullmatch(time) for time in times):
        return True
    return delimiter == ";" and not any("." in time for time in times)


def parse_seconds(value: Any, decimal_comma: bool = False) -> float:
    """A time given as seconds, mm:ss or hh:mm:ss.fff. `decimal_comma` decides 1,200 and 1.200."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip().removesuffix("s").strip()
        if _AMBIGUOUS.fullmatch(text) and not decimal_comma:
            raise ValueError(
                f"'{value}' could have a decimal comma or a thousands comma; write it with a "
                "decimal point and no separators"
            )
        grouped = re.fullmatch(r"[1-9]\d{0,2}([ ,.'’])\d{3}((?!\1)[.,]\d+)?", text)
        if grouped and (grouped[2] or grouped[1] != ("," if decimal_comma else ".")):
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".").replace("−", "-")
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = (float(part or 0) for part in clock.groups())
            return round(3600 * hours + 60 * minutes + seconds, 6)
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
            return float(text)
    elif isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    raise ValueError(f"{value!r} is not a time in seconds, mm:ss or hh:mm:ss")


def parse_text(value: Any, what: str) -> str:
    """Text with its white space tidied."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"the {what} is empty or is not text")
    value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer accepts
    return " ".join(value.split())


def parse_id(value: Any, what: str) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes whole numbers
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"the {what} is empty or is not text")
    return str(value).strip()
