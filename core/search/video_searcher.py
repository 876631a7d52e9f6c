"""What an index holds of a video, and how a sentence is answered from that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from crossreel.core import shards
from crossreel.core.backbones.encoder import Arrays, Encoder, FeatureConfig
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.inference.finder import Finder
from crossreel.core.inference.saved_model import SavedModel, load_learned, require_same_backbone
from crossreel.core.media.listing import VIDEO_SUFFIXES
from crossreel.core.models.dual_encoding import alignment
from crossreel.core.models.dual_encoding import model as dual
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.dual_encoding.encoders import Sequences
from crossreel.core.models.vmrnet.inputs import Pair
from crossreel.core.runtime import hardware, settings
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.transfer import move
from crossreel.core.search.hits import Nearest, VideoHit, shared_concepts
from crossreel.core.search.store import IndexedFile, Segment
from crossreel.core.types import frame_range

_CLIP_SECONDS = 8.0
_SHORTLISTED_VIDEOS = 20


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
            self.finder = Finder(encoder=saved.encoder(self.device, backbone), fps=fps)
        else:
            self.finder = Finder(
                encoder=Encoder(backbone or DEFAULT_BACKBONE, FeatureConfig(revision), self.device)
            )
        self.files, self.fps = replace(self.finder.files, keep=False), self.finder.predictor.fps
        if saved:
            require(
                saved.config["backbone"]
                and saved.config["sampling"]["fps"] == self.fps
                and not self.finder.encoder.tuned_by,
                "--model and --moments must share one frozen backbone and frame rate.",
            )
            require_same_backbone(saved.config["backbone"], self.finder.encoder, saved.folder)
            config = settings.from_dict(ModelConfig, saved.config["model"])
            lexicon = Lexicon(**saved.config["lexicon"])
            self.model = dual.DualEncoder(config, lexicon)
            self.packer = dual.Packer(config, lexicon)
            load_learned(self.model, saved.weights, saved.folder)
            self.model.to(self.device).eval()

    @property
    def bank(self) -> torch.Tensor:
        network = self.finder.predictor.network
        if network and network.config.alignment:
            return network.alignment.bank
        return self.finder.common_bank

    @torch.no_grad()
    def _encode_clips(self, clips: Sequence[np.ndarray]) -> dual.Encoded:
        if self.model:
            groups = (move(self.packer.videos(group), self.device) for group in batched(clips, 256))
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
            texts = move(self.packer.texts([query]), self.device)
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
            network = self.finder.predictor.network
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
        places = list(self._place_moments(videos, text, max(3, top)))
        if not places:
            return []
        found = self._encode_clips([frames for *_, frames in places])
        with torch.no_grad():
            if self.model:
                scores = self.model.score(asked, found)[0].cpu().numpy()
            else:
                scores = alignment.similarity(asked.aligned, found.aligned)[0].cpu().numpy()
        names = self.model.lexicon.concepts if self.model else []
        own, theirs = asked.concepts[0].cpu().numpy(), found.concepts.cpu().numpy()
        hits = []
        for row in np.argsort(-scores, kind="stable")[:top]:
            (name, start, end, _), score = places[row], round(float(scores[row]), 6)
            concepts = shared_concepts(own, theirs[row], names)
            hits.append(VideoHit(str(folder / name), start, end, score, concepts=concepts))
        return hits

    def _place_moments(
        self, videos: list[tuple[str, Segment]], text: Arrays, each: int
    ) -> Iterator[tuple[str, float, float, np.ndarray]]:
        """Each video's best moments: its name, their times and their frames' embeddings."""
        pairs = [Pair(segment.samples.read_arrays([name])[0], text) for name, segment in videos]
        durations = [segment.samples.entries[name].facts["duration"] for name, segment in videos]
        predictions = self.finder.predictor.predict(zip(pairs, durations, strict=True), each)
        for (name, _), pair, prediction in zip(videos, pairs, predictions, strict=True):
            for start, end, _ in prediction.windows:
                first, stop = frame_range((start * self.fps, end * self.fps), len(pair))
                yield name, start, end, pair.video["embedding"][first:stop]
