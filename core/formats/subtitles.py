"""Timed text: SubRip and WebVTT."""

import html
import re
from pathlib import Path
from typing import NamedTuple

from crossreel.core.formats.text_files import parse_seconds, parse_text, reading
from crossreel.core.runtime.text import read_text

SUBTITLE_SUFFIXES = frozenset([".srt", ".vtt"])


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    place: str = ""


def video_of(name: str) -> str:
    """The video that a subtitle file is named after: its name, less any language tag."""
    return re.sub(r"(\.[a-z]{2}(-[A-Za-z]{2,4})?)?\.\w+$", "", name)


def read_cues(path: Path) -> list[Cue]:
    cues, lines = [], [*read_text(path).split("\n"), ""]
    for number, line in enumerate(lines):
        if "-->" not in line:
            continue
        place, after = f"{path}, line {number + 1}", number + 1
        while lines[after].strip() and "-->" not in lines[after]:
            after += 1
        if "-->" in lines[after] and lines[after - 1].strip().isdigit():
            after -= 1  # the next cue's number, with no blank line before it
        text = re.sub(r"<[^<>]*>|\{\\[^{}]*\}", "", " ".join(lines[number + 1 : after]))
        with reading(place, "'00:00:01,000 --> 00:00:04,000'"):
            start, _, rest = line.partition("-->")
            times = parse_seconds(start), parse_seconds(rest.split()[0])
            if text.strip():
                cues.append(Cue(*times, parse_text(html.unescape(text), "cue"), place))
    return cues
