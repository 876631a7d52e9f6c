"""Checkpoints: one atomic, checksummed file each, which loads on any number of workers."""

import re
from dataclasses import asdict, dataclass, field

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

    def spend(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds


@dataclass
class Checkpoint:
    position: Position = field(default_factory=Position)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)


class Checkpoints:
    def __init__(self, folder: Location, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def _names(self) -> list[str]:
        names = storage.names_in(self.folder)
        return [name for name in names if re.fullmatch(r"step-\d+\.safetensors", name)]

    def save(self, checkpoint: Checkpoint) -> None:
        name = f"step-{checkpoint.position.step:09d}.safetensors"
        tensors = {f"weights/{key}": value for key, value in checkpoint.weights.items()}
        position = {"position": asdict(checkpoint.position)}
        storage.remove_unfinished(self.folder)
        tensor_files.save(self.folder / name, _KIND, tensors | checkpoint.optimizer_state, position)
        # Any with a later step were passed over as damaged, and do not count among those kept.
        for old in [other for other in self._names() if other <= name][: -self.keep]:
            storage.remove(self.folder / old)

    def load_latest(self, report: bool = True) -> Checkpoint:
        """The newest intact checkpoint, or the start of training if none was ever written."""
        names = self._names()
        for name in reversed(names):
            try:
                tensors, facts = tensor_files.load(self.folder / name, _KIND)
            except tensor_files.Damaged as error:
                if name == names[0]:
                    raise tensor_files.Damaged(
                        f"{error} There is no earlier one; to train from the start, delete "
                        f"{self.folder}."
                    ) from error
                if report:
                    say(f"{error} Going back to the one before it.")
                continue
            keys = [key for key in tensors if key.startswith("weights/")]
            weights = {key.removeprefix("weights/"): tensors.pop(key) for key in keys}
            return Checkpoint(Position(**facts["position"]), weights, tensors)
        return Checkpoint()
