"""RUN/model: safetensors weights and a versioned JSON config."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.runtime import storage, tensor_files
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location

CONFIG = storage.Format("crossreel model", 1, "Give the folder of a run, or its model folder.")
_WEIGHTS = "model.safetensors"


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

    def encoder(self, device: torch.device, moved_to: str | Path | None = None) -> Encoder:
        """The backbone as training ran it. `moved_to` is its new folder, if it has one."""
        saved = self.config["backbone"]
        require(saved, f"{self.folder} was trained on ready features, and takes only those.")
        name = saved["name"]
        if "in_run" in saved and storage.exists(
            self.folder.parent / saved["in_run"] / "config.json"
        ):
            name = self.folder.parent / saved["in_run"]
        features = FeatureConfig(
            revision=saved["revision"],
            taps=saved["taps"],
            max_tokens=saved["max_tokens"],
            precision="auto" if saved["bf16"] else "fp32",
        )
        encoder = Encoder(str(moved_to or name), features, device)
        require_same_backbone(saved, encoder, self.folder)
        return encoder


def require_same_backbone(described: dict[str, Any], encoder: Encoder, made: object) -> None:
    files = encoder.backbone.files
    require(
        files.identity == described["revision"] or files.content == described["content"],
        f"{made} was made with the backbone {described['name']}, and {files.name} differs from "
        "that. Give --backbone the original, or a copy of its files.",
    )
