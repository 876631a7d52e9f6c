"""Weights on disk: safetensors, with a kind, a version and a checksum."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.storage import Location

_VERSION = 1


class Damaged(UserError):
    """The file is not what was written."""


def _checksum(tensors: Mapping[str, Tensor], facts: str) -> str:
    def content(tensor: Tensor) -> str:
        return storage.digest(tensor.reshape(-1).view(torch.uint8).numpy().data)

    return storage.digest_of(
        facts, {name: (tensor.shape, content(tensor)) for name, tensor in tensors.items()}
    )


def save(path: Location, kind: str, tensors: Mapping[str, Tensor], facts: dict[str, Any]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(facts)
    metadata = {"kind": kind, "version": str(_VERSION), "facts": text}
    metadata["checksum"] = _checksum(on_host, text)
    storage.write_bytes(path, safetensors.torch.save(on_host, metadata))


def load(path: Location, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the facts saved with them plus their `checksum`."""
    try:
        content = storage.read_bytes(path)
        tensors = safetensors.torch.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])[
            "__metadata__"
        ]
        require(
            int(metadata["version"]) <= _VERSION,
            f"{path} was written by a later release. Upgrade crossreel.",
        )
        intact = metadata["checksum"] == _checksum(tensors, metadata["facts"])
        if intact and metadata["kind"] == kind:
            return tensors, {**json.loads(metadata["facts"]), "checksum": metadata["checksum"]}
        cause = "its checksum does not match"
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        cause = str(error)
    raise Damaged(f"The {kind} {path} is damaged ({cause}). Restore it from a copy.")
