"""Timed text: SubRip and WebVTT."""

import html
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from crossreel.core.formats.text_files import parse_seconds, reading
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.text import read_text

SUBTITLE_SUFFIXES = frozenset([".srt", ".vtt"])
_TIMING = re.compile(r"(?=\s*\d|.*\d:\d)(.{0,80}?)(?:-->|(?<=[.,]\d{3}) *(?:[-–—]+ ?>|→))\s*(\S*)")
_MARKUP = re.compile(r"<rt>.*?</rt>|</?\w[^<>]*>|\{\\[^{}]*\}")
_NOT_A_CUE = re.compile(r"\n\s*\n(NOTE|STYLE|REGION|WEBVTT)\b.*", re.DOTALL)
_LANGUAGE = (
    r"[a-z]{2}(-[A-Za-z0-9]{2,4}){0,2}|eng|spa|fre|fra|ger|deu|ita|por|rus|jpn|kor|chi|zho|ara|hin"
    r"|dut|nld|pol|tur|swe"
)
_FLASH_SECONDS = 0.05


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    place: str = ""


def video_of(name: str) -> str:
    """The video that a subtitle file is named after: its name, less any language tag."""
    return re.sub(rf"(\.({_LANGUAGE}))?(\.(forced|sdh|cc|default))?\.\w+$", "", name)


def read_cues(path: Path) -> list[Cue]:
    return parse_cues(read_text(path), str(path))


def parse_cues(text: str, source: str = "subtitles") -> list[Cue]:
    """The cues of SubRip or WebVTT text, with each line of rolling captions once."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    arrows = ((n, line) for n, line in enumerate(lines) if ">" in line or "→" in line)
    timings = [(n, match) for n, line in arrows if (match := _TIMING.match(line))]
    require(
        timings or not text.strip() or text.lstrip().startswith("WEBVTT"),
        f"{source} has no line like '00:00:01,000 --> 00:00:04,000'. Save it as SubRip or WebVTT.",
    )
    shown = []
    for (number, timing), (after, following) in pairwise([*timings, (len(lines), None)]):
        assert timing
        place, body = f"{source}, line {number + 1}", lines[number + 1 : after]
        if following and body and (body[-1].strip().isdigit() or _is_named(body)):
            body.pop()  # the next cue's number or name
        with reading(place, "'00:00:01,000 --> 00:00:04,000'"):
            start, end = parse_seconds(timing[1]), parse_seconds(timing[2])
        plain = html.unescape(_MARKUP.sub("", _NOT_A_CUE.sub("", "\n".join(["", *body]))))
        if rows := [" ".join(row.split()) for row in plain.rstrip().split("\n")[1:]]:
            shown.append(Cue(start, end, "\n".join(rows), place))
    if any("\n" in cue.text for cue in shown):
        shown = [cue._replace(text=" ".join(cue.text.split())) for cue in _unrolled(shown)]
    return _joined_up(shown)


def _is_named(body: list[str]) -> bool:
    return len(body) > 1 and not body[-2].strip()


def _unrolled(cues: list[Cue]) -> list[Cue]:
    """Rolling captions, such as YouTube's, show a line again above the next one."""
    fresh, rolls = cues[:1], 0
    for before, cue in pairwise(cues):
        above, rows = before.text.split("\n"), cue.text.split("\n")
        # A whole cue that repeats is said again, unless it only flashes by as the lines move up.
        most = min(len(above), len(rows) - (cue.end - cue.start > _FLASH_SECONDS))
        repeated = next((n for n in range(most, 0, -1) if above[-n:] == rows[:n]), 0)
        rolls += repeated > 0
        if rows[repeated:]:
            fresh.append(cue._replace(text="\n".join(rows[repeated:])))
    return fresh if 3 * rolls >= len(cues) else cues


def _joined_up(cues: list[Cue]) -> list[Cue]:
    """Live captions show a line again each time that it gains a word."""
    joined = cues[:1]
    for cue in cues[1:]:
        last = joined[-1]
        if cue.text.startswith(f"{last.text} ") and abs(cue.start - last.end) <= _FLASH_SECONDS:
            joined[-1] = last._replace(end=cue.end, text=cue.text)
        else:
            joined.append(cue)
    return joined if 2 * len(joined) <= len(cues) > 2 else cues
