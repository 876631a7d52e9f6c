"""Video captions: moment annotations in any form, whose windows are optional."""

import re
from copy import copy
from pathlib import Path

from crossreel.core.formats import text_files
from crossreel.core.formats.annotations import MOMENTS, read_rows
from crossreel.core.formats.columns import Columns
from crossreel.core.formats.splits import assign_splits
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.text import read_text
from crossreel.core.types import Query

_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst", "")


def read_captions(
    files: dict[str, Path], all_captions: Path | None = None, columns: str | None = None
) -> dict[str, list[Query]]:
    """Each split's captions. One with no windows describes its whole video.

    `all_captions` serves split files that only list video ids, as MSR-VTT's and MSVD's do.
    """
    mapping = Columns(MOMENTS, columns)
    everything: list[Query] = []

    def read(path: Path) -> list[tuple[str, Query]]:
        if listed := _listed_videos(path):
            if not all_captions:
                raise UserError(f"{path} lists only videos. Give their captions with --captions.")
            if not everything:
                everything.extend(query for _, query in read_rows(all_captions, mapping))
            rows = [("", copy(query)) for query in everything if query.video in listed]
            for video in sorted(listed.keys() - {query.video for _, query in rows}):
                raise UserError(
                    f"{listed[video]}: {all_captions} has no caption for '{video}'. "
                    "Remove the line."
                )
        else:
            rows = read_rows(path, mapping)
        say_some("Captions said to be absent, left out", [q.place for _, q in rows if q.absent])
        return [row for row in rows if not row[1].absent]

    splits = assign_splits(files, read, "captions")
    mapping.require_all_seen(files.values())
    return splits


def _listed_videos(path: Path) -> dict[str, str]:
    """The place of each id, if the file holds ids alone, perhaps under the heading video_id."""
    if path.is_dir() or path.suffix.lower() not in _LIST_SUFFIXES:
        return {}
    places: dict[str, str] = {}
    headed = False
    for place, line in text_files.numbered_lines(path, read_text(path)):
        if not places and line.strip('"').lower() == "video_id":
            headed = True
        elif headed or not re.search(r"[\s,;|{\[]", line):
            places[line.strip('"')] = place
        else:
            return {}
    return places
