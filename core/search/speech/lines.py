"""From subtitles to the lines that are searched: sentences, each with its time."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES, Cue, read_cues, video_of
from crossreel.core.media.listing import normal_name
from crossreel.core.media.tracks import read_subtitles

_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b(?:Dr|Mr|Ms|St)\.)(?<!Mrs\.)(?<=[.!?])\s+|(?<=[。！？])"
)
_LONGEST_PAUSE_SECONDS = 1.5
_SHORT_WORDS, _MOST_WORDS = 8, 40
_IDEOGRAPH = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts with no spaces
_WORD = re.compile(rf"[{_IDEOGRAPH}]|[^\W_{_IDEOGRAPH}]+")
_IGNORED = re.compile(r"[\u0300-\u036f]|(?<=\d),(?=\d{3}\b)")


def words_of(text: str) -> list[str]:
    """Without accents, punctuation or the commas in numbers. Case is kept."""
    return _WORD.findall(_IGNORED.sub("", unicodedata.normalize("NFKD", text)))


def subtitles_beside(videos: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """For each video, the names of the subtitle files that are named after it."""
    by_video = defaultdict(set)
    for file in map(PurePosixPath, files):
        if file.suffix.lower() in SUBTITLE_SUFFIXES:
            for stem in (file.stem, video_of(file.name)):
                by_video[file.parent, normal_name(stem)].add(file.name)
    beside = {}
    for video in videos:
        path = PurePosixPath(video)
        named = (by_video.get((path.parent, normal_name(n)), ()) for n in (path.stem, path.name))
        beside[video] = sorted(set().union(*named))
    return beside


def read_tracks(video: Path, subtitles: Sequence[str]) -> list[list[Cue]]:
    """The subtitles beside a video and inside it. Most languages have a track of their own."""
    tracks = [read_cues(video.with_name(name)) for name in subtitles]
    tracks += [[Cue(*cue) for cue in track] for track in read_subtitles(video)]
    return [track for track in tracks if track]


def lines_of(track: Sequence[Cue]) -> list[Cue]:
    """Sentences. A short one also comes joined to each neighbour, since a quote may span both."""
    lines = sorted((part for cue in track for part in _split(cue)), key=lambda cue: cue.start)
    if 5 * sum(map(_ends_sentence, lines)) >= len(lines):  # automatic captions have no full stops
        lines = _sentences(lines)
    return lines + [
        _joined(first, second)
        for first, second in pairwise(lines)
        if _can_join(first, second) and min(map(_length, (first, second))) < _SHORT_WORDS
    ]


def _split(cue: Cue) -> Iterator[Cue]:
    """A cue's sentences share its time by their lengths. So do the parts of an endless one."""
    sentences = [part.split() for part in _SENTENCE_END.split(cue.text)]
    parts = [
        " ".join(words[first : first + _MOST_WORDS])
        for words in sentences
        for first in range(0, len(words), _MOST_WORDS)
    ]
    start, seconds = max(cue.start, 0), max(cue.end - cue.start, 0.1)
    for part in parts:
        end = start + seconds * len(part) / sum(map(len, parts))
        yield Cue(round(start, 2), round(end, 2), part)
        start = end


def _sentences(parts: Sequence[Cue]) -> list[Cue]:
    sentences = list(parts[:1])
    for part in parts[1:]:
        if not _ends_sentence(sentences[-1]) and _can_join(sentences[-1], part):
            part = _joined(sentences.pop(), part)
        sentences.append(part)
    return sentences


def _ends_sentence(cue: Cue) -> bool:
    return cue.text.rstrip("\"'”’»)").endswith(tuple(".!?。！？]♪"))


def _length(cue: Cue) -> int:
    return len(words_of(cue.text))


def _can_join(first: Cue, second: Cue) -> bool:
    is_near = second.start - first.end <= _LONGEST_PAUSE_SECONDS
    return is_near and _length(first) + _length(second) <= _MOST_WORDS


def _joined(first: Cue, second: Cue) -> Cue:
    return Cue(first.start, max(first.end, second.end), f"{first.text} {second.text}")
