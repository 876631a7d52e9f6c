"""`train` and `compare`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from crossreel.api.paths import Name, Names
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import os_errors_explained

if TYPE_CHECKING:
    from crossreel.trainers.engine.task import Task


def train(
    kind: "str | type[Task]",
    /,
    config: Name | None = None,
    resume: bool = False,
    *,
    seeds: Sequence[int] | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model: vmrnet, icca or dual_encoding, or one of your own.

    Settings are those of `crossreel train KIND --help`, with sections as dictionaries. `on_log` is
    called on the first worker with each line of metrics.jsonl. Returns the content of results.json
    and the `run` folder; with `seeds`, what `compare` gives for them in place of the former.
    """
    from crossreel.trainers.engine import script

    watchers = [on_log] if on_log else []
    return script.train(kind, [config] if config else [], resume, settings, seeds, watchers)


@os_errors_explained()
def compare(
    *runs: Names,
    split: Literal["val", "test"] | None = None,
    format: Literal["text", "markdown", "latex"] = "text",
    html: Name | None = None,
) -> dict[str, Any]:
    """Compare runs: the mean and spread over seeds, the baselines, and the settings that differ.

    Args:
        runs: Finished runs, or folders made with --seeds. Those that differ only in their seed
            form a group.
        split: The split that the table shows. Default: test if every run has it, else val.
        format: How the table is printed.
        html: Also write a page with the table and the groups' curves overlaid.
    """
    from crossreel.trainers.reports import compare as comparing

    names = [name for own in runs for name in ([own] if isinstance(own, str | Path) else own)]
    comparison = comparing.compare([*map(storage.locate, names)], split, format)
    if html:
        comparison.write_page(storage.locate(html))
    return comparison


def run_trainer(task: Any) -> None:
    """Be the program that trains a task of one's own, with the flags of `crossreel train`."""
    from crossreel.trainers.engine import script

    script.main(task)
