"""Distributed, high-throughput training for video and image retrieval."""

import ast
import importlib
from pathlib import Path
from typing import Any

# __init__.pyi lists the public names. Each is imported on first use, so that a part of the package
# loads only what it needs.
_MODULES = {
    alias.name: line.module
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    for alias in line.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'crossreel' has no attribute '{name}'")
    return getattr(importlib.import_module(f"crossreel.{_MODULES[name]}"), name)
