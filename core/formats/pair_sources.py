"""Image-text pairs with labels: manifests, and COCO's files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.text_files import parse_id, parse_text, reading
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.text import read_text

_COLUMNS = {
    "image": ("file", "filename", "file_name", "path", "image_path"),
    "text": ("captions", "caption", "sentence", "description"),
    "labels": ("label", "class", "classes", "category", "categories"),
    "split": (),
}
_SPLITS = {
    "train": ("", "training", "restval"),
    "val": ("valid", "validate", "validation", "dev"),
    "test": ("testing", "query"),
    "database": ("db", "retrieval", "gallery"),
}


@dataclass(slots=True)
class LabelledPair:
    image: str
    """A file, or with ready features the number of their row."""
    labels: list[str]
    split: str
    captions: list[str] = field(default_factory=list)
    place: str = ""


def parse_split(value: Any) -> str:
    name = str(value or "").strip().lower()
    for split, others in _SPLITS.items():
        if name == split or name in others:
            return split
    raise ValueError(f"the split '{value}' is none of {', '.join(_SPLITS)}")


def _labels(value: Any) -> list[str]:
    if isinstance(value, str):  # a cell: "a;b", "a|b", "a, b", or a list as pandas prints it
        value = [part.strip(" '\"") for part in re.split(r"[;,|]", value.strip().strip("[]"))]
    listed = value if isinstance(value, list) else [value]
    return sorted({parse_id(label, "label") for label in listed if label not in ("", None)})


def read_manifest(path: Path) -> list[LabelledPair]:
    """Rows of one image and split are one pair with several captions."""
    text = read_text(path)
    if text_files.is_json(path, text):
        rows = text_files.json_values(path, text)
    else:
        table = text_files.table_rows(path, text, _COLUMNS, ("image", "text", "labels"))
        rows = ((row.place, row.cells) for row in table)
    pairs: dict[tuple[str, str], LabelledPair] = {}
    for place, row in rows:
        with reading(place, "image, captions or text, and labels"):
            image, split = parse_id(row["image"], "image"), parse_split(row.get("split"))
            pair = pairs.setdefault((image, split), LabelledPair(image, [], split, place=place))
            pair.labels = sorted({*pair.labels, *_labels(row["labels"])})
            captions = row["captions"] if "captions" in row else row["text"]
            for caption in captions if isinstance(captions, list) and captions else [captions]:
                pair.captions.append(parse_text(caption, "text"))
    require(pairs, f"{path} holds no pairs. Check that it is the right file.")
    return list(pairs.values())


def coco_caption_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("captions_*.json"), *folder.glob("annotations/captions_*.json")])


def read_coco(caption_files: list[Path]) -> Iterator[LabelledPair]:
    """COCO's test labels are not public, so its val images are the test split here."""
    for captions_file in caption_files:
        instances_file = captions_file.with_name(
            captions_file.name.replace("captions_", "instances_")
        )
        captions, labels = defaultdict(list), defaultdict(set)
        with reading(str(instances_file), "COCO's categories and annotations"):
            instances = _document(instances_file)
            names = {category["id"]: category["name"] for category in instances["categories"]}
            for instance in instances["annotations"]:
                labels[instance["image_id"]].add(names[instance["category_id"]])
        with reading(str(captions_file), "COCO's images and annotations"):
            document = _document(captions_file)
            for note in document["annotations"]:
                captions[note["image_id"]].append(parse_text(note["caption"], "caption"))
            split = "train" if "train" in captions_file.name or len(caption_files) == 1 else "test"
            for image in document["images"]:
                file, id_ = image["file_name"], image["id"]
                if id_ in captions:
                    place = f"{captions_file}, image {id_}"
                    yield LabelledPair(file, sorted(labels[id_]), split, captions[id_], place)


def _document(path: Path) -> Any:
    return next(text_files.json_values(path, read_text(path)), (None, {}))[1]
