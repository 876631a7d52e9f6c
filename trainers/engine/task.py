"""What the loop needs to know about a model and its data."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from torch import Tensor, nn

from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.features import DeviceBudget, Features
from crossreel.core.data.stream_features import Encoders, StreamFeatures
from crossreel.core.data.tuned_features import TunedFeatures, Tuner
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import require, suggestion
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.shards.local_cache import LocalCache
from crossreel.core.types import Outcome, Query, Share
from crossreel.trainers import TASKS
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.reports.findings import Findings, Review
from crossreel.trainers.tuning import Tuning

Config = TypeVar("Config", bound=RunConfig)
Item = TypeVar("Item")
Result = TypeVar("Result")
_REGISTERED: dict[str, type["Task"]] = {}


def task_type(name: str) -> type["Task"]:
    if name in TASKS:
        importlib.import_module(f"crossreel.trainers.{name}")
    known = list(dict.fromkeys([*TASKS, *_REGISTERED]))
    require(
        name in _REGISTERED,
        f"No model '{name}'.{suggestion(name, known)} Choose from {', '.join(known)}.",
    )
    return _REGISTERED[name]


@dataclass(frozen=True)
class Phase:
    name: str
    epochs: int
    trains: str | tuple[str, ...] = ""
    """Only parameters whose names start with this are trained."""
    validated: bool = True


class Task(ABC, Generic[Config]):
    """One instance lives on each worker."""

    name: ClassVar[str]
    config_type: ClassVar[type[RunConfig]]
    data_kind: ClassVar[str]
    demo_settings: ClassVar[dict[str, Any]] = {}
    """Defaults for the generated set, which is too small for the full-size model."""
    headline: ClassVar[tuple[str, ...]]
    """The metrics that progress lines and charts show."""
    glossary: ClassVar[dict[str, str]] = {}
    """For the report: its own metrics, and the loss terms that `config.loss` does not name."""
    couples_samples: ClassVar[bool] = False
    """Whether a sample's loss depends on the rest of its batch, which rules out accumulation."""

    costs: np.ndarray
    """The work of each training sample. Set by `prepare`."""

    tuning: Tuning | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _REGISTERED[cls.name] = cls

    def __init__(self, config: Config, world: World, saved: SavedModel | None = None) -> None:
        """With `saved`, the data is read as that model needs it, for evaluation."""
        self.config, self.world, self.saved = config, world, saved
        self.local_cache = LocalCache(config.cluster.local_cache_gigabytes)
        self.data = Dataset(storage.locate(config.data or ""), self.data_kind, self.local_cache)

    def inputs(self) -> dict[str, str]:
        """Fingerprints of what the run trains on."""
        wanted = self.config.fps
        require(
            None in (wanted, self.data.fps) or wanted == self.data.fps,
            f"This recipe is for {wanted} frames a second, and {self.data.folder} has "
            f"{self.data.fps}. Prepare the data with --fps {wanted}, or train with --fps "
            f"{self.data.fps}.",
        )
        require(
            not self.config.tune or list(self.data.parts) in (["frames"], ["tars"]),
            f"--tune needs data of frames or images alone, and {self.data.folder} has "
            f"{' and '.join(self.data.parts)}. Drop --tune.",
        )
        require(
            not self.config.augment or self.config.tune or self.reads_pixels,
            "--augment changes the frames, which only a run with --tune reads. Add --tune.",
        )
        used = {"backbone": self.encoders.backbone, "sentence encoder": self.encoders.sentences}
        identities = {name: own.backbone.files.identity for name, own in used.items() if own}
        return {"data": self.data.fingerprint(), **identities}

    @property
    def reads_pixels(self) -> bool:
        """Whether the model runs the image tower itself."""
        return False

    @cached_property
    def encoders(self) -> Encoders:
        config, parts, device = self.config, self.data.parts, self.world.device
        if self.saved:
            return self.saved.encoders_for(self.data, device)
        encoders = Encoders(self.data.streams, None, ready_queries="queries" in parts)
        if "transcripts" in parts:
            # Beside nothing else, a backbone that the user names can only be meant for this.
            is_named = len(parts) == 1 and config.backbone != DEFAULT_BACKBONE
            features = (
                config.features if is_named else FeatureConfig(precision=config.features.precision)
            )
            name = config.backbone if is_named else config.sentence_encoder
            encoders.sentences = Encoder(name, features, device)
        if list(parts) == ["transcripts"]:
            encoders.backbone = encoders.sentences
        elif "frames" in parts or (
            not encoders.ready_queries and any(s.weight != 0 for s in encoders.streams)
        ):
            encoders.backbone = Encoder(config.backbone, config.features, device)
        return encoders

    @cached_property
    def encoder(self) -> Encoder:
        """The backbone."""
        return self.encoders.backbone or Encoder(
            self.config.backbone, self.config.features, self.world.device
        )

    @cached_property
    def device_budget(self) -> DeviceBudget:
        return DeviceBudget.on(self.world.device, self.config.engine.resident_gigabytes)

    @property
    def cache_folder(self) -> Location:
        if self.config.features.cache:
            return storage.locate(self.config.features.cache)
        shared = self.data.folder / "cache"
        if self.world.nodes > 1 or not isinstance(shared, Path) or shared.is_dir():
            return shared
        return storage.user_cache() / "features"

    def cache_for(self, encoder: Encoder) -> FeatureCache:
        return FeatureCache(encoder, self.cache_folder, self.world, self.local_cache)

    def stream_features(self, queries: Sequence[Query], **options: bool) -> StreamFeatures:
        """Of these queries and their videos."""
        unknown = {
            s.name for s in self.encoders.streams if s.source == "features" and s.weight is None
        }
        features = StreamFeatures(self.data, self.encoders, queries, self.cache_for, **options)
        for stream in self.encoders.streams:
            if stream.name in unknown and self.world.is_leader:
                verb = "shares" if stream.weight else "does not share"
                say(f"The stream {stream} {verb} the queries' space.")
        if self.config.tune and features.queries:
            frozen = features.videos.by_source.get("frames")
            tuner = self.start_tuning(frozen, [query.text for query in queries])
            features.videos.by_source["frames"] = TunedFeatures(
                tuner, "vision", cast(Features, frozen)
            )
            features.queries.main = TunedFeatures(tuner, "text", features.queries.main)
        return features

    def start_tuning(self, videos: Any, texts: Sequence[str]) -> Tuner:
        """From the frames' frozen features, and all the texts that the text tower is to read."""
        self.tuning = Tuning(
            self.config, self.cache_for(self.encoder), self.data.shards, videos, texts
        )
        return self.tuning.tuner

    def tuned_by(self, model: nn.Module | None, epoch: int | None = None) -> AbstractContextManager:
        """Inside, features come from this model's towers; with None, from the frozen ones."""
        towers = getattr(model, "backbone", None)
        return self.tuning.tuner.using(towers, epoch) if self.tuning else nullcontext()

    def assemble(self) -> nn.Module:
        """The model, with the towers that it tunes."""
        with self.tuned_by(None):
            model = self.build_model()
        if self.tuning:
            model.backbone = self.tuning.new_towers()
        return model

    def step_of(
        self, phase: Phase
    ) -> tuple[Callable[[Share], Any], Callable[..., dict[str, Tensor]]]:
        """What a loader thread does with a share, and what the step does with the result."""
        if not self.tuning or not "backbone.".startswith(phase.trains):
            return self.load, partial(self.losses, phase=phase.name)

        def losses(model: nn.Module, share: Share) -> dict[str, Tensor]:
            with self.tuned_by(model, share.epoch):
                batch = move(self.load(share), self.world.device)
            return self.losses(model, batch, phase.name)

        return lambda share: share, losses

    def over_workers(
        self, items: Sequence[Item], compute: Callable[[Sequence[Item]], Iterable[Result]]
    ) -> list[Result]:
        """Each worker computes a stretch of the items, and all get all the results, in order."""
        first, stop = ((self.world.rank + n) * len(items) // self.world.size for n in (0, 1))
        shares = self.world.together(lambda: list(compute(items[first:stop])))
        return [result for share in shares for result in share]

    def phases(self) -> list[Phase]:
        return [Phase("train", self.config.epochs or 20)]

    @staticmethod
    @abstractmethod
    def generate_demo(folder: Path) -> None:
        """Write a small set to folder/data and, if it needs one, a model to folder/backbone."""

    @abstractmethod
    def open(self, splits: Sequence[str]) -> None:
        """Run the encoders, on all workers at once, so that these splits can be evaluated."""

    @abstractmethod
    def prepare(self) -> None:
        """Open every split, and read what training needs. Called on all workers at once."""

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def load(self, share: Share) -> Any:
        """Tensors, in any nesting of tuples. Runs in a loader thread."""

    @abstractmethod
    def losses(self, model: Any, batch: Any, phase: str) -> dict[str, Tensor]:
        """Weighted terms. Summed over terms, passes and workers, they give the step's loss."""

    @abstractmethod
    def flops(self, model: Any, samples: np.ndarray, phase: str) -> float:
        """The operations in the matrix products of a step on `samples`, forward and backward."""

    @abstractmethod
    def outcome(self, model: Any, split: str) -> Outcome:
        """Called on all workers at once, like the two below. The first one's result is used."""

    @abstractmethod
    def zero_shot(self, split: str) -> Outcome | None:
        """None where the queries share no space with what they describe."""

    @abstractmethod
    def chance(self, split: str) -> Outcome:
        """The best that can be done without reading the query."""

    def baselines(self, split: str) -> dict[str, Outcome]:
        with self.tuned_by(None):
            found = {"zero-shot": self.zero_shot(split), "chance": self.chance(split)}
        return {name: outcome for name, outcome in found.items() if outcome and outcome.metrics}

    def evaluate(self, model: Any, split: str) -> dict[str, float]:
        return self.outcome(model, split).metrics

    @abstractmethod
    def score(self, metrics: dict[str, float]) -> float:
        """The validation figure by which the best model is chosen; higher is better."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a saved model needs besides its weights and its backbone."""

    def saved_config(self) -> dict[str, Any]:
        made_by = {**self.encoders.describe(), "sampling": self.data.manifest["sampling"]}
        return {"kind": self.name, **made_by, **self.describe()}

    def summary(self, metrics: dict[str, float]) -> str:
        return "  ".join(
            f"{name.removeprefix('MR-full-')} {metrics[name]:.4g}" for name in self.headline
        )

    def finish(self, model: Any, run: Location) -> Findings:
        """On all workers: write the task's own outputs, and gather its part of the report."""
        return Findings()

    def report_mistakes(self, run: Location, reviews: Mapping[str, Review]) -> Findings:
        """For `finish`. Only the first worker needs each split's review."""
        findings = []

        def write() -> None:
            for split, review in reviews.items():
                storage.write_bytes(run / f"predictions_{split}.jsonl", review.predictions())
            findings.append(reviews["val"].findings() if "val" in reviews else Findings())

        self.world.on_leader(write)
        return findings[0] if findings else Findings()
