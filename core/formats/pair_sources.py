"""Image-text pairs, with or without labels: manifests, Hugging Face's folders and COCO's files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.columns import SPLIT_NAMES, Columns, Schema
from crossreel.core.formats.records import Records
from crossreel.core.formats.splits import metadata_files, parse_split, split_named
from crossreel.core.formats.text_files import parse_id, parse_text, parse_texts, reading
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.text import read_text

PAIRS = Schema(
    {
        "image": (
            "image",
            "file filename path image_path",
            "filepath image_file image_name img img_path photo picture",
            "image_id",
        ),
        "text": (
            "captions",
            "text",
            "caption sentence description",
            "texts sentences descriptions raw comment",
            "title alt_text prompt",
        ),
        "labels": (
            "labels",
            "label class classes category categories",
            "label_name class_name category_name tags tag concepts",
            "label_id label_ids class_id category_id",
        ),
        "split": SPLIT_NAMES,
    },
    file="image",
    text="text",
)
_MANIFESTS = (".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
_NO_LABEL = frozenset(["", "nan", "null", "n/a", "#n/a", "<na>"])
_NUMBER = r"-?\d+\.?\d*"


@dataclass(slots=True)
class LabelledPair:
    image: str
    """A file, or with ready features the number of their row."""
    labels: list[str]
    """May be empty."""
    split: str
    captions: list[str] = field(default_factory=list)
    place: str = ""


def read_pairs(source: Path, columns: str | None = None) -> tuple[list[LabelledPair], Path]:
    """The pairs of a manifest or a folder, and the folder in which to look for their images."""
    folder = source if source.is_dir() else source.parent
    if coco := [file for file in coco_caption_files(folder) if source in (folder, file)]:
        require(not columns, f"{source} is in COCO's form, which has no columns. Drop --columns.")
        with text_files.within_memory(source):
            return list(read_coco(coco)), folder.parent if folder.name == "annotations" else folder
    if not source.is_dir():
        return read_manifest(source, columns), folder
    return _read_manifests(source, metadata_files(source) or _manifests_in(source), columns), folder


def read_manifest(path: Path, columns: str | None = None) -> list[LabelledPair]:
    return _read_manifests(path, [(path, "", "")], columns)


def _manifests_in(folder: Path) -> list[tuple[Path, str, str]]:
    """The folder's one manifest, or one for each split: train.csv, val.csv and so on."""
    visible = [file for file in sorted(folder.iterdir()) if not file.name.startswith((".", "~$"))]
    files = [file for file in visible if file.suffix.lower() in _MANIFESTS]
    files = files or [file for file in visible if file.suffix.lower() == ".json"]
    if len(files) == 1:
        return [(files[0], "", "")]
    splits = [split_named(file.stem) for file in files]
    require(
        files and all(splits) and len(set(splits)) == len(splits),
        f"{folder} holds {', '.join(file.name for file in files[:5]) or 'no manifest'}. Give "
        "--source the manifest itself, or a folder with one manifest, one for each split, "
        ".mat files or COCO's captions_*.json.",
    )
    return [(file, "", split) for file, split in zip(files, splits, strict=True)]


def _read_manifests(
    source: Path, files: list[tuple[Path, str, str]], columns: str | None
) -> list[LabelledPair]:
    """Rows of one image and split are one pair with several captions."""
    mapping = Columns(PAIRS, columns)
    pairs: dict[tuple[str, str], LabelledPair] = {}
    labelled: list[tuple[LabelledPair, list[str], str]] = []
    with text_files.within_memory(source):
        for file, prefix, file_split in files:
            records = Records(file, mapping)
            for place, fields, _ in records:
                with reading(place, "an image, its text, and perhaps labels and a split"):
                    image = prefix + parse_id(fields["image"], "image")
                    split = parse_split(fields.get("split")) or file_split or "train"
                    pair = pairs.setdefault(
                        (image, split), LabelledPair(image, [], split, [], place)
                    )
                    pair.captions += parse_texts(fields["text"] or "", "text", records.is_table)
                    if labels := parse_labels(fields.get("labels")):
                        labelled.append((pair, labels, place))
    require(pairs, f"{source} holds no pairs. Check that it is the right file.")
    mapping.require_all_seen(file for file, _, _ in files)
    one_hot = _is_one_hot(labelled)
    for pair, labels, _ in labelled:
        names = [str(n) for n, flag in enumerate(labels) if flag == "1"] if one_hot else labels
        pair.labels = sorted({*pair.labels, *names})
    return list(pairs.values())


def parse_labels(value: Any) -> list[str]:
    """A row's labels as written, in order."""
    if isinstance(value, tuple):  # several columns
        return [label for cell in value for label in parse_labels(cell)]
    if isinstance(value, dict):
        flags = {name: _label(flag) for name, flag in value.items()}
        if not {*flags.values()} <= {"0", "1"}:
            raise ValueError("labels in an object must each be true or false")
        return [name for name, flag in flags.items() if flag == "1"]
    value = text_files.unpacked(value)
    if isinstance(value, str):  # a cell: "a;b", "a|b", "a, b", or numbers as NumPy prints them
        cell = value.strip().strip("[]")
        numbers = re.fullmatch(rf"\s*{_NUMBER}(\s+{_NUMBER})+\s*", cell)
        parts = cell.split() if numbers else re.split(r"[;,|]", cell)
        value = [part.strip(" '\"") for part in parts]
    labels = [_label(label) for label in (value if isinstance(value, list) else [value])]
    if len(labels) > 1 and any(re.fullmatch(r"0\.\d+", label) for label in labels):
        raise ValueError("the labels are scores; give class names, or a 0 or 1 for each class")
    return [label for label in labels if label.lower() not in _NO_LABEL]


def _label(value: Any) -> str:
    text = "" if value is None else str(value).strip()
    if isinstance(value, list | dict):
        raise ValueError(f"the label {text:.40} is neither a name nor a number")
    if re.fullmatch(r"-?\d+\.0*", text):
        return text.partition(".")[0]
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def _is_one_hot(labelled: list[tuple[LabelledPair, list[str], str]]) -> bool:
    """Whether the rows hold a flag for each class. As names, 0 and 1 would match everything."""
    widths = [len(row) if {*row} <= {"-1", "0", "1"} else 0 for _, row, _ in labelled]
    width = max(widths, default=0)
    if width > 1 and min(widths) == width:
        return True
    for (_, row, place), own in zip(labelled, widths, strict=True):
        if width > 2 and own != width:
            raise UserError(
                f"{place}: the labels are {', '.join(row[:9])}, but other rows have a 0 or 1 for "
                f"each of {width} classes. Write every row the same way."
            )
    return False


def coco_caption_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("captions_*.json"), *folder.glob("annotations/captions_*.json")])


def read_coco(caption_files: list[Path]) -> Iterator[LabelledPair]:
    """COCO's test labels are not public, so its val images are the test split here."""
    years = {year for file in caption_files for year in re.findall(r"20\d\d", file.name)}
    require(
        len(years) < 2,
        f"{caption_files[0].parent} holds COCO's {' and '.join(sorted(years))} captions, which "
        "split the same images differently. Keep one year's.",
    )
    has_test = any("test" in file.name for file in caption_files)
    for captions_file in caption_files:
        labels = _coco_labels(captions_file.with_name(f"instances_{captions_file.name[9:]}"))
        split = "val" if has_test and "val" in captions_file.name else "test"
        split = "train" if "train" in captions_file.name or len(caption_files) == 1 else split
        with reading(str(captions_file), "COCO's images and annotations"):
            document, captions = _document(captions_file), defaultdict(list)
            for note in document["annotations"]:
                captions[note["image_id"]].append(parse_text(note["caption"], "caption"))
            for image in document["images"]:
                file, id_ = image["file_name"], image["id"]
                if id_ in captions:
                    place = f"{captions_file}, image {id_}"
                    yield LabelledPair(file, sorted(labels[id_]), split, captions[id_], place)


def _coco_labels(instances_file: Path) -> dict[Any, set[str]]:
    labels: dict[Any, set[str]] = defaultdict(set)
    if not instances_file.exists():
        say(f"There is no {instances_file}, so these images have no labels.")
        return labels
    with reading(str(instances_file), "COCO's categories and annotations"):
        instances = _document(instances_file)
        names = {category["id"]: category["name"] for category in instances["categories"]}
        for instance in instances["annotations"]:
            labels[instance["image_id"]].add(names[instance["category_id"]])
    return labels


def _document(path: Path) -> Any:
    def without_outlines(item: dict[str, Any]) -> dict[str, Any]:  # most of an instances file
        item.pop("segmentation", None)
        return item

    return next(text_files.json_values(path, read_text(path), without_outlines), (None, {}))[1]
