"""Training and evaluation of any moment model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from crossreel.core.data.features import Stretches
from crossreel.core.data.prepare_videos import Sources, prepare_videos
from crossreel.core.formats.annotations import read_queries
from crossreel.core.inference.common_sentences import common_bank
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.metrics import moments
from crossreel.core.metrics.evaluate import score
from crossreel.core.models.hubness import bank_rows
from crossreel.core.models.moments import (
    NO_VIDEO,
    Decoy,
    Example,
    MomentModel,
    Pair,
    Scales,
    Widths,
)
from crossreel.core.models.vmrnet.zero_shot import ZeroShot
from crossreel.core.runtime import settings
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.core.types import MISS, SALIENCY_CLIP_SECONDS, Outcome, Prediction, Query, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.task import Task
from crossreel.trainers.reports.findings import Findings
from crossreel.trainers.reports.mistakes.moments import MomentReview


@dataclass
class MomentConfig(RunConfig):
    """Train a moment model. A subclass adds its `model` section, and perhaps a `loss` one.

    Args:
        crop: Of a video with more frames, a step takes only so many, around one of the moments.
    """

    crop: int | None = settings.added(512, before=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.crop is None or self.crop >= 8, "--crop must be at least 8.")


Config = TypeVar("Config", bound=MomentConfig)


class MomentTask(Task[Config]):
    model_type: ClassVar[type[MomentModel]]
    data_kind = "moments"
    headline = ("MR-full-R1@0.5", "MR-full-R1@0.7", "MR-full-mAP")

    @staticmethod
    def generate_demo(folder: Path) -> None:
        generated_videos.write_backbone(folder / "backbone")
        files = generated_videos.write_moment_set(folder, {"train": 300, "val": 30, "test": 30})
        splits = {split: read_queries(file) for split, file in files.items()}
        prepare_videos("moments", splits, Sources(folder / "videos", fps=1.0), folder / "data")

    @property
    def fps(self) -> float:
        assert self.data.fps
        return self.data.fps

    def duration(self, query: Query) -> float:
        return self.data.videos[query.video]["duration"]

    @cached_property
    def train(self) -> list[Query]:
        queries = (query for query in self.data.queries("train") if query.video in self.data.videos)
        return [q for q in queries if q.absent or q.usable_windows(self.duration(q))]

    @cached_property
    def bank(self) -> list[Query]:
        return [self.train[row] for row in bank_rows(len(self.train))]

    @cached_property
    def common_bank(self) -> Tensor:
        if self.encoders.ready_queries:  # there is no encoder for the common sentences
            return torch.from_numpy(self.features.embeddings(self.bank)).float()
        return common_bank(self.encoders)

    @cached_property
    def _asked(self) -> set[tuple[str, str]]:
        return {(query.video, query.text) for query in self.train if not query.absent}

    def open(self, splits: Sequence[str]) -> None:
        self.queries = {split: self.data.queries(split) for split in splits}
        asked = [query for own in self.queries.values() for query in own]
        if self.encoders.ready_queries:
            asked += self.bank
        self.features = self.stream_features(asked, with_frames=not self.reads_pixels)

    def prepare(self) -> None:
        require(
            any(query.windows for query in self.train),
            f"{self.data.folder} has no training window inside a readable video.",
        )
        self.open(self.data.splits)
        frames = np.array([self.data.videos[query.video]["frames"] for query in self.train])
        self.costs = frames.clip(max=self.config.crop or frames.max())
        videos = sorted({query.video for query in self.train})
        self.video_numbers = {video: number for number, video in enumerate(videos)}
        if not self.reads_pixels:
            self.train_videos = self.device_budget.features(self.features.videos, videos)
        assert self.features.queries
        ids = [self.features.id_of(query) for query in self.train]
        self.train_texts = self.device_budget.features(self.features.queries, ids)
        (video,) = self.read_videos(videos[:1], encoded=True, stretches=[slice(0, 1)])
        (text,) = self.features.read_queries(self.train[:1])
        tap = video["taps"].shape[2] if "taps" in video else 0
        seconds = (b - a for q in self.train for a, b in q.usable_windows(self.duration(q)))
        self.widths = Widths(
            video["embedding"].shape[1],
            tap,
            text["tokens"].shape[1],
            len(self.bank),
            len(self.common_bank) if self.features.shares_a_space else 0,
            self.fps,
            int(max(self.costs.max(), np.ceil(self.fps * max(seconds)))),
        )
        self.collator = self.new_model()

    def new_model(self) -> Any:
        return self.model_type(vars(self.config)["model"], self.widths)

    def build_model(self) -> MomentModel:
        return self.new_model()

    def read_videos(
        self,
        names: Sequence[str],
        stretches: Stretches = None,
        epoch: int | None = None,
        encoded: bool = False,
    ) -> Sequence[Mapping[str, Any]]:
        """Give `epoch` for training. `encoded` asks for features even if the model reads pixels."""
        features = self.features.videos if epoch is None else self.train_videos
        return features.read_arrays(names, stretches)

    def _crop(self, sample: int, epoch: int) -> tuple[slice, Example]:
        """The frames that a step takes of a sample's video, and the truth about them."""
        query, frames = self.train[sample], int(self.costs[sample])
        spare, duration = self.data.videos[query.video]["frames"] - frames, self.duration(query)
        if not spare:
            return slice(0, frames), Example(query, frames, duration, self.fps)
        rng, windows = (
            np.random.default_rng([self.config.seed, epoch, sample]),
            query.usable_windows(duration),
        )
        start, end = self.fps * rng.choice(windows or [(0, duration)])
        earliest, latest = np.sort([np.ceil(end) - frames, start]).clip(0, spare).astype(int)
        first = int(rng.integers(earliest, latest, endpoint=True))
        offset, seconds = first / self.fps, min(frames / self.fps, duration - first / self.fps)
        clips = round(offset / SALIENCY_CLIP_SECONDS)
        query = replace(
            query,
            windows=[(start - offset, end - offset) for start, end in windows],
            saliency=query.saliency and {clip - clips: own for clip, own in query.saliency.items()},
        )
        query.windows = query.usable_windows(seconds)
        return slice(first, first + frames), Example(query, frames, seconds, self.fps)

    def _decoy(self, sample: int, epoch: int, example: Example) -> Decoy | None:
        """None if the few queries that are drawn were all asked of this video too."""
        rng, video = (
            np.random.default_rng([self.config.seed, epoch, sample, 1]),
            example.query.video,
        )
        for other in (self.train[row] for row in rng.integers(len(self.train), size=4)):
            if (video, other.text) not in self._asked:
                return Decoy(Query(other.qid, other.text, video, absent=True), *example[1:])
        return None

    def load(self, share: Share) -> tuple[Any, Any]:
        step = [self._crop(sample, share.epoch) for sample in share.batch.tolist()]
        mine, every = [step[at] for at in share.positions_or_stand_in], self.collator.decoy_every
        for at in (at for at in share.positions.tolist() if every and at % every == 0):
            if decoy := self._decoy(int(share.batch[at]), share.epoch, step[at][1]):
                mine.append((step[at][0], decoy))
        stretches, examples = zip(*mine, strict=True)
        names = [example.query.video for example in examples]
        videos = self.read_videos(names, stretches, share.epoch)
        texts = self.train_texts.read_arrays([self.features.id_of(e.query) for e in examples])
        pairs = list(map(Pair, videos, texts, (self.video_numbers[name] for name in names)))
        inputs = self.collator.collate(pairs, self.config.engine.compile)
        windows = sum(len(own.query.usable_windows(own.duration)) for _, own in step)
        counts = len(step), max(windows, 1), self.costs[share.batch].sum()
        scales = Scales(*(share.weight / count for count in counts))
        return inputs, self.collator.targets(inputs, examples, scales)

    def losses(self, model: MomentModel, batch: tuple[Any, Any], phase: str) -> dict[str, Tensor]:
        return model.losses(*batch, vars(self.config).get("loss"))

    def flops(self, model: MomentModel, samples: np.ndarray, phase: str) -> float:
        return model.flops(torch.from_numpy(self.costs[samples]))

    def predict(self, model: MomentModel, split: str) -> list[Prediction]:
        """Every query once, over all workers. One whose video was skipped is a miss."""
        queries, predictor = (
            self.queries[split],
            MomentPredictor(model, self.fps, self.world.device),
        )
        readable = [row for row, query in enumerate(queries) if query.video in self.data.videos]
        readable.sort(key=lambda row: (self.duration(queries[row]), queries[row].video))

        def pairs(rows: Sequence[int]) -> Iterator[tuple[Pair, float]]:
            for name, group in groupby((queries[row] for row in rows), lambda query: query.video):
                (video,) = self.read_videos([name], encoded=isinstance(model, ZeroShot))
                for text in self.features.read_queries(list(group)):
                    yield Pair(video, text, NO_VIDEO), self.data.videos[name]["duration"]

        predictions = self.over_workers(readable, lambda rows: predictor.predict(pairs(rows)))
        found = dict(zip(readable, predictions, strict=True))
        return [found.get(row, MISS) for row in range(len(queries))]

    def _outcome(self, queries: Sequence[Query], predictions: Sequence[Prediction]) -> Outcome:
        rows = [row for row, query in enumerate(queries) if query.windows]
        found, truth = [predictions[r].windows for r in rows], [queries[r].windows for r in rows]
        videos = np.unique([queries[row].video for row in rows], return_inverse=True)[1]
        by_query = moments.by_query(found, truth, self.headline) if rows else {}
        return Outcome(score(queries, predictions), videos, by_query)

    def outcome(self, model: MomentModel, split: str) -> Outcome:
        return self._outcome(self.queries[split], self.predict(model, split))

    def zero_shot(self, split: str) -> Outcome | None:
        if not self.features.shares_a_space:
            return None
        return self.outcome(ZeroShot(self.common_bank, self.fps).to(self.world.device), split)

    def chance(self, split: str) -> Outcome:
        """The one stretch of every video, in twentieths, that does best on the training split."""
        truth = [np.divide(q.windows, self.duration(q)).tolist() for q in self.bank if q.windows]
        stretches = np.array(list(combinations(np.linspace(0, 1, 21), 2)))
        overlaps = moments.iou(stretches[None], moments.pad(truth, 2)).max(2)
        best = stretches[((overlaps >= 0.5).sum(0) + (overlaps >= 0.7).sum(0)).argmax()]
        predictions = [
            Prediction([[*(best * self.duration(query)), 1.0]], [])
            if query.video in self.data.videos
            else MISS
            for query in self.queries[split]
        ]
        return self._outcome(self.queries[split], predictions)

    def score(self, metrics: dict[str, float]) -> float:
        return sum(metrics[name] for name in self.headline)

    def describe(self) -> dict[str, Any]:
        return {"model": asdict(self.collator.config), "widths": asdict(self.widths)}

    def finish(self, model: MomentModel, run: Location) -> Findings:
        reviews = {
            split: MomentReview(self.data, queries, self.predict(model, split))
            for split, queries in self.queries.items()
            if split != "train"
        }
        return self.report_mistakes(run, reviews)
