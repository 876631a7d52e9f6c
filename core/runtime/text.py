"""A user's text file."""

import os
from functools import cache
from pathlib import Path

import webencodings

from crossreel.core.runtime.errors import UserError, require

MAX_FILE_BYTES = 2 << 30
_MEMORY_PER_BYTE = 10  # what parsed JSON takes
_NULS_IN_BINARY = 4
_NOT_TEXT = {
    ".tar .tgz .gz .bz2 .xz .zst .zip .7z .rar": "an archive. Unpack it, and give the file inside",
    ".xls .xlsb .ods .numbers": "a spreadsheet of a kind that is not read. Save it as .xlsx or CSV",
    ".pkl .pickle .pt .pth": "a pickle, which could run code. Save its contents as JSON or CSV",
    ".doc .docx .odt .rtf .pdf": "a formatted document. Save it as plain text",
}


@cache
def memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or no limit
        return physical


def require_room(path: Path, size: int) -> None:
    most = min(MAX_FILE_BYTES, memory_bytes() // _MEMORY_PER_BYTE)
    require(
        size <= most,
        f"{path} holds {size >> 20:,} MiB, and at most {most >> 20:,} MiB can be read on this "
        "machine. Split it.",
    )


def read_text(path: Path) -> str:
    """The file's text, with every kind of line end as a newline."""
    for suffixes, kind in _NOT_TEXT.items():
        require(path.suffix.lower() not in suffixes.split(), f"{path} is {kind}.")
    binary = f"{path} holds binary data, or UTF-16 with no byte-order mark. Give a UTF-8 text file."
    try:
        require_room(path, path.stat().st_size)
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        require(error.object.count(b"\0", 0, 4096) < _NULS_IN_BINARY, binary)
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text, and its encoding cannot be known. "
            "Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from error
    require(text.count("\0", 0, 4096) < _NULS_IN_BINARY, binary)
    return text.replace("\r\n", "\n").replace("\r", "\n")
