"""Checkpoints: one atomic, checksummed file each, which loads on any number of workers."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from crossreel.core.runtime import storage, tensor_files
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location

_KIND = "checkpoint"


@dataclass
class Position:
    """Where training stands. Data order and random state follow from the step."""

    step: int = 0
    """Steps done, over all phases."""
    phase: int = 0
    phase_step: int = 0
    scores: list[float] = field(default_factory=list)
    """This phase's validation score after each epoch."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time spent, by activity."""
    unlogged: dict[str, float] = field(default_factory=dict)
    """Totals over the steps since the log's last line."""
    best: dict[str, Any] | None = field(default_factory=dict)
    """The step, epoch, score and val metrics of the best model. None in version-1 runs."""
    untrained: dict[str, Any] = field(default_factory=dict)
    """The same, for epoch 0."""
    launch: str = ""

    def spend(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds


@dataclass
class Checkpoint:
    position: Position = field(default_factory=Position)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    """RUN/model may since have been replaced, by steps that a resumed run discards."""


class Checkpoints:
    def __init__(self, folder: Location, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def _names(self, prefix: str = "step") -> list[str]:
        names = storage.names_in(self.folder)
        return [name for name in names if re.fullmatch(rf"{prefix}-\d+\.safetensors", name)]

    def save(self, checkpoint: Checkpoint, prefix: str = "step") -> None:
        """The prefix `phase` marks a phase's end, which is kept so that it can be lengthened."""
        position = checkpoint.position
        name = _name(prefix, position.step)
        tensors = {f"weights/{key}": value for key, value in checkpoint.weights.items()}
        if position.best and position.best["step"] != position.step:
            tensors |= {f"best/{key}": value for key, value in checkpoint.best_weights.items()}
        facts = {"position": asdict(position)}
        storage.remove_unfinished(self.folder)
        tensor_files.save(self.folder / name, _KIND, tensors | checkpoint.optimizer_state, facts)
        # Any with a later step were passed over as damaged, and do not count among those kept.
        for old in [other for other in self._names() if other <= name][: -self.keep]:
            storage.remove(self.folder / old)

    def discard_after(self, step: int) -> None:
        for prefix in ("phase", "step"):
            for name in self._names(prefix):
                if name > _name(prefix, step):
                    storage.remove(self.folder / name)

    def _load(self, name: str) -> Checkpoint:
        tensors, facts = tensor_files.load(self.folder / name, _KIND)

        def take(prefix: str) -> dict[str, Tensor]:
            keys = [key for key in tensors if key.startswith(prefix)]
            return {key.removeprefix(prefix): tensors.pop(key) for key in keys}

        weights, best = take("weights/"), take("best/")
        position = Position(**{"best": None} | facts["position"])
        return Checkpoint(position, weights, tensors, best or weights)

    def load_latest(self, report: bool = True) -> Checkpoint:
        """The newest intact checkpoint, or the start of training if none was ever written."""
        names = self._names()
        for name in reversed(names):
            try:
                return self._load(name)
            except tensor_files.Damaged as error:
                if name == names[0]:
                    raise tensor_files.Damaged(
                        f"{error} There is no earlier one; to train from the start, delete "
                        f"{self.folder}."
                    ) from error
                if report:
                    say(f"{error} Going back to the one before it.")
        return Checkpoint()

    def load_phase_end(self, phase: int) -> Checkpoint:
        """The start of training if that was not kept."""
        ends = map(self._load, reversed(self._names("phase")))
        return next((end for end in ends if end.position.phase <= phase), Checkpoint())


def _name(prefix: str, step: int) -> str:
    return f"{prefix}-{step:09d}.safetensors"
