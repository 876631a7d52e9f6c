"""From a trainer's settings to its results: what the driver does, and what each worker does."""

import argparse
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from crossreel.cluster import environment
from crossreel.cluster.launch import launch
from crossreel.cluster.workers import StopRequest
from crossreel.core.runtime import flags, process, settings, storage
from crossreel.core.runtime.errors import exit_on_user_error, os_errors_explained, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.world import World
from crossreel.trainers.engine import report, resolve, run_folder
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.loop import Loop
from crossreel.trainers.engine.run_folder import RunFolder
from crossreel.trainers.engine.task import Task, task_type
from crossreel.trainers.reports.stored import RESULTS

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
    given: list[tuple[object, Mapping[str, Any]]]
    given = [(file, settings.read_yaml(Path(file))) for file in config_files]
    given.append(("The options", overrides))
    run = resolve.run_location(task, given, resume)
    config = resolve.resolve(task, given, run, resume, run / "demo")
    if config.data != str(run / "demo" / "data"):
        # A mistake here should neither leave a folder behind nor wait for a cluster to start.
        task(config, World()).inputs()

    if environment.under_torchrun():  # there is no driver, so the first worker does its part
        work = partial(work_without_driver, task, config, resume)
        results = launch(work, config.workers, config.cluster)
    else:
        with run_folder.locked(run):
            folder = _set_up(task, config, resume)
            results = launch(partial(_work, task, config, folder), config.workers, config.cluster)
    return {**results, "run": str(run)}


def _set_up(task: type[Task], config: RunConfig, resume: bool) -> RunFolder:
    run, data = storage.locate(config.run or ""), storage.locate(config.data or "")
    demo = run / "demo"
    folder = RunFolder.take(run, task.name, config, resume)
    if data == demo / "data" and not storage.exists(demo / "complete"):
        say("No --data was given, so a small set is generated.")
        with tempfile.TemporaryDirectory() as scratch:
            task.generate_demo(Path(scratch))
            storage.copy_files(Path(scratch), demo)
        storage.write_bytes(demo / "complete", b"")
    say(f"Training into {run}")
    return folder


def work_without_driver(
    task: type[Task], config: RunConfig, resume: bool, world: World, stop: StopRequest
) -> dict[str, Any]:
    with ExitStack() as held:

        def set_up() -> RunFolder:
            held.enter_context(run_folder.locked(storage.locate(config.run or "")))
            return _set_up(task, config, resume)

        return _work(task, config, world.on_leader(set_up), world, stop)


def _work(
    kind: type[Task], config: RunConfig, folder: RunFolder, world: World, stop: StopRequest
) -> dict[str, Any]:
    started = time.perf_counter()
    run, data = folder.path, storage.locate(config.data or "")
    tasks: list[Task] = []

    def open_task() -> None:
        folder.check_visible()
        require(storage.names_in(data), run_folder.unshared(data, "--data"))
        tasks.append(kind(config, world))
        tasks[0].inputs()  # finds the backbone, which may fail on one node only

    world.together(open_task)
    task = tasks[0]
    world.on_leader(lambda: folder.check_inputs(task.inputs()))
    task.prepare()
    loop = Loop(task, folder, stop, started)
    loop.open_outputs()
    model = loop.train()
    results = {split: metrics for split in ("val", "test") if (metrics := loop.evaluate(split))}
    with torch.no_grad():
        findings = task.finish(model, run)

    def conclude() -> None:
        folder.check_held()
        summary = run.name, task.name, results, task.headline, loop.log.rows, loop.position.seconds
        storage.write_bytes(
            run / "report.html", report.render(*summary, settings.to_yaml(config), findings)
        )
        storage.write_json(run / RESULTS, results)
        for split, metrics in results.items():
            say(f"Best model, {split}: {task.summary(metrics)}")
        say(f"Saved {run / 'model'} and {run / 'report.html'}")

    world.on_leader(conclude)
    return results
