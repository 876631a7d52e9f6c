"""What is asked: a sentence, or a picture."""

import os
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from crossreel.core.formats.text_files import parse_text, reading
from crossreel.core.media.listing import IMAGE_SUFFIXES
from crossreel.core.runtime.errors import require

MAX_CHARACTERS = 2000


@dataclass
class Query:
    text: str = ""
    picture: Path | None = None
    top: int = 5
    all: bool = False
    """Every distinct hit that probably matches, instead of the `top` best."""
    notes: list[str] = field(default_factory=list)
    """What the caller should be told beside the hits."""

    def __post_init__(self) -> None:
        require(self.top >= 1, "--top must be at least 1.")
        if self.picture:
            return
        require(self.text.strip(), "The query is empty. Give a sentence.")
        require(
            len(self.text) <= MAX_CHARACTERS,
            f"The query has {len(self.text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Describe one moment in a sentence.",
        )
        with reading("The query", "a sentence"):
            self.text = parse_text(self.text, "query")

    @classmethod
    def typed(cls, typed: str | Path, top: int = 5, all: bool = False) -> "Query":
        """A path stands for the picture there."""
        name = os.path.expanduser(str(typed).strip())  # noqa: PTH111 (a sentence is no error)
        is_file = os.path.isfile(name)  # noqa: PTH113
        if not (isinstance(typed, Path) or names_a_picture(name) or (is_file and "/" in name)):
            return cls(str(typed), None, top, all)
        require(
            is_file,
            f"{name[:200]} looks like the path of a picture, and there is no such file. Correct "
            "the path, or write a sentence that does not end like a file's name.",
        )
        return cls("", Path(name), top, all)

    def encode_text(self, encoder: Any, searched: str = "pictures") -> Any:
        ((arrays, was_cut),) = encoder.encode_texts([self.text])
        if was_cut:
            self.notes.append(
                f"The query was cut to its first {encoder.max_tokens} tokens to search {searched}."
            )
        return arrays


def names_a_picture(text: str) -> bool:
    """Also where its extension is mistyped or left out."""
    suffix = re.search(r"(?<=\S)\.\w{2,5}$", text.lower())
    if suffix and suffix[0] in IMAGE_SUFFIXES | {".gif"}:
        return True
    if text.startswith(("./", "../", "~/")) or re.fullmatch(r"/\S+/\S+", text):
        return True
    is_one_name = " " not in text or "/" in text
    return bool(suffix and is_one_name and get_close_matches(suffix[0], IMAGE_SUFFIXES, 1, 0.75))
