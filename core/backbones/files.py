"""Where a backbone's files are, and a name for their content."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, first_line, require

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
SMALL_FILES = ["*.json", "*.txt", "*.model"]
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

    def read(self, name: str | Path, optional: bool = False) -> Any:
        """One of the JSON files. An optional one that is absent is empty."""
        if optional and not (self.folder / name).exists():
            return {}
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise cannot_load(self.name, f"{Path(name).name}: {first_line(error)}") from error

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """The image processor's settings, if there is one."""
        nested = self.read("processor_config.json", optional=True).get("image_processor")
        return nested or self.read("preprocessor_config.json", optional=True)

    @cached_property
    def modules(self) -> list[tuple[str, Path]]:
        """The kind and folder of each stage of a sentence encoder. Other backbones have none."""
        listed = [] if self.preprocessing else self.read("modules.json", optional=True)
        try:
            stages = [(own["type"].split(".")[-1], PurePosixPath(own["path"])) for own in listed]
        except (KeyError, TypeError, AttributeError) as error:
            raise cannot_load(self.name, "modules.json must list types and paths") from error
        if any(path.is_absolute() or ".." in path.parts for _, path in stages):
            raise cannot_load(self.name, "modules.json names a path outside its folder")
        return [(kind, self.folder / path) for kind, path in stages]

    @property
    def model_folder(self) -> Path:
        """The one that transformers reads."""
        return self.modules[0][1] if self.modules else self.folder

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read(self.model_folder / "config.json")

    def matching(self, patterns: list[str]) -> list[Path]:
        folders = {self.folder, *(folder for _, folder in self.modules)}
        return sorted(file for own in folders for pattern in patterns for file in own.glob(pattern))

    @cached_property
    def content(self) -> str:
        """A digest of the weights, the preprocessing and the tokenizer, wherever they came from."""
        files = self.matching(
            [*SMALL_FILES, _WEIGHTS if self.matching([_WEIGHTS]) else _HUB_ONLY_WEIGHTS]
        )
        return storage.digest_of(
            [(file.relative_to(self.folder).as_posix(), _remembered_digest(file)) for file in files]
        )

    @property
    def identity(self) -> str:
        """A commit is the same on every machine, whichever of its files each has fetched."""
        return self.revision or self.content

    def has_weights(self) -> bool:
        may_be_pickled = self.revision and not self.modules
        patterns = [_WEIGHTS, _HUB_ONLY_WEIGHTS] if may_be_pickled else [_WEIGHTS]
        folders = [self.model_folder, *(own for kind, own in self.modules if kind == "Dense")]
        return all(any(any(own.glob(pattern)) for pattern in patterns) for own in folders)

    def is_whole(self) -> bool:
        """Another program may have fetched only the parts that it needed."""
        needed = [own / "config.json" for kind, own in self.modules if kind != "Normalize"]
        if self.modules or "text_config" in self.read("config.json", optional=True):
            needed.append(self.model_folder / "tokenizer_config.json")
        is_known = bool(self.modules or self.preprocessing)
        return is_known and self.has_weights() and all(file.exists() for file in needed)


def cannot_load(name: str, cause: str) -> UserError:
    return UserError(
        f"Cannot load the backbone '{name}': {cause}. Give --backbone a Hugging Face id, or a "
        "folder written by save_pretrained."
    )


def find_backbone(name: str, revision: str | None = None) -> BackboneFiles:
    """A folder, a URL of one, or a hub id. The hub is asked only for what is not on disk."""
    location = storage.locate(name)
    if not isinstance(location, Path):
        files = BackboneFiles(name, storage.user_cache() / "backbones" / storage.digest_of(name))
        storage.copy_files(location, files.folder)
    elif location.is_dir():
        files = BackboneFiles(str(location), location)
    elif name.startswith((".", "/", "~")):
        raise cannot_load(name, "there is no such folder")
    else:
        files = _from_hub(name, revision)
    if not (files.model_folder / "config.json").is_file():
        raise cannot_load(files.name, "it has no config.json")
    require(
        files.has_weights(),
        f"The backbone {files.name} lacks a model.safetensors, and pickled weights are never "
        "opened. Save it with save_pretrained.",
    )
    return files


def _remembered_digest(file: Path) -> str:
    """Weights take seconds to read, so read them once for each state of the file."""
    if file.suffix not in (".safetensors", ".bin"):
        return storage.file_digest(file)
    note = storage.user_cache() / "digests" / storage.file_state(file)
    if not note.exists():
        storage.write_bytes(note, storage.file_digest(file).encode())
    return note.read_text()


def _from_hub(name: str, revision: str | None) -> BackboneFiles:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    def snapshot(folder: Path) -> BackboneFiles:
        return BackboneFiles(name, folder, folder.name)

    def fetch(*patterns: str) -> BackboneFiles:
        return snapshot(
            Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
        )

    try:
        for marker in ("config.json", "modules.json"):
            cached = try_to_load_from_cache(name, marker, revision=revision)
            if isinstance(cached, str) and (files := snapshot(Path(cached).parent)).is_whole():
                return files
        files = fetch(*SMALL_FILES)
        stages = [(own / _WEIGHTS).relative_to(files.folder).as_posix() for _, own in files.modules]
        files = fetch(_WEIGHTS, *stages)
        return files if files.has_weights() or files.modules else fetch(_HUB_ONLY_WEIGHTS)
    except UserError:
        raise
    except Exception as error:  # the hub client raises a dozen unrelated types
        raise cannot_load(name, first_line(error)) from error
