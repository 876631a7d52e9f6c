"""Several one-worker runs side by side, as Ray tasks. Those with no room wait their turn."""

from collections.abc import Mapping
from typing import Any

import ray

from crossreel.cluster.launch import launch
from crossreel.cluster.on_ray import ray_session, ray_train
from crossreel.cluster.workers import ClusterConfig, StopRequest, Work
from crossreel.core.runtime import process
from crossreel.core.runtime.errors import Stopped, UserError
from crossreel.core.runtime.progress import say


def _run(work: Work, config: ClusterConfig) -> Exception | None:
    process.tune_for_throughput()
    try:
        launch(work, 1, config)
    except (UserError, Stopped) as error:
        return error
    return None


def _needs(runs: int) -> dict[str, float]:
    """One GPU each where there are any, and otherwise an even share of the cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if with_gpus := [node for node in nodes if node.get("GPU")]:
        return {"num_gpus": 1, "num_cpus": min(n.get("CPU", 0) // n["GPU"] for n in with_gpus)}
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    return {"num_cpus": max(1, min(sum(cores) // runs, *cores))}


def side_by_side(first: Work, works: Mapping[str, Work], config: ClusterConfig) -> None:
    """Run `first` once over the whole cluster, and then each of `works` on one worker. A run whose
    worker is lost starts again, from its checkpoint. One that fails does not end the others."""
    stop = StopRequest()
    with ray_session.connected():
        ray_train.launch(first, None, config, every_node=True)
        task = ray.remote(max_calls=1, max_retries=config.max_failures, **_needs(len(works)))(_run)
        say(f"Starting {len(works)} runs on Ray.")
        running = [task.options(name=name).remote(work, config) for name, work in works.items()]
        pending: Any = running
        with stop.on_signals():
            while pending and not stop.is_set():
                _, pending = ray.wait(pending, num_returns=len(pending), timeout=0.2)
            if pending:
                for run in pending:
                    ray.cancel(run)  # which a run takes as Ctrl-C: it saves, and ends
                ray.wait(pending, num_returns=len(pending))
                raise Stopped
        for error in filter(None, ray.get(running)):
            raise error
