"""Video captions: MSR-VTT's JSON and CSV, caption lines, or moment annotations."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.annotations import SUBTITLE_SUFFIXES, parse_queries, read_queries
from crossreel.core.formats.pair_sources import parse_split
from crossreel.core.formats.text_files import parse_id, parse_text, reading
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.text import read_text
from crossreel.core.types import Query

_CAPTION_LINE = re.compile(r"([^\s#,;]+)#(?:[^\s#]+#)?\d+\s+(.*)")


def read_captions(
    files: dict[str, Path], all_captions: Path | None = None
) -> dict[str, list[Query]]:
    """Each split's captions. One with no windows describes its whole video.

    `all_captions` serves split files that only list video ids, as MSR-VTT's 7k and 9k lists do.
    """
    splits: dict[str, list[Query]] = {}
    for split, path in files.items():
        parts = _read(path, all_captions)
        if len(parts) == 1:
            splits[split] = next(iter(parts.values()))
        else:  # a file that names its own splits also supplies those that were not given
            splits |= {own: part for own, part in parts.items() if own == split or own not in files}
        require(
            splits.get(split), f"{path} holds no {split} captions. Check that it is the right file."
        )
    return splits


def _read(path: Path, all_captions: Path | None) -> dict[str, list[Query]]:
    if path.is_dir() or path.suffix.lower() in SUBTITLE_SUFFIXES:
        return {"": read_queries(path)}
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0].strip()
    if text_files.is_json(path, text):
        _, first = next(text_files.json_values(path, text), (None, None))
        if isinstance(first, dict) and isinstance(first.get("sentences"), list):
            with reading(str(path), "MSR-VTT's videos and sentences"):
                return _msrvtt(path, first)
    elif _CAPTION_LINE.fullmatch(first_line):
        return {"": list(_caption_lines(path, text))}
    elif first_line.strip('"').lower() == "video_id":
        require(all_captions, f"{path} lists only videos. Give their captions with --captions.")
        return {"": _listed(path, text, all_captions or path)}
    return {"": parse_queries(path, text)}


def _msrvtt(path: Path, document: dict[str, Any]) -> dict[str, list[Query]]:
    split_of = {v["video_id"]: parse_split(v.get("split")) for v in document.get("videos", [])}
    parts: dict[str, list[Query]] = {}
    for number, sentence in enumerate(document["sentences"], 1):
        place = f"{path}, sentence {number}"
        with reading(place, "video_id and caption"):
            video, text = (
                parse_id(sentence["video_id"], "video_id"),
                parse_text(sentence["caption"], "caption"),
            )
        parts.setdefault(split_of.get(video, "train"), []).append(
            Query("", text, video, place=place)
        )
    return parts


def _caption_lines(path: Path, text: str) -> Iterator[Query]:
    for place, line in text_files.numbered_lines(path, text):
        with reading(place, "'VIDEO#enc#NUMBER sentence'"):
            if not (match := _CAPTION_LINE.fullmatch(line)):
                raise ValueError("a part is missing")
            yield Query("", parse_text(match[2], "sentence"), match[1], place=place)


def _listed(path: Path, text: str, all_captions: Path) -> list[Query]:
    places = {
        line.strip('"'): place for place, line in [*text_files.numbered_lines(path, text)][1:]
    }
    kept = [q for part in _read(all_captions, None).values() for q in part if q.video in places]
    if missing := places.keys() - {query.video for query in kept}:
        video = min(missing)
        raise UserError(
            f"{places[video]}: {all_captions} has no caption for '{video}'. Remove the line."
        )
    return kept
