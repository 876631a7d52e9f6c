"""RUN: claimed by one launch at a time, and continued only by the same run."""

import dataclasses
import json
import socket
import time
import uuid
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch import Tensor

from crossreel.core.inference import saved_model
from crossreel.core.runtime import settings, storage, tensor_files
from crossreel.core.runtime.claim import claimed
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location
from crossreel.trainers.engine.config import PLACEMENT, RunConfig
from crossreel.trainers.reports.stored import CONFIG, RECORD, RESULTS, RUN

# The data and the backbone are compared by content, so they may move.
_FREE = (
    *PLACEMENT,
    "run",
    "data",
    "backbone",
    "sentence_encoder",
    "fps",
    "features.revision",
    "features.precision",
)
_FREE_ON_REQUEST = ("optimizer.", "loss.")
_DESCRIBE_THE_MODEL = (RESULTS, "predictions_", "precision_recall.json")


def locked(run: Location) -> AbstractContextManager[None]:
    return claimed(run, RECORD, "--run")


def plain_settings(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(settings.flatten(dataclasses.asdict(config))))


def settings_before_additions(config_type: type[RunConfig]) -> dict[str, Any]:
    """What a stored run did, for each setting that it does not name."""
    return plain_settings(settings.from_dict(config_type, {}))


def _started(run: Location, kind: str) -> dict[str, Any] | None:
    """The record of the run. One that failed before training holds nothing, and does not count."""
    record = RUN.read(run / RECORD) if storage.exists(run / RECORD) else None
    if not record or record["inputs"] is None:
        return None
    require(record["kind"] == kind, f"{run} holds a {record['kind']} run. Choose another --run.")
    return record


def saved_settings(run: Location, kind: str) -> dict[str, Any]:
    """Nothing if no run has started there."""
    if not _started(run, kind) or not storage.exists(run / CONFIG):
        return {}
    return settings.parse_yaml(storage.read_bytes(run / CONFIG).decode(), run / CONFIG)


def _changes(record: dict[str, Any], config: RunConfig) -> dict[str, str]:
    """How the settings that decide what is learned differ from the record's."""
    before = settings_before_additions(type(config)) | record["settings"]
    return {
        key: f"{key} was {before[key]} and is now {value}"
        for key, value in plain_settings(config).items()
        if before[key] != value and not key.startswith(_FREE)
    }


def check_continues(
    run: Location, kind: str, config: RunConfig, resume: bool
) -> dict[str, Any] | None:
    """Returns the record of the run that has started there, if one has."""
    record = _started(run, kind)
    refused = [
        change
        for key, change in (_changes(record, config) if record else {}).items()
        if not (resume and (key.startswith(_FREE_ON_REQUEST) or key.endswith("epochs")))
    ]
    require(
        not refused,
        f"{run} holds a run with other settings, and is never overwritten: {'; '.join(refused)}. "
        "Choose another --run. With --resume, the epochs, optimizer and loss weights may change.",
    )
    return record


def unshared(folder: Location, flag: str) -> str:
    return (
        f"The node {socket.gethostname()} does not share {folder} with the driver. Give {flag} a "
        "folder that every node mounts at the same path, or an object store's URL (s3://, gs://)."
    )


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """One launch's hold on the folder. The driver takes it, and hands it to the workers."""

    path: Location
    launch: str

    @classmethod
    def take(cls, run: Location, kind: str, config: RunConfig, resume: bool) -> "RunFolder":
        """Record the run, or check that it continues the one there."""
        record = check_continues(run, kind, config, resume)
        require(
            resume or not storage.exists(run / RESULTS),
            f"{run} holds a finished run, and is never overwritten. Choose another --run, or "
            "train it further with --resume and more --epochs.",
        )
        record = record or {"kind": kind, "inputs": None, "settings": plain_settings(config)}
        folder = cls(run, uuid.uuid4().hex)
        RUN.write(run / RECORD, {"id": folder.launch, **record, "launch": folder.launch})
        return folder

    def record(self) -> dict[str, Any]:
        return RUN.read(self.path / RECORD)

    def _is_held(self) -> bool:
        return storage.exists(self.path / RECORD) and self.record()["launch"] == self.launch

    def check_visible(self) -> None:
        """On each worker: is this the folder that the driver wrote to?"""
        require(self._is_held(), unshared(self.path, "--run"))

    def check_held(self) -> None:
        """Before each write: workers can outlive their driver, and its claim."""
        require(
            self._is_held(),
            f"{self.path} was removed, or another launch took it over, so this one ends here.",
        )

    def check_inputs(self, inputs: dict[str, str]) -> None:
        for name, before in (self.record()["inputs"] or {}).items():
            require(
                inputs.get(name) == before,
                f"{self.path} was trained with another {name}: its fingerprint was {before[:12]} "
                f"and is now {inputs.get(name, 'none')[:12]}. Give the original, or choose "
                "another --run.",
            )

    def bind(self, inputs: dict[str, str], config: RunConfig, step: int, steps: int) -> None:
        """Record what the run trains on, and how, from `step` on."""
        self.check_held()
        record = self.record()
        changes = list(_changes(record, config).values())
        require(
            step < steps or not changes,
            f"{self.path} has no step left to train, so this would change nothing: "
            f"{'; '.join(changes)}. Add more --epochs, or choose another --run.",
        )
        if step < steps:  # the model is about to be replaced
            for name in sorted(storage.names_in(self.path), key=lambda name: name != RESULTS):
                if name.startswith(_DESCRIBE_THE_MODEL):
                    storage.remove(self.path / name)
        date = time.strftime("%Y-%m-%d", time.gmtime())
        history = record.get("changes", []) + [f"{date}, step {step}: {c}" for c in changes]
        storage.write_bytes(self.path / CONFIG, settings.to_yaml(config).encode())
        bound = {"inputs": inputs, "settings": plain_settings(config), "changes": history}
        RUN.write(self.path / RECORD, record | bound)

    def model(self) -> saved_model.SavedModel | None:
        """The stored model, if there is an intact one."""
        with suppress(tensor_files.Damaged):
            if saved_model.is_saved(self.path / "model"):
                return saved_model.SavedModel.open(self.path)
        return None

    def save_model(
        self, config: dict[str, Any], weights: dict[str, Tensor], facts: dict[str, Any]
    ) -> None:
        self.check_held()
        saved_model.save(self.path / "model", config, weights, facts)
