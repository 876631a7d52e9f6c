"""Train several runs on one set of workers, which saves starting them for each."""

import json
import sys
from functools import partial

from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig
from crossreel.core.runtime import settings
from crossreel.trainers.engine import script


def work(runs, world, stop):
    for kind, options, resume in runs:
        config = settings.build(script.task_type(kind).config_type, [("test", options)], "test")
        script.work_without_driver(script.task_type(kind), config, resume, world, stop)
    return world.size, world.nodes


if __name__ == "__main__":
    print(
        "workers and nodes:",
        launch(partial(work, json.loads(sys.argv[1])), 2, ClusterConfig(min_workers=2)),
    )
