"""Paths as users give them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require

if TYPE_CHECKING:
    pass

Name = str | Path
Names = Name | Sequence[Name]
"""One path or several. On the command line, one word or several."""


def local(name: Name | storage.Location) -> Path:
    path = storage.locate(name)
    require(isinstance(path, Path), f"{name} must be on a mounted disk, not at a URL.")
    return Path(str(path))


def all_local(names: Names | None) -> list[Path]:
    return [local(name) for name in ([names] if isinstance(names, str | Path) else names or [])]
