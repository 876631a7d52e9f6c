"""What the loop needs to know about a model and its data."""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.resident import DeviceBudget
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require, suggestion
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.world import World
from crossreel.core.shards.local_cache import LocalCache
from crossreel.core.types import Share
from crossreel.trainers import TASKS
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.report import Findings

Config = TypeVar("Config", bound=RunConfig)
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
    trains: str = ""
    """Only parameters whose names start with this are trained."""
    validated: bool = True


class Task(ABC, Generic[Config]):
    """One instance lives on each worker."""

    name: ClassVar[str]
    config_type: ClassVar[type[RunConfig]]
    data_kind: ClassVar[str]
    demo_settings: ClassVar[dict[str, Any]]
    """Defaults for the generated set, which is too small for the full-size model."""
    headline: ClassVar[tuple[str, ...]]
    """The metrics that progress lines and charts show."""
    couples_samples: ClassVar[bool] = False
    """Whether a sample's loss depends on the rest of its batch, which rules out accumulation."""

    costs: np.ndarray
    """The work of each training sample. Set by `prepare`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _REGISTERED[cls.name] = cls

    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world = config, world
        self.local_cache = LocalCache(config.cluster.local_cache_gigabytes)
        self.data = Dataset(storage.locate(config.data or ""), self.data_kind, self.local_cache)

    def inputs(self) -> dict[str, str]:
        """Fingerprints of what the run trains on."""
        backbone = {"backbone": self.encoder.backbone.files.identity} if self.uses_backbone else {}
        return {"data": self.data.fingerprint(), **backbone}

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.config.backbone, self.config.features, self.world.device)

    @cached_property
    def device_budget(self) -> DeviceBudget:
        return DeviceBudget.on(self.world.device, self.config.engine.resident_gigabytes)

    @property
    def uses_backbone(self) -> bool:
        """False for data that was prepared from ready features."""
        return self.data.manifest["sampling"] is not None

    @property
    def cache_folder(self) -> Location:
        if self.config.features.cache:
            return storage.locate(self.config.features.cache)
        if self.world.nodes > 1 or not isinstance(self.data.folder, Path):
            return self.data.folder / "cache"
        return storage.user_cache() / "features"

    @property
    def feature_cache(self) -> FeatureCache:
        return FeatureCache(self.encoder, self.cache_folder, self.world, self.local_cache)

    def phases(self) -> list[Phase]:
        return [Phase("train", self.config.epochs)]

    @staticmethod
    @abstractmethod
    def generate_demo(folder: Path) -> None:
        """Write a small set to folder/data and, if it needs one, a model to folder/backbone."""

    @abstractmethod
    def prepare(self) -> None:
        """Run the backbone, and read what planning needs. Called on all workers at once."""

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
    def evaluate(self, model: Any, split: str) -> dict[str, float]:
        """Called on all workers at once. Only the first one's result is used."""

    @abstractmethod
    def score(self, metrics: dict[str, float]) -> float:
        """The validation figure by which the best model is chosen; higher is better."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a saved model needs besides its weights and its backbone."""

    def saved_config(self) -> dict[str, Any]:
        backbone = self.encoder.describe() if self.uses_backbone else None
        sampling = self.data.manifest["sampling"]
        return {"kind": self.name, "backbone": backbone, "sampling": sampling, **self.describe()}

    def summary(self, metrics: dict[str, float]) -> str:
        return "  ".join(
            f"{name.removeprefix('MR-full-')} {metrics[name]:.4g}" for name in self.headline
        )

    @abstractmethod
    def finish(self, model: Any, run: Location) -> Findings:
        """On all workers: write the task's own outputs, and gather its part of the report."""
