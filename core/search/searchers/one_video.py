"""`find`: what is seen and said in one video, with no index."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES
from crossreel.core.inference.file_features import CACHE
from crossreel.core.inference.finder import EncodedVideo, Moment
from crossreel.core.media.images import Unreadable
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.progress import say
from crossreel.core.search.hits import merged, ranking
from crossreel.core.search.query import Query
from crossreel.core.search.searchers import by_picture
from crossreel.core.search.searchers.video_searcher import moments_wanted, source_of
from crossreel.core.search.speech.lines import subtitles_beside
from crossreel.core.search.speech.searcher import SpeechSearcher, hit_of


def find_in(video: EncodedVideo, query: Query, speech: SpeechSearcher) -> list[Moment]:
    if query.picture and video.finder.encoders.ready_queries:  # the path is of a query's features
        query = replace(query, text=str(query.picture), picture=None)
    if query.picture:
        return merged(query, [_ranked(query, _like(video, query, query.picture))])
    seen = video.find(query.text, query.top, query.all)
    seen = [replace(moment, source=source_of(video.finder)) for moment in seen]
    said = _ranked(query, _said(video, query, speech))
    for note in query.notes:
        say(note)
    return merged(query, [seen, said])


def _ranked(query: Query, moments: list[Moment]) -> list[Moment]:
    return ranking(query, moments, list, len(moments))


def _like(video: EncodedVideo, query: Query, path: Path) -> list[Moment]:
    finder, duration = video.finder, video.features.duration
    moments = by_picture.similar_moments(
        video.features.arrays["embedding"],
        by_picture.encode_picture(finder, path),
        finder.predictor.fps,
        duration,
        moments_wanted(query, duration),
    )
    return [Moment(video.path, *own, match=by_picture.picture_match(own[2])) for own in moments]


def _said(video: EncodedVideo, query: Query, speech: SpeechSearcher) -> list[Moment]:
    if video.finder.encoders.streams[0].source != "frames":
        return []
    path = Path(video.path).absolute()
    files = [str(own) for own in path.parent.glob("*") if own.suffix.lower() in SUBTITLE_SUFFIXES]
    if speech.whisper:
        assert speech.whisper.files
    try:
        lines = speech.read_lines(path, subtitles_beside([str(path)], files)[str(path)])
        if not lines:
            return []
        asked = speech.query_vector(query)
    except (UserError, Unreadable) as error:
        query.notes.append(f"The speech is left out: {error}")
        return []

    def encode() -> bytes:
        np.save(packed := io.BytesIO(), speech.entry(lines).vectors)
        return packed.getvalue()

    key = speech.encoder.key("lines in context", [line.text for line in lines])
    similarities = np.load(io.BytesIO(CACHE.get_or_make(key, encode))) @ asked
    wording = speech.wording(query, asked)
    return [
        hit_of(video.path, *own, wording) for own in zip(lines, similarities.tolist(), strict=True)
    ]
