"""Train ICCA, which retrieves images by text and texts by image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.data.frame_shards import decode_here
from crossreel.core.data.pairs.features import (
    PairFeatures,
    commonest_words,
    glove_vectors,
    mean_of_each,
    open_pairs,
)
from crossreel.core.data.pairs.prepare import prepare_pairs
from crossreel.core.data.pairs.sets import Stills, label_matrix, label_names
from crossreel.core.media import images
from crossreel.core.metrics.pairs import Embedded, pair_outcome, precisions
from crossreel.core.metrics.retrieval import RECALL_LEVELS, Precision
from crossreel.core.models.icca import losses
from crossreel.core.models.icca.config import LossConfig, ModelConfig, Widths
from crossreel.core.models.icca.model import ICCA, Batch, collate
from crossreel.core.models.icca.student import MODALITIES, Student, known_label_sets
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.core.types import Outcome, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.task import Phase, Task
from crossreel.trainers.reports.findings import Chart, Findings
from crossreel.trainers.reports.mistakes.pairs import PairReview, Side
from crossreel.trainers.tuning import Tuning

Embed = Callable[[str, Tensor], Tensor]
"""From a modality and its features to unit vectors."""
_SAMPLES_FOR_STATISTICS = 8192
_SAMPLES_PER_BATCH = 256
_MOST_WITH_CACHED_LAYERS = 1 << 18
_RECALLS, _PRECISIONS = ("mR", "t2i_R@1", "i2t_R@1"), ("i2t_mAP", "t2i_mAP")
_NO_OUTCOME = Outcome({}, np.empty(0, int), {})


@dataclass
class ICCAConfig(RunConfig):
    """Train ICCA: where there are labels, the teacher for `epochs`; then the student.

    Args:
        student_epochs: Default: as many as `epochs`.
        texts: Text features. auto is the backbone if it has a text tower, else a bag of words.
        vocabulary: The size of the bag of words.
        label_vectors: learned, backbone (its embedding of each label's name), or a GloVe file.
        top: The k of mAP@k.
    """

    architecture = (*RunConfig.architecture, "texts", "vocabulary", "label_vectors")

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


@dataclass
class _Search:
    """A split's samples, those that they search by label, and how that went."""

    asked: Embedded
    gallery: Embedded
    precisions: dict[str, Precision]


class PairTask(Task[ICCAConfig]):
    name, config_type, data_kind = "icca", ICCAConfig, "pairs"
    couples_samples = True
    headline = (*_RECALLS, *_PRECISIONS)
    glossary: ClassVar[dict[str, str]] = {
        "pairs": "Makes an image and its caption find each other among the batch's.",
        "align": "Brings the student's embeddings to the teacher's.",
        "labels": "The cross-entropy of the student's label predictions.",
    }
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
        epochs = self.config.epochs or 20
        student = Phase("student", self.config.student_epochs or epochs, ("student.", "backbone."))
        if not (self.config.model.teacher and self.widths.labels):
            return [student]
        return [Phase("teacher", epochs, "teacher.", validated=False), student]

    def open(self, splits: Sequence[str]) -> None:
        config, saved, cache, vocabulary = self.config, self.saved, None, None
        self.pairs = open_pairs(
            self.data, list(dict.fromkeys([*splits, *map(self._gallery_of, splits)]))
        )
        self.splits, self.top = (
            self.pairs.splits,
            saved.config.get("top", 50) if saved else config.top,
        )
        first = splits[0]
        require(len(self.splits[first]), f"{self.data.folder} has no usable {first} sample.")
        if self.encoders.backbone:
            cache = self.cache_for(self.encoder)
            if config.texts == "backbone":
                self.encoder.backbone.require_text_tower()
            if saved:
                vocabulary = saved.config["vocabulary"]
            elif config.texts == "words" or not self.encoder.has_text_tower:
                vocabulary = commonest_words(self.pairs, first, config.vocabulary)
        self.features = PairFeatures(self.data, self.pairs, cache, vocabulary, self.device_budget)
        if saved:
            wanted = tuple(saved.config["widths"][modality] for modality in MODALITIES)
            require(
                wanted == self.features.widths,
                f"{saved.folder} reads image and text features of widths {wanted}, and those of "
                f"{self.data.folder} are {self.features.widths}. Give features like the model's.",
            )
        self.shares_a_space = self.features.share_a_space(self.splits[first])
        self._searches: dict[str, _Search] = {}

    def _gallery_of(self, split: str) -> str:
        return "database" if split == "test" and "database" in self.data.splits else split

    def prepare(self) -> None:
        self.open(["train", *self.data.splits])
        train, pair_share = (
            self.splits["train"],
            self.config.model.pair_share_for(self.shares_a_space),
        )
        self.pair_share = pair_share
        self.label_names = label_names(train) if pair_share < 1 else []
        require(
            self.label_names or pair_share,
            f"{self.data.folder} has no training labels, and with model.pair_share 0 they are all "
            "that is learned from. Add labels, or raise model.pair_share.",
        )
        sets = train.label_sets if self.label_names else [()] * len(train.label_sets)
        self.label_sets = label_matrix(sets, self.label_names)
        self.costs = np.broadcast_to(1.0, len(train))
        self.most_captions = int(np.diff(train.starts).max())
        one_label_each = bool(self.label_sets.sum(1).max() == 1)
        self.known_sets = known_label_sets(self.label_sets, np.bincount(train.set_of))
        self.widths = Widths(
            *self.features.widths,
            len(self.label_names),
            one_label_each,
            aligned=self.shares_a_space and pair_share > 0,
            label_sets=len(self.known_sets) if pair_share and not one_label_each else 0,
        )
        self.label_vectors = self._label_vectors()
        evaluated = [name for name in ("val", "test") if name in self.splits]
        if not evaluated or not all(label_names(self.splits[name]) for name in evaluated):
            vars(self)["headline"] = _RECALLS
        self._floor = {}
        if self.widths.aligned and "val" in self.splits:
            self._floor = self.world.gather((self.zero_shot("val") or _NO_OUTCOME).metrics)[0]
        if self.config.tune:
            self._start_tuning()

    def _start_tuning(self) -> None:
        """A very large set's frozen layers could never be cached, so it is not listed."""
        pairs, keys = self.pairs, {}
        texts: list[str] | None = [] if self.features.vocabulary else None
        if pairs.text_count <= _MOST_WITH_CACHED_LAYERS:
            rows = np.unique(np.concatenate([split.images for split in self.splits.values()]))
            keys = dict(zip(map(str, rows), pairs.contents(rows), strict=True))
            texts = pairs.captions(np.arange(pairs.text_count)) if texts is None else texts
        stills = Stills(pairs, keys)
        self.tuning = Tuning(self.config, self.cache_for(self.encoder), stills, stills, texts)

    def _label_vectors(self) -> Tensor | None:
        source = self.config.label_vectors
        if source == "learned" or not self.widths.labels:
            return None
        require(
            not all(name.isdigit() for name in self.label_names),
            "These labels are numbers, so they have no word vectors. Use label_vectors: learned.",
        )
        if source != "backbone":
            return torch.from_numpy(glove_vectors(Path(source), self.label_names))
        vectors = np.stack(
            [arrays["embedding"] for arrays, _ in self.encoder.encode_texts(self.label_names)]
        )
        return torch.from_numpy(vectors).float() * vectors.shape[1] ** 0.5

    def build_model(self) -> ICCA:
        model, train = (
            ICCA(self.config.model, self.widths, self.label_vectors),
            self.splits["train"],
        )
        spread = np.arange(0, len(train), -(-len(train) // _SAMPLES_FOR_STATISTICS))
        text_rows, counts = train.texts_of(spread)
        texts = self.features.take("text", text_rows)
        model.student.fit("image", self.features.take("image", train.images[spread]).cpu())
        model.student.fit("text", (texts if self.pair_share else mean_of_each(texts, counts)).cpu())
        if self.widths.label_sets:
            model.student.label_sets[:] = torch.from_numpy(self.known_sets)
        return model

    def raw_features(self, modality: str, rows: np.ndarray, frozen: bool = False) -> Tensor:
        """From the towers that are in use, or else from the tables."""
        tuner = self.tuning and self.tuning.tuner
        if (
            frozen
            or not (tuner and tuner.towers)
            or (modality == "text" and self.features.vocabulary)
        ):
            return self.features.take(modality, rows)
        if modality == "image":
            found = [own["embedding"][0] for own in tuner.read_videos([*map(str, rows)], None)]
        else:
            found = [own["embedding"] for own in tuner.read_texts(self.pairs.captions(rows))]
        return torch.stack([torch.as_tensor(row) for row in found])

    def rows_of(self, share: Share) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the share's samples: the image rows, the text rows, and how many texts each has.

        Pairs are learned from one caption at a time. Otherwise a text is the mean of about half
        of a sample's captions, so that the model also suits a single sentence.
        """
        train, own = self.splits["train"], share.positions_or_stand_in
        rng = np.random.default_rng([self.config.seed, share.epoch, share.batch[0]])
        samples = share.batch[own]
        if self.pair_share:
            chosen = train.one_text_of(samples, rng.random(len(share.batch))[own])
            return train.images[samples], chosen, np.ones(len(own), int)
        text_rows, counts = train.texts_of(samples)
        exists = np.arange(self.most_captions) < counts[:, None]
        draws = rng.random((len(share.batch), self.most_captions))[own] * exists
        used = exists & (draws >= np.minimum(draws.max(1, keepdims=True), 0.5))
        return train.images[samples], text_rows[used[exists]], used.sum(1)

    def load(self, share: Share) -> Batch:
        image_rows, text_rows, counts = self.rows_of(share)
        frozen = not self.tuning or self.tuning.tuner.epoch is None  # as in the teacher's phase
        return collate(
            self.raw_features("image", image_rows, frozen),
            mean_of_each(self.raw_features("text", text_rows, frozen), counts),
            self.label_sets[self.splits["train"].set_of[share.batch]],
            share,
            self.world.rank,
        )

    def losses(self, model: ICCA, batch: Batch, phase: str) -> dict[str, Tensor]:
        if phase == "teacher":
            return losses.teacher_losses(model, batch, self.config.loss, self.world)
        return losses.student_losses(model, batch, self.world)

    def flops(self, model: ICCA, samples: np.ndarray, phase: str) -> float:
        return model.flops(len(samples), phase)

    def _embedded(self, embed: Embed, name: str, labels: Sequence[str], frozen: bool) -> Embedded:
        split, device = self.splits[name], self.world.device
        # A database is searched by label alone, which takes a sample's captions as one text.
        by_caption = name != "database" and len(split.texts) > len(split)

        def embed_some(some: Sequence[int]) -> Iterator[list[np.ndarray]]:
            for samples in map(np.array, batched(some, _SAMPLES_PER_BATCH)):
                text_rows, counts = split.texts_of(samples)
                distinct, inverse = np.unique(text_rows, return_inverse=True)
                spread = torch.from_numpy(inverse).to(device)
                pictures = self.raw_features("image", split.images[samples], frozen).to(device)
                captions = self.raw_features("text", distinct, frozen).to(device)
                texts = embed("text", mean_of_each(captions[spread], counts))
                each = embed("text", captions)[spread] if by_caption else texts[:0]
                yield [own.cpu().numpy() for own in (embed("image", pictures), texts, each)]

        columns = zip(*self.over_workers(range(len(split)), embed_some), strict=True)
        pictures, texts, captions = map(np.concatenate, columns)
        if name != "database":  # a caption's copies must tie, whichever batches they fell in
            _, firsts, copy_of = np.unique(split.texts, return_index=True, return_inverse=True)
            captions = (captions if by_caption else texts)[firsts[copy_of]]
        owners = np.repeat(np.arange(len(split)), np.diff(split.starts))
        return Embedded(
            pictures, texts, captions, owners, label_matrix(split.label_sets, labels)[split.set_of]
        )

    def _search(self, embed: Embed, split: str, frozen: bool) -> _Search | None:
        """Only the first worker gets it."""
        names = [
            name
            for name in dict.fromkeys([split, self._gallery_of(split)])
            if len(self.splits[name])
        ]
        if split not in names:
            return None
        labels = label_names(*(self.splits[name] for name in names))
        with torch.no_grad():
            found = [self._embedded(embed, name, labels, frozen) for name in names]
        if not self.world.is_leader:
            return None
        missed = sum(bool(row["labels"]) for row in self.splits[split].missed)
        return _Search(found[0], found[-1], precisions(found[0], found[-1], self.top, missed))

    def _outcome(self, search: _Search | None, split: str, by_chance: bool = False) -> Outcome:
        if not search:
            return _NO_OUTCOME
        missed = [(len(r["captions"]) or 1, bool(r["labels"])) for r in self.splits[split].missed]
        return pair_outcome(search.asked, search.precisions, self.top, missed, by_chance)

    def outcome(self, model: ICCA | Student, split: str) -> Outcome:
        student = model.student if isinstance(model, ICCA) else model
        if search := self._search(student.embed, split, frozen=False):
            self._searches[split] = search
        return self._outcome(search, split)

    def zero_shot(self, split: str) -> Outcome | None:
        if not self.shares_a_space:
            return None
        search = self._search(lambda _, rows: F.normalize(rows.float()), split, frozen=True)
        return self._outcome(search, split)

    def chance(self, split: str) -> Outcome:
        """Equal scores leave the gallery in its fixed shuffle."""
        search = self._search(
            lambda _, rows: torch.ones_like(rows[:, :1]).float(), split, frozen=True
        )
        return self._outcome(search, split, by_chance=True)

    def score(self, metrics: dict[str, float]) -> float:
        """The metrics that it trains for, as fractions. To trail zero-shot in one ranks last."""
        units = dict.fromkeys(metrics.keys() & _PRECISIONS if self.widths.labels else (), 1.0)
        if self.pair_share or not units:
            units["mR"] = 0.01
        floors = {name: self._floor.get(name, 0) for name in units}
        return sum(
            unit * (metrics[name] - 1e6 * max(0, floors[name] - metrics[name]))
            for name, unit in sorted(units.items())
        )

    def describe(self) -> dict[str, Any]:
        return {
            "model": asdict(replace(self.config.model, pair_share=self.pair_share)),
            "widths": asdict(self.widths),
            "labels": self.label_names,
            "vocabulary": self.features.vocabulary,
            "top": self.top,
        }

    def finish(self, model: ICCA, run: Location) -> Findings:
        """From each split's latest search, which was the best model's."""
        recall, charts, curves = RECALL_LEVELS.tolist(), [], {}
        for split, search in self._searches.items():
            if search.precisions:
                curves[split] = {name: own.at_recall for name, own in search.precisions.items()}
                lines = {name: (recall, own) for name, own in curves[split].items()}
                charts.append(Chart(f"Precision on {split}", "recall", dict(lines)))

        def write_curves() -> None:
            if curves:
                storage.write_json(run / "precision_recall.json", {"recall": recall, **curves})

        self.world.on_leader(write_curves)
        reviews = {split: self._review(split, own) for split, own in self._searches.items()}
        return replace(self.report_mistakes(run, reviews), charts=charts)

    def _review(self, split: str, search: _Search) -> PairReview:
        def picture(row: dict[str, Any]) -> Any:
            return images.from_jpeg(self.pairs.jpegs(np.array([row["row"]]))[0])

        def sides(name: str, own: Embedded) -> tuple[Side, Side]:
            rows = self.pairs.rows(name)
            if search.precisions:  # judged by label, so those with none are left out
                kept = np.flatnonzero(own.labels.any(1))
                rows = [rows[number] for number in kept]
                return Side(name, rows, own.images[kept]), Side(name, rows, own.texts[kept])
            rows = [row | {"labels": []} for row in rows]
            each = [row | {"captions": [text]} for row in rows for text in row["captions"]]
            return Side(name, rows, own.images), Side(name, each or rows, own.captions)

        by_image, by_text = found = sides(split, search.asked)
        if search.precisions and search.gallery is not search.asked:
            found = sides("database", search.gallery)
        shown = picture if self.encoders.backbone else None
        return PairReview(shown, (by_text, found[0]), (by_image, found[1]))


if __name__ == "__main__":
    from crossreel.trainers.engine.script import main

    main("icca")
