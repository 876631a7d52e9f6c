"""Distributed, high-throughput training for video and image retrieval."""

import importlib
from typing import TYPE_CHECKING, Any

from crossreel.api import (
    doctor,
    evaluate,
    find,
    index,
    predict,
    prepare,
    prepare_captions,
    prepare_moments,
    prepare_pairs,
    search,
    serve,
    train,
)
from crossreel.core.errors import UserError

# These need torch, so they are imported on first use.
_CLASSES = {"Finder": "finder", "Library": "library.index", "PairEncoder": "pair_encoder"}
if TYPE_CHECKING:
    from crossreel.core.inference.finder import Finder
    from crossreel.core.inference.library.index import Library
    from crossreel.core.inference.pair_encoder import PairEncoder

__all__ = [
    "Finder",
    "Library",
    "PairEncoder",
    "UserError",
    "doctor",
    "evaluate",
    "find",
    "index",
    "predict",
    "prepare",
    "prepare_captions",
    "prepare_moments",
    "prepare_pairs",
    "search",
    "serve",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'crossreel' has no attribute '{name}'")
    return getattr(importlib.import_module(f"crossreel.core.inference.{_CLASSES[name]}"), name)
