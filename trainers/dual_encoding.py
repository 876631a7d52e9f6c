"""Train Dual Encoding, which finds the video that a sentence describes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from crossreel.core.data.clips import CaptionedClips
from crossreel.core.data.features import Features
from crossreel.core.data.prepare_videos import Sources, prepare_videos
from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.metrics.retrieval import (
    RECALL_AT,
    chance_median_rank,
    chance_recall,
    first_hit_ranks,
    recall_metrics,
)
from crossreel.core.models import words
from crossreel.core.models.dual_encoding import losses
from crossreel.core.models.dual_encoding.concepts import count_concepts
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.dual_encoding.model import DualEncoder, Encoded, Packer, with_probs
from crossreel.core.models.held_out import is_held_out
from crossreel.core.models.hubness import bank_rows
from crossreel.core.models.packing import pack
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.types import Outcome, Query, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.task import Task
from crossreel.trainers.reports.findings import Findings
from crossreel.trainers.reports.mistakes.captions import ClipReview

Score = Callable[[Encoded, Encoded], Tensor]
_MOST_WORDS = 20_000
_ROWS_PER_BATCH = 256
_COLLAPSED_SPREAD = 0.01
_NO_OUTCOME = Outcome({}, np.empty(0, int), {})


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
    glossary: ClassVar[dict[str, str]] = {
        "latent": "The triplet loss, on the hardest negatives, in the learned latent space.",
        "concepts": "The same loss in the space of concepts, the captions' commonest words.",
        "labels": "The cross-entropy of the predicted concepts.",
        "mix": "Fits the weights of the similarities, on clips that the spaces never learn from.",
    }
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 20,
        "batch_size": 64,
        "optimizer.lr": 3e-3,
        "model": {"gru": 32, "filters": 32, "word_width": 32, "latent": 64, "dropout": 0.0},
    }

    @staticmethod
    def generate_demo(folder: Path) -> None:
        generated_videos.write_backbone(folder / "backbone")
        files = generated_videos.write_moment_set(folder, {"train": 200, "val": 5, "test": 5})
        splits = {split: read_queries(file) for split, file in files.items()}
        prepare_videos("captions", splits, Sources(folder / "videos", fps=1.0), folder / "data")

    def open(self, splits: Sequence[str]) -> None:
        self.splits = {split: CaptionedClips(self.data, split) for split in splits}
        captions = [caption for split in self.splits.values() for caption in split.captions]
        self.features = self.stream_features(captions, with_tokens=False)

    def prepare(self) -> None:
        self.open(self.data.splits)
        config, features, train = self.config.model, self.features, self.splits["train"]
        require(len(train.clips) > 1, f"{self.data.folder} needs at least two training clips.")
        self.model_config = replace(config, alignment=config.alignment and features.shares_a_space)
        self.train = train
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
            train.frames([0], features.videos)[0].shape[1], vocabulary, concepts, len(self.bank)
        )
        self._mine_targets()
        self.packer = Packer(config, self.lexicon, few_shapes=self.config.engine.compile)
        self.train_features = self.device_budget.features(features.videos, train.videos)
        self.train_texts = None
        if self.model_config.alignment and features.queries:
            ids = [features.id_of(caption) for caption in train.captions]
            self.train_texts = self.device_budget.features(features.queries, ids)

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
        if self.model_config.alignment:
            captions = [self.train.captions[row] for row in self.caption_of[self.bank]]
            model.bank[:] = torch.from_numpy(self.features.embeddings(captions))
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
            self._embeddings(
                self.train_texts, [self.train.captions[row] for row in self.caption_of[own]]
            ),
            *map(torch.from_numpy, arrays),
        )

    def losses(self, model: DualEncoder, batch: losses.Batch, phase: str) -> dict[str, Tensor]:
        return losses.losses(model, batch, self.world)

    def flops(self, model: DualEncoder, samples: np.ndarray, phase: str) -> float:
        word_count = self.word_counts[self.caption_of[samples]].sum()
        return model.flops(int(self.costs[samples].sum()), int(word_count), len(samples))

    def _embeddings(self, features: Features | None, captions: Sequence[Query]) -> Tensor | None:
        if features is None:
            return None
        ids = [self.features.id_of(caption) for caption in captions]
        return pack([arrays["embedding"][None] for arrays in features.read_arrays(ids)])

    def _encode_all(self, count: int, encode: Callable[[list[int]], Encoded]) -> Encoded:
        def encode_some(rows: Sequence[int]) -> Iterator[list[np.ndarray]]:
            for batch in batched(rows, _ROWS_PER_BATCH):
                yield [part.cpu().numpy() for part in with_probs(encode(batch))]

        columns = zip(*self.over_workers(range(count), encode_some), strict=True)
        return Encoded(
            *(torch.from_numpy(np.concatenate(c)).to(self.world.device) for c in columns)
        )

    def encode(self, model: DualEncoder, clips: CaptionedClips) -> tuple[Encoded, Encoded]:
        def texts(rows: list[int]) -> Encoded:
            captions = [clips.captions[row] for row in rows]
            features = self.features.queries if model.config.alignment else None
            words = model.packer.texts([caption.text for caption in captions])
            return model.encode_texts(
                *move((words, self._embeddings(features, captions)), self.world.device)
            )

        def videos(rows: list[int]) -> Encoded:
            packed = model.packer.videos(clips.frames(rows, self.features.videos))
            return model.encode_videos(move(packed, self.world.device))

        return self._encode_all(len(clips.texts), texts), self._encode_all(len(clips.clips), videos)

    def outcome(self, model: DualEncoder, split: str) -> Outcome:
        clips = self.splits[split]
        if not len(clips.pairs):
            return _NO_OUTCOME
        texts, videos = self.encode(model, clips)
        if not self.world.is_leader:
            return _NO_OUTCOME
        outcome = _recalls(model.score, texts, videos, clips)
        outcome.metrics["spread"] = min(_spread(texts), _spread(videos))
        if outcome.metrics["spread"] < _COLLAPSED_SPREAD:
            say(
                f"The learned embeddings have collapsed: all of {split}'s are nearly equal. Lower "
                "optimizer.lr, or check that the videos and the captions differ."
            )
        return outcome

    def zero_shot(self, split: str) -> Outcome | None:
        """By the cosine with a clip's mean frame."""
        clips = self.splits[split]
        if not self.features.shares_a_space or not len(clips.pairs):
            return None

        def means(rows: Sequence[int]) -> Iterator[np.ndarray]:
            for batch in batched(rows, 32):
                for frames in clips.frames(batch, self.features.videos):
                    yield unit_rows(np.asarray(frames).mean(0, np.float32))

        videos = np.stack(self.over_workers(range(len(clips.clips)), means))
        return _by_inner_product(self.features.embeddings(clips.captions), videos, clips)

    def chance(self, split: str) -> Outcome:
        clips = self.splits[split]
        if not len(clips.pairs):
            return _NO_OUTCOME
        metrics: dict[str, float] = {}
        recalls: dict[str, np.ndarray] = {}
        for direction, asked, items, missed in (
            ("t2v", clips.pairs[:, 0], len(clips.clips), clips.missed_captions),
            ("v2t", clips.pairs[:, 1], len(clips.texts), clips.missed_videos),
        ):
            right = np.append(np.bincount(asked), np.zeros(missed, int))
            own = {f"{direction}_R@{k}": 100 * chance_recall(items, right, k) for k in RECALL_AT}
            recalls |= own
            metrics |= {name: round(float(values.mean()), 2) for name, values in own.items()}
            metrics[f"{direction}_MedR"] = chance_median_rank(items, right)
        return _outcome(metrics, recalls, clips)

    def score(self, metrics: dict[str, float]) -> float:
        return metrics["SumR"]

    def describe(self) -> dict[str, Any]:
        return {"model": asdict(self.model_config), "lexicon": asdict(self.lexicon)}

    def finish(self, model: DualEncoder, run: Location) -> Findings:
        reviews = {}
        for split, clips in self.splits.items():
            if split != "train" and len(clips.pairs):
                scores = partial(_scores, model.score, *self.encode(model, clips))
                if self.world.is_leader:
                    reviews[split] = ClipReview(self.data, clips, scores)
        return self.report_mistakes(run, reviews)


def _by_inner_product(texts: np.ndarray, videos: np.ndarray, clips: CaptionedClips) -> Outcome:
    def encoded(vectors: np.ndarray) -> Encoded:
        latent = torch.from_numpy(vectors).float()
        return Encoded(latent[:, :0], latent, latent[:, :0])

    return _recalls(lambda a, b: a.latent @ b.latent.T, encoded(texts), encoded(videos), clips)


def _recalls(score: Score, texts: Encoded, videos: Encoded, clips: CaptionedClips) -> Outcome:
    metrics: dict[str, float] = {}
    ranks = {}
    for direction, queries, gallery, pairs, missed in (
        ("t2v", texts, videos, clips.pairs, clips.missed_captions),
        ("v2t", videos, texts, clips.pairs[:, ::-1], clips.missed_videos),
    ):
        found = [*_ranks(score, queries, gallery, pairs), *[len(gallery.latent) + 10] * missed]
        ranks[direction] = np.array(found)
        metrics |= {
            f"{direction}_{name}": v for name, v in recall_metrics(ranks[direction]).items()
        }
    return _outcome(metrics, {f"t2v_R@{k}": 100.0 * (ranks["t2v"] <= k) for k in RECALL_AT}, clips)


def _outcome(
    metrics: dict[str, float], recalls: dict[str, np.ndarray], clips: CaptionedClips
) -> Outcome:
    metrics["SumR"] = round(sum(value for name, value in metrics.items() if "R@" in name), 2)
    names = [caption.video for caption in clips.captions] + [""] * clips.missed_captions
    by_query = {name: recalls[name] for name in CaptionTask.headline}
    return Outcome(metrics, np.unique(names, return_inverse=True)[1], by_query)


def _scores(score: Score, queries: Encoded, gallery: Encoded, rows: slice) -> np.ndarray:
    return score(Encoded(*(part[rows] for part in queries)), gallery).cpu().numpy()


def _ranks(score: Score, queries: Encoded, gallery: Encoded, pairs: np.ndarray) -> np.ndarray:
    """The score is symmetric but for its scaling by query, so it serves both directions."""
    ranks = []
    for start in range(0, len(queries.latent), _ROWS_PER_BATCH):
        scores = _scores(score, queries, gallery, slice(start, start + _ROWS_PER_BATCH))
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
