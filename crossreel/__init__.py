"""Distributed, high-throughput training for video and image retrieval."""

import importlib
from typing import Any

from crossreel.api import evaluate, find, predict, prepare, prepare_moments, train
from crossreel.core.errors import UserError

# These need torch, which `import crossreel` does not load.
_CLASSES = {"Finder": "finder", "Moment": "finder"}
__all__ = ["UserError", "evaluate", "find", "predict", "prepare", "prepare_moments", "train"]


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'crossreel' has no attribute '{name}'")
    return getattr(importlib.import_module(f"crossreel.core.inference.{_CLASSES[name]}"), name)
