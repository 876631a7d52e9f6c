"""What an index holds of what is said in a video, and how a sentence is answered from that."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from crossreel.core import shards
from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.data.streams import DEFAULT_SENTENCE_ENCODER
from crossreel.core.formats.subtitles import Cue
from crossreel.core.inference.finder import Finder, Moment
from crossreel.core.media.images import Unreadable
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.errors import UserError
from crossreel.core.search.hits import VideoHit, ranking
from crossreel.core.search.query import Query
from crossreel.core.search.segment import Encoded, Segment
from crossreel.core.search.shortlist import Candidate, Shortlist
from crossreel.core.search.speech.lines import lines_of, read_tracks
from crossreel.core.search.speech.match import Wording, in_context, sigmoid, spelled
from crossreel.core.search.speech.whisper import DEFAULT_WHISPER, Whisper

_SHORTLISTED_LINES = 100
_COMMON = 200
"""A word that more lines of a segment hold than this says little about which is meant."""
_WORDS_LOOKED_UP = 8


def chosen_models(
    transcribe: bool, whisper: str | Path | None, sentence_encoder: str | Path | None
) -> dict[str, Any]:
    """`SpeechSearcher`'s arguments from a command's flags, valid in any working directory."""
    chosen = {"whisper": ""} if transcribe else {}
    for role, name in ("whisper", whisper), ("sentence_encoder", sentence_encoder):
        if name:
            chosen[role] = str(Path(name).resolve() if Path(name).is_dir() else name)
    return chosen


class SpeechSearcher:
    """Lines are shortlisted by their meaning and by their rare words, and ranked by both.

    Args:
        whisper: The model that transcribes videos with no subtitles, or "" for the default.
            None leaves those out.
        sentence_encoder: A Hugging Face id or folder.
        described: The sentence encoder of an index that holds lines already.
    """

    def __init__(
        self,
        whisper: str | None = None,
        sentence_encoder: str | None = None,
        described: dict[str, Any] | None = None,
    ) -> None:
        self.whisper = None if whisper is None else Whisper(whisper or DEFAULT_WHISPER)
        self._name, self._described = sentence_encoder, described
        self._cannot_load: str | None = None
        self._spelled: WeakKeyDictionary[Segment, tuple[bytes, np.ndarray]] = WeakKeyDictionary()

    @cached_property
    def encoder(self) -> Encoder:
        device, config = hardware.default_device(), FeatureConfig(max_tokens=None, precision="fp32")
        try:
            if self._described:
                return Encoder.restore(self._described, device, self._name, "The index's speech")
            return Encoder(self._name or DEFAULT_SENTENCE_ENCODER, config, device)
        except UserError as error:
            raise UserError(str(error).replace("--backbone", "--sentence_encoder")) from error

    def read_lines(self, video: Path, subtitles: Sequence[str]) -> list[Cue]:
        tracks = read_tracks(video, subtitles)
        if self.whisper and not tracks:
            tracks = [self.whisper.transcribe(video)]
        return sorted({line for track in tracks for line in lines_of(track)})

    def encode(self, video: Path, subtitles: Sequence[str]) -> Encoded | str:
        try:
            lines = self.read_lines(video, subtitles)
        except (UserError, Unreadable, OSError) as error:
            return f"its speech is left out: {error}"
        if lines and not self._cannot_load:
            try:
                assert self.encoder
            except UserError as error:  # with no network, pictures are still indexed
                self._cannot_load = str(error)
        if lines and self._cannot_load:
            return f"its speech is left out: {self._cannot_load}"
        return self.entry(lines)

    def entry(self, lines: Sequence[Cue]) -> Encoded:
        if not lines:
            return Encoded(shards.Sample("", {}), np.empty((0, 0), np.float16))
        texts = [line.text for line in lines]
        by_length = sorted(set(texts), key=lambda text: (len(text), text))  # for little padding
        encoded = self.encoder.encode_texts(by_length, documents=True)
        vectors = {
            t: arrays["embedding"] for t, (arrays, _) in zip(by_length, encoded, strict=True)
        }
        times = shards.array_sample("", {"times": np.array([line[:2] for line in lines], float)})
        words = {"txt": "\n".join(texts), "words": "\n".join(map(spelled, texts))}
        fields = {**times.fields, **{name: text.encode() for name, text in words.items()}}
        return Encoded(
            shards.Sample("", fields), in_context(np.stack([vectors[text] for text in texts]))
        )

    def query_vector(self, query: Query) -> np.ndarray:
        return np.append(query.encode_text(self.encoder, "speech")["embedding"], 1).astype("f4")

    def wording(self, query: Query, vector: np.ndarray) -> Wording:
        return Wording(query.text, float(vector[:-1] @ self._scenes))

    @cached_property
    def _scenes(self) -> np.ndarray:
        return Finder(encoder=self.encoder).common_bank.mean(0).cpu().numpy()

    def search(self, query: Query, shortlist: Shortlist) -> list[VideoHit]:
        asked = self.query_vector(query)
        wording = self.wording(query, asked)
        count = max(_SHORTLISTED_LINES, query.top)
        by_words = filter(
            None, (shortlist.open_row(*at) for at in self._with_words(wording, shortlist))
        )
        first = list(islice(by_words, None if query.all else count))

        def hits_of(rows: list[tuple[Candidate, int]]) -> Iterator[VideoHit]:
            for video, row in rows:
                start, end = video.entry.arrays["times"][row].tolist()
                line, similarity = (
                    Cue(start, end, video.entry.lines[row]),
                    video.entry.vectors[row] @ asked,
                )
                yield from (
                    hit_of(path, line, float(similarity), wording, VideoHit) for path in video.paths
                )

        rows = chain(first, shortlist.rows("speech", asked))
        return ranking(query, rows, hits_of, len(first) + count)

    def _with_words(self, wording: Wording, shortlist: Shortlist) -> list[tuple[Segment, int]]:
        """The rows that hold the query's phrase, then those with most of its rare words."""
        found: Counter[tuple[Segment, int]] = Counter()
        words = sorted(wording.weights, key=wording.weights.__getitem__)[-_WORDS_LOOKED_UP:]
        for needle in dict.fromkeys([wording.phrase, *(f" {word} " for word in words)]):
            pattern, is_phrase = re.compile(re.escape(needle.encode())), needle == wording.phrase
            for segment in shortlist.store.of_kind("speech"):
                text, ends = self._text_of(segment)
                places = [
                    own.start()
                    for own in islice(pattern.finditer(text), None if is_phrase else _COMMON)
                ]
                if is_phrase or len(places) < _COMMON:
                    for row in set(np.searchsorted(ends, places).tolist()):
                        found[segment, row] += 1000 if is_phrase else _COMMON // len(places)
        return [place for place, _ in found.most_common()]

    def _text_of(self, segment: Segment) -> tuple[bytes, np.ndarray]:
        """One line of words for each row, and where each ends."""
        if segment not in self._spelled:
            parts = []
            for position, rows in enumerate(segment.rows):
                if rows:
                    entry = segment.read(position)
                    parts.append(entry.sample.fields["words"] + b"\n" if entry else b"\n" * rows)
            text = b"".join(parts)
            self._spelled[segment] = text, np.flatnonzero(np.frombuffer(text, np.uint8) == 10)
        return self._spelled[segment]


def hit_of(
    video: str, line: Cue, similarity: float, wording: Wording, kind: type[Moment] = Moment
) -> Any:
    logit = round(wording.logit(line.text, similarity), 6)
    return kind(video, line.start, line.end, logit, round(sigmoid(logit), 6), "speech", line.text)
