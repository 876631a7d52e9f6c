"""The training loop of every model."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crossreel.cluster.workers import StopRequest
from crossreel.core.data.batch_plan import BatchPlan
from crossreel.core.inference import saved_model
from crossreel.core.inference.saved_model import SavedModel, load_learned
from crossreel.core.runtime.errors import Stopped, UserError, require
from crossreel.core.runtime.parallel import map_ahead
from crossreel.core.runtime.progress import Progress, say
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.transfer import in_background
from crossreel.core.types import Share
from crossreel.trainers.engine.checkpoints import Checkpoint, Checkpoints, Position
from crossreel.trainers.engine.deepspeed_engine import Engine
from crossreel.trainers.engine.meter import Meter
from crossreel.trainers.engine.metrics_log import MetricsLog
from crossreel.trainers.engine.schedule import learning_rate
from crossreel.trainers.engine.task import Phase, Task

_STEPS_AHEAD = 4


class Loop:
    def __init__(self, task: Task, run: Location, stop: StopRequest) -> None:
        self.task, self.config, self.world = task, task.config, task.world
        self.run, self.stop = run, stop
        self.checkpoints = Checkpoints(run / "checkpoints", self.config.checkpoint.keep)
        self.plan = BatchPlan(task.costs, self.config.batch_size, self.config.seed)
        self.position = Position()
        self.best_score = -math.inf
        self._saved_at = time.monotonic()
        # Validation uses a plain copy: exactly what users load, and whole under ZeRO 3.
        self.plain_model = self._build_model().to(self.world.device).eval()
        self._start = self._resume()

    def train(self) -> nn.Module:
        """Train from the latest checkpoint to the end. Returns the best model."""
        checkpoint, phases = self._start, self.task.phases()
        steps = sum(phase.epochs for phase in phases) * self.plan.steps_per_epoch
        self.progress = Progress("Training", steps, self.position.step, self.world.is_leader)
        with self.stop.on_signals():
            for number, phase in enumerate(phases):
                if number > self.position.phase:
                    self.position = Position(
                        self.position.step, number, 0, [], self.position.seconds
                    )
                if number == self.position.phase:
                    checkpoint = self._train_phase(phase, checkpoint)
        load_learned(self.plain_model, SavedModel.open(self.run).weights, self.run)
        return self.plain_model

    def _train_phase(self, phase: Phase, start: Checkpoint) -> Checkpoint:
        position, per_epoch = self.position, self.plan.steps_per_epoch
        steps = range(position.phase_step, phase.epochs * per_epoch)
        if not steps:
            return start
        model = self._build_model()
        if start.weights:
            load_learned(model, start.weights, self.config.init_from or self.run)
        losses = partial(self.task.losses, phase=phase.name)
        engine = Engine(model, phase.trains, losses, self.config, self.world)
        meter = Meter(self.world)
        with closing(engine), closing(self._load_ahead(steps)) as loader:
            for step in steps:
                with meter.waiting():
                    loaded = next(loader)
                samples, batches = self._agree(engine, loaded, step > steps.start, meter)
                if step == steps.start and step > 0:
                    engine.restore(start.optimizer_state, step, batches)
                self._seed(position.step, self.world.rank)
                rate = learning_rate(self.config.optimizer, step, steps.stop, position.scores)
                flops = self.task.flops(self.plain_model, samples, phase.name)
                meter.add(engine.step(batches, rate), len(samples), flops)
                position.step, position.phase_step = position.step + 1, step + 1
                self.progress.advance(detail=meter.detail)

                epoch, ends_epoch = step // per_epoch + 1, (step + 1) % per_epoch == 0
                if ends_epoch or position.step % self.config.engine.log_every == 0:
                    row = {"step": position.step, "epoch": epoch, "phase": phase.name, "lr": rate}
                    self._record(row | meter.read(position), engine, phase, ends_epoch)
                    meter.restart()
            return self._save(engine)

    def _resume(self) -> Checkpoint:
        loaded = []
        self.world.together(
            lambda: loaded.append(self.checkpoints.load_latest(self.world.is_leader))
        )
        checkpoint = loaded[0]
        self.position = checkpoint.position
        if not checkpoint.weights and self.config.init_from:
            checkpoint.weights = SavedModel.open(self.config.init_from, self.task.name).weights
            # Buffers describe the data trained on, so they stay this run's own.
            own = self.plain_model.state_dict()
            buffers = {name for name, _ in self.plain_model.named_buffers() if name in own}
            checkpoint.weights |= {name: own[name].clone() for name in buffers}
            load_learned(self.plain_model, checkpoint.weights, self.config.init_from)

        def open_outputs() -> float:
            if self.position.step:
                say(f"Resuming from step {self.position.step} on {self.world.size} worker(s).")
            self.log = MetricsLog(self.run, self.position.step)
            if self.position.step and saved_model.is_saved(self.run / "model"):
                return SavedModel.open(self.run).facts["score"]
            return -math.inf

        self.best_score = self.world.on_leader(open_outputs)
        return checkpoint

    def _build_model(self) -> nn.Module:
        self._seed()
        return self.task.build_model()

    def _seed(self, *place: int) -> None:
        """Random state is a function of the step, so a checkpoint need not hold it."""
        seed = int(
            np.random.SeedSequence([self.config.seed, len(place), *place]).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _load_ahead(self, steps: range) -> Any:
        def load(shares: Sequence[Share]) -> tuple[np.ndarray, list[Any]] | UserError:
            try:
                batches = in_background(lambda: [*map(self.task.load, shares)], self.world.device)
            except UserError as error:
                return error
            return shares[0].batch, batches

        world, passes = self.world, self.config.engine.accumulation
        shares = self.plan.shares(steps, world.rank, world.size, passes)
        on_disk = isinstance(self.task.data.folder, Path)
        threads = 1 if on_disk and world.device.type == "cpu" else _STEPS_AHEAD
        return map_ahead(load, shares, threads, _STEPS_AHEAD)

    def _agree(self, engine: Engine, loaded: Any, has_stepped: bool, meter: Meter) -> Any:
        """All workers settle whether to save, stop or fail, so that none is left waiting."""
        settings, step = self.config.checkpoint, self.position.step
        due = time.monotonic() - self._saved_at > 60 * settings.every_minutes or (
            settings.every_steps is not None and step % max(settings.every_steps, 1) == 0
        )
        failed, stopped, due = self.world.any(
            isinstance(loaded, UserError), self.stop.is_set(), due
        )
        if has_stepped and (failed or stopped or due):
            with meter.paused():
                meter.mean_terms(self.position)
                self._save(engine)
        if failed:
            raise next(
                filter(None, self.world.gather(loaded if isinstance(loaded, UserError) else None))
            )
        if stopped:
            raise Stopped(f"Stopped at step {step}. To go on, add: --run {self.run} --resume")
        return loaded

    def _record(self, row: dict[str, Any], engine: Engine, phase: Phase, ends_epoch: bool) -> None:
        line = f"{phase.name.capitalize()} epoch {row['epoch']}/{phase.epochs}"
        line += f"  loss {row['loss']:.4g}  {row['samples_per_second']:.0f} samples/s"
        if ends_epoch and phase.validated:
            with self._timed("validation"):
                metrics = self._validate(self._finite(engine.weights()), row["epoch"])
            row |= {f"val/{name}": value for name, value in metrics.items()}
            line += f"  val {self.task.summary(metrics)}" if metrics else ""
        self.world.on_leader(lambda: self.log.add({**row, "time": time.time()}))
        if ends_epoch and self.world.is_leader:
            say(f"{line}  {self.progress.time_left()} left")

    def evaluate(self, split: str) -> dict[str, float]:
        if split not in self.task.data.splits:
            return {}
        with torch.no_grad():
            return self.world.gather(self.task.evaluate(self.plain_model, split))[0]

    def _validate(self, weights: dict[str, Tensor], epoch: int) -> dict[str, float]:
        self.plain_model.load_state_dict(weights, strict=False)
        metrics = self.evaluate("val")
        score = self.task.score(metrics) if metrics else float(epoch)  # with no val, the last
        self.position.scores.append(score)
        if score >= self.best_score:
            self.best_score = score
            facts = {"step": self.position.step, "epoch": epoch, "score": score, "val": metrics}
            folder = self.run / "model"
            self.world.on_leader(
                lambda: saved_model.save(folder, self.task.saved_config(), weights, facts)
            )
        return metrics

    def _save(self, engine: Engine) -> Checkpoint:
        with self._timed("checkpoints"):
            weights = {
                name: weight.cpu() for name, weight in self._finite(engine.weights()).items()
            }
            checkpoint = Checkpoint(self.position, weights, self._finite(engine.optimizer_state()))

            def write() -> None:
                self.log.sync()
                self.checkpoints.save(checkpoint)

            self.world.on_leader(write)
        self._saved_at = time.monotonic()
        return checkpoint

    def _finite(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        sums = torch.stack([tensor.sum().float() for tensor in tensors.values()])
        require(sums.isfinite().all(), Meter.divergence(self.position))
        return tensors

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.position.spend(activity, time.perf_counter() - started)
