"""Train Dual Encoding, which finds the video that a sentence describes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from crossreel.core.data.clips import CaptionedClips
from crossreel.core.data.frame_shards import decode_here
from crossreel.core.data.prepare_videos import prepare_captions
from crossreel.core.data.resident import Features
from crossreel.core.media.sampling import Sampling
from crossreel.core.metrics.retrieval import first_hit_ranks, recall_metrics
from crossreel.core.models import words
from crossreel.core.models.dual_encoding import losses
from crossreel.core.models.dual_encoding.concepts import count_concepts
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.dual_encoding.model import DualEncoder, Encoded, Packer, with_probs
from crossreel.core.models.held_out import is_held_out
from crossreel.core.models.hubness import bank_rows
from crossreel.core.models.packing import pack
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.transfer import move
from crossreel.core.types import Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.report import Findings
from crossreel.trainers.engine.task import Task

Score = Callable[[Encoded, Encoded], Tensor]
_MOST_WORDS = 20_000
_ROWS_PER_BATCH = 256
_COLLAPSED_SPREAD = 0.01


@dataclass
class DualEncodingConfig(RunConfig):
    """Train Dual Encoding."""

    epochs: int = 15
    batch_size: int = 128
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=5e-4, clip=2.0))
    model: ModelConfig = field(default_factory=ModelConfig)


class CaptionTask(Task[DualEncodingConfig]):
    name, config_type, data_kind = "dual_encoding", DualEncodingConfig, "captions"
    couples_samples = True
    headline = ("t2v_R@1", "t2v_R@5", "t2v_R@10")
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 20,
        "batch_size": 64,
        "optimizer.lr": 3e-3,
        "model": {"gru": 32, "filters": 32, "word_width": 32, "latent": 64, "dropout": 0.0},
    }

    @staticmethod
    def generate_demo(folder: Path) -> None:
        generated_videos.write_backbone(folder / "backbone")
        splits = generated_videos.write_moment_set(folder, {"train": 200, "val": 5, "test": 5})
        prepare_captions(
            folder / "videos", splits, None, folder / "data", Sampling(1.0), 0, decode_here
        )

    def prepare(self) -> None:
        config = self.config.model
        self.model_config = replace(config, alignment=config.alignment and self.uses_backbone)
        features = self.features = (
            self.feature_cache.videos(self.data.shards) if self.uses_backbone else self.data.shards
        )
        self.splits = {
            split: CaptionedClips(self.data, split, features) for split in self.data.splits
        }
        train = self.train = self.splits["train"]
        require(len(train.clips) > 1, f"{self.data.folder} needs at least two training clips.")
        self.texts = None
        if self.model_config.alignment:
            captions = (text for split in self.splits.values() for text in split.texts)
            self.texts = self.feature_cache.texts(captions, with_tokens=False)

        self.caption_of, self.clip_of = train.pairs.T
        self.costs = np.minimum(train.clips[:, 2] - train.clips[:, 1], config.max_frames)[
            self.clip_of
        ]
        self.word_counts = np.array([len(words.split_words(text)) for text in train.texts])
        self.bank = bank_rows(len(train.pairs))
        concepts = words.commonest(count_concepts(train.texts), config.concepts)
        require(concepts, "The training captions hold only stop words. Check the caption column.")
        vocabulary = words.commonest(
            words.count_words(train.texts), _MOST_WORDS, config.fewest_uses
        )
        self.lexicon = Lexicon(
            train.frames([0], features)[0].shape[1], vocabulary, concepts, len(self.bank)
        )
        self._mine_targets()
        self.packer = Packer(config, self.lexicon, few_shapes=self.config.engine.compile)
        self.train_features = self.device_budget.shards(features)
        self.train_texts = self.texts and self.device_budget.shards(self.texts)

    def _mine_targets(self) -> None:
        """A concept's target is its count in a clip's captions, over the largest such count."""
        column_of = {concept: column for column, concept in enumerate(self.lexicon.concepts)}
        captions = defaultdict(list)
        for caption, clip in self.train.pairs.tolist():
            captions[clip].append(self.train.texts[caption])
        self.targets: dict[int, dict[int, float]] = {}
        for clip, texts in captions.items():
            counts = {column_of[c]: n for c, n in count_concepts(texts).items() if c in column_of}
            self.targets[clip] = {column: n / max(counts.values()) for column, n in counts.items()}

    def build_model(self) -> DualEncoder:
        model = DualEncoder(self.model_config, self.lexicon)
        bank = _embeddings(
            self.texts, [self.train.texts[row] for row in self.caption_of[self.bank]]
        )
        if bank is not None:
            model.bank[:] = bank
        return model

    def load(self, share: Share) -> losses.Batch:
        slots = max(map(len, share.everyone))
        is_real = np.arange(slots) < np.array([len(part) for part in share.everyone])[:, None]
        samples = np.full(is_real.shape, share.batch[0])
        samples[is_real] = share.batch[np.concatenate(share.everyone)]
        everyone, own = samples.ravel(), samples[self.world.rank]
        clips, texts = self.clip_of[own], [self.train.texts[row] for row in self.caption_of[own]]
        targets = np.zeros((slots, len(self.lexicon.concepts)), np.float32)
        for row, clip in zip(targets, clips, strict=True):
            row[list(self.targets[clip])] = list(self.targets[clip].values())
        held_out = (
            is_held_out(self.train.clips[self.clip_of[everyone], 0]) & self.model_config.alignment
        )
        arrays = (
            targets,
            (is_real[self.world.rank, :, None] / len(share.batch)).astype(np.float32),
            clips[:, None] == self.clip_of[self.bank],
            is_real.ravel() & ~held_out,
            is_real.ravel() & held_out,
            self.train.negatives(everyone),
        )
        return losses.Batch(
            self.packer.videos(self.train.frames(clips, self.train_features)),
            self.packer.texts(texts),
            _embeddings(self.train_texts, texts),
            *map(torch.from_numpy, arrays),
        )

    def losses(self, model: DualEncoder, batch: losses.Batch, phase: str) -> dict[str, Tensor]:
        return losses.losses(model, batch, self.world)

    def flops(self, model: DualEncoder, samples: np.ndarray, phase: str) -> float:
        word_count = self.word_counts[self.caption_of[samples]].sum()
        return model.flops(int(self.costs[samples].sum()), int(word_count), len(samples))

    def _encode_all(self, count: int, encode: Callable[[list[int]], Encoded]) -> Encoded:
        """Each worker encodes a stretch of the rows, and all get them all."""
        mine = np.array_split(np.arange(count), self.world.size)[self.world.rank].tolist()
        shares = self.world.together(
            lambda: [
                [part.cpu().numpy() for part in with_probs(encode(rows))]
                for rows in batched(mine, _ROWS_PER_BATCH)
            ]
        )
        columns = zip(*(batch for share in shares for batch in share), strict=True)
        return Encoded(
            *(torch.from_numpy(np.concatenate(c)).to(self.world.device) for c in columns)
        )

    def encode(self, model: DualEncoder, clips: CaptionedClips) -> tuple[Encoded, Encoded]:
        def texts(rows: list[int]) -> Encoded:
            own = [clips.texts[row] for row in rows]
            return model.encode_texts(
                *move((self.packer.texts(own), _embeddings(self.texts, own)), self.world.device)
            )

        def videos(rows: list[int]) -> Encoded:
            return model.encode_videos(
                move(self.packer.videos(clips.frames(rows, self.features)), self.world.device)
            )

        return self._encode_all(len(clips.texts), texts), self._encode_all(len(clips.clips), videos)

    def evaluate(self, model: DualEncoder, split: str) -> dict[str, float]:
        clips = self.splits[split]
        if not len(clips.pairs):
            return {}
        texts, videos = self.encode(model, clips)
        if not self.world.is_leader:
            return {}
        metrics = _recalls(model.score, texts, videos, clips)
        metrics["spread"] = min(_spread(texts), _spread(videos))
        if metrics["spread"] < _COLLAPSED_SPREAD:
            say(
                f"The learned embeddings have collapsed: all of {split}'s are nearly equal. Lower "
                "optimizer.lr, or check that the videos and the captions differ."
            )
        return metrics

    def score(self, metrics: dict[str, float]) -> float:
        return metrics["SumR"]

    def describe(self) -> dict[str, Any]:
        return {"model": asdict(self.model_config), "lexicon": asdict(self.lexicon)}

    def finish(self, model: DualEncoder, run: Location) -> Findings:
        findings = Findings()
        for split, clips in self.splits.items():
            if split != "train" and len(clips.pairs) and model.config.alignment:
                texts, videos = self.encode(model, clips)
                findings.baselines[f"{split}, zero-shot"] = _recalls(
                    _backbone_alone, texts, videos, clips
                )
        return findings


def _embeddings(features: Features | None, texts: Sequence[str]) -> Tensor | None:
    if features is None:
        return None
    return pack([arrays["embedding"][None] for arrays in features.read_arrays(texts)])


def _backbone_alone(queries: Encoded, gallery: Encoded) -> Tensor:
    return queries.aligned[:, 0, :-1] @ gallery.aligned[:, 0, :-1].T


def _recalls(
    score: Score, texts: Encoded, videos: Encoded, clips: CaptionedClips
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for direction, queries, gallery, pairs, missed in (
        ("t2v", texts, videos, clips.pairs, clips.missed_captions),
        ("v2t", videos, texts, clips.pairs[:, ::-1], clips.missed_videos),
    ):
        ranks = [*_ranks(score, queries, gallery, pairs), *[len(gallery.latent) + 10] * missed]
        metrics |= {f"{direction}_{name}": v for name, v in recall_metrics(np.array(ranks)).items()}
    return metrics | {"SumR": round(sum(v for name, v in metrics.items() if "R@" in name), 2)}


def _ranks(score: Score, queries: Encoded, gallery: Encoded, pairs: np.ndarray) -> np.ndarray:
    """The score is symmetric but for its scaling by query, so it serves both directions."""
    ranks = []
    for start in range(0, len(queries.latent), _ROWS_PER_BATCH):
        some = Encoded(*(part[start : start + _ROWS_PER_BATCH] for part in queries))
        scores = score(some, gallery).cpu().numpy()
        own = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + len(scores))]
        relevant = np.zeros(scores.shape, bool)
        relevant[own[:, 0] - start, own[:, 1]] = True
        ranks.append(first_hit_ranks(scores, relevant))
    return np.concatenate(ranks)


def _spread(encoded: Encoded) -> float:
    """The distance of the learned embeddings from their mean, relative to their length."""
    parts = [part for part in encoded[1:] if part.shape[1] and len(part) > 1]
    return round(
        min(
            (float((p - p.mean(0)).norm() / p.norm().clamp_min(1e-12)) for p in parts), default=1.0
        ),
        4,
    )


if __name__ == "__main__":
    from crossreel.trainers.engine.script import main

    main("dual_encoding")
