"""An output folder, for one writer at a time and never over what something else wrote."""

import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location

RENEW_SECONDS, LEASE_SECONDS = 2.0, 30.0


@contextmanager
def claimed(folder: Location, marker: str | tuple[str, ...], flag: str) -> Iterator[None]:
    """Hold `folder`, which is new, empty, or has a file named `marker` from an earlier holder.
    Messages tell the user to change `flag`."""
    markers = {marker} if isinstance(marker, str) else set(marker)

    def refuse_foreign() -> None:
        names = storage.names_in(folder)
        require(
            not names or markers.intersection(names),
            f"{folder} already holds files, and is never overwritten. Choose another {flag}.",
        )

    refuse_foreign()  # first, so that no lock is left among someone's files
    busy = UserError(
        f"{folder} is being written now by another command. Wait for that to end, stop it, or "
        f"choose another {flag}."
    )
    with _locked(folder, busy, flag) if isinstance(folder, Path) else _leased(folder, busy):
        refuse_foreign()
        yield


@contextmanager
def _locked(folder: Path, busy: UserError, flag: str) -> Iterator[None]:
    lock = filelock.FileLock(folder / storage.LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise busy from None
    except OSError as error:
        raise UserError(
            f"Cannot write {folder}: {error.strerror}. Choose another {flag}."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(folder: Location, busy: UserError) -> Iterator[None]:
    """Object stores have no locks. Whoever writes a lease and then lists no other holds the
    folder, and rewrites the lease to show that it is alive. No two clocks are compared."""
    lease = folder / f"{storage.LOCK}-{uuid.uuid4().hex}"
    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS) and not lost.is_set():
            with suppress(UserError):  # an outage, which the holder's own writes report
                if storage.exists(lease):
                    storage.write_bytes(lease, uuid.uuid4().bytes)
                else:
                    lost.set()

    renewer = threading.Thread(target=renew, daemon=True)
    with _witness(lease):
        try:
            _acquire(lease, busy)
            renewer.start()
            yield
        finally:
            released.set()
            if renewer.is_alive():
                renewer.join(LEASE_SECONDS)
            with suppress(UserError, OSError):  # it then expires
                storage.remove(lease, patience=RENEW_SECONDS)
            Path(_witness(lease).lock_file).unlink(missing_ok=True)
    require(
        not lost.is_set(),
        f"Another command took over {folder} while this one was suspended or cut off from the "
        "store, so it may hold the work of both. Run this again into a new folder.",
    )


def _witness(lease: Location) -> filelock.BaseFileLock:
    """Locked while the lease's holder lives. On its machine, nobody need wait for the expiry."""
    return filelock.FileLock(Path(tempfile.gettempdir(), f"crossreel{lease.name}"), blocking=False)


def _acquire(lease: Location, busy: UserError) -> None:
    folder = lease.parent
    while True:
        for name in storage.locks_in(folder):
            if _is_alive(folder / name):
                raise busy
            storage.remove(folder / name)
        storage.write_bytes(lease, b"")
        if set(storage.locks_in(folder)) <= {lease.name}:
            return
        storage.remove(lease)  # a tie: both step back, for different times
        time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS))


def _is_alive(lease: Location) -> bool:
    witness = _witness(lease)
    with suppress(OSError):  # which filelock's Timeout is
        if Path(witness.lock_file).exists():
            with witness:
                return False
    try:
        first, deadline = storage.read_bytes(lease), time.monotonic() + LEASE_SECONDS
        say(f"{lease.parent} is claimed. Watching for up to {LEASE_SECONDS:.0f} s if it is in use.")
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if storage.read_bytes(lease) != first:
                return True
    except FileNotFoundError:
        pass
    return False
