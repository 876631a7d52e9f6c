"""Train ICCA, which retrieves images by text and texts by image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from crossreel.core.data import pair_features
from crossreel.core.data.frame_shards import decode_here, stored_jpegs
from crossreel.core.data.pair_features import PairFeatures, label_matrix, label_names
from crossreel.core.data.prepare_pairs import prepare_pairs
from crossreel.core.media import images
from crossreel.core.metrics.retrieval import RECALL_LEVELS, Precision, label_precision
from crossreel.core.models.icca import losses
from crossreel.core.models.icca.config import LossConfig, ModelConfig, Widths
from crossreel.core.models.icca.model import ICCA, MODALITIES, Batch, collate
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.core.types import Outcome, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.report import Card, Findings, Picture, chart, picture
from crossreel.trainers.engine.task import Phase, Task

_SAMPLES_FOR_STATISTICS = 8192
_ROWS_PER_BATCH = 1024
_EXAMPLES = 5


@dataclass
class ICCAConfig(RunConfig):
    """Train ICCA: the teacher for `epochs`, then the student.

    Args:
        student_epochs: Default: as many as `epochs`.
        texts: Text features. auto is the backbone if it has a text tower, else a bag of words.
        vocabulary: The size of the bag of words.
        label_vectors: learned, backbone (its embedding of each label's name), or a GloVe file.
        top: The k of mAP@k.
    """

    batch_size: int = 128
    student_epochs: int | None = None
    texts: Literal["auto", "backbone", "words"] = "auto"
    vocabulary: int = 1000
    label_vectors: str = "learned"
    top: int = 50
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(weight_decay=0.05))
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            min(
                self.vocabulary, self.top, 1 if self.student_epochs is None else self.student_epochs
            )
            >= 1,
            "student_epochs, vocabulary and top must be at least 1.",
        )
        if self.label_vectors not in ("learned", "backbone"):
            self.label_vectors = str(storage.locate(self.label_vectors))


class PairTask(Task[ICCAConfig]):
    name, config_type, data_kind = "icca", ICCAConfig, "pairs"
    couples_samples = True
    headline = ("i2t_mAP", "t2i_mAP")
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 15,
        "batch_size": 64,
        "model": {"width": 128, "gcn_width": 64, "student_hidden": 256},
    }

    @staticmethod
    def generate_demo(folder: Path) -> None:
        generated_videos.write_backbone(folder / "backbone")
        manifest = generated_videos.write_pair_set(folder, {"train": 600, "val": 100, "test": 100})
        prepare_pairs(manifest, None, folder / "data", 224, 0, decode_here)

    def phases(self) -> list[Phase]:
        student_epochs = self.config.student_epochs or self.config.epochs
        return [
            Phase("teacher", self.config.epochs, "teacher.", validated=False),
            Phase("student", student_epochs, "student."),
        ]

    def open(self, splits: Sequence[str]) -> None:
        config, cache, bag_size = self.config, None, None
        self.curves: dict[str, dict[str, list[float]]] = {}
        if "frames" in self.data.parts:
            cache = self.cache_for(self.encoder)
            if config.texts == "backbone":
                self.encoder.backbone.require_text_tower()
            if config.texts == "words" or not self.encoder.backbone.has_text_tower:
                bag_size = config.vocabulary
        self.features = PairFeatures(self.data, cache, bag_size, self.device_budget)

    def prepare(self) -> None:
        self.open(self.data.splits)
        train = self.features.splits["train"]
        self.label_names = label_names(train)
        self.labels = label_matrix(train.rows, self.label_names)
        self.costs = np.ones(len(train.rows))
        self.widths = Widths(
            self.features.images.shape[1],
            self.features.texts.shape[1],
            len(self.label_names),
            one_label_each=bool((self.labels.sum(1) == 1).all()),
        )
        self.label_vectors = self._label_vectors()

    def _label_vectors(self) -> Tensor | None:
        source = self.config.label_vectors
        if source == "learned":
            return None
        require(
            not all(name.isdigit() for name in self.label_names),
            "These labels are numbers, so they have no word vectors. Use label_vectors: learned.",
        )
        if source != "backbone":
            return torch.from_numpy(pair_features.glove_vectors(Path(source), self.label_names))
        vectors = np.stack(
            [arrays["embedding"] for arrays, _ in self.encoder.encode_texts(self.label_names)]
        )
        return torch.from_numpy(vectors).float() * vectors.shape[1] ** 0.5

    def build_model(self) -> ICCA:
        model = ICCA(self.config.model, self.widths, self.label_vectors)
        spread = np.arange(0, len(self.costs), -(-len(self.costs) // _SAMPLES_FOR_STATISTICS))
        for modality, rows in zip(MODALITIES, self.features.of("train", spread), strict=True):
            model.student.fit(modality, rows.cpu())
        return model

    def load(self, share: Share) -> Batch:
        rng = np.random.default_rng([self.config.seed, share.epoch, share.batch[0]])
        draws = rng.random((len(share.batch), self.features.splits["train"].captions.shape[1]))
        own = share.positions_or_stand_in
        features = self.features.of("train", share.batch[own], draws[own])
        return collate(*features, self.labels[share.batch], share, self.world.size)

    def losses(self, model: ICCA, batch: Batch, phase: str) -> dict[str, Tensor]:
        if phase == "teacher":
            return losses.teacher_losses(model, batch, self.config.loss, self.world)
        return losses.student_losses(model, batch, self.world)

    def flops(self, model: ICCA, samples: np.ndarray, phase: str) -> float:
        return model.flops(len(samples), phase)

    def embed(self, model: ICCA, split: str) -> list[np.ndarray]:
        """The student's image embeddings, and its text embeddings."""
        count, sides = len(self.features.splits[split].rows), []
        for side, modality in enumerate(MODALITIES):
            parts = []
            for start in range(0, count, _ROWS_PER_BATCH):
                rows = self.features.of(
                    split, np.arange(start, min(start + _ROWS_PER_BATCH, count))
                )[side]
                parts.append(
                    getattr(model, "student", model)
                    .embed(modality, rows.to(self.world.device))
                    .cpu()
                )
            sides.append(torch.cat(parts).numpy())
        return sides

    def precision(self, model: ICCA, split: str) -> dict[str, Precision]:
        """Test queries search the database split, where there is one."""
        splits = self.features.splits
        searched = "database" if split == "test" and "database" in splits else split
        asked, gallery = splits[split], splits[searched]
        names = label_names(asked, gallery)
        asked_labels, gallery_labels = (label_matrix(part.rows, names) for part in (asked, gallery))
        by_image, by_text = self.embed(model, split)
        found = (by_image, by_text) if searched == split else self.embed(model, searched)
        return {
            direction: label_precision(
                queries, asked_labels, items, gallery_labels, self.config.top, asked.missed
            )
            for direction, queries, items in (
                ("i2t", by_image, found[1]),
                ("t2i", by_text, found[0]),
            )
        }

    def outcome(self, model: ICCA, split: str) -> Outcome:
        return Outcome(self._metrics(model, split), np.empty(0, int), {})

    def zero_shot(self, split: str) -> Outcome | None:
        return None

    def chance(self, split: str) -> Outcome:
        return Outcome({}, np.empty(0, int), {})

    def _metrics(self, model: ICCA, split: str) -> dict[str, float]:
        if not self.world.is_leader or not self.features.splits[split].rows:
            return {}
        found = self.precision(model, split)
        self.curves[split] = {direction: p.at_recall for direction, p in found.items()}
        metrics = {f"{direction}_mAP": p.mean_average for direction, p in found.items()}
        metrics |= {f"{d}_mAP@{self.config.top}": p.mean_average_at_k for d, p in found.items()}
        return {name: round(value, 5) for name, value in metrics.items()}

    def score(self, metrics: dict[str, float]) -> float:
        return metrics["i2t_mAP"] + metrics["t2i_mAP"]

    def describe(self) -> dict[str, Any]:
        return {
            "model": asdict(self.config.model),
            "widths": asdict(self.widths),
            "labels": self.label_names,
            "vocabulary": self.features.vocabulary,
        }

    def finish(self, model: ICCA, run: Location) -> Findings:
        findings = Findings()
        for split, curves in self.curves.items():
            lines = {direction: (RECALL_LEVELS.tolist(), own) for direction, own in curves.items()}
            findings.charts.append(chart(f"Precision on {split}", "recall", lines))
        curves_file = {"recall": RECALL_LEVELS.tolist(), **self.curves}
        self.world.on_leader(lambda: storage.write_json(run / "precision_recall.json", curves_file))
        if "val" in self.curves:
            findings.examples = self._examples(model)
        return findings

    def _examples(self, model: ICCA) -> dict[str, list[Card]]:
        rows, embedded = self.features.splits["val"].rows, self.embed(model, "val")

        def shown(row: dict[str, Any], modality: str) -> str:
            if "frames" not in self.data.parts:
                return f"row {int(row['image']) + 1}, labelled {', '.join(row['labels'])}"
            if modality == "text":
                return row["captions"][0]
            image = images.from_jpeg(stored_jpegs(self.data.shards, row["image"])[0])
            return picture(ImageOps.fit(image, (112, 112)))

        def card(asked: int, side: int) -> Card:
            labels, query = rows[asked]["labels"], shown(rows[asked], MODALITIES[side])
            best = np.argsort(-(embedded[1 - side] @ embedded[side][asked]))[:_EXAMPLES]
            marked = [
                (
                    shown(rows[row], MODALITIES[1 - side]),
                    not set(labels).isdisjoint(rows[row]["labels"]),
                )
                for row in best
            ]
            if isinstance(query, Picture):
                return Card("", ", ".join(labels), [query], marked)
            return Card(query, ", ".join(labels), [], marked)

        some = range(0, len(rows), -(-len(rows) // _EXAMPLES))
        return {
            "Images found by text, on val": [card(row, 1) for row in some],
            "Texts found by image, on val": [card(row, 0) for row in some],
        }


if __name__ == "__main__":
    from crossreel.trainers.engine.script import main

    main("icca")
