"""Train VMRNet, which finds the moment of a video that a sentence describes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from crossreel.core.backbones.encoder import Arrays
from crossreel.core.data.frame_shards import decode_here, stored_jpegs
from crossreel.core.data.prepare_videos import prepare_moments
from crossreel.core.formats.annotations import parse_queries
from crossreel.core.inference.common_sentences import common_bank
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.inference.timeline import draw_timeline
from crossreel.core.media import images
from crossreel.core.media.sampling import Sampling
from crossreel.core.metrics.evaluate import score, submission
from crossreel.core.metrics.moments import iou
from crossreel.core.models.hubness import bank_rows
from crossreel.core.models.packing import Rows
from crossreel.core.models.vmrnet import losses
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig, Widths
from crossreel.core.models.vmrnet.heads import HEADS, Targets
from crossreel.core.models.vmrnet.inputs import NO_VIDEO, Inputs, Pair, collate
from crossreel.core.models.vmrnet.model import VMRNet
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.storage import Location
from crossreel.core.types import MISS, Prediction, Query, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import OptimizerConfig, RunConfig
from crossreel.trainers.engine.report import Card, Findings, picture
from crossreel.trainers.engine.task import Task

_EXAMPLES = 5


@dataclass
class VMRNetConfig(RunConfig):
    """Train VMRNet.

    Args:
        stream: Run the image tower in every step, in place of caching its features.
        augment: Crop and relight the training frames at random. Implies streaming.
    """

    stream: bool = False
    augment: bool = False
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=2e-3))
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)

    @property
    def streams(self) -> bool:
        return self.stream or self.augment or self.model.unfrozen_layers > 0


class MomentTask(Task[VMRNetConfig]):
    name, config_type, data_kind = "vmrnet", VMRNetConfig, "moments"
    headline = ("MR-full-R1@0.5", "MR-full-R1@0.7", "MR-full-mAP")
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 12,
        "optimizer.lr": 3e-3,
        "model": {"width": 64, "vtemo_width": 64, "heads": 2, "decoder_layers": 1}
        | {"dropout": 0.0, "video_dropout": 0.0, "text_dropout": 0.0},
    }

    @staticmethod
    def generate_demo(folder: Path) -> None:
        generated_videos.write_backbone(folder / "backbone")
        splits = generated_videos.write_moment_set(folder, {"train": 300, "val": 30, "test": 30})
        prepare_moments(folder / "videos", splits, folder / "data", Sampling(1.0), 0, decode_here)

    def prepare(self) -> None:
        self.encoder.backbone.require_text_tower()
        require(
            self.config.model.vtemo_layers <= len(self.encoder.taps),
            "Each VTEMo layer needs a tap. Add to features.taps, or lower model.vtemo_layers.",
        )
        self.fps, self.frames = self.data.manifest["sampling"]["fps"], self.data.shards
        self.queries = {
            split: parse_queries(Path(split), self.data.text(split)) for split in self.data.splits
        }
        self.train = [
            query
            for query in self.queries["train"]
            if query.video in self.frames.entries and query.usable_windows(self.duration(query))
        ]
        require(self.train, f"{self.data.folder} has no training window inside a readable video.")
        self.costs = np.array([self.frames.entries[q.video].facts["frames"] for q in self.train])
        self.moments = np.array([len(q.usable_windows(self.duration(q))) for q in self.train])
        videos = sorted({query.video for query in self.train})
        self.video_numbers = {video: number for number, video in enumerate(videos)}

        cache = self.feature_cache
        self.texts = cache.texts(query.text for split in self.queries.values() for query in split)
        self.features = None if self.config.streams else cache.videos(self.frames)
        self.train_features = self.features and self.device_budget.shards(self.features)
        self.train_texts = self.device_budget.shards(self.texts)
        self.bank = [self.train[row] for row in bank_rows(len(self.train))]
        self.widths = self._measure_widths(self.train[0])

    def duration(self, query: Query) -> float:
        return self.frames.entries[query.video].facts["duration"]

    def _measure_widths(self, query: Query) -> Widths:
        if self.features:
            video = self.features.read_arrays([query.video])[0]
        else:
            video = next(self.encoder.encode_videos([stored_jpegs(self.frames, query.video)[:1]]))
        tokens = self.texts.read_arrays([query.text])[0]["tokens"]
        return Widths(
            video["embedding"].shape[1], video["taps"].shape[2], tokens.shape[1], len(self.bank)
        )

    def build_model(self) -> VMRNet:
        model = VMRNet(self.config.model, self.widths)
        if self.config.streams:
            own = self.encoder.backbone.load_model()
            model.vision = self.encoder.image_tower(own, self.config.model.unfrozen_layers)
            if self.config.engine.zero == 3:  # every worker must then call each layer equally often
                model.frames_per_pass = None
        if self.config.model.alignment:
            texts = self.texts.read_arrays([query.text for query in self.bank])
            model.alignment.bank[:] = torch.from_numpy(np.stack([t["embedding"] for t in texts]))
            model.alignment.bank_videos[:] = torch.tensor(
                [self.video_numbers[q.video] for q in self.bank]
            )
        return model

    def _pixels(self, video: str, epoch: int | None) -> Arrays:
        jpegs = stored_jpegs(self.frames, video)
        if epoch is None or not self.config.augment:
            return {"pixels": self.encoder.pixels(jpegs).numpy()}
        rng = np.random.default_rng([self.config.seed, epoch, self.video_numbers[video]])
        return {"pixels": self.encoder.pixels(jpegs, images.random_alteration(rng)).numpy()}

    def pairs(
        self, queries: Sequence[Query], epoch: int | None = None, encoded: bool = False
    ) -> list[Pair]:
        """Give `epoch` for training. `encoded` asks for features even when streaming."""
        names = [query.video for query in queries]
        features = self.features if epoch is None else self.train_features
        videos: Sequence[Mapping[str, Rows]]
        if features:
            videos = features.read_arrays(names)
        else:
            distinct = list(dict.fromkeys(names))
            if encoded:
                made = self.encoder.encode_videos(
                    stored_jpegs(self.frames, name) for name in distinct
                )
            else:
                made = (self._pixels(name, epoch) for name in distinct)
            videos = list(map(dict(zip(distinct, made, strict=True)).__getitem__, names))
        sentences = self.texts if epoch is None else self.train_texts
        texts = sentences.read_arrays([query.text for query in queries])
        numbers = [NO_VIDEO if epoch is None else self.video_numbers[name] for name in names]
        return list(map(Pair, videos, texts, numbers))

    def load(self, share: Share) -> tuple[Inputs, Targets]:
        queries = [self.train[sample] for sample in share.batch[share.positions_or_stand_in]]
        pairs = self.pairs(queries, share.epoch)
        inputs = collate(pairs, self.config.model, few_shapes=self.config.engine.compile)
        head = HEADS[self.config.model.head]
        targets = [
            losses.sample_targets(head, query, len(pair), self.duration(query), self.fps)
            for query, pair in zip(queries, pairs, strict=True)
        ]
        moments, frames = self.moments[share.batch].sum(), self.costs[share.batch].sum()
        rows, weight = len(inputs.videos.owner), share.weight
        return inputs, losses.collate_targets(targets, rows, weight / moments, weight / frames)

    def losses(self, model: VMRNet, batch: tuple[Inputs, Targets], phase: str) -> dict[str, Tensor]:
        return losses.losses(model, *batch, self.config.loss)

    def flops(self, model: VMRNet, samples: np.ndarray, phase: str) -> float:
        return model.flops(torch.from_numpy(self.costs[samples]))

    def predict(self, model: VMRNet | Tensor, split: str) -> list[Prediction]:
        """Every query once, over all workers. One whose video was skipped is a miss."""
        queries = self.queries[split]
        readable = [row for row, query in enumerate(queries) if query.video in self.frames.entries]
        readable.sort(key=lambda row: (self.duration(queries[row]), queries[row].video))
        mine = np.array_split(np.array(readable, dtype=int), self.world.size)[
            self.world.rank
        ].tolist()

        def pairs() -> Iterator[tuple[Pair, float]]:
            for group in batched((queries[row] for row in mine), 32):
                yield from zip(
                    self.pairs(group, encoded=isinstance(model, Tensor)),
                    map(self.duration, group),
                    strict=True,
                )

        predictor = MomentPredictor(model, self.fps, self.world.device)
        parts = self.world.together(
            lambda: dict(zip(mine, predictor.predict(pairs()), strict=True))
        )
        found = {row: prediction for part in parts for row, prediction in part.items()}
        return [found.get(row, MISS) for row in range(len(queries))]

    def evaluate(self, model: VMRNet, split: str) -> dict[str, float]:
        return score(self.queries[split], self.predict(model, split))

    def score(self, metrics: dict[str, float]) -> float:
        return sum(metrics[name] for name in self.headline)

    def describe(self) -> dict[str, Any]:
        return {
            "model": asdict(self.config.model),
            "widths": asdict(self.widths),
        }

    def finish(self, model: VMRNet, run: Location) -> Findings:
        findings, bank = Findings(), common_bank(self.feature_cache)
        for split in [split for split in self.data.splits if split != "train"]:
            queries, predictions = self.queries[split], self.predict(model, split)
            file = run / f"predictions_{split}.jsonl"
            self.world.on_leader(
                partial(storage.write_bytes, file, submission(queries, predictions))
            )
            if any(query.windows for query in queries):
                findings.baselines[f"{split}, zero-shot"] = score(
                    queries, self.predict(bank, split)
                )
            if split == "val" and self.world.is_leader:
                findings.examples = self._examples(queries, predictions)
        return findings

    def _examples(
        self, queries: list[Query], predictions: list[Prediction]
    ) -> dict[str, list[Card]]:
        def card(row: int) -> Card:
            query, found = queries[row], predictions[row]
            first_three = Prediction(found.windows[:3], found.saliency)
            jpegs = stored_jpegs(self.frames, query.video)
            drawn = draw_timeline(jpegs, self.duration(query), first_three, query.windows)
            return Card(query.text, f"{query.video}, IoU {overlaps[row]:.2f}", [picture(drawn)])

        overlaps = {
            row: iou(np.array(found.windows[:1]), np.array(query.windows)).max()
            for row, (query, found) in enumerate(zip(queries, predictions, strict=True))
            if found.windows
        }
        ranked = sorted(overlaps, key=lambda row: -overlaps[row])
        return {
            "Best predictions on val": [card(row) for row in ranked[:_EXAMPLES]],
            "Worst predictions on val": [card(row) for row in ranked[::-1][:_EXAMPLES]],
        }


if __name__ == "__main__":
    from crossreel.trainers.engine.script import main

    main("vmrnet")
