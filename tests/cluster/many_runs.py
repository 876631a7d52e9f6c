"""Train several runs on one set of workers, which saves starting them for each."""

import json
import re
import sys
from functools import partial

import torch

from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig
from crossreel.core.runtime import settings
from crossreel.trainers.engine import script


def work(runs, world, stop):
    graphs, compile_ = [], torch.compile
    groups_at_meeting = torch.distributed.get_pg_count()

    def without_collectives(graph, inputs):
        """In place of generating code, which on a GPU would become a CUDA graph."""
        graphs.append(graph.print_readable(print_output=False))
        assert not re.search(r"c10d|distributed\.", graphs[-1])
        return graph

    torch.compile = lambda step, **_: compile_(step, backend=without_collectives)
    for kind, options, resume in runs:
        config = settings.build(script.task_type(kind).config_type, [("test", options)], "test")
        script.work_without_driver(script.task_type(kind), config, resume, world, stop)
    later_groups = torch.distributed.get_pg_count() - groups_at_meeting
    assert not later_groups, "a group that is opened later does not notice a cut link"
    return world.size, world.nodes, len(graphs) > 1


if __name__ == "__main__":
    print(
        "workers, nodes, and whether it compiled:",
        launch(partial(work, json.loads(sys.argv[1])), 2, ClusterConfig(min_workers=2)),
    )
