"""Files in a folder or an object store: atomic writes, retried reads, versioned JSON."""

import json
import os
import random
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import fsspec
import xxhash
from upath import UPath

from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.runtime.progress import logger

Location: TypeAlias = UPath | Path
Result = TypeVar("Result")

OUTAGE_SECONDS = 300
LOCK = ".lock"
_PERMANENT = (FileNotFoundError, UserError, ValueError, TypeError)
# By name, since the stores' packages are optional: botocore's, then google-auth's.
_NO_CREDENTIALS = re.compile("Credential|ProfileNotFound|SSO|TokenRetrieval")


def locate(name: str | Location) -> Location:
    """An absolute path or an fsspec URL, which means the same in every working directory."""
    try:
        path = UPath(name)
        if path.protocol in ("s3", "s3a") and "config_kwargs" not in path.storage_options:
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            path = UPath(path, config_kwargs={"max_pool_connections": 256} | own)  # s3fs gives 10
        return Path(path).expanduser().resolve() if isinstance(path, Path) else path
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{name}: {first_line(error)}. Use a folder, or install the store's fsspec package "
            "(s3fs, gcsfs)."
        ) from error


def user_cache() -> Path:
    """A folder that can be written to: a private temporary one where the usual one cannot."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    usual = Path(os.environ.get("CROSSREEL_CACHE") or caches / "crossreel")
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    spare = Path(tempfile.gettempdir(), f"crossreel-cache-{os.getuid()}")
    with suppress(OSError):
        spare.mkdir(0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():
            return spare
    raise UserError(f"Cannot write {usual}. Set CROSSREEL_CACHE to a folder that you can write to.")


def digest(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_of(*facts: Any) -> str:
    """A name for JSON-serialisable facts."""
    return digest(json.dumps(facts, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def file_state(path: Path) -> str:
    """A name that changes whenever the file does, without reading it."""
    status = path.stat()
    return digest_of(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _attempt(path: Location, action: Callable[[], Result], patience: float = 0) -> Result:
    """Run `action` on `path`, riding out an outage if that is in an object store."""
    if isinstance(path, Path):
        return action()
    deadline, pause = time.monotonic() + (patience or OUTAGE_SECONDS), 0.2
    while True:
        try:
            path.fs.invalidate_cache()  # other workers write here too
            return action()
        except _PERMANENT:
            raise
        except Exception as error:
            cause = first_line(error)
            if isinstance(error, PermissionError) or _NO_CREDENTIALS.search(type(error).__name__):
                remedy = "Give every node credentials for this store."
                raise UserError(f"{path}: {cause}. {remedy}") from error
            if time.monotonic() > deadline:
                raise UserError(f"{path}: the store did not answer ({cause}). Check it.") from error
            _warn_of_outage(path.anchor, minute=int(time.monotonic() / 60))
        time.sleep(random.SystemRandom().uniform(0, pause))
        pause = min(2 * pause, 5)


@cache
def _warn_of_outage(store: str, minute: int) -> None:
    logger.warning(f"{store} does not answer. Trying again for up to {OUTAGE_SECONDS} s.")


def exists(path: Location) -> bool:
    return _attempt(path, path.exists)


def names_in(folder: Location) -> list[str]:
    """The sorted names in `folder`, less locks and unfinished writes; none if it does not exist."""
    return [name for name in _list(folder) if not (name.endswith(".partial") or _is_lock(name))]


def locks_in(folder: Location) -> list[str]:
    return [name for name in _list(folder) if _is_lock(name)]


def _is_lock(name: str) -> bool:
    return name == LOCK or name.startswith(f"{LOCK}-")


def _list(folder: Location) -> list[str]:
    try:
        if isinstance(folder, Path):
            names = [path.name for path in folder.iterdir()]
        else:
            keys = _attempt(folder, lambda: folder.fs.ls(folder.path, detail=False))
            inside = [key for key in keys if key.rstrip("/") != folder.path.rstrip("/")]
            names = [key.rstrip("/").rpartition("/")[2] for key in inside]
    except FileNotFoundError:
        return []
    except NotADirectoryError as error:
        raise UserError(f"{folder} is a file. Name a folder.") from error
    return sorted(names)


def remove(path: Location, patience: float = 0) -> None:
    """Delete a file or a whole folder, if it exists."""
    if isinstance(path, Path) and path.is_dir():
        shutil.rmtree(path)
    elif isinstance(path, Path):
        path.unlink(missing_ok=True)
    else:
        _attempt(path, lambda: path.exists() and path.fs.rm(path.path, recursive=True), patience)


def remove_unfinished(folder: Location) -> None:
    """Delete what killed writers left. Only for a folder that no other process writes to."""
    if isinstance(folder, Path):
        for partial in folder.glob(".*.partial"):
            partial.unlink()


def read_bytes(path: Location) -> bytes:
    return _attempt(path, path.read_bytes)


def read_range(path: Location, offset: int, size: int) -> bytes:
    if not isinstance(path, Path):
        return _attempt(path, lambda: path.fs.cat_file(path.path, start=offset, end=offset + size))
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (half the cost of Path.open)
        return os.pread(file.fileno(), size, offset)


def size_of(path: Location) -> int:
    return _attempt(path, lambda: path.stat().st_size)


@contextmanager
def atomic_writer(path: Location) -> Iterator[IO[bytes]]:
    """A file that appears at `path` whole or not at all."""
    folder = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if isinstance(path, Path):
            partial.replace(path)
        else:
            _attempt(path, lambda: path.fs.put_file(str(partial), path.path))
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


def _cannot_write(path: Location, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. Make room there, or choose a place "
        "that you can write to."
    )


def append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise _cannot_write(path, error) from error


def write_bytes(path: Location, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)


def write_json(path: Location, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, (json.dumps(value, indent=indent) + "\n").encode())


def copy_files(source: Location, target: Location) -> None:
    """Copy all that `source` holds."""
    for name in names_in(source):
        if _attempt(source, (source / name).is_file):
            write_bytes(target / name, read_bytes(source / name))
        else:
            copy_files(source / name, target / name)


class Format:
    """A stored JSON document that carries its kind and version."""

    def __init__(self, kind: str, version: int, remedy: str) -> None:
        self.kind, self.version, self.remedy = kind, version, remedy

    def write(self, path: Location, fields: dict[str, Any], indent: int | None = 2) -> None:
        write_json(path, {"format": self.kind, "version": self.version, **fields}, indent)

    def read(self, path: Location) -> dict[str, Any]:
        try:
            fields = json.loads(read_bytes(path))
            kind, version = fields.pop("format"), int(fields.pop("version"))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UserError(f"{path} does not exist. {self.remedy}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or is not {self.kind}. {self.remedy}") from error
        require(kind == self.kind, f"{path} holds {kind}, not {self.kind}. {self.remedy}")
        require(
            version <= self.version,
            f"{path} has format version {version}, and this release reads up to {self.version}. "
            "Upgrade crossreel.",
        )
        return fields
