"""Where a backbone's files are, and a name for their content."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, first_line, require

DEFAULT_BACKBONE = "openai/clip-vit-base-patch32"
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHTS = "model*.safetensors"
# Some repositories, OpenAI's CLIP among them, have no safetensors on their main branch.
# transformers reads these with torch.load(weights_only=True), which builds only tensors.
_HUB_ONLY_WEIGHTS = "pytorch_model*.bin"


@dataclass(frozen=True)
class BackboneFiles:
    name: str
    folder: Path
    revision: str | None = None
    """The hub's commit."""

    @cached_property
    def content(self) -> str:
        """A digest of the weights, the preprocessing and the tokenizer, wherever they came from."""
        patterns = [
            *_SMALL_FILES,
            _WEIGHTS if any(self.folder.glob(_WEIGHTS)) else _HUB_ONLY_WEIGHTS,
        ]
        files = sorted(file for pattern in patterns for file in self.folder.glob(pattern))
        return storage.digest_of([(file.name, _remembered_digest(file)) for file in files])

    @property
    def identity(self) -> str:
        """A commit is the same on every machine, whichever of its files each has fetched."""
        return self.revision or self.content

    @property
    def config(self) -> dict[str, Any]:
        return json.loads((self.folder / "config.json").read_bytes())


def cannot_load(name: str, cause: str) -> UserError:
    return UserError(
        f"Cannot load the backbone '{name}': {cause}. Give --backbone a Hugging Face id, or a "
        "folder written by save_pretrained."
    )


def find_backbone(name: str, revision: str | None = None) -> BackboneFiles:
    """A folder, a URL of one, or a hub id. The hub is asked only for what is not on disk."""
    location = storage.locate(name)
    if not isinstance(location, Path):
        folder = storage.user_cache() / "backbones" / storage.digest_of(name)
        storage.copy_files(location, folder)
        return _from_folder(name, folder)
    if location.is_dir():
        return _from_folder(str(location), location)
    if name.startswith((".", "/", "~")):
        raise cannot_load(name, "there is no such folder")
    folder = _from_hub(name, revision)
    return BackboneFiles(name, folder, folder.name)


def _from_folder(name: str, folder: Path) -> BackboneFiles:
    if not (folder / "config.json").is_file():
        raise cannot_load(name, "it has no config.json")
    require(
        any(folder.glob(_WEIGHTS)),
        f"The backbone {name} has no model.safetensors, and pickled weights are never opened. "
        "Save it with save_pretrained.",
    )
    return BackboneFiles(name, folder)


def _remembered_digest(file: Path) -> str:
    """Weights take seconds to read, so read them once for each state of the file."""
    if file.suffix not in (".safetensors", ".bin"):
        return storage.file_digest(file)
    note = storage.user_cache() / "digests" / storage.file_state(file)
    if not note.exists():
        storage.write_bytes(note, storage.file_digest(file).encode())
    return note.read_text()


def _from_hub(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    def has_weights(folder: Path) -> bool:
        return any(folder.glob(_WEIGHTS)) or any(folder.glob(_HUB_ONLY_WEIGHTS))

    def is_whole(folder: Path) -> bool:
        """Another program may have fetched only the parts that it needed."""
        has_text = "text_config" in BackboneFiles(name, folder).config
        needed = ["preprocessor_config.json", *["tokenizer_config.json"] * has_text]
        return has_weights(folder) and all((folder / file).exists() for file in needed)

    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and is_whole(Path(cached).parent):
            return Path(cached).parent
        snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES)
        for weights in (_WEIGHTS, _HUB_ONLY_WEIGHTS):
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[weights]))
            if has_weights(folder):
                return folder
    except Exception as error:  # the hub client raises a dozen unrelated types
        raise cannot_load(name, first_line(error)) from error
    raise cannot_load(name, "it has no PyTorch weights")
