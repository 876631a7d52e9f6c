"""What each worker of a run does, from opening the data to the results."""

import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch

from crossreel.cluster.workers import StopRequest
from crossreel.core.runtime import flags, settings, storage
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import os_errors_explained, require
from crossreel.core.runtime.progress import say
from crossreel.core.types import Outcome
from crossreel.trainers.engine.config import RunConfig
from crossreel.trainers.engine.loop import Loop
from crossreel.trainers.engine.run_folder import RunFolder, plain_settings, unshared
from crossreel.trainers.engine.task import Task
from crossreel.trainers.reports import live, results
from crossreel.trainers.reports.findings import Findings
from crossreel.trainers.reports.stored import REPORT, RESULTS, RESULTS_VERSION
from crossreel.trainers.reports.trackers import Watcher, tracking


@dataclasses.dataclass(frozen=True)
class Job:
    """A run, as its driver hands it to the workers."""

    kind: type[Task]
    config: RunConfig
    folder: RunFolder
    started: float | None
    """The driver's start, as a Unix time. None for a seed, which may wait for others."""
    watchers: Sequence[Watcher] = ()

    def open_task(self, world: World) -> Task:
        data, tasks = storage.locate(self.config.data or ""), []

        def on_each() -> None:
            self.folder.check_visible()
            require(storage.names_in(data), unshared(data, "--data"))
            tasks.append(self.kind(self.config, world))
            tasks[0].inputs()  # finds the backbone, which may fail on one node only

        world.together(on_each)
        world.on_leader(lambda: self.folder.check_inputs(tasks[0].inputs()))
        return tasks[0]

    def fill_cache(self, world: World, stop: StopRequest) -> None:
        self.open_task(world).prepare()

    @os_errors_explained()
    def train(self, world: World, stop: StopRequest) -> dict[str, Any]:
        start_up = max(time.time() - self.started, 0) if self.started else 0
        began = time.perf_counter()
        task, folder = self.open_task(world), self.folder
        with ExitStack() as outputs, ExitStack() as reporting:
            reporter = _Reporter(task, folder)
            if world.is_leader:
                reporting.enter_context(reporter.thread)
            task.prepare()
            loop = Loop(task, folder, stop, began)
            tracker = self._tracker(world, outputs)
            loop.open_outputs()
            if start_up and loop.position.launch != folder.launch:  # restarted workers have none
                loop.position.spend("start-up", start_up)
                loop.position.launch = folder.launch
            loop.watchers += [tracker, *self.watchers]
            if world.is_leader:
                outputs.enter_context(closing(loop.log))
            world.on_leader(lambda: reporter.follow(loop))
            loop.meter.lap("set-up and backbone")
            reporter.baselines = _baselines(task, "val")
            loop.meter.lap("baselines")
            model = loop.train()

            outcomes = {}
            for split in ("val", "test"):
                if loop.evaluate(split):
                    others = reporter.baselines if split == "val" else _baselines(task, split)
                    outcomes[split] = {results.MODEL: loop.outcome, **others}
            with torch.no_grad():
                findings = task.finish(model, folder.path)
            loop.meter.lap("final evaluation")
            found = world.on_leader(lambda: reporter.conclude(loop, outcomes, findings))
            best = {f"best/{s}/{name}": float(v) for s in outcomes for name, v in found[s].items()}
            tracker({"step": loop.steps, "time": time.time(), **best})
            return found

    def _tracker(self, world: World, stack: ExitStack) -> Watcher:
        """Does nothing without --tracker, and on any worker but the first."""
        opened: list[Watcher] = []
        if name := self.config.tracker:
            title, given = _title(self.folder.path), plain_settings(self.config)
            tracker = tracking(name, self.folder.record()["id"], title, given)
            world.on_leader(lambda: opened.append(stack.enter_context(tracker)))
        return opened[0] if opened else lambda row: None


def _title(run: storage.Location) -> str:
    return f"{run.parent.name}/{run.name}" if run.name.startswith("seed-") else run.name


def _baselines(task: Task, split: str) -> dict[str, Outcome]:
    with torch.no_grad():
        return task.baselines(split) if split in task.data.splits else {}


class _Reporter:
    """Reads the loop's state for the report. Until the end, that is from another thread."""

    def __init__(self, task: Task, folder: RunFolder) -> None:
        self.task, self.folder = task, folder
        self.thread, self._publishing = live.LiveReport(self.publish), threading.Lock()
        self.baselines: dict[str, Outcome] = {}
        self._loop: Loop | None = None
        self._has_earlier_page = storage.exists(folder.path / REPORT)
        self._assembled: Any = None
        weights = getattr(task.config, "loss", None)
        terms = (flags.documented(type(weights)) if weights else {}) | task.glossary
        self._run = live.Snapshot(
            _title(folder.path), task.name, (), settings.to_yaml(task.config), terms
        )

    def follow(self, loop: Loop) -> None:
        self._run.headline = self.task.headline  # which may depend on the data
        self._run.changes = self.folder.record()["changes"]
        self._run.steps_per_epoch, self._loop = loop.plan.steps_per_epoch, loop
        self.publish("running", "")

    def _read(self, loop: Loop) -> None:
        run, position, phase = self._run, loop.position, loop.phases[loop.position.phase]
        epoch = f"Epoch {math.ceil(position.phase_step / run.steps_per_epoch)} of {phase.epochs}"
        of_phase = f" of the {phase.name}" if len(loop.phases) > 1 else ""
        run.progress = f"{epoch}{of_phase}, step {position.step} of {loop.steps}."
        run.rows, run.seconds = list(loop.log.rows), dict(position.seconds)
        run.chosen, run.untrained = position.best, position.untrained
        state = run.chosen, list(self.baselines)
        if run.chosen and run.chosen["val"] and state != self._assembled:
            best = loop.best_outcome or Outcome(run.chosen["val"], np.empty(0, int), {})
            run.results = results.assemble({"val": {results.MODEL: best, **self.baselines}})
            self._assembled = state

    def publish(self, status: str, message: str) -> None:
        with self._publishing:
            if self._loop:
                self._read(self._loop)
            elif self._has_earlier_page:  # this launch may yet be refused, and must change nothing
                return
            self._write(status, message)

    def _write(self, status: str, message: str = "") -> None:
        self.folder.check_held()
        if self._loop:
            self._loop.log.sync()
        storage.write_bytes(self.folder.path / REPORT, live.render(self._run, status, message))

    def conclude(
        self, loop: Loop, outcomes: results.Outcomes, findings: Findings
    ) -> dict[str, Any]:
        self.thread.end()
        self._read(loop)
        run, headline = self.folder.path, self.task.headline
        chosen = {key: (loop.position.best or {})[key] for key in ("epoch", "step")}
        found = results.assemble(outcomes)
        found |= {"headline": list(headline), "chosen": chosen, "version": RESULTS_VERSION}
        self._run.results, self._run.findings = found, findings
        self._write("finished")
        storage.write_json(run / RESULTS, found)
        for split in outcomes:
            say(results.for_terminal(found, split, headline))
        say(f"Saved {run / 'model'}, from epoch {chosen['epoch']}, and {run / REPORT}")
        return found
