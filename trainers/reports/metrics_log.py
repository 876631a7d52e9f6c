"""RUN/metrics.jsonl and the TensorBoard events."""

import json
import tempfile
import threading
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from crossreel.core.runtime import storage
from crossreel.core.runtime.storage import Location
from crossreel.trainers.reports.stored import LOG, read_log

_EVENTS = "events.out.tfevents.crossreel"


def scalars(row: dict[str, Any]) -> dict[str, float]:
    return {name: v for name, v in row.items() if isinstance(v, float) and name != "time"}


class MetricsLog:
    """Object stores cannot append, so the events, and there the lines too, grow in a temporary
    folder, and `sync` uploads them."""

    def __init__(self, run: Location, resumed_step: int) -> None:
        # Steps after the checkpoint are about to be done, and logged, again.
        self.run, self.rows = run, [row for row in read_log(run) if row["step"] <= resumed_step]
        self._scratch, self._syncing = tempfile.TemporaryDirectory(), threading.Lock()
        self._lines = (run if isinstance(run, Path) else Path(self._scratch.name)) / LOG
        storage.write_bytes(self._lines, b"".join(map(_line, self.rows)))
        self._writer, self._synced = SummaryWriter(self._scratch.name, max_queue=1000), 0

    def add(self, row: dict[str, Any]) -> None:
        storage.append(self._lines, _line(row))
        self.rows.append(row)

    def sync(self) -> None:
        with self._syncing:
            rows = self.rows[self._synced :]
            for row in rows:
                for name, value in scalars(row).items():
                    self._writer.add_scalar(name, value, row["step"], row["time"])
            self._synced += len(rows)
            self._writer.flush()
            (events,) = Path(self._scratch.name).glob("events.*")
            storage.write_bytes(self.run / "tensorboard" / _EVENTS, events.read_bytes())
            if not isinstance(self.run, Path):
                storage.write_bytes(self.run / LOG, self._lines.read_bytes())

    def close(self) -> None:
        self._writer.close()
        self._scratch.cleanup()


def _line(row: dict[str, Any]) -> bytes:
    return (json.dumps(row) + "\n").encode()
