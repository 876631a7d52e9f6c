"""From a trainer's settings to its results: what the driver does."""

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
from crossreel.core.runtime.claim import claimed
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import Stopped, exit_on_user_error, os_errors_explained, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.trainers.engine import resolve, run_folder
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.run_folder import RunFolder
from crossreel.trainers.engine.task import Task, task_type
from crossreel.trainers.engine.worker import Job
from crossreel.trainers.reports import trackers
from crossreel.trainers.reports.compare import compare
from crossreel.trainers.reports.stored import GROUP, REPORT, RESULTS, SEEDS, seeds_in
from crossreel.trainers.reports.trackers import Watcher

_LAUNCH_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {"metavar": "YAML", "action": "append", "help": "Settings; flags override them."},
    "--resume": {"action": "store_true", "help": "Go on with --run, from its own settings."},
    "--seeds": {"nargs": "+", "type": int, "help": "Train each of these seeds, in RUN/seed-N."},
    "--plugin": {"metavar": "FILE.py", "help": flags.PLUGIN_HELP},
}


def main(kind: str | type[Task], arguments: Sequence[str] | None = None) -> None:
    """Run a trainer as a program, with the flags of `crossreel train`."""
    started = time.time() - time.process_time()  # the imports are start-up too
    process.tune_for_throughput()
    with exit_on_user_error():
        plugins, arguments = flags.take_plugins(sys.argv[1:] if arguments is None else arguments)
        for file in plugins:
            process.import_plugin(Path(file))
        given = parse_flags(kind, arguments)
        files, resume = given.pop("config", []), given.pop("resume", False)
        train(kind, files, resume, given, given.pop("seeds", None), started=started)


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
    seeds: Sequence[int] | None = None,
    watchers: Sequence[Watcher] = (),
    started: float | None = None,
) -> dict[str, Any]:
    """Returns the content of RUN/results.json, or the seeds' comparison, and the `run` folder."""
    task, started = _task(kind), started or time.time()
    given: list[tuple[object, Mapping[str, Any]]]
    given = [(file, settings.read_yaml(Path(file))) for file in config_files]
    given.append(("The options", overrides))
    run = resolve.run_location(task, given, resume)
    if seeds is not None or storage.exists(run / SEEDS):
        require("seed" not in overrides, "A run of several seeds takes --seeds, not --seed.")
        return _train_seeds(task, given, run, resume, seeds, watchers)
    config = resolve.resolve(task, given, run, resume, run)
    _check(task, config, run)
    if environment.under_torchrun():  # there is no driver, so the first worker does its part
        work = partial(work_without_driver, task, config, resume, watchers=watchers)
        results = launch(work, config.workers, config.cluster)
    else:
        with run_folder.locked(run):
            job = Job(task, config, _set_up(task, config, run, resume), started, watchers)
            results = launch(job.train, config.workers, config.cluster)
    return {**results, "run": str(run)}


def _train_seeds(
    task: type[Task],
    given: resolve.Layers,
    group: Location,
    resume: bool,
    seeds: Sequence[int] | None,
    watchers: Sequence[Watcher],
) -> dict[str, Any]:
    require(not environment.under_torchrun(), "Under torchrun, start one run for each --seed.")
    configs = resolve.resolve_seeds(task, given, group, resume, seeds)
    first = next(iter(configs.values()))
    _check(task, first, group)
    with claimed(group, SEEDS, "--run"), ExitStack() as held:
        for run, config in configs.items():
            run_folder.check_continues(run, task.name, config, resume)
        every_seed = {*seeds_in(group), *(config.seed for config in configs.values())}
        GROUP.write(group / SEEDS, {"seeds": sorted(every_seed)})
        jobs = []
        for run, config in configs.items():
            if resume or not storage.exists(run / RESULTS):
                held.enter_context(run_folder.locked(run))
                folder = _set_up(task, config, group, resume)
                jobs.append(Job(task, config, folder, None, watchers))
        storage.remove(group / REPORT)
        try:
            _run_all(jobs)
        except Stopped:
            raise Stopped(f"Stopped. To go on, add: --run {group} --resume") from None
        comparison = compare([group])
        storage.write_bytes(group / REPORT, comparison.page())
    say(f"{comparison}\nSaved {group / REPORT}")
    return {**comparison, "run": str(group)}


def _run_all(jobs: Sequence[Job]) -> None:
    """Side by side, one worker each, on a cluster or several GPUs. Otherwise in turn, where the
    first one fills the feature cache for the others."""
    has_room = environment.has_ray_cluster() or torch.cuda.device_count() > 1
    if len(jobs) > 1 and has_room and jobs[0].config.workers in (None, 1):
        environment.keep_private_cluster_on_loopback()
        from crossreel.cluster import ray_seeds

        works = {f"seed {job.config.seed}": job.train for job in jobs}
        ray_seeds.side_by_side(jobs[0].fill_cache, works, jobs[0].config.cluster)
    else:
        for job in jobs:
            launch(job.train, job.config.workers, job.config.cluster)


def _check(task: type[Task], config: RunConfig, home: Location) -> None:
    """A mistake should neither leave a folder behind nor wait for a cluster to start."""
    trackers.require_installed(config.tracker)
    if config.data != str(home / "demo" / "data"):
        task(config, World()).inputs()


def _set_up(task: type[Task], config: RunConfig, home: Location, resume: bool) -> RunFolder:
    """`home` is the run, or the folder of its fellow seeds."""
    run, demo = storage.locate(config.run or ""), home / "demo"
    folder = RunFolder.take(run, task.name, config, resume)
    if config.data == str(demo / "data") and not storage.exists(demo / "complete"):
        say("No --data was given, so a small set is generated.")
        with tempfile.TemporaryDirectory() as scratch:
            task.generate_demo(Path(scratch))
            storage.copy_files(Path(scratch), demo)
        storage.write_bytes(demo / "complete", b"")
    say(f"Training into {run}")
    return folder


def work_without_driver(
    task: type[Task],
    config: RunConfig,
    resume: bool,
    world: World,
    stop: StopRequest,
    watchers: Sequence[Watcher] = (),
) -> dict[str, Any]:
    run, started = storage.locate(config.run or ""), time.time()
    with ExitStack() as held:

        def set_up() -> RunFolder:
            held.enter_context(run_folder.locked(run))
            return _set_up(task, config, run, resume)

        return Job(task, config, world.on_leader(set_up), started, watchers).train(world, stop)
