"""The training loop of every model."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from crossreel.cluster.workers import StopRequest
from crossreel.core.data.batch_plan import BatchPlan
from crossreel.core.inference.saved_model import BACKBONE, SavedModel, learned_names, load_learned
from crossreel.core.runtime.compute.parallel import map_ahead
from crossreel.core.runtime.compute.transfer import in_background
from crossreel.core.runtime.errors import Stopped, UserError, os_errors_explained, require
from crossreel.core.runtime.progress import Progress, say
from crossreel.core.types import Outcome, Share
from crossreel.trainers.engine.checkpoints import Checkpoint, Checkpoints
from crossreel.trainers.engine.deepspeed_engine import Engine
from crossreel.trainers.engine.meter import Meter
from crossreel.trainers.engine.run_folder import RunFolder
from crossreel.trainers.engine.schedule import Rates, rates
from crossreel.trainers.engine.task import Phase, Task
from crossreel.trainers.reports.metrics_log import MetricsLog

_STEPS_AHEAD, _STEPS_AHEAD_OF_A_STORE = 4, 16
Weights = dict[str, Tensor]


class Loop:
    def __init__(self, task: Task, folder: RunFolder, stop: StopRequest, started: float) -> None:
        """Finds where to go on from, and changes nothing in the folder."""
        self.task, self.config, self.world = task, task.config, task.world
        self.folder, self.stop, self.phases = folder, stop, task.phases()
        self.checkpoints = Checkpoints(folder.path / "checkpoints", self.config.checkpoint.keep)
        self.plan = BatchPlan(task.costs, self.config.batch_size, self.config.seed)
        lengths = (phase.epochs * self.plan.steps_per_epoch for phase in self.phases)
        *self.phase_starts, self.steps = accumulate(lengths, initial=0)
        # Validation uses a plain copy: exactly what users load, and whole under ZeRO 3.
        self.plain_model = self._build_model().to(self.world.device).eval()
        if task.tuning:
            task.tuning.tuner.towers = cast(Any, self.plain_model).backbone
        self._went_back = False
        self.world.together(self._find_start)
        self.position, self._best_weights = self._start.position, self._start.best_weights
        self.meter = Meter(self.world, self.position, started)
        self.best_outcome: Outcome | None = None
        self.watchers: list[Callable[[dict[str, Any]], object]] = []
        """Called on the first worker with each line of the log."""

    def _find_start(self) -> None:
        start = self.checkpoints.load_latest(self.world.is_leader)
        while True:
            at = start.position
            began, planned = at.step - at.phase_step, self.phase_starts[at.phase]
            require(
                began <= planned and at.phase_step <= self._length(at.phase),
                f"{self.folder.path} has trained for more epochs than that. They can only rise.",
            )
            if began == planned:
                break
            # An earlier phase is now longer, and what was built on it has to be trained again.
            start, self._went_back = self.checkpoints.load_phase_end(at.phase - 1), True
        if not start.weights and self.config.init_from:
            start.weights = SavedModel.open(self.config.init_from, self.task.name).weights
            own = _learned(self.plain_model)
            # Buffers describe the data trained on, so they stay this run's own.
            start.weights |= {n: own[n] for n, _ in self.plain_model.named_buffers() if n in own}
            start.weights = {n: own[n] for n in own if n.startswith(BACKBONE)} | start.weights
            load_learned(self.plain_model, start.weights, self.config.init_from)
        self._start = start

    def _length(self, phase: int) -> int:
        return self.phases[phase].epochs * self.plan.steps_per_epoch

    def open_outputs(self) -> None:
        """Bring the folder in line with the checkpoint: later steps are about to be done again."""
        position = self.position

        def on_leader() -> dict[str, Any]:
            self.folder.bind(self.task.inputs(), self.config, position.step, self.steps)
            if self._went_back:
                say(f"The {self.phases[position.phase].name} goes on, and what follows it anew.")
                self.checkpoints.discard_after(position.step)
            if position.step:
                say(f"Resuming from step {position.step} on {self.world.size} worker(s).")
            self.log = MetricsLog(self.folder.path, position.step - bool(position.unlogged))
            saved = self.folder.model()
            if position.best is None:
                if not saved or saved.facts["step"] > position.step:
                    return {}
                self._best_weights = saved.weights
                return {key: value for key, value in saved.facts.items() if key != "checksum"}
            if position.best and not (saved and saved.facts["step"] == position.best["step"]):
                self.folder.save_model(self.task.saved_config(), self._best_weights, position.best)
            return position.best

        position.best = self.world.on_leader(on_leader)

    def train(self) -> nn.Module:
        """Train from the latest checkpoint to the end. Returns the best model."""
        position, checkpoint = self.position, self._start
        self._saved_at, self._saved_step, self._detail = time.monotonic(), position.step, ""
        visible = self.world.is_leader
        self.progress = Progress("Training", self.steps, position.step, visible)
        with self.stop.on_signals(), closing(self.progress):
            if position.unlogged and self._is_logged():  # it ended in that step's validation
                self._record(lambda: checkpoint.weights)
                self._save(checkpoint.weights, checkpoint.optimizer_state)
            for number in range(position.phase, len(self.phases)):
                if number > position.phase:
                    position.phase, position.phase_step, position.scores = number, 0, []
                if position.phase_step < self._length(number):
                    checkpoint = self._train_phase(self.phases[number], checkpoint)
        load_learned(self.plain_model, SavedModel.open(self.folder.path).weights, self.folder.path)
        return self.plain_model

    def _train_phase(self, phase: Phase, start: Checkpoint) -> Checkpoint:
        position, meter = self.position, self.meter
        steps = range(position.phase_step, self._length(position.phase))
        model = self._build_model()
        if start.weights:
            load_learned(model, start.weights, self.config.init_from or self.folder.path)
        if self.config.keep_untrained and phase.validated and not (position.best or steps.start):
            meter.lap("set-up and backbone")
            self._validate(_learned(model), epoch=0)
            position.untrained = position.best or {}
        load, losses = self.task.step_of(phase)
        engine = Engine(model, phase.trains, losses, self.config, self.world)
        with closing(engine), closing(self._load_ahead(load, steps)) as loader:
            meter.lap("set-up and backbone")
            with meter.waiting():
                upcoming = next(loader)
            poll, is_validating = self._poll(upcoming), False
            try:
                for step in steps:
                    samples, batches = self._agree(engine, upcoming, poll)
                    if step + 1 < steps.stop:
                        with meter.waiting():
                            upcoming = next(loader)
                        poll = self._poll(upcoming)
                    if step == steps.start and step > 0:
                        engine.restore(start.optimizer_state, step, batches)
                    self._seed(position.step, self.world.rank)
                    flops = self.task.flops(self.plain_model, samples, phase.name)
                    meter.add(engine.step(batches, self._rates(step)), len(samples), flops)
                    position.step, position.phase_step = position.step + 1, step + 1
                    self.progress.advance(detail=self._detail)
                    if self._is_logged():
                        meter.settle()
                        is_validating = True
                        self._record(engine.weights)
                        is_validating = False
            except Exception:
                # Other workers may be anywhere, so one of several can save only what is whole here.
                if self.world.size == 1 or (is_validating and not self.config.engine.zero):
                    self._rescue(engine)
                raise
            return self._save(engine.weights(), engine.optimizer_state())

    def _rates(self, step: int) -> Rates:
        scores = self.position.scores[: step // self.plan.steps_per_epoch]
        return rates(self.config.optimizer, step, self._length(self.position.phase), scores)

    def _build_model(self) -> nn.Module:
        self._seed()
        return self.task.assemble()

    def _seed(self, *place: int) -> None:
        """Random state is a function of the step, so a checkpoint need not hold it."""
        seed = int(
            np.random.SeedSequence([self.config.seed, len(place), *place]).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _load_ahead(self, load_share: Callable[[Share], Any], steps: range) -> Any:
        def load(shares: Sequence[Share]) -> tuple[np.ndarray, list[Any]] | Exception:
            try:
                with os_errors_explained():
                    batches = in_background(lambda: [*map(load_share, shares)], world.device)
            except Exception as error:
                return error
            return shares[0].batch, batches

        world, passes = self.world, self.config.engine.accumulation
        shares = self.plan.shares(steps, world.rank, world.size, passes)
        if not isinstance(self.task.data.folder, Path):
            return map_ahead(load, shares, _STEPS_AHEAD_OF_A_STORE, _STEPS_AHEAD_OF_A_STORE)
        return map_ahead(
            load, shares, 1 if world.device.type == "cpu" else _STEPS_AHEAD, _STEPS_AHEAD
        )

    def _poll(self, loaded: Any) -> Callable[[], list[bool]]:
        """Ask whether any worker failed to load, was told to stop, or finds a checkpoint due. The
        answer is read a step later, so nobody waits for it."""

        def own() -> list[bool]:
            due = time.monotonic() - self._saved_at > 60 * self.config.checkpoint.every_minutes
            return [isinstance(loaded, Exception), self.stop.is_set(), due]

        return own if self.world.size == 1 else self.world.vote(*own())

    def _agree(self, engine: Engine, loaded: Any, poll: Callable[[], list[bool]]) -> Any:
        """All workers save, stop or fail at the same step, so that none is left waiting."""
        failed, stopped, due = poll()
        every, step = self.config.checkpoint.every_steps, self.position.step
        due = due or (every is not None and step % max(every, 1) == 0)
        if step > self._saved_step and (failed or stopped or due):
            self._save(engine.weights(), engine.optimizer_state())
        if failed:
            own = loaded if isinstance(loaded, Exception) else None
            told = own if isinstance(own, UserError | None) else RuntimeError(repr(own))
            errors = self.world.gather(told)
            raise own or next(filter(None, errors))
        if stopped:
            raise Stopped(
                f"Stopped at step {step}. To go on, add: --run {self.folder.path} --resume"
            )
        return loaded

    def _is_logged(self) -> bool:
        ends_epoch = self.position.phase_step % self.plan.steps_per_epoch == 0
        return ends_epoch or self.position.step % self.config.engine.log_every == 0

    def _record(self, weights: Callable[[], Weights]) -> None:
        """Write a line of the log, with validation at an epoch's end."""
        position, phase = self.position, self.phases[self.position.phase]
        epoch = math.ceil(position.phase_step / self.plan.steps_per_epoch)
        ends_epoch = position.phase_step % self.plan.steps_per_epoch == 0
        row = {"step": position.step, "epoch": epoch, "phase": phase.name}
        row |= {"lr": self._rates(position.phase_step - 1).head, **self.meter.read()}
        self._detail = f"loss {row['loss']:.4g}  {row['samples_per_second']:.0f} samples/s"
        line = f"{phase.name.capitalize()} epoch {epoch}/{phase.epochs}  {self._detail}"
        if ends_epoch and phase.validated:
            metrics = self._validate(self._finite(weights()), epoch)
            row |= {f"val/{name}": value for name, value in metrics.items()}
            line += f"  val {self.task.summary(metrics)}" if metrics else ""
        row["time"] = time.time()
        self.world.on_leader(lambda: self.log.add(row))
        position.unlogged = {}
        if self.world.is_leader:
            if ends_epoch:
                say(f"{line}  {self.progress.time_left()} left")
            for watcher in self.watchers:
                watcher(row)

    def evaluate(self, split: str) -> dict[str, float]:
        """The plain model's metrics. The first worker keeps their `outcome`."""
        if split not in self.task.data.splits:
            return {}
        with torch.no_grad():
            self.outcome = self.task.outcome(self.plain_model, split)
        return self.world.gather(self.outcome.metrics)[0]

    def _validate(self, weights: Weights, epoch: int) -> dict[str, float]:
        position = self.position
        self.plain_model.load_state_dict(weights, strict=False)
        metrics = self.evaluate("val")
        score = self.task.score(metrics) if metrics else float(epoch)  # with no val, the last
        if epoch:
            position.scores[epoch - 1 :] = [score]
        if not position.best or score >= position.best["score"]:
            facts = {"step": position.step, "epoch": epoch, "score": score, "val": metrics}
            kept = _on_host(weights) if self.world.is_leader else {}
            self.world.on_leader(
                lambda: self.folder.save_model(self.task.saved_config(), kept, facts)
            )
            self.best_outcome = self.outcome if metrics else None
            position.best, self._best_weights = facts, kept
        self.meter.lap("validation")
        return metrics

    def _checkpoint(self, weights: Weights, optimizer_state: Weights) -> Checkpoint:
        self.meter.settle()
        weights, optimizer_state = self._finite(weights), self._finite(optimizer_state)
        on_host = {name: weight.cpu() for name, weight in weights.items()}
        return Checkpoint(self.position, on_host, optimizer_state, self._best_weights)

    def _write(self, checkpoint: Checkpoint) -> None:
        self.folder.check_held()
        self.log.sync()
        if self.position.step in self.phase_starts[self.position.phase + 1 :]:
            self.checkpoints.save(checkpoint, "phase")
        self.checkpoints.save(checkpoint)

    def _save(self, weights: Weights, optimizer_state: Weights) -> Checkpoint:
        checkpoint = self._checkpoint(weights, optimizer_state)
        self.world.on_leader(lambda: self._write(checkpoint))
        self._saved_at, self._saved_step = time.monotonic(), self.position.step
        self.meter.lap("checkpoints")
        return checkpoint

    def _rescue(self, engine: Engine) -> None:
        """After a failure, save the finished steps, with no help from other workers."""
        if self.world.is_leader and self.position.step > self._saved_step:
            with suppress(Exception):  # the first error is the one to tell
                self._write(self._checkpoint(engine.weights(), engine.optimizer_state()))
                say(f"Step {self.position.step} was saved. The same command goes on from it.")

    def _finite(self, tensors: Weights) -> Weights:
        sums = torch.stack([tensor.sum().float() for tensor in tensors.values()])
        require(sums.isfinite().all(), self.meter.divergence)
        return tensors


def _on_host(weights: Weights) -> Weights:
    return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _learned(model: nn.Module) -> Weights:
    state = model.state_dict()
    return _on_host({name: state[name] for name in learned_names(model)})
