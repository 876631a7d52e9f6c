"""Lines, JSON and single values, as people and spreadsheets write them."""

import json
import math
import re
import traceback
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crossreel.core.runtime.errors import UserError, require

MAX_LINE_CHARACTERS = 16 << 20


def lines_of(text: str) -> Iterator[str]:
    """Each line with its end, one at a time, so that a large file is not held twice."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """(place, line) for each line that is not blank."""
    for number, line in enumerate(lines_of(text), 1):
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
        raise UserError(f"{place}: {str(error)[:250]}. Expected {expected}.") from error


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold what was read
        raise UserError(f"{path} does not fit in the memory that is free. Split it.") from None


def json_values(
    path: Path, text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Iterator[tuple[str, Any]]:
    """(place, value) for each line of JSON Lines, each item of a list, or one whole document."""
    decoder, blank = json.JSONDecoder(object_hook=object_hook), re.compile(r"[\s\ufeff]*")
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


_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_PLAIN = re.compile(r"[0-9]{1,9}(\.[0-9]*)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")


def uses_decimal_commas(times: Iterable[str], delimiter: str) -> bool:
    """Spreadsheets separate cells by semicolons exactly where the comma is the decimal mark."""
    points = False
    for time in times:
        if "," in time and re.fullmatch(r"[\d.]*,\d+", time) and not _AMBIGUOUS.fullmatch(time):
            return True
        points = points or "." in time
    return delimiter == ";" and not points


def parse_seconds(value: Any, decimal_comma: bool = False) -> float:
    """A time given as seconds, mm:ss or hh:mm:ss.fff. `decimal_comma` decides 1,200 and 1.200."""
    if isinstance(value, str):
        if _PLAIN.fullmatch(value) and not decimal_comma:
            return float(value)
        if clock := _CLOCK.fullmatch(value):
            return _clock_seconds(clock)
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
            return _clock_seconds(clock)
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
            return float(text)
    elif isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    raise ValueError(f"{value!r} is not a time in seconds, mm:ss or hh:mm:ss")


def _clock_seconds(clock: re.Match[str]) -> float:
    hours, minutes, seconds = clock.groups("0")
    return round(3600 * float(hours) + 60 * float(minutes) + float(seconds.replace(",", ".")), 6)


def parse_text(value: Any, what: str) -> str:
    """Text with its white space tidied."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"the {what} is empty or is not text")
    value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer accepts
    return " ".join(value.split())


def parse_id(value: Any, what: str) -> str:
    if isinstance(value, tuple):  # several columns
        return "_".join(parse_id(part, what) for part in value)
    if isinstance(value, float) and value.is_integer():  # as pandas writes whole numbers
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"the {what} is empty or is not text")
    return str(value).strip()


_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def unpacked(value: Any) -> Any:
    """The list that a cell spells, in JSON or as pandas prints it. Any other value as it is."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if re.fullmatch(rf"\[(\s*({_QUOTED}),?)+\s*\]", value):
            items = (item[1:-1].replace("\\n", " ") for item in re.findall(_QUOTED, value))
            return [re.sub(r"\\(.)", r"\1", item) for item in items]
        return value


def parse_texts(value: Any, what: str, in_cell: bool) -> list[str]:
    """One text, a list of them, or a tuple of the cells of several columns."""
    if isinstance(value, tuple):
        filled = [cell for cell in value if cell not in ("", None)] or [""]
        return [text for cell in filled for text in parse_texts(cell, what, in_cell)]
    if in_cell:
        listed = unpacked(value)
        is_texts = isinstance(listed, list) and listed and all(isinstance(t, str) for t in listed)
        value = listed if is_texts else str(value)
    return [parse_text(text, what) for text in (value if isinstance(value, list) else [value])]
