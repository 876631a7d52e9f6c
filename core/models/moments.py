"""What a moment model is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from crossreel.core.models.base import Model
from crossreel.core.runtime import settings
from crossreel.core.types import Prediction, Query

NO_VIDEO = -1
PROBABLE = 0.5
"""The least `match` of a hit that probably shows or says what was asked."""


@dataclass
class Pair:
    """A video and a query. Arrays, or tensors where features are kept on the device."""

    video: Mapping[str, Any]
    """`embedding`, [frames, width]: the streams end to end. Frames through a backbone add its
    `taps`, [frames, layers, width], or are `pixels` for the model's own image tower."""
    text: Mapping[str, Any]
    """`embedding`, in the video's space (zeros if no stream shares it), and `tokens`."""
    video_number: int = NO_VIDEO
    """Its number among the training videos, while training."""

    def __len__(self) -> int:
        return len(next(iter(self.video.values())))


@dataclass
class Widths:
    """The sizes that the streams and the queries decide."""

    embedding: int
    tap: int
    """0 where no backbone made the frames."""
    token: int
    bank: int
    """Training queries kept to tell what a frame would match anyway."""
    common: int = 0
    """Everyday sentences that do the same with no training. 0 where no stream shares the
    queries' space."""
    fps: float = 1.0
    longest: int | None = None
    """The frames of the longest stretch or moment that it is trained on."""


class Example(NamedTuple):
    """The truth about a training pair."""

    query: Query
    frames: int
    duration: float
    fps: float


class Decoy(Example):
    """A training video with another video's query, which is taken to be absent."""


class Scales(NamedTuple):
    """One over the whole step's counts, so that the workers' parts of a loss add up."""

    per_query: float
    per_moment: float
    per_frame: float


class MomentModel(Model):
    """`forward` takes what `collate` gives: tensors, in any nesting of tuples and dictionaries."""

    config_type: ClassVar[type]
    decoy_every: ClassVar[int] = 0
    """Asks for a `Decoy` besides one in so many of a step's samples. `Scales` leave them out."""

    def __init__(self, config: Any, widths: Widths) -> None:
        super().__init__()
        self.config, self.widths = config, widths

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(settings.from_dict(cls.config_type, config["model"]), Widths(**config["widths"]))

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Any:
        """`few_shapes` asks for padding to a few sizes, so that a compiled step can be reused."""
        raise NotImplementedError

    def targets(self, inputs: Any, examples: Sequence[Example], scales: Scales) -> Any:
        """Tensors for `losses`. Like `collate`, this runs in a loader thread."""
        raise NotImplementedError

    def losses(self, inputs: Any, targets: Any, weights: Any) -> dict[str, Tensor]:
        """Weighted terms. `weights` is the run's `loss` section, if it has one."""
        raise NotImplementedError

    def decode(
        self, outputs: Any, inputs: Any, durations: Sequence[float], fps: float, top: int
    ) -> list[Prediction]:
        raise NotImplementedError

    def flops(self, frames: Tensor) -> float:
        """The matmul operations of a step on videos of these lengths, for the log."""
        return 0.0

    @property
    def taps_read(self) -> int:
        """How many of the last taps it reads, and so an index must keep."""
        return 0
