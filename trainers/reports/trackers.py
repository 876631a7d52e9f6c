"""Weights & Biases and MLflow, as watchers of a run's log. Each takes its own environment
variables, and a resumed run goes on under the same id."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from os import environ
from typing import Any

from crossreel.core.runtime.errors import Stopped, UserError, first_line, require
from crossreel.core.runtime.progress import logger
from crossreel.trainers.reports.metrics_log import scalars

Watcher = Callable[[dict[str, Any]], object]


def require_installed(tracker: str | None) -> None:
    require(
        not tracker or find_spec(tracker),
        f"--tracker {tracker} needs its library. Install it: pip install 'crossreel[{tracker}]'",
    )


@contextmanager
def _wandb(id_: str, name: str, settings: dict[str, Any]) -> Iterator[Watcher]:
    import wandb

    with wandb.init(
        project=environ.get("WANDB_PROJECT", "crossreel"),
        id=id_,
        name=name,
        config=settings,
        resume="allow",
        reinit="create_new",
        settings=wandb.Settings(console="off"),
    ) as run:
        run.define_metric("*", step_metric="step")  # its own count cannot go back to a checkpoint
        yield lambda row: run.log(scalars(row) | {"step": row["step"]})


@contextmanager
def _mlflow(id_: str, name: str, settings: dict[str, Any]) -> Iterator[Watcher]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, title = MlflowClient(), environ.get("MLFLOW_EXPERIMENT_NAME", "crossreel")
    known = client.get_experiment_by_name(title)
    experiment = known.experiment_id if known else client.create_experiment(title)
    if earlier := client.search_runs([experiment], f"tags.crossreel_run = '{id_}'"):
        run = earlier[0].info.run_id
        client.update_run(run, status="RUNNING")
    else:
        run = client.create_run(experiment, tags={"crossreel_run": id_}, run_name=name).info.run_id
        client.log_batch(run, params=[Param(key, str(value)) for key, value in settings.items()])

    def log(row: dict[str, Any]) -> None:
        when = int(1000 * row["time"]), row["step"]
        metrics = [Metric(key.replace("@", "_at_"), v, *when) for key, v in scalars(row).items()]
        client.log_batch(run, metrics)

    status = "FAILED"
    try:
        yield log
        status = "FINISHED"
    except (Stopped, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        client.set_terminated(run, status)


@contextmanager
def tracking(tracker: str, id_: str, name: str, settings: dict[str, Any]) -> Iterator[Watcher]:
    """Lines are sent from a thread, so a slow or broken service costs the run nothing."""
    failures: list[BaseException] = []

    def note(sent: Future[Any]) -> None:
        if error := sent.exception():
            if not failures:
                logger.warning(f"{tracker} missed a line of the log: {first_line(error)}.")
            failures.append(error)

    with ExitStack() as stack:
        try:
            log = stack.enter_context(
                {"wandb": _wandb, "mlflow": _mlflow}[tracker](id_, name, settings)
            )
        except Exception as error:
            raise UserError(
                f"{tracker} did not start: {first_line(error)}. Set it up, or drop --tracker."
            ) from error
        thread = stack.enter_context(ThreadPoolExecutor(1))
        yield lambda row: thread.submit(log, row).add_done_callback(note)
