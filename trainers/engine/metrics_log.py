"""RUN/metrics.jsonl and the TensorBoard events."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from crossreel.core.runtime import storage
from crossreel.core.runtime.storage import Location
from crossreel.trainers.reports.stored import LOG, read_log

_EVENTS = "tensorboard"


class MetricsLog:
    """Object stores cannot append, so for those the files grow here and `sync` uploads them."""

    def __init__(self, run: Location, resumed_step: int) -> None:
        self.run = run
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = run if isinstance(run, Path) else Path(self._scratch.name)
        # Steps after the checkpoint are about to be done, and logged, again.
        self.rows = [row for row in read_log(run) if row["step"] <= resumed_step]
        self._records = RecordWriter(self)
        self._events = self._folder / _EVENTS / "events.out.tfevents.crossreel"
        storage.write_bytes(self._folder / LOG, "".join(map(_line, self.rows)).encode())
        storage.write_bytes(self._events, b"")
        for row in self.rows:
            self._add_event(row)

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        storage.append(self._folder / LOG, _line(row).encode())
        self._add_event(row)

    def _add_event(self, row: dict[str, Any]) -> None:
        event = Event(wall_time=row["time"], step=row["step"])
        for name, value in row.items():
            if isinstance(value, float) and name != "time":
                event.summary.value.add(tag=name, simple_value=value)
        self._records.write(event.SerializeToString())

    def write(self, record: bytes) -> None:
        """Where TensorBoard's record writer puts its bytes."""
        storage.append(self._events, record)

    def sync(self) -> None:
        if self._folder != self.run:
            storage.copy_files(self._folder, self.run)


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"
