"""`train`."""

from typing import TYPE_CHECKING, Any

from crossreel.api.paths import Name

if TYPE_CHECKING:
    pass


def train(
    kind: str, /, config: Name | None = None, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train a model: vmrnet, icca or dual_encoding.

    Settings are those of `crossreel train KIND --help`, with sections as dictionaries. Returns
    the `val` and `test` metrics, and the `run` folder.
    """
    from crossreel.trainers.engine import script

    return script.train(kind, [config] if config else [], resume, settings)
