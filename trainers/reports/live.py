"""RUN/report.html, rewritten by a thread of its own for as long as the run goes on."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from types import TracebackType
from typing import Any

from crossreel.core.runtime.errors import Stopped, UserError, first_line
from crossreel.trainers.reports import glossary, page, results
from crossreel.trainers.reports.findings import Chart, Findings

SECONDS_BETWEEN_WRITES = 5.0
_MOST_OF_THE_TIME = 0.01
Row = dict[str, Any]


@dataclass
class Snapshot:
    """What is known of a run."""

    title: str
    kind: str
    headline: Sequence[str]
    settings: str
    terms: dict[str, str]
    progress: str = "The backbone's pass, and set-up."
    rows: Sequence[Row] = ()
    steps_per_epoch: int = 1
    chosen: dict[str, Any] | None = None
    untrained: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    changes: Sequence[str] = ()
    results: dict[str, Any] = field(default_factory=lambda: results.assemble({}))
    findings: Findings = field(default_factory=Findings)


def _line(rows: Sequence[Row], key: str, x: Callable[[Row], float]) -> tuple[list[float], Any]:
    own = [row for row in rows if key in row]
    return [x(row) for row in own], [row[key] for row in own]


def _curves(run: Snapshot) -> list[Chart]:
    phases = {name: list(own) for name, own in groupby(run.rows, lambda row: row["phase"])}
    chosen = {f"chosen: epoch {run.chosen['epoch']}": run.chosen["epoch"]} if run.chosen else {}
    untrained = {f"val/{name}": value for name, value in run.untrained.get("val", {}).items()}
    validated = [{"epoch": 0, **untrained}, *run.rows]
    baselines = {n: own["val"] for n, own in run.results["baselines"].items() if "val" in own}
    if "zero-shot" in baselines:  # chance lies so far below that it would flatten the curve
        baselines.pop("chance", None)
    charts = [
        Chart(
            f"{results.short(metric)} on val",
            "epoch",
            {"model": _line(validated, f"val/{metric}", lambda row: row["epoch"])},
            {name: own[metric] for name, own in baselines.items() if metric in own},
            chosen,
        )
        for metric in run.headline
    ]
    starts, start = {}, 0
    for name, rows in phases.items():
        epochs = [(row["step"] - start) / run.steps_per_epoch for row in rows]
        terms = [key for key in rows[0] if key.startswith("loss")]
        lines: dict[str, Any] = {
            key[5:] or "total": (epochs, [row.get(key, float("nan")) for row in rows])
            for key in terms[len(terms) == 2 :]
        }
        title = "Training loss" if name == "train" else f"The {name}'s loss"
        is_chosen_from = name == run.rows[-1]["phase"]
        charts.append(Chart(title, "epoch", lines, marks=chosen if is_chosen_from else {}))
        starts[f"the {name} starts"], start = start, rows[-1]["step"]
    speed = {n: _line(own, "samples_per_second", lambda r: r["step"]) for n, own in phases.items()}
    marks = {name: step for name, step in starts.items() if step}
    return [*charts, Chart("Samples a second", "step", speed, marks=marks)] if run.rows else []


def render(run: Snapshot, status: str, message: str = "") -> bytes:
    found = run.results
    splits = [split for split in ("val", "test") if split in found]
    names = [key for row in {r["phase"]: r for r in run.rows}.values() for key in row]
    return page.render(
        "report",
        **vars(run),
        status=status,
        message=message,
        refresh=status == "running",
        tables={split: results.tables(found, split, run.headline) for split in splits},
        every_metric={
            split: {"model": found[split]}
            | {name: own[split] for name, own in found["baselines"].items() if split in own}
            for split in splits
        },
        curves=_curves(run) + run.findings.charts,
        sections=run.findings.sections,
        glossary=glossary.explain([*(m for s in splits for m in found[s]), *names], run.terms),
    )


class LiveReport(threading.Thread):
    """Calls `publish(status, message)` now and then, and once more if the block fails."""

    def __init__(self, publish: Callable[[str, str], None]) -> None:
        super().__init__(daemon=True)
        self._publish, self._ended = publish, threading.Event()

    def run(self) -> None:
        while True:
            started = time.monotonic()
            with suppress(UserError, OSError):  # the loop's own writes tell of a full disk
                self._publish("running", "")
            pause = (time.monotonic() - started) / _MOST_OF_THE_TIME
            if self._ended.wait(max(SECONDS_BETWEEN_WRITES, min(pause, 60))):
                return

    def __enter__(self) -> "LiveReport":
        self.start()
        return self

    def end(self) -> None:
        self._ended.set()
        self.join()

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        self.end()
        if error:
            stopped = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
            told = isinstance(error, Stopped | UserError)
            message = (
                str(error) if told else "" if stopped else f"{first_line(error)} ({kind.__name__})."
            )
            with suppress(UserError, OSError):
                self._publish("stopped" if stopped else "failed", message)
