"""`train`."""

from typing import TYPE_CHECKING, Any

from crossreel.api.paths import Name

if TYPE_CHECKING:
    from crossreel.trainers.engine.task import Task


def train(
    kind: "str | type[Task]", /, config: Name | None = None, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train a model: vmrnet, icca or dual_encoding, or one of your own.

    Settings are those of `crossreel train KIND --help`, with sections as dictionaries. Returns
    the `val` and `test` metrics, and the `run` folder.
    """
    from crossreel.trainers.engine import script

    return script.train(kind, [config] if config else [], resume, settings)


def run_trainer(task: Any) -> None:
    """Be the program that trains a task of one's own, with the flags of `crossreel train`."""
    from crossreel.trainers.engine import script

    script.main(task)
