"""A user's text file."""

from pathlib import Path

import webencodings

from crossreel.core.runtime.errors import UserError, require

MAX_FILE_BYTES = 2 << 30


def read_text(path: Path) -> str:
    """The file's text, with every kind of line end as a newline."""
    try:
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 2 GiB. Split it.")
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text, and its encoding cannot be known. "
            "Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
