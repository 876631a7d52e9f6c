"""From a trainer's settings to its results: what the driver does, and what each worker does."""

import argparse
import dataclasses
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from crossreel.cluster import environment
from crossreel.cluster.launch import launch
from crossreel.cluster.workers import StopRequest
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.runtime import flags, process, settings, storage
from crossreel.core.runtime.errors import exit_on_user_error, os_errors_explained, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.world import World
from crossreel.trainers.engine import report, run_folder
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.loop import Loop
from crossreel.trainers.engine.task import Task, task_type

_LAUNCH_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {"metavar": "YAML", "action": "append", "help": "Settings; flags override them."},
    "--resume": {"action": "store_true", "help": "Go on with --run, from its own settings."},
    "--plugin": {"metavar": "FILE.py", "help": flags.PLUGIN_HELP},
}


def main(kind: str | type[Task], arguments: Sequence[str] | None = None) -> None:
    """Run a trainer as a program, with the flags of `crossreel train`."""
    process.tune_for_throughput()
    with exit_on_user_error():
        plugins, arguments = flags.take_plugins(sys.argv[1:] if arguments is None else arguments)
        for file in plugins:
            process.import_plugin(Path(file))
        given = parse_flags(kind, arguments)
        train(kind, given.pop("config", []), given.pop("resume", False), given)


def _task(kind: str | type[Task]) -> type[Task]:
    return task_type(kind) if isinstance(kind, str) else kind


def parse_flags(kind: str | type[Task], arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, as text. `train` reads them by type, after the config files."""
    task = _task(kind)
    plain = flags.Parser(f"crossreel train {task.name}")
    asks_for_help = {"-h", "--help"} & set(arguments)
    parser = settings.parser_for(task.config_type, plain.prog) if asks_for_help else plain
    for name, options in _LAUNCH_FLAGS.items():
        parser.add_argument(name, **options, default=argparse.SUPPRESS)
    if asks_for_help:
        parser.parse_args(["--help"])
    for key in settings.keys_of(task.config_type):
        plain.add_argument(f"--{key}", nargs="?", const="true", default=argparse.SUPPRESS)
    return plain.parse(arguments)


@os_errors_explained()
def train(
    kind: str | type[Task],
    config_files: Sequence[str | Path],
    resume: bool,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the content of RUN/results.json, and the `run` folder."""
    task = _task(kind)
    name = task.name
    layers: list[tuple[object, Mapping[str, Any]]]
    layers = [(file, settings.read_yaml(Path(file))) for file in config_files]
    layers.append(("The options", overrides))
    build = partial(settings.build, task.config_type, prog=f"crossreel train {name}")
    config = build(layers)
    require(config.run or not resume, "--resume needs the --run to go on with.")
    run = environment.output_location(config.run or f"runs/{name}-{_run_name()}")
    if resume:
        earlier = dataclasses.asdict(settings.from_dict(task.config_type, {}))
        saved = settings.flatten(earlier) | run_folder.saved_settings(run)
        config = build([(run / run_folder.CONFIG, saved), *layers])
    elif config.data is None:
        config = build([("The demo", task.demo_settings), *layers])
    require(
        not task.couples_samples or config.engine.accumulation == 1,
        f"The losses of {name} compare all of a batch's samples, so accumulation would change "
        "them. Add workers, or lower --batch_size.",
    )
    config = _with_absolute_paths(config, run)
    if config.data != str(_demo_folder(run) / "data"):
        # A mistake here should neither leave a folder behind nor wait for a cluster to start.
        task(config, World()).inputs()

    if environment.under_torchrun():  # there is no driver, so the first worker does its part
        work = partial(work_without_driver, task, config, resume)
        results = launch(work, config.workers, config.cluster)
    else:
        with run_folder.locked(run):
            token = _set_up(task, config, resume)
            results = launch(partial(_work, task, config, token), config.workers, config.cluster)
    return {**results, "run": str(run)}


def _run_name() -> str:
    require(not environment.under_torchrun(), "Under torchrun, give every worker the same --run.")
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def _demo_folder(run: Location) -> Location:
    return run / "demo"


def _with_absolute_paths(config: RunConfig, run: Location) -> RunConfig:
    """Workers have other working directories."""

    def absolute(name: str | None) -> str | None:
        return name and str(storage.locate(name))

    data, backbone = absolute(config.data), config.backbone
    if data is None:
        data = str(_demo_folder(run) / "data")
        if backbone == DEFAULT_BACKBONE:
            backbone = str(_demo_folder(run) / "backbone")
    if Path(backbone).is_dir():
        backbone = str(storage.locate(backbone))
    features = dataclasses.replace(config.features, cache=absolute(config.features.cache))
    paths: dict[str, Any] = {"run": str(run), "data": data, "init_from": absolute(config.init_from)}
    return dataclasses.replace(config, backbone=backbone, features=features, **paths)


def _set_up(task: type[Task], config: RunConfig, resume: bool) -> str:
    run, data = storage.locate(config.run or ""), storage.locate(config.data or "")
    demo = _demo_folder(run)
    token = run_folder.claim(run, task.name, config, resume)
    if data == demo / "data" and not storage.exists(demo / "complete"):
        say("No --data was given, so a small set is generated.")
        with tempfile.TemporaryDirectory() as scratch:
            task.generate_demo(Path(scratch))
            storage.copy_files(Path(scratch), demo)
        storage.write_bytes(demo / "complete", b"")
    say(f"Training into {run}")
    return token


def work_without_driver(
    task: type[Task], config: RunConfig, resume: bool, world: World, stop: StopRequest
) -> dict[str, Any]:
    with ExitStack() as held:

        def set_up() -> str:
            held.enter_context(run_folder.locked(storage.locate(config.run or "")))
            return _set_up(task, config, resume)

        return _work(task, config, world.on_leader(set_up), world, stop)


def _work(
    kind: type[Task], config: RunConfig, token: str, world: World, stop: StopRequest
) -> dict[str, Any]:
    started = time.perf_counter()
    run, data = storage.locate(config.run or ""), storage.locate(config.data or "")
    tasks: list[Task] = []

    def open_task() -> None:
        run_folder.check_visible(run, token)
        require(storage.names_in(data), run_folder.unshared(data, "--data"))
        tasks.append(kind(config, world))
        tasks[0].inputs()  # finds the backbone, which may fail on one node only

    world.together(open_task)
    task = tasks[0]
    world.on_leader(lambda: run_folder.check_inputs(run, task.inputs(), config, record=False))
    task.prepare()
    seconds_preparing = time.perf_counter() - started
    loop = Loop(task, run, stop)
    world.on_leader(lambda: run_folder.check_inputs(run, task.inputs(), config, record=True))
    loop.position.spend("set-up and backbone", seconds_preparing)
    model = loop.train()
    results = {split: metrics for split in ("val", "test") if (metrics := loop.evaluate(split))}
    with torch.no_grad():
        findings = task.finish(model, run)

    def conclude() -> None:
        summary = run.name, task.name, results, task.headline, loop.log.rows, loop.position.seconds
        storage.write_bytes(
            run / "report.html", report.render(*summary, settings.to_yaml(config), findings)
        )
        storage.write_json(run / run_folder.RESULTS, results)
        for split, metrics in results.items():
            say(f"Best model, {split}: {task.summary(metrics)}")
        say(f"Saved {run / 'model'} and {run / 'report.html'}")

    world.on_leader(conclude)
    return results
