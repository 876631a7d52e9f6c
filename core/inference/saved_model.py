"""RUN/model: safetensors weights and a versioned JSON config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.stream_features import Encoders
from crossreel.core.data.streams import Stream, read_streams
from crossreel.core.models.base import MODELS, Model
from crossreel.core.models.dual_encoding import model as _dual_encoding  # noqa: F401
from crossreel.core.models.icca import model as _icca  # noqa: F401
from crossreel.core.models.vmrnet import model as _vmrnet  # noqa: F401
from crossreel.core.runtime import storage, tensor_files
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location

CONFIG = storage.Format("crossreel model", 2, "Give the folder of a run, or its model folder.")
BACKBONE = ("vision.", "backbone.")
"""Where a model keeps pretrained layers."""
_WEIGHTS = "model.safetensors"
Kind = TypeVar("Kind", bound=Model)


def learned_names(model: nn.Module) -> list[str]:
    """What must be saved: all of the state but frozen backbone weights."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return [name for name in model.state_dict() if name not in frozen]


def load_learned(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    state = model.state_dict()
    for name in sorted({*learned_names(model), *weights}):
        here, there = (tuple(s[name].shape) if name in s else "absent" for s in (state, weights))
        require(
            here == there,
            f"{source} is of another architecture: {name} is {there} there and {here} here. Use "
            "the same model settings and backbone.",
        )
    model.load_state_dict(weights, strict=False)


def save(
    folder: Location, config: dict[str, Any], weights: Mapping[str, Tensor], facts: dict[str, Any]
) -> None:
    """All that changes during a run is in the weights file, so replacing a model is atomic."""
    backbone = config.get("backbone")
    if backbone and backbone["name"].startswith(f"{folder.parent}/"):  # so the run can be moved
        inside = backbone["name"].removeprefix(f"{folder.parent}/")
        config = {**config, "backbone": {**backbone, "in_run": inside}}
    CONFIG.write(folder / "config.json", config)
    tensor_files.save(folder / _WEIGHTS, "model", weights, facts)


def is_saved(folder: Location) -> bool:
    return storage.exists(folder / _WEIGHTS)


@dataclass
class SavedModel:
    folder: Location
    config: dict[str, Any]
    weights: dict[str, Tensor]
    facts: dict[str, Any]
    """The step, epoch and validation metrics of the weights, and their checksum."""
    moved_backbone: str | Path | None = None

    @classmethod
    def open(cls, run_or_model: str | Location, *kinds: str) -> "SavedModel":
        folder = storage.locate(run_or_model)
        if storage.exists(folder / "model" / "config.json"):
            folder = folder / "model"
        config = CONFIG.read(folder / "config.json")
        require(
            not kinds or config["kind"] in kinds,
            f"{folder} is a model of kind {config['kind']}. Give one of {' or '.join(kinds)}.",
        )
        return cls(folder, config, *tensor_files.load(folder / _WEIGHTS, "model"))

    def encoders(self, device: torch.device) -> Encoders:
        """Its streams, and their encoders as training ran them."""
        streams, described = read_streams(self.config), self.config.get("sentence_encoder")
        backbone = self.encoder(device) if self.config["backbone"] else None
        sentences = backbone if streams[-1].source == "transcript" else None
        if described:
            sentences = Encoder.restore(described, device, made=self.folder)
        return Encoders(streams, backbone, sentences, self.config.get("ready_queries", False))

    def encoders_for(self, data: Dataset, device: torch.device) -> Encoders:
        """Refuses data whose streams are not those that the model was trained on."""
        encoders = self.encoders(device)
        names = [[own.name for own in streams] for streams in (encoders.streams, data.streams)]
        is_reordered = names[0] != names[1] and sorted(names[0]) == sorted(names[1])
        require(
            not is_reordered
            and len(encoders.streams) == len(data.streams)
            and all(map(Stream.is_like, encoders.streams, data.streams))
            and encoders.ready_queries == ("queries" in data.parts),
            f"{self.folder} reads {', '.join(map(str, encoders.streams))}"
            f"{' with --query_features' * encoders.ready_queries}, and {data.folder} holds "
            f"{', '.join(map(str, data.streams))}{' with them' * ('queries' in data.parts)}. "
            "Prepare the data as the model's was.",
        )
        encoders.streams = [
            replace(own, name=name) for own, name in zip(encoders.streams, names[1], strict=True)
        ]
        return encoders

    def encoder(self, device: torch.device, moved_to: str | Path | None = None) -> Encoder:
        """The backbone, with any layers that the run trained."""
        described = self.config["backbone"]
        require(described, f"{self.folder} was trained on ready features, and takes only those.")
        inside = self.folder.parent / described.get("in_run", "")
        if "in_run" in described and storage.exists(inside / "config.json"):
            described = described | {"name": str(inside)}
        encoder = Encoder.restore(described, device, moved_to or self.moved_backbone, self.folder)
        if self.tuned_weights:
            encoder.tune(self.tuned_weights, self.facts["checksum"])
        return encoder

    @property
    def tuned_weights(self) -> dict[str, Tensor]:
        """The backbone's, under the names that it has for them."""
        names = (name for name in self.weights if name.startswith(BACKBONE))
        return {name.removeprefix("backbone."): self.weights[name] for name in names}


@overload
def load_model(run: str | Location, backbone: str | Path | None = None) -> Any: ...
@overload
def load_model(run: str | Location, backbone: str | Path | None, expected: type[Kind]) -> Kind: ...
def load_model(
    run: str | Location, backbone: str | Path | None = None, expected: type = Model
) -> Any:
    """A trained model as a `torch.nn.Module`, on the CPU and in eval mode.

    Args:
        run: A run, or its model folder.
        backbone: Where its backbone now is, if that has moved.
        expected: A class that the model must be of.
    """
    saved = SavedModel.open(run)
    saved.moved_backbone, kind = backbone, saved.config["kind"]
    require(
        kind in MODELS,
        f"{saved.folder} is a '{kind}' model, which is defined outside crossreel. Add --plugin "
        "with the file that defines it, or in Python import that file first.",
    )
    suited = [name for name, own in MODELS.items() if issubclass(own, expected)]
    require(
        kind in suited,
        f"{saved.folder} is a model of kind {kind}. Give one of {' or '.join(suited)}.",
    )
    with torch.random.fork_rng([]):  # the caller's random numbers stay as they were
        model = MODELS[kind].from_config(saved.config)
    own = {name: weight for name, weight in saved.weights.items() if not name.startswith(BACKBONE)}
    load_learned(model, model.own_weights(own), saved.folder)
    model.saved = saved
    return model.eval()
