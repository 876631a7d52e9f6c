"""What an index holds of the pictures of videos and photos, and how they answer a query."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from crossreel.core import shards
from crossreel.core.backbones.encoder import Arrays, Encoder
from crossreel.core.data.stream_features import Encoders
from crossreel.core.data.streams import join_query
from crossreel.core.inference.finder import Finder, Moment, occurrences
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.inference.saved_model import load_model
from crossreel.core.models.dual_encoding import alignment
from crossreel.core.models.dual_encoding import model as dual
from crossreel.core.models.dual_encoding.encoders import Sequences
from crossreel.core.models.hubness import hubness
from crossreel.core.models.moments import Pair
from crossreel.core.models.vmrnet.paper.version_1 import Version1
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.core.search.hits import ImageHit, VideoHit, ranking, shared_concepts
from crossreel.core.search.query import Query
from crossreel.core.search.searchers import by_picture
from crossreel.core.search.segment import Encoded
from crossreel.core.search.shortlist import Candidate, Shortlist
from crossreel.core.types import frame_range

_CLIP_SECONDS = 8.0
_SHORTLISTED, _SHORTLISTED_FOR_A_NETWORK = 50, 20
_LEAST_MOMENTS_A_VIDEO, _SECONDS_A_MOMENT = 5, 30


class VideoSearcher:
    """Clips shortlist the videos; a finder places moments in each; the clip model ranks those."""

    def __init__(
        self,
        models: dict[str, Location],
        backbone: str | None,
        described: dict[str, Any] | None = None,
    ) -> None:
        """`described` is the backbone of an index that exists."""
        self.device, self.model = hardware.default_device(), None
        if "dual_encoding" in models:
            self.model = load_model(models["dual_encoding"], backbone, dual.DualEncoder)
            self.model.to(self.device)
        clip_encoders = self.model.saved.encoders(self.device) if self.model else None
        if moments := [run for kind, run in models.items() if kind != "dual_encoding"]:
            self.finder = Finder(str(moments[0]), backbone)
        elif clip_encoders:
            require(
                [stream.source for stream in clip_encoders.streams] == ["frames"],
                "This Dual Encoding model reads more than frames. Add --moments, with a moment "
                "model of the same streams.",
            )
            self.finder = Finder(encoder=clip_encoders.backbone, fps=clip_encoders.streams[0].fps)
        elif described:
            whole_queries = described | {"max_tokens": None}  # no stored vector depends on that
            encoder = Encoder.restore(whole_queries, self.device, backbone, "The index")
            self.finder = Finder(encoder=encoder)
        else:
            self.finder = Finder(backbone=backbone)
        encoders = self.finder.encoders
        require(
            not encoders.ready_queries,
            "This model was trained with --query_features, so it cannot read a sentence. Train "
            "one with --backbone to search a library.",
        )
        self.encoder, self.fps = self.finder.encoder, self.finder.predictor.fps
        self.sources = [stream.source for stream in encoders.streams]
        require(
            not clip_encoders or _recipe(clip_encoders) == _recipe(encoders),
            "--model and --moments must share their streams, frame rate and frozen backbone.",
        )

    @property
    def bank(self) -> torch.Tensor:
        network = self.finder.network
        if isinstance(network, Version1) and network.config.alignment:
            return network.alignment.bank
        return self.finder.common_bank

    @cached_property
    def _zero_shot(self) -> MomentPredictor:
        """For photos, which no model of videos has seen."""
        return Finder(encoder=self.encoder, fps=self.fps).predictor

    def _encode_text(self, query: Query) -> Arrays:
        encoders, seen = self.finder.encoders, query.encode_text(self.encoder)
        is_apart = encoders.sentences not in (None, self.encoder)
        said = query.encode_text(encoders.sentences, "transcripts") if is_apart else seen
        return join_query(encoders.streams, seen, said)

    @torch.no_grad()
    def _encode_clips(self, clips: Sequence[np.ndarray]) -> dual.Encoded:
        if self.model:
            groups = (
                move(self.model.packer.videos(group), self.device) for group in batched(clips, 256)
            )
            parts = zip(
                *(dual.with_probs(self.model.encode_videos(g)) for g in groups), strict=True
            )
            return dual.Encoded(*map(torch.cat, parts))
        packed = move(Sequences.of(clips), self.device)
        aligned = alignment.of_videos(packed.values.float(), packed, self.bank)
        return dual.Encoded(aligned, aligned[:, 0, :0], aligned[:, 0, :0])

    @torch.no_grad()
    def _encode_query(self, query: str, arrays: Arrays) -> dual.Encoded:
        embedding = torch.tensor(arrays["embedding"][None], device=self.device)
        if self.model:
            texts = move(self.model.packer.texts([query]), self.device)
            return dual.with_probs(self.model.encode_texts(texts, embedding))
        return dual.Encoded(alignment.of_texts(embedding), embedding[:, :0], embedding[:, :0])

    def _vectors(self, encoded: dual.Encoded, is_query: bool) -> np.ndarray:
        """An inner product stands for the score, less its parts that are not linear."""
        aligned, latent, concepts = encoded
        if is_query and self.model and self.model.config.alignment:
            mix = self.model.mix().detach()
            latent = latent * mix[1] / mix[0]
        linear = torch.cat([aligned[:, :1].flatten(1), latent], 1)
        return (linear if linear.shape[1] else F.normalize(concepts)).float().cpu().numpy()

    def encode(self, kind: str, paths: Sequence[Path]) -> Iterator[Encoded | str]:
        if kind == "video":
            encoded = self.finder.streams.encode(paths, keep=False)
        else:
            encoded = by_picture.still_encoder(self.finder).encode(paths)
        for features in encoded:
            if isinstance(features, str):
                yield features
            else:
                yield self.entry(kind, features.arrays, features.duration)

    def entry(self, kind: str, arrays: Arrays, duration: float) -> Encoded:
        frames, network = arrays["embedding"], self.finder.network
        if kind == "image":
            photo = torch.tensor(frames, device=self.device).float()
            vector = torch.cat([photo, -hubness(photo, self.finder.common_bank)[:, None]], 1)
            return Encoded(shards.Sample("", {}), vector.cpu().numpy())
        length = self._clip_frames
        clips = self._encode_clips([frames[s : s + length] for s in self.clip_starts(len(frames))])
        kept = {"embedding": frames}
        if (taps := arrays.get("taps")) is not None:
            kept["taps"] = taps[:, taps.shape[1] - (network.taps_read if network else 0) :]
        sample = shards.array_sample("", kept, duration=duration)
        return Encoded(sample, self._vectors(clips, is_query=False))

    @property
    def _clip_frames(self) -> int:
        return max(1, round(_CLIP_SECONDS * self.fps))

    def clip_starts(self, frames: int) -> range:
        stride = -(-self._clip_frames // 2)
        return range(0, max(frames - self._clip_frames, 0) + stride, stride)

    def clip_times(self, entry: Encoded) -> list[tuple[float, float]]:
        """The start and end of each of a video's rows."""
        duration = entry.sample.facts["duration"]
        starts = self.clip_starts(len(entry.arrays["embedding"]))
        return [(s / self.fps, min((s + self._clip_frames) / self.fps, duration)) for s in starts]

    def query_vectors(self, query: Query) -> dict[str, np.ndarray]:
        """By kind, what to multiply the index's vectors by."""
        if query.picture:
            return self._picture_vectors(by_picture.encode_picture(self.finder, query.picture))
        text = self._encode_text(query)
        return self._text_vectors(self._encode_query(query.text, text), text)

    def _text_vectors(self, asked: dual.Encoded, text: Arrays) -> dict[str, np.ndarray]:
        photo = np.append(text["embedding"], 1).astype(np.float32)
        return {"video": self._vectors(asked, is_query=True)[0], "image": photo}

    def _picture_vectors(self, picture: np.ndarray) -> dict[str, np.ndarray]:
        """Only the backbone's columns count: the others are about sentences."""
        require(
            not self.model or self.model.config.alignment,
            "This index's model keeps none of the backbone's vectors, so it cannot be searched "
            "by a picture. Give a sentence, or build an index without --model.",
        )
        frame = np.zeros((1, self.bank.shape[1]), np.float16)
        width = self._vectors(self._encode_clips([frame]), is_query=False).shape[1]
        return {
            "video": np.pad(picture, (0, width - len(picture))),
            "image": np.pad(picture, (0, 1)),
        }

    def search(self, query: Query, shortlist: Shortlist) -> list[list[Any]]:
        """A ranking of moments, and one of photos."""
        if query.picture:
            return self._search_by_picture(query, query.picture, shortlist)
        return self.search_encoded(query, self._encode_text(query), shortlist)

    def search_encoded(self, query: Query, text: Arrays, shortlist: Shortlist) -> list[list[Any]]:
        asked = self._encode_query(query.text, text)
        vectors = self._text_vectors(asked, text)
        finders = {
            "video": lambda videos: self._moments(query, videos, text, asked),
            "image": lambda photos: self._photos(photos, text, vectors["image"]),
        }
        count = _SHORTLISTED_FOR_A_NETWORK if self.model or self.finder.network else _SHORTLISTED
        return [
            ranking(query, shortlist.files(kind, vectors[kind]), hits_of, count)
            for kind, hits_of in finders.items()
        ]

    def _moments(
        self, query: Query, videos: list[Candidate], text: Arrays, asked: dual.Encoded
    ) -> Iterator[VideoHit]:
        pairs = [Pair(video.entry.arrays, text) for video in videos]
        durations = [video.entry.sample.facts["duration"] for video in videos]
        counts = [moments_wanted(query, duration, len(videos)) for duration in durations]
        predictions = self.finder.predictor.predict(zip(pairs, durations, strict=True), max(counts))
        places, clips, source = [], [], source_of(self.finder)
        for video, pair, count, found in zip(videos, pairs, counts, predictions, strict=True):
            windows = zip(found.windows[:count], found.match, strict=False)
            moments = [
                Moment("", start, end, score, match) for (start, end, score), match in windows
            ]
            for own in occurrences(moments) if query.all else moments:
                first, stop = frame_range((own.start * self.fps, own.end * self.fps), len(pair))
                places.append((video.paths, own.start, own.end, own.match))
                clips.append(pair.video["embedding"][first:stop])
        if not clips:
            return
        encoded = self._encode_clips(clips)
        with torch.no_grad():
            if self.model:
                scores = self.model.score(asked, encoded)[0].tolist()
            else:
                scores = alignment.similarity(asked.aligned, encoded.aligned)[0].tolist()
        asked_probs, theirs = asked.concepts[0].cpu().numpy(), encoded.concepts.cpu().numpy()
        for (paths, start, end, match), score, probs in zip(places, scores, theirs, strict=True):
            concepts = (
                shared_concepts(asked_probs, probs, self.model.lexicon.concepts)
                if self.model
                else []
            )
            for path in paths:
                yield VideoHit(path, start, end, round(score, 6), match, source, concepts=concepts)

    def _photos(
        self, photos: list[Candidate], text: Arrays, asked: np.ndarray
    ) -> Iterator[ImageHit]:
        """A photo's match is that of a video of one frame."""
        no_taps = np.empty((1, 0, 0), np.float16)
        pairs = [
            Pair({"embedding": p.entry.vectors[:, :-1], "taps": no_taps}, text) for p in photos
        ]
        predictions = self._zero_shot.predict(((pair, 1 / self.fps) for pair in pairs), 1)
        for photo, found in zip(photos, predictions, strict=True):
            score = round(float(photo.entry.vectors[0] @ asked), 6)
            yield from (ImageHit(path, score, [], found.match[0]) for path in photo.paths)

    def _search_by_picture(self, query: Query, path: Path, shortlist: Shortlist) -> list[list[Any]]:
        picture = by_picture.encode_picture(self.finder, path)
        vectors = self._picture_vectors(picture)

        def moments(videos: list[Candidate]) -> Iterator[VideoHit]:
            for video in videos:
                frames = video.entry.arrays["embedding"]
                duration = video.entry.sample.facts["duration"]
                count = moments_wanted(query, duration, len(videos))
                similar = by_picture.similar_moments(frames, picture, self.fps, duration, count)
                for moment in similar:
                    match = by_picture.picture_match(moment[2])
                    yield from (VideoHit(path, *moment, match=match) for path in video.paths)

        def photos(candidates: list[Candidate]) -> Iterator[ImageHit]:
            for photo in candidates:
                cosine = round(float(photo.entry.vectors[0] @ vectors["image"]), 6)
                match = by_picture.picture_match(cosine)
                yield from (ImageHit(path, cosine, [], match) for path in photo.paths)

        return [
            ranking(query, shortlist.files(kind, vectors[kind]), hits_of, _SHORTLISTED)
            for kind, hits_of in (("video", moments), ("image", photos))
        ]


def _recipe(encoders: Encoders) -> list[Any]:
    """What two models must agree on, to read the same features."""
    makers = (encoders.backbone, encoders.sentences)
    return [[(s.source, s.fps) for s in encoders.streams], [own and own.key() for own in makers]]


def source_of(finder: Finder) -> str:
    return "speech" if finder.encoders.streams[0].source == "transcript" else "picture"


def moments_wanted(query: Query, duration: float, videos: int = 1) -> int:
    """Of one of so many videos. A long one may hold many of the best moments."""
    if query.all:
        return max(_LEAST_MOMENTS_A_VIDEO, int(duration / _CLIP_SECONDS))
    by_length = min(query.top, int(duration / _SECONDS_A_MOMENT))
    return max(_LEAST_MOMENTS_A_VIDEO, by_length, -(-2 * query.top // videos))
