"""RUN: claimed by one run, and continued only by the same one."""

import dataclasses
import math
import socket
import uuid
from contextlib import AbstractContextManager
from typing import Any

from crossreel.core.runtime import settings, storage
from crossreel.core.runtime.claim import claimed
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.trainers.engine.config import RunConfig

CONFIG, RESULTS = "config.yaml", "results.json"
_RECORD = "run.json"
_FORMAT = storage.Format("crossreel run", 1, "Choose another --run.")
# These decide where and how fast, not what is learned. The data and the backbone are compared
# by content, so they may move.
_FREE = (
    "run",
    "data",
    "backbone",
    "workers",
    "fps",
    "engine.",
    "checkpoint.",
    "cluster.",
    "features.cache",
    "features.revision",
    "features.precision",
)
_FREE_ON_REQUEST = ("epochs", "optimizer.", "loss.")


def saved_settings(run: Location) -> dict[str, Any]:
    require(storage.exists(run / CONFIG), f"{run} holds no run to resume. Check --run.")
    return settings.parse_yaml(storage.read_bytes(run / CONFIG).decode(), run / CONFIG)


def locked(run: Location) -> AbstractContextManager[None]:
    return claimed(run, _RECORD, "--run")


def claim(run: Location, kind: str, config: RunConfig, resume: bool) -> str:
    """Record the run, or check that it continues the one there. Returns this launch's token."""
    current = settings.flatten(dataclasses.asdict(config))
    record: dict[str, Any] = {"kind": kind, "inputs": None}
    if storage.exists(run / _RECORD):
        before = _FORMAT.read(run / _RECORD)
        if before["inputs"] is not None:  # otherwise it failed before training, and holds nothing
            _check_continues(run, before, kind, current, resume)
            record = before
    token = uuid.uuid4().hex
    _FORMAT.write(run / _RECORD, {**record, "settings": current, "launch": token})
    return token


def _check_continues(
    run: Location, before: dict[str, Any], kind: str, current: dict[str, Any], resume: bool
) -> None:
    require(before["kind"] == kind, f"{run} holds a {before['kind']} run. Choose another --run.")
    free = _FREE + _FREE_ON_REQUEST * resume
    changes = [
        f"{key} was {value} and is now {current[key]}"
        for key, value in before["settings"].items()
        if key in current and current[key] != value and not key.startswith(free)
    ]
    require(
        not changes,
        f"{run} holds a run with other settings, and is never overwritten: {'; '.join(changes)}. "
        "Choose another --run. With --resume, the epochs, optimizer and loss weights may change.",
    )
    require(
        resume or not storage.exists(run / RESULTS),
        f"{run} holds a finished run, and is never overwritten. Choose another --run, or train it "
        "further with --resume and more --epochs.",
    )
    require(
        (current["epochs"] or math.inf) >= (before["settings"]["epochs"] or 0),
        f"{run} was started for {before['settings']['epochs']} epochs. --epochs can only rise.",
    )


def check_visible(run: Location, token: str) -> None:
    """On each worker: is this the folder that the driver wrote to?"""
    require(
        storage.exists(run / _RECORD) and _FORMAT.read(run / _RECORD)["launch"] == token,
        unshared(run, "--run"),
    )


def unshared(folder: Location, flag: str) -> str:
    return (
        f"The node {socket.gethostname()} does not share {folder} with the driver. Give {flag} a "
        "folder that every node mounts at the same path, or an object store's URL (s3://, gs://)."
    )


def check_inputs(run: Location, inputs: dict[str, str], config: RunConfig, record: bool) -> None:
    """Check that what the run trains on has not changed. With `record`, the run is bound to it."""
    fields = _FORMAT.read(run / _RECORD)
    for name, before in (fields["inputs"] or {}).items():
        require(
            inputs.get(name) == before,
            f"{run} was trained with another {name}: its fingerprint was {before[:12]} and is now "
            f"{inputs.get(name, 'none')[:12]}. Give the original, or choose another --run.",
        )
    if record:
        _FORMAT.write(run / _RECORD, {**fields, "inputs": inputs})
        storage.write_bytes(run / CONFIG, settings.to_yaml(config).encode())
