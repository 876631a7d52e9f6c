"""How a row is timed and checked."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crossreel.core.runtime.compute import hardware

Work = Callable[[], Any]


@dataclass
class Row:
    name: str
    device: str
    ours: float
    baseline: float
    """Seconds, like `ours`, unless `unit` says otherwise."""
    ratio: float
    """Above 1, ours is faster."""
    against: str
    precision: str
    target: float | None = None
    unit: str = "s"


@dataclass
class Bench:
    device: torch.device
    bf16: bool
    tiny: bool
    """Sizes that only exercise the code."""
    scratch: Path
    videos: Path | None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def precision(self) -> hardware.Precision:
        return "bf16" if self.bf16 else "fp32"

    @property
    def tolerance(self) -> float:
        return 4e-2 if self.bf16 else 1e-3

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.device, self.bf16)

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Tiny sizes trace the function, and skip generating code for it."""
        return (
            torch.compile(function, backend="eager")
            if self.tiny
            else torch.compile(function, **options)
        )

    @property
    def has_gpu_rows(self) -> bool:
        return self.on_gpu or self.tiny

    def seconds(
        self, work: Mapping[str, Work], rounds: int = 5, warm_up: int = 1
    ) -> dict[str, float]:
        """Medians of interleaved rounds, so that a change in the machine's speed hits all alike."""
        if self.tiny:
            rounds, warm_up = 1, 0
        repeats = dict.fromkeys(work, 1)
        for name, run in work.items():
            for _ in range(warm_up * (3 if self.on_gpu else 1)):  # CUDA graphs record on the third
                run()
            if warm_up:
                repeats[name] = min(200, max(1, int(0.1 / self._once(run, 1))))
        times = [
            {name: self._once(run, repeats[name]) for name, run in work.items()}
            for _ in range(rounds)
        ]
        return {name: statistics.median(one[name] for one in times) for name in work}

    def _once(self, run: Work, repeats: int) -> float:
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        wait()
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        wait()
        return (time.perf_counter() - started) / repeats

    def row(
        self, name: str, seconds: Mapping[str, float], target: float | None = None, unit: str = "s"
    ) -> Row:
        """`seconds` has "ours" and the baselines, of which the fastest counts."""
        baseline, against = min((value, key) for key, value in seconds.items() if key != "ours")
        device = hardware.name_of(self.device)
        return Row(
            name,
            device,
            seconds["ours"],
            baseline,
            baseline / seconds["ours"],
            against,
            self.precision,
            target,
            unit,
        )

    def race(
        self, name: str, work: Mapping[str, Work], target: float | None = None, **options: int
    ) -> Row:
        return self.row(name, self.seconds(work, **options), target)


class Disagreement(Exception):
    """A row gives no speed unless both sides give the same result."""


def require_agreement(ours: Iterable[Any], baseline: Iterable[Any], tolerance: float) -> None:
    for first, second in zip(ours, baseline, strict=True):
        first, second = (torch.as_tensor(side).detach().double() for side in (first, second))
        error = float((first - second).norm() / second.norm().clamp_min(1e-6))
        if first.shape != second.shape or not error <= tolerance:
            raise Disagreement(f"the results differ by {error:.1e}; the limit is {tolerance:.0e}")


def with_gradients(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> Work:
    def run() -> list[Tensor]:
        output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]

    return run


def stepper(
    bench: Bench, trained: nn.Module, losses: Callable[..., dict[str, Tensor]]
) -> Callable[..., None]:
    """A plain training step, with the fused optimizer that a competent user would pick."""
    adam = torch.optim.Adam(trained.parameters(), 1e-4, fused=True)

    def step(*batch: Any) -> None:
        with bench.autocast():
            loss = torch.stack(list(losses(*batch).values())).sum()
        loss.backward()
        adam.step()
        adam.zero_grad()

    return step
