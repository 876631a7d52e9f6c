"""What every model that can be saved has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

MODELS: dict[str, type["Model"]] = {}
"""Each kind that has been imported. A saved model names its kind, and never a file to run."""


class Model(nn.Module):
    """A module with a `collate` that makes the input of its `forward`."""

    kind: ClassVar[str]
    saved: Any = None
    """The `SavedModel`, if it came from `load_model`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            MODELS[cls.kind] = cls

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """An untrained model, from what its task's `describe` gave."""
        raise NotImplementedError

    def own_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Its part of all that its run trained."""
        return weights
