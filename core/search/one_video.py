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
from crossreel.core.search import by_picture
from crossreel.core.search.hits import merged, ranking
from crossreel.core.search.query import Query
from crossreel.core.search.speech.lines import subtitles_beside
from crossreel.core.search.speech.match import Wording
from crossreel.core.search.speech.searcher import SpeechSearcher, hit_of
from crossreel.core.search.video_searcher import matches_of, moments_wanted, source_of


def find_in(video: EncodedVideo, query: Query, speech: SpeechSearcher) -> list[Moment]:
    if query.picture and video.finder.encoders.ready_queries:  # the path is of a query's features
        query = replace(query, text=str(query.picture), picture=None)
    found = (
        [_like(video, query, query.picture)]
        if query.picture
        else [_seen(video, query), _said(video, query, speech)]
    )
    for note in query.notes:
        say(note)
    return merged(query, [ranking(query, hits, list, len(hits)) for hits in found])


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


def _seen(video: EncodedVideo, query: Query) -> list[Moment]:
    found = video.predict(query.text, moments_wanted(query, video.features.duration))
    return [
        Moment(video.path, start, end, score, match, source_of(video.finder))
        for (start, end, score), match in zip(found.windows, matches_of(found), strict=True)
    ]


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

    key = speech.encoder.key(speech.encoder.max_tokens, [line.text for line in lines])
    cosines, wording = (
        np.load(io.BytesIO(CACHE.get_or_make(key, encode))) @ asked,
        Wording(query.text),
    )
    return [hit_of(video.path, *own, wording) for own in zip(lines, cosines.tolist(), strict=True)]
