"""A run's settings: defaults, then what it starts from, then what the user gave."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from crossreel.cluster import environment
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.runtime import settings, storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.trainers.engine import run_folder
from crossreel.trainers.engine.config import PLACEMENT, RunConfig
from crossreel.trainers.engine.task import Task
from crossreel.trainers.reports.stored import CONFIG, RECORD, seed_folder, seeds_in

Layers = Sequence[tuple[object, Mapping[str, Any]]]


def run_location(task: type[Task], given: Layers, resume: bool) -> Location:
    name = settings.build(task.config_type, _only(given, "run"), "").run
    require(name or not resume, "--resume needs the --run to go on with.")
    require(
        name or not environment.under_torchrun(),
        "Under torchrun, give every worker the same --run.",
    )
    new = f"runs/{task.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return environment.output_location(name or new)


def _only(layers: Layers, *keys: str) -> Layers:
    return [
        (source, {key: value for key, value in settings.flatten(own).items() if key in keys})
        for source, own in layers
    ]


def resolve(
    task: type[Task], given: Layers, run: Location, resume: bool, home: Location
) -> RunConfig:
    """The settings for `run`, going on from what it holds. Generated data goes under `home`."""
    demo = home / "demo"
    build = partial(settings.build, task.config_type, prog=f"crossreel train {task.name}")
    sources = build(_only(given, "data", "init_from"))
    names_backbone = any(own for _, own in _only(given, "backbone"))
    base: dict[str, Any] = {}
    if stored := run_folder.saved_settings(run, task.name):
        # Today's defaults may not be the ones that it started with.
        base = run_folder.settings_before_additions(task.config_type) | stored
        if not resume:
            base = {key: value for key, value in base.items() if not key.startswith(PLACEMENT)}
            base["engine.precision"] = stored.get("engine.precision", "auto")
        for key in ("data", "backbone"):
            if base[key] == f"{stored['run']}/demo/{key}":  # the run may have been moved
                base[key] = str(run / "demo" / key)
    else:
        require(not resume, f"{run} holds no run to resume. Check --run.")
        if sources.data is None:
            base = settings.flatten(task.demo_settings)
            base |= {"data": str(demo / "data"), "backbone": str(demo / "backbone")}
        if sources.init_from:
            base |= _architecture(task, SavedModel.open(sources.init_from, task.name))
            if names_backbone:
                base.pop("features.revision", None)
    config = build([(run / CONFIG if stored else "The defaults", base), *given])
    config.data = config.data or base["data"]
    if config.data == str(demo / "data"):
        config.fps = None  # a recipe's rate is for its own data
    if config.tune and task.couples_samples and config.engine.accumulation > 1:
        # Only the towers can take a batch in parts: the losses still see all of it.
        size = config.engine.pass_size or -(-config.batch_size // config.engine.accumulation)
        config.engine.pass_size, config.engine.accumulation = size, 1
    require(
        not task.couples_samples or config.engine.accumulation == 1,
        f"The losses of {task.name} compare all of a batch's samples, so accumulation would "
        "change them. Add workers, or lower --batch_size.",
    )
    return _with_absolute_paths(config, run)


def resolve_seeds(
    task: type[Task], given: Layers, group: Location, resume: bool, seeds: Sequence[int] | None
) -> dict[Location, RunConfig]:
    """All seeds get the settings of the first that has started, and must agree with it."""
    known = seeds_in(group)
    seeds = known if seeds is None else list(seeds)
    require(
        seeds and len(set(seeds)) == len(seeds) and all(isinstance(seed, int) for seed in seeds),
        "Give --seeds different whole numbers, such as 0 1 2.",
    )
    given = [(source, {k: v for k, v in own.items() if k != "seed"}) for source, own in given]
    require(
        not storage.exists(group / RECORD),
        f"{group} holds a run of one seed. Choose another --run.",
    )
    runs = [seed_folder(group, seed) for seed in known]
    begun = [run for run in runs if run_folder.saved_settings(run, task.name)]
    shared = resolve(task, given, begun[0] if begun else group, resume, group)
    if begun:
        run_folder.check_continues(begun[0], task.name, shared, resume)
    return {
        (run := seed_folder(group, seed)): dataclasses.replace(shared, seed=seed, run=str(run))
        for seed in seeds
    }


def _architecture(task: type[Task], model: SavedModel) -> dict[str, Any]:
    """The settings that a saved model's weights depend on."""
    known = run_folder.settings_before_additions(task.config_type)
    found = known | run_folder.saved_settings(model.folder.parent, task.name)
    found |= settings.flatten({"model": model.config.get("model", {})})
    if backbone := model.config.get("backbone"):
        found |= {f"features.{key}": value for key, value in backbone.items()}
        found["backbone"] = backbone["name"]
        if "in_run" in backbone and storage.exists(model.folder.parent / backbone["in_run"]):
            found["backbone"] = str(model.folder.parent / backbone["in_run"])
    return {
        key: value
        for key, value in found.items()
        if key in known
        and key.startswith(task.config_type.architecture)
        and not key.startswith((*PLACEMENT, "features.precision"))
    }


def _with_absolute_paths(config: RunConfig, run: Location) -> RunConfig:
    """Workers have other working directories."""

    def absolute(name: str | None) -> str | None:
        return name and str(storage.locate(name))

    paths: dict[str, Any] = {"run": str(run)}
    paths |= {"data": absolute(config.data), "init_from": absolute(config.init_from)}
    if config.backbone and Path(config.backbone).is_dir():
        paths["backbone"] = absolute(config.backbone)
    features = dataclasses.replace(config.features, cache=absolute(config.features.cache))
    return dataclasses.replace(config, features=features, **paths)
