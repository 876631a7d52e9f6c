"""What an index holds of each file, and how a query is answered from that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from crossreel.core import hardware, settings, storage
from crossreel.core.data import shards, text_files
from crossreel.core.data.backbone_files import DEFAULT_BACKBONE
from crossreel.core.data.clips import frame_range
from crossreel.core.data.encoder import Arrays, Encoder, FeatureConfig
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from crossreel.core.errors import UserError, require
from crossreel.core.inference.common_sentences import SENTENCES
from crossreel.core.inference.finder import Finder, Moment
from crossreel.core.inference.library.store import IndexedFile, Segment
from crossreel.core.inference.pair_encoder import PairEncoder
from crossreel.core.inference.saved_model import SavedModel, load_learned, require_same_backbone
from crossreel.core.models.dual_encoding import alignment
from crossreel.core.models.dual_encoding import model as dual
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.packing import Segments, move, pack
from crossreel.core.models.vmrnet.inputs import Pair
from crossreel.core.parallel import batched
from crossreel.core.world import World

Nearest = Callable[[str, np.ndarray, int], list[tuple[Segment, str, int]]]
"""(kind, query vector, count) to the best rows, each as a segment, a file and a row of that."""
_CLIP_SECONDS = 8.0
_SHORTLISTED_VIDEOS, _CONCEPTS_SHOWN = 20, 4


@dataclass(frozen=True)
class VideoHit(Moment):
    concepts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImageHit:
    image: str
    score: float
    concepts: list[str]


@dataclass(frozen=True)
class TextHit:
    text: str
    file: str
    score: float
    concepts: list[str]


def _shared(first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> list[str]:
    """The concepts that both sides are surest of."""
    both = np.minimum(first, second)
    strongest = np.argsort(-both)[:_CONCEPTS_SHOWN]
    return [names[column] for column in strongest if both[column] >= 0.5 * both[strongest[0]]]


class VideoSearcher:
    """Clips shortlist the videos; a finder places moments in each; the clip model ranks those."""

    suffixes = {"video": VIDEO_SUFFIXES}  # noqa: RUF012

    def __init__(
        self, clips: str | None, moments: str | None, backbone: str | None, revision: str | None
    ) -> None:
        self.device, self.model = hardware.default_device(), None
        saved = SavedModel.open(clips, "dual_encoding") if clips else None
        if moments:
            self.finder = Finder(moments, backbone)
        elif saved:
            fps = (saved.config["sampling"] or {}).get("fps")
            self.finder = Finder(backbone=saved.encoder(self.device, backbone), fps=fps)
        else:
            self.finder = Finder(
                backbone=Encoder(backbone or DEFAULT_BACKBONE, FeatureConfig(revision), self.device)
            )
        self.files, self.fps = replace(self.finder.files, keep=False), self.finder.predictor.fps
        if saved:
            require(
                saved.config["backbone"]
                and saved.config["sampling"]["fps"] == self.fps
                and not self.files.tuned_by,
                "--model and --moments must share one frozen backbone and frame rate.",
            )
            require_same_backbone(saved.config["backbone"], self.finder.encoder, saved.folder)
            config, lexicon = (
                settings.from_dict(ModelConfig, saved.config["model"]),
                Lexicon(**saved.config["lexicon"]),
            )
            self.model, self.packer = (
                dual.DualEncoder(config, lexicon),
                dual.Packer(config, lexicon),
            )
            load_learned(self.model, saved.weights, saved.folder)
            self.model.to(self.device).eval()

    @cached_property
    def bank(self) -> torch.Tensor:
        network = self.finder.predictor.model
        if network and network.config.alignment:
            return network.alignment.bank
        cache = FeatureCache(self.finder.encoder, storage.user_cache() / "features", World())
        arrays = cache.texts(SENTENCES, with_tokens=False).read_arrays(SENTENCES)
        return torch.tensor(
            np.stack([own["embedding"] for own in arrays]), device=self.device
        ).float()

    @torch.no_grad()
    def _encode_clips(self, clips: Sequence[np.ndarray]) -> dual.Encoded:
        if self.model:
            groups = (move(self.packer.videos(group), self.device) for group in batched(clips, 256))
            parts = zip(
                *(dual.with_chances(self.model.encode_videos(g)) for g in groups), strict=True
            )
            return dual.Encoded(*map(torch.cat, parts))
        frames, segments = move((pack(clips), Segments.of([*map(len, clips)])), self.device)
        aligned = alignment.of_videos(frames.float(), segments, self.bank)
        return dual.Encoded(aligned, aligned[:, 0, :0], aligned[:, 0, :0])

    @torch.no_grad()
    def _encode_query(self, query: str, arrays: Arrays) -> dual.Encoded:
        embedding = torch.tensor(arrays["embedding"][None], device=self.device)
        if self.model:
            texts = move(self.packer.texts([query]), self.device)
            return dual.with_chances(self.model.encode_texts(texts, embedding))
        return dual.Encoded(alignment.of_texts(embedding), embedding[:, :0], embedding[:, :0])

    def _vectors(self, encoded: dual.Encoded, is_query: bool) -> np.ndarray:
        """An inner product stands for the score, less its parts that are not linear."""
        aligned, latent, concepts = encoded
        if is_query and self.model and self.model.config.alignment:
            mix = self.model.mix().detach()
            latent = latent * mix[1] / mix[0]
        linear = torch.cat([aligned[:, :1].flatten(1), latent], 1)
        return (linear if linear.shape[1] else F.normalize(concepts)).float().cpu().numpy()

    def encode(self, kind: str, paths: Sequence[Path]) -> Iterator[IndexedFile | str]:
        length = max(1, round(_CLIP_SECONDS * self.fps))
        for features in self.files.encode(paths):
            if isinstance(features, str):
                yield features
                continue
            frames, taps = features.arrays["embedding"], features.arrays["taps"]
            stride = -(-length // 2)
            starts = range(0, max(len(frames) - length, 0) + stride, stride)
            clips = self._encode_clips([frames[start : start + length] for start in starts])
            network = self.finder.predictor.model
            kept = taps[:, taps.shape[1] - (network.config.vtemo_layers if network else 0) :]
            sample = shards.array_sample(
                "", {"embedding": frames, "taps": kept}, duration=features.duration
            )
            yield IndexedFile(sample, self._vectors(clips, is_query=False))

    def search(self, query: str, top: int, folder: Path, nearest: Nearest) -> list[Any]:
        return self.search_encoded(
            query, self.finder.encode_queries([query])[0], top, folder, nearest
        )

    def search_encoded(
        self, query: str, text: Arrays, top: int, folder: Path, nearest: Nearest
    ) -> list[Any]:
        asked, wanted = self._encode_query(query, text), max(top, _SHORTLISTED_VIDEOS)
        rows = nearest("video", self._vectors(asked, is_query=True)[0], 10 * wanted)
        videos = list({name: segment for segment, name, _ in rows}.items())[:wanted]
        pairs = [
            (
                Pair(segment.samples.read_arrays([name])[0], text),
                segment.samples.entries[name].facts["duration"],
            )
            for name, segment in videos
        ]
        places, clips = [], []
        predictions = self.finder.predictor.predict(pairs, max(3, top))
        for (name, _), (pair, _), prediction in zip(videos, pairs, predictions, strict=True):
            for start, end, _ in prediction.windows:
                places.append((name, start, end))
                first, stop = frame_range((start * self.fps, end * self.fps), len(pair))
                clips.append(pair.video["embedding"][first:stop])
        if not clips:
            return []
        found = self._encode_clips(clips)
        with torch.no_grad():
            match = (
                self.model.score(asked, found)
                if self.model
                else alignment.similarity(asked.aligned, found.aligned)
            )
        scores = match[0].cpu().numpy()
        names = self.model.lexicon.concepts if self.model else []
        own, theirs = asked.concepts[0].cpu().numpy(), found.concepts.cpu().numpy()
        return [
            VideoHit(
                str(folder / places[row][0]),
                places[row][1],
                places[row][2],
                round(float(scores[row]), 6),
                _shared(own, theirs[row], names),
            )
            for row in np.argsort(-scores, kind="stable")[:top]
        ]


class PairSearcher:
    """Images by text, and the lines of .txt files by image."""

    suffixes = {"image": IMAGE_SUFFIXES, "text": frozenset([".txt"])}  # noqa: RUF012

    def __init__(self, model: str, backbone: str | None) -> None:
        self.encoder = PairEncoder(model, backbone)
        self.files = self.encoder.files

    def encode(self, kind: str, paths: Sequence[Path]) -> Iterator[IndexedFile | str]:
        if kind == "text":
            yield from map(self._encode_lines, paths)
            return
        for group in batched(self.files.encode(paths), 256):
            rows = [item.arrays["embedding"] for item in group if not isinstance(item, str)]
            vectors = iter(self.encoder.encode_images(np.concatenate(rows)) if rows else [])
            for item in group:
                yield (
                    item
                    if isinstance(item, str)
                    else IndexedFile(shards.Sample("", {}), next(vectors)[None])
                )

    def _encode_lines(self, path: Path) -> IndexedFile | str:
        try:
            lines = [
                line for _, line in text_files.numbered_lines(path, text_files.read_text(path))
            ]
            return IndexedFile(
                shards.Sample("", {"txt": "\n".join(lines).encode()}),
                self.encoder.encode_texts(lines),
            )
        except UserError as error:
            return str(error)

    def search(self, query: str | Path, top: int, folder: Path, nearest: Nearest) -> list[Any]:
        """A Path is an image to find texts for."""
        by_image = isinstance(query, Path)
        asked = (
            self.encoder.encode_images([query])
            if by_image
            else self.encoder.encode_texts([str(query)])
        )[0]
        hits: list[Any] = []
        for segment, name, row in nearest("text" if by_image else "image", asked, top):
            vector = segment.vector(name, row)
            own, theirs = self.encoder.label_chances(np.stack([asked, vector]))
            rest = (
                str(folder / name),
                round(float(asked @ vector), 6),
                _shared(own, theirs, self.encoder.labels),
            )
            if by_image:
                hits.append(
                    TextHit(str(segment.samples.read(name)["txt"], "utf-8").split("\n")[row], *rest)
                )
            else:
                hits.append(ImageHit(*rest))
        return hits
