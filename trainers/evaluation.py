"""`crossreel evaluate --data`: a saved model, or a backbone zero-shot, on any prepared data."""

import dataclasses
from pathlib import Path

import torch

from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.data import dataset
from crossreel.core.inference.saved_model import load_model
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import require
from crossreel.trainers.engine.task import task_type

_TASK_OF = {"moments": "vmrnet", "captions": "dual_encoding", "pairs": "icca"}


def evaluate_data(
    data: str | Path, split: str | None, run: str | Path | None, backbone: str | Path | None
) -> dict[str, float]:
    world, folder = World(device=hardware.default_device()), storage.locate(data)
    model = load_model(run, backbone).to(world.device) if run else None
    kind = task_type(model.kind if model else _TASK_OF[dataset.kind_of(folder)])
    config = dataclasses.replace(
        kind.config_type(), data=str(folder), backbone=str(backbone or DEFAULT_BACKBONE)
    )
    task = kind(config, world, model and model.saved)
    splits = [name for name in dataset.SPLITS if name in task.data.splits]
    split = split or splits[-1]
    require(
        split in splits, f"{data} has no {split} split. Give --split one of {', '.join(splits)}."
    )
    task.open([split])
    with torch.no_grad():
        outcome = task.outcome(model, split) if model else task.zero_shot(split)
    require(
        model or outcome,
        f"The queries of {data} share no space with what they describe, so nothing can be said "
        "zero-shot. Give --backbone the text encoder of the model that made the features, or give "
        "a trained --model.",
    )
    assert outcome
    require(outcome.metrics, f"The {split} split of {data} has no labels. Choose another --split.")
    return outcome.metrics
