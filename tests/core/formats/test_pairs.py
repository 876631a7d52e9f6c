import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io

from crossreel import UserError
from crossreel.core.formats.features.mat_features import read_mat
from crossreel.core.formats.pair_sources import read_pairs


def seen(source, columns=None):
    return [(p.image, p.captions, p.labels, p.split) for p in read_pairs(source, columns)[0]]


def labels_of(write, *labels):
    rows = [{"image": f"{n}.jpg", "text": "t", "labels": own} for n, own in enumerate(labels)]
    return [row[2] for row in seen(write("a.json", rows))]


@pytest.mark.parametrize(
    "rows",
    [
        ([1, 0, 0], [0, 1, 1], [0, 0, 0]),
        ([1.0, -1.0, -1.0], [-1.0, 1.0, 1.0], None),
        ([True, False, False], [False, True, True], []),
        ("1;0;0", "0;1;1", ""),
        ("[1. 0. 0.]", "[0. 1. 1.]", "nan"),
        (0, [2, 1], None),
        ("0.0", "1|2", "N/A"),
        ({"0": 1, "1": 0}, {"1": True, "2": True}, {}),
    ],
)
def test_every_spelling_of_labels(write, rows):
    assert labels_of(write, *rows) == [["0"], ["1", "2"], []]


def test_class_numbers_are_not_taken_for_flags(write):
    assert labels_of(write, [0, 1], [1]) == [["0", "1"], ["1"]]
    assert labels_of(write, [0, 1], [1, 0]) == [["1"], ["0"]]
    for rows, message in [(([1, 0, 0], [0, 1]), "item 2"), (([0.9, 0.1],), "scores")]:
        with pytest.raises(UserError, match=message):
            labels_of(write, *rows)


def test_mapped_columns_and_a_column_for_each_class(write):
    path = write("a.csv", "pic,alt,cat,dog\na.jpg,t,0,1")
    assert seen(path, "image=pic,text=alt,labels=cat+dog") == [("a.jpg", ["t"], ["1"], "train")]
    with pytest.raises(UserError, match="'image' is missing; there is pic, alt, cat, dog"):
        seen(path)


def test_karpathys_splits(write):
    sentences = [{"tokens": ["a"], "raw": "A.", "sentid": 0}, {"tokens": ["b"], "raw": "B."}]
    images = [
        {"filepath": "val2014", "filename": f"{split}.jpg", "split": split, "sentences": sentences}
        for split in ("restval", "val", "test")
    ]
    assert seen(write("dataset_coco.json", {"images": images, "dataset": "coco"})) == [
        (f"{name}.jpg", ["A.", "B."], [], split)
        for name, split in [("restval", "train"), ("val", "val"), ("test", "test")]
    ]


def test_folders_name_their_splits(write, tmp_path):
    write("hub/train/metadata.jsonl", {"file_name": "1.png", "text": "a"})
    write("hub/test/metadata.csv", "file_name,caption\n1.png,b")
    assert seen(tmp_path / "hub") == [
        ("test/1.png", ["b"], [], "test"),
        ("train/1.png", ["a"], [], "train"),
    ]
    row = [{"image": "1.png", "text": "a"}]
    listed = seen(write("a.json", {"train": row, "database": row}))
    assert [pair[3] for pair in listed] == ["train", "database"]
    write("own/train.tsv", "filepath\ttitle\n1.png\ta")
    write("own/val.csv", "image,text\n2.png,b")
    assert seen(tmp_path / "own") == [("1.png", ["a"], [], "train"), ("2.png", ["b"], [], "val")]


def test_coco_and_flickr_captions_need_no_labels(write, tmp_path):
    document = {
        "info": {"description": "COCO"},
        "images": [{"id": 3, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 3, "id": 1, "caption": "t"}],
    }
    write("coco/annotations/captions_train2017.json", document)
    for source in (tmp_path / "coco", write("a.json", document), write("a.txt", "a.jpg#0\tt")):
        assert seen(source) == [("a.jpg", ["t"], [], "train")]
    write("coco/annotations/captions_val2014.json", document)
    with pytest.raises(UserError, match="2014 and 2017"):
        seen(tmp_path / "coco")


def test_dscmrs_names_and_their_siblings(tmp_path):
    def read(**more):
        arrays = {"img": np.ones((6, 4)), "txt": np.ones((6, 3)), "img_lab": np.arange(6) % 2}
        named = {f"{s}_{name}": a for s in ("train", "test") for name, a in arrays.items()}
        scipy.io.savemat(tmp_path / "a.mat", named | more)
        return read_mat([tmp_path / "a.mat"])

    parts = read(train_txt_lab=np.arange(6) % 2, class_names=np.ones(2))
    assert [(p.split, p.labels) for p in parts] == [
        (s, [["0"], ["1"]] * 3) for s in ("train", "test")
    ]
    for more, message in [
        ({"train_txt_lab": np.zeros(6)}, "the rows are not pairs"),
        ({"val_idx": np.arange(2)}, "val_idx is about the val split"),
        ({"test_img_lab": np.eye(6)}, "labels in one form"),
    ]:
        with pytest.raises(UserError, match=message):
            read(**more)


def test_a_v73_file_is_read_a_block_at_a_time(tmp_path):
    count = 12_000
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file["XAll"] = np.broadcast_to(np.arange(count, dtype="f4"), (1024, count))
        file["YAll"], file["LAll"] = np.ones((4, count)), np.ones((1, count))
    tracemalloc.start()
    (part,) = read_mat([tmp_path / "a.mat"])
    firsts = [part.images[start : start + 250][:, 0].copy() for start in range(0, count, 250)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(np.concatenate(firsts), np.arange(count))
    assert peak < (tmp_path / "a.mat").stat().st_size / 2
