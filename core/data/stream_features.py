"""A data set's videos and queries as a model reads them: in the one space of its streams."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data import streams
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.features import Features, StoredFeatures, Stretches
from crossreel.core.data.streams import Stream
from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.runtime.errors import require
from crossreel.core.types import Arrays, Query, frame_range

CacheFor = Callable[[Encoder], FeatureCache]
_SAMPLED_QUERIES = 256


@dataclass
class Encoders:
    """Streams, and what makes them and the queries. A part that nothing needs is None."""

    streams: list[Stream]
    backbone: Encoder | None
    """Reads the frames, and the queries unless those are ready."""
    sentences: Encoder | None = None
    """Reads the transcript, and the queries for it. It may be the backbone."""
    ready_queries: bool = False

    def describe(self) -> dict[str, Any]:
        """What a saved model needs in order to make the same features again."""
        is_apart = self.sentences is not self.backbone
        return {
            "streams": streams.describe(self.streams),
            "backbone": self.backbone and self.backbone.describe(),
            "sentence_encoder": self.sentences.describe() if self.sentences and is_apart else None,
            "ready_queries": self.ready_queries,
        }

    def text_features(
        self, texts: Sequence[str], cache_for: CacheFor, with_tokens: bool = True
    ) -> "JoinedQueries":
        assert self.backbone
        main = cache_for(self.backbone).texts(texts, with_tokens)
        return self.join(main, {text: text for text in texts}, cache_for)

    def join(
        self, main: Features, texts: Mapping[str, str], cache_for: CacheFor
    ) -> "JoinedQueries":
        spoken = None
        if self.sentences and (self.sentences is not self.backbone or self.ready_queries):
            spoken = cache_for(self.sentences).texts(texts.values(), with_tokens=False)
        return JoinedQueries(self, main, spoken, texts)


@dataclass
class JoinedQueries:
    encoders: Encoders
    main: Features
    spoken: Features | None
    texts: Mapping[str, str]

    @property
    def nbytes(self) -> int:
        joined = 2 * sum(stream.width or 0 for stream in self.encoders.streams)
        return self.main.nbytes + joined * len(self.texts)

    def read_parts(self, ids: Sequence[str]) -> list[tuple[Arrays, Arrays]]:
        main = self.main.read_arrays(ids)
        spoken = self.spoken.read_arrays([self.texts[id_] for id_ in ids]) if self.spoken else main
        return list(zip(main, spoken, strict=True))

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[Arrays]:
        return [streams.join_query(self.encoders.streams, *own) for own in self.read_parts(ids)]


@dataclass
class JoinedVideos:
    streams: Sequence[Stream]
    by_source: dict[str, Features]

    @property
    def nbytes(self) -> int:
        return sum(features.nbytes for features in self.by_source.values())

    def read_parts(self, ids: Sequence[str], stretches: Stretches = None) -> list[list[Arrays]]:
        read = {source: own.read_arrays(ids, stretches) for source, own in self.by_source.items()}

        def part(stream: Stream, row: int) -> Arrays:
            arrays = read[stream.source][row]
            return {"embedding": arrays[stream.name]} if stream.source == "features" else arrays

        return [[part(stream, row) for stream in self.streams] for row in range(len(ids))]

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[Arrays]:
        return list(map(streams.join_video, self.read_parts(ids, stretches)))


class StreamFeatures:
    """Made on all workers at once. It runs the encoders, and completes `encoders.streams`."""

    def __init__(
        self,
        data: Dataset,
        encoders: Encoders,
        queries: Sequence[Query],
        cache_for: CacheFor,
        with_tokens: bool = True,
        with_frames: bool = True,
    ) -> None:
        """Without frames, the caller runs the image tower itself, and there are no `videos`."""
        self.data, self.encoders = data, encoders
        if [self._is_shared_by_design(stream) for stream in encoders.streams] == [True]:
            encoders.streams = [replace(encoders.streams[0], weight=1.0)]
        sample = self._sample() if any(s.weight is None for s in encoders.streams) else []
        queries = [*queries, *sample]
        ids = [video for video in dict.fromkeys(q.video for q in queries) if video in data.videos]

        self.queries: JoinedQueries | None = None
        if encoders.ready_queries:
            texts = {self.id_of(query): query.text for query in queries}
            self.queries = encoders.join(StoredFeatures(data.parts["queries"]), texts, cache_for)
        elif encoders.backbone:
            self.queries = encoders.text_features([q.text for q in queries], cache_for, with_tokens)
        by_source: dict[str, Features] = {}
        if "frames" in data.parts and encoders.backbone and with_frames:
            by_source["frames"] = cache_for(encoders.backbone).videos(data.shards, ids)
        if "features" in data.parts:
            by_source["features"] = StoredFeatures(data.parts["features"])
        if encoders.sentences and data.fps:
            cues = data.parts["transcripts"]
            by_source["transcript"] = cache_for(encoders.sentences).transcripts(cues, ids, data.fps)
        self.videos = JoinedVideos(encoders.streams, by_source)

        if with_frames and ids:
            encoders.streams = [
                replace(stream, width=part["embedding"].shape[1])
                for stream, part in zip(
                    encoders.streams, self.videos.read_parts(ids[:1])[0], strict=True
                )
            ]
        if sample:
            encoders.streams = self._weigh(sample)

    def id_of(self, query: Query) -> str:
        return str(query.qid) if self.encoders.ready_queries else query.text

    def read_queries(self, queries: Sequence[Query]) -> list[Arrays]:
        assert self.queries
        return self.queries.read_arrays([self.id_of(query) for query in queries])

    def embeddings(self, queries: Sequence[Query]) -> np.ndarray:
        return np.stack([arrays["embedding"] for arrays in self.read_queries(queries)])

    @property
    def shares_a_space(self) -> bool:
        """Whether queries can be compared with the videos at all, with no training."""
        return any(stream.weight for stream in self.encoders.streams)

    def _is_shared_by_design(self, stream: Stream) -> bool:
        is_paired = stream.source == "frames" and not self.encoders.ready_queries
        return is_paired or stream.source == "transcript"

    def _rows_of(self, query: Query) -> slice | None:
        facts, fps = self.data.videos.get(query.video), self.data.fps or 0
        if not facts or query.absent:
            return None
        if not query.windows:
            return slice(0, facts["frames"])
        for start, end in query.usable_windows(facts["duration"]):
            return slice(*frame_range((start * fps, end * fps), facts["frames"]))
        return None

    def _sample(self) -> list[Query]:
        usable = [query for query in self.data.queries("train") if self._rows_of(query)]
        require(usable, f"{self.data.folder} has no training window inside a readable video.")
        return usable[:: -(-len(usable) // _SAMPLED_QUERIES)]

    def _weigh(self, sample: Sequence[Query]) -> list[Stream]:
        assert self.queries
        asked = self.queries.read_parts([self.id_of(query) for query in sample])
        means = [
            [unit_rows(part["embedding"].mean(0, np.float32)) for part in parts]
            for query in sample
            for parts in self.videos.read_parts([query.video], [self._rows_of(query) or slice(0)])
        ]
        samples = []
        for number, stream in enumerate(self.encoders.streams):
            queries = [own[stream.source == "transcript"]["embedding"] for own in asked]
            pair = np.array(queries, float), np.array([own[number] for own in means], float)
            is_shared = self._is_shared_by_design(stream) or streams.share_a_space(*pair)
            samples.append(pair if is_shared else None)
        return streams.weigh(self.encoders.streams, samples)
