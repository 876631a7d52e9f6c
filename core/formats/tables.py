"""The rows of CSV, TSV and Excel files, under their headings."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from crossreel.core.formats.columns import Columns, plain
from crossreel.core.formats.splits import split_named
from crossreel.core.formats.text_files import lines_of
from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.text import require_room

Rows = Iterator[tuple[str, dict[str, Any]]]
_Cells = tuple[str, list[Any]]
_LINES_ABOVE_HEADER = 20


def find_header(path: Path, text: str, columns: Columns) -> tuple[str, int]:
    """The delimiter, and how many lines stand above the header."""
    candidates = {
        (delimiter, above): (f"{path}, line {above + 1}", _split(line[:10_000], delimiter))
        for above, line in enumerate(islice(lines_of(text), _LINES_ABOVE_HEADER))
        for delimiter in ",;\t|"
    }
    return list(candidates)[_header_among(str(path), list(candidates.values()), columns)]


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _header_among(source: str, rows: list[_Cells], columns: Columns) -> int:
    nearest, most = f"{source}: no header row. Add one with the columns ", (0, 1)
    nearest += f"{columns.schema.file} and {columns.schema.text}."
    for position, (place, cells) in enumerate(rows):
        headings = list(map(str, cells))
        if not (missing := columns.missing(headings)):
            return position
        # A row of names with no number, time or file name among them is a header too.
        all_names = not any(re.search(r"^[-+\d.,: ]+$|\.\w{2,4}$|.{40}", h) for h in headings)
        likeness = len(columns.plan(headings).headings), sum(map(bool, headings)) * all_names
        if likeness > most:
            nearest, most = f"{place}: {missing}", likeness
    raise UserError(nearest)


def csv_rows(path: Path, text: str, delimiter: str, above: int) -> Rows:
    lines = islice(lines_of(text), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)

    def rows() -> Iterator[_Cells]:
        line, name = above + 1, str(path)
        try:
            for cells in reader:
                yield f"{name}, line {line}", [cell.strip() for cell in cells]
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: {error}. Check this row's quotes.") from error

    return _under_header(rows(), f"Put quotes around any cell that holds a {delimiter!r}.")


def _under_header(rows: Iterator[_Cells], remedy: str) -> Rows:
    place, header = next(rows)
    header = list(map(str, header))
    while not header[-1]:
        header.pop()
    # A second column of one name is numbered, as pandas does, so that it is not lost.
    header = [f"{h}.{n}" if h and (n := header[:i].count(h)) else h for i, h in enumerate(header)]
    spelled, blanks = {plain(heading): heading for heading in header}, [""] * len(header)
    first_cells = {heading.lower() for heading in header}
    for place, cells in rows:
        if cells.count("") == len(cells):
            continue
        if len(cells) > len(header) and any(cell != "" for cell in cells[len(header) :]):
            raise UserError(f"{place}: {len(cells)} cells under {len(header)} headings. {remedy}")
        if str(cells[0]).lower().lstrip("\ufeff") in first_cells:  # joined files repeat the header
            again = [plain(str(cell)) for cell in cells[: len(header)]]
            if sorted(again) == sorted(map(plain, header)):
                header = [spelled[name] for name in again]
                continue
        yield place, dict(zip(header, chain(cells, blanks), strict=False))


def excel_rows(path: Path, columns: Columns) -> Rows:
    """Every visible sheet that has the columns. One named after a split is that split."""
    refusals, found = [], False
    for title, rows in _sheets(path):
        top = list(islice(rows, _LINES_ABOVE_HEADER))
        if all(cell == "" for _, cells in top for cell in cells):
            continue
        try:
            above = _header_among(f"{path}, sheet {title}", top, columns)
        except UserError as refusal:
            if split_named(title) or any(columns.is_text(str(c)) for c in top[0][1]):
                raise
            refusals.append(refusal)
            continue
        found, has_split = True, "split" in columns.plan(map(str, top[above][1])).headings
        split = {"split": title} if split_named(title) and not has_split else {}
        for place, row in _under_header(chain(top[above:], rows), "Give each column a heading."):
            yield place, row | split
    if refusals and not found:
        raise refusals[0]
    for refused in refusals:
        say(f"A sheet is left out. {refused}")


def _sheets(path: Path) -> Iterator[tuple[str, Iterator[_Cells]]]:
    import openpyxl

    def rows(values: Any, formulas: Any) -> Iterator[_Cells]:
        values.reset_dimensions()  # some programs state them wrongly
        formulas.reset_dimensions()
        with _as_workbook(path):
            for number, pair in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
                place = f"{path}, sheet {values.title}, row {number}"
                yield place, [_shown(*cells, place) for cells in zip(*pair, strict=True)]

    with _as_workbook(path), path.open("rb") as file:
        require_room(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            books = [openpyxl.load_workbook(file, True, data_only=only) for only in (True, False)]
        for values, formulas in zip(*(book.worksheets for book in books), strict=True):
            if values.sheet_state == "visible":
                yield values.title, rows(values, formulas)


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(
            f"Cannot read {path} as an Excel workbook: {first_line(error)}. Check the path, or "
            "save it again as .xlsx or CSV."
        ) from error


def _shown(cell: Any, formula: Any, place: str) -> Any:
    """A cell as the sheet shows it. A typed 1:15 is stored as 75 minutes, but means 75 s."""
    value = cell.value
    if value is None:
        require(
            formula.data_type != "f" or cell.data_type in ("s", "str"),
            f"{place}: a formula has no stored result. Open the file in a spreadsheet and save it.",
        )
        return ""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
        if "s" not in cell.number_format.lower() and seconds % 60 == 0:
            seconds /= 60
        elif value.days:  # 25:30, typed, becomes 25:30:00
            return f"{seconds / 3600:g} hours"
        return f"{int(seconds // 60)}:{seconds % 60:06.3f}"
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value if isinstance(value, int | float) else str(value).strip()


def parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches: Iterable[Any] = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file.") from error
