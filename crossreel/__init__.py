"""Distributed, high-throughput training for video and image retrieval."""

import importlib
from typing import TYPE_CHECKING, Any

# Names are imported on first use, so that each part of the package loads only what it needs.
_MODULES = {
    "Finder": "core.inference.finder",
    "Library": "core.inference.library.index",
    "PairEncoder": "core.inference.pair_encoder",
    "UserError": "core.errors",
}
if TYPE_CHECKING:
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
    if name not in __all__:
        raise AttributeError(f"module 'crossreel' has no attribute '{name}'")
    return getattr(importlib.import_module(f"crossreel.{_MODULES.get(name, 'api')}"), name)
