"""Pairs: prepared from manifests, .mat files and tars, then trained on and evaluated."""

import io
import json
import shutil
import tarfile
from itertools import permutations

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossreel
from crossreel import UserError
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.features import DeviceBudget
from crossreel.core.data.pairs import prepare_tars
from crossreel.core.data.pairs.features import PairFeatures, open_pairs
from crossreel.core.metrics.pairs import Embedded, pair_outcome, precisions
from crossreel.core.metrics.retrieval import chance_median_rank, chance_recall
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.world import World
from crossreel.core.shards.table import local_table
from crossreel.trainers.icca import ICCAConfig, PairTask
from tests.helpers import assert_same_weights, logged

SMALL = {"epochs": 1, "model": {"width": 16, "gcn_width": 16, "student_hidden": 16}}


@pytest.fixture
def rows(sources):
    return [json.loads(line) for line in (sources / "pairs.jsonl").read_text().splitlines()]


def prepare_rows(rows, sources, folder, **options):
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    crossreel.prepare_pairs(
        source=folder / "pairs.jsonl", images=sources, out=folder / "data", **options
    )
    return folder / "data"


def results_of(run):
    return json.loads((run / "results.json").read_text())


def mat_arrays():
    rng = np.random.default_rng(0)
    return (
        rng.random((30, 5)),
        rng.integers(0, 3, (30, 4)).astype(float),
        np.eye(3)[rng.integers(0, 3, 30)],
    )


def stored_pairs(source, out):
    crossreel.prepare_pairs(source=source, out=out)
    data = Dataset(out, "pairs")
    pairs = open_pairs(data, data.splits)
    features = PairFeatures(data, pairs, None, None, DeviceBudget(torch.device("cpu"), 0))
    return {
        name: (
            [row["labels"] for row in pairs.rows(name)],
            *(features.take(modality, split.images).tolist() for modality in ("image", "text")),
        )
        for name, split in pairs.splits.items()
    }


def test_every_mat_layout_gives_the_same_data(tmp_path):
    images, texts, labels = mat_arrays()
    scipy.io.savemat(tmp_path / "v5.mat", {"I_tr": images, "T_tr": texts, "L_tr": labels})
    (tmp_path / "apart").mkdir()
    apart = {
        "train_img": images.T,
        "train_txt": scipy.sparse.csc_matrix(texts),
        "train_lab": labels.argmax(1),
    }
    for name, array in apart.items():
        scipy.io.savemat(tmp_path / "apart" / f"{name}.mat", {name: array})
    with h5py.File(tmp_path / "v73.mat", "w", userblock_size=512) as file:
        file.update({"I_tr": images.T, "T_tr": texts.T, "L_tr": 2 * labels.T - 1})
    first, *others = (
        stored_pairs(tmp_path / name, tmp_path / f"{name}.out")
        for name in ("v5.mat", "apart", "v73.mat")
    )
    assert others == [first, first]
    assert {name: len(split[0]) for name, split in first.items()} == {"train": 27, "val": 3}
    scipy.io.savemat(tmp_path / "all.mat", {"XAll": images, "YAll": texts, "LAll": labels})
    assert set(stored_pairs(tmp_path / "all.mat", tmp_path / "all")) == {"train", "val", "test"}


def test_bad_mat_rows_are_counted_or_refused(tmp_path, capsys):
    images, texts, labels = mat_arrays()
    scipy.io.savemat(tmp_path / "short.mat", {"I_tr": images[1:], "T_tr": texts, "L_tr": labels})
    with pytest.raises(UserError, match=r"do not line up: I_tr is \(29, 5\)"):
        crossreel.prepare_pairs(source=tmp_path / "short.mat", out=tmp_path / "short")
    images[3, 0], labels[7] = np.nan, 0
    arrays = {
        f"{name}_{split}": a
        for split in ("tr", "te", "db")
        for name, a in zip("ITL", (images, texts, labels), strict=True)
    }
    scipy.io.savemat(tmp_path / "holes.mat", arrays)
    assert len(stored_pairs(tmp_path / "holes.mat", tmp_path / "holes")["test"][0]) == 29
    assert "train, row 4" in capsys.readouterr().err
    results = crossreel.train("icca", data=tmp_path / "holes", run=tmp_path / "run", **SMALL)
    assert 0 < results["test"]["i2t_mAP"] < 1


def test_csv_and_coco_give_the_same_pairs_as_json_lines(sources, rows, tmp_path):
    table = "".join(
        f"{r['image']};{r['text']};{', '.join(r['labels'])};{r['split'].upper()}\r\n" for r in rows
    )
    (tmp_path / "pairs.csv").write_text("\ufeffImage;Caption;Labels;Split\r\n" + table)
    crossreel.prepare_pairs(source=tmp_path / "pairs.csv", images=sources, out=tmp_path / "csv")
    expected = Dataset(sources / "icca", "pairs")
    assert Dataset(tmp_path / "csv", "pairs").fingerprint() == expected.fingerprint()

    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    for year, split in (("train2017", "train"), ("val2017", "test")):
        own = {id_: row for id_, row in enumerate(rows) if row["split"] == split}
        documents = {
            "captions": {
                "images": [{"id": id_, "file_name": row["image"][7:]} for id_, row in own.items()],
                "annotations": [
                    {"image_id": id_, "caption": row["text"]} for id_, row in own.items()
                ],
            },
            "instances": {
                "categories": [
                    {"id": name, "name": name} for row in rows for name in row["labels"]
                ],
                "annotations": [
                    {"image_id": i, "category_id": c} for i, r in own.items() for c in r["labels"]
                ],
            },
        }
        for name, document in documents.items():
            (tmp_path / "coco" / "annotations" / f"{name}_{year}.json").write_text(
                json.dumps(document)
            )
    (tmp_path / "coco" / "images").symlink_to(sources / "images")
    crossreel.prepare_pairs(source=tmp_path / "coco", out=tmp_path / "out")
    assert Dataset(tmp_path / "out", "pairs").rows("test") == expected.rows("test")


def test_copies_among_ready_features_stay_in_one_split(tmp_path):
    images, texts, labels = (np.repeat(own, 3, 0) for own in mat_arrays())
    scipy.io.savemat(tmp_path / "all.mat", {"XAll": images, "YAll": texts, "LAll": labels})
    splits = stored_pairs(tmp_path / "all.mat", tmp_path / "data").values()
    assert sorted(len({*map(tuple, own)}) for _, own, _ in splits) == [3, 3, 24]


def test_missing_images_are_named_together_and_count_as_misses(
    sources, rows, tiny, trained, tmp_path
):
    lost = [row | {"image": f"lost{n}.png"} for n, row in enumerate(rows[-9:])]
    with pytest.raises(UserError, match=r"9 of 67.*lost0.*lost1.*--max_skipped"):
        prepare_rows(rows + lost, sources, tmp_path)
    data = prepare_rows(rows + lost, sources, tmp_path, max_skipped=0.2)
    whole, halved = (
        results_of(trained("icca"))["test"],
        crossreel.evaluate(data=data, model=trained("icca")),
    )
    assert halved == pytest.approx({name: own / 2 for name, own in whole.items()}, abs=0.011)


def test_columns_of_other_names(sources, rows, tmp_path):
    renamed = [dict(zip(("a", "b", "c", "split"), row.values(), strict=True)) for row in rows]
    data = prepare_rows(renamed, sources, tmp_path, columns="image=a,text=b,labels=c")
    assert Dataset(data, "pairs").fingerprint() == Dataset(sources / "icca", "pairs").fingerprint()


@pytest.mark.parametrize("harm", [lambda b: b[:200] + bytes(len(b) - 200), lambda b: b[:9], None])
def test_a_damaged_or_deleted_table_is_made_again(harm):
    matrix = np.random.default_rng(0).random((40, 8))
    path = local_table("checked", 40, lambda: np.split(matrix, 4)).filename
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    np.testing.assert_array_equal(local_table("checked", 40, lambda: [matrix]), matrix)
    np.testing.assert_array_equal(local_table("checked", 40, list), matrix)


@given(st.integers(0, 999), st.lists(st.integers(1, 4), min_size=1, max_size=30))
def test_recalls_equal_the_usual_loop_and_are_the_means_of_their_samples(seed, counts):
    rng, owners = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    images, texts, captions = (
        rng.normal(size=(n, 3)) for n in (len(counts), len(counts), sum(counts))
    )
    split = Embedded(images, texts, captions, owners, rng.random((len(counts), 3)) < 0.4)
    outcome, scores = (
        pair_outcome(split, precisions(split, split, 5, 0), 5, []),
        captions @ images.T,
    )
    for k in (1, 5, 10):
        t2i = [owner in np.argsort(-row)[:k] for owner, row in zip(owners, scores, strict=True)]
        i2t = [image in owners[np.argsort(-row)[:k]] for image, row in enumerate(scores.T)]
        for name, hits in (("t2i", t2i), ("i2t", i2t)):
            assert outcome.metrics[f"{name}_R@{k}"] == pytest.approx(100 * np.mean(hits), abs=0.006)
    for name, values in outcome.by_query.items():
        assert values.mean() == pytest.approx(
            outcome.metrics[name], abs=1e-5 if "AP" in name else 0.006
        )


def test_a_caption_that_many_images_have_earns_no_more_than_chance():
    same = np.ones((100, 2))
    outcome = pair_outcome(Embedded(same, same, same, np.arange(100), same[:, :0]), {}, 5, [])
    assert [outcome.metrics[name] for name in ("t2i_R@1", "i2t_R@5", "i2t_R@10")] == [1, 5, 10]


def test_chance_is_the_mean_over_all_rankings():
    firsts = np.array([min(order.index(0), order.index(1)) + 1 for order in permutations(range(5))])
    for k in range(1, 8):
        expected = [np.mean(firsts <= k), 0, min(k / 5, 1)]
        assert chance_recall(5, np.array([2, 0, 1]), k) == pytest.approx(expected)
    assert chance_median_rank(5, np.array([2])) == np.median(firsts)


def test_evaluate_gives_a_runs_figures_and_the_untrained_model_is_zero_shot(sources, trained):
    run, places = trained("icca"), {"data": sources / "icca", "backbone": sources / "backbone"}
    results = results_of(run)
    assert crossreel.evaluate(data=places["data"], model=run) == results["test"]
    zero_shot = crossreel.evaluate(
        **places,
        split="val",
    )
    task = PairTask(ICCAConfig(**{name: str(path) for name, path in places.items()}), World())
    task.prepare()
    assert task.outcome(task.build_model().eval(), "val").metrics == zero_shot
    assert results["baselines"].keys() == {"zero-shot", "chance"}
    assert results["baselines"]["chance"]["test"]["t2i_R@5"] == round(100 * 5 / 9, 2)
    behind = zero_shot | {"mR": zero_shot["mR"] - 0.01, "i2t_mAP": 1, "t2i_mAP": 1}
    assert task.score(behind) < task.score(zero_shot)


def test_ready_features_are_scored_zero_shot_only_if_they_share_a_space(trained, tmp_path):
    rng = np.random.default_rng(0)
    images, noise = rng.normal(size=(2, 400, 8))
    for name, texts in (("near", images + 0.01 * noise), ("apart", noise)):
        arrays = {"XAll": images, "YAll": texts, "LAll": rng.integers(0, 3, 400)}
        scipy.io.savemat(tmp_path / f"{name}.mat", arrays)
        crossreel.prepare_pairs(source=tmp_path / f"{name}.mat", out=tmp_path / name)
    assert crossreel.evaluate(data=tmp_path / "near")["mR"] == 100
    with pytest.raises(UserError, match="share no space"):
        crossreel.evaluate(data=tmp_path / "apart")
    stored_pairs(write_mat(tmp_path), tmp_path / "narrow")
    crossreel.train("icca", data=tmp_path / "narrow", run=tmp_path / "run", **SMALL)
    with pytest.raises(UserError, match=r"widths \(5, 4\).*\(8, 8\)"):
        crossreel.evaluate(data=tmp_path / "near", model=tmp_path / "run")
    with pytest.raises(UserError, match="Prepare the data as the model's was"):
        crossreel.evaluate(data=tmp_path / "near", model=trained("icca"))


def write_mat(folder):
    scipy.io.savemat(
        folder / "plain.mat", dict(zip(("I_tr", "T_tr", "L_tr"), mat_arrays(), strict=True))
    )
    return folder / "plain.mat"


def test_pairs_with_no_labels_train_a_student_alone(sources, rows, tiny, tmp_path):
    bare = [{"image": r["image"], "captions": [r["text"]] * 2, "split": r["split"]} for r in rows]
    data, run = prepare_rows(bare, sources, tmp_path), tmp_path / "run"
    results = crossreel.train("icca", **tiny("icca", run, data=data, epochs=8, optimizer__lr=0.03))
    assert {row["phase"] for row in logged(run)} == {"student"} and "i2t_mAP" not in results["test"]
    trained_on, before = (
        crossreel.evaluate(data=data, split="train", **how)["mR"]
        for how in ({"model": run}, {"backbone": sources / "backbone"})
    )
    assert trained_on > before + 10
    crossreel.index(sources / "images", out=tmp_path / "index", model=run)
    assert len(crossreel.search(tmp_path / "index", "red ball", top=3)) == 3
    with pytest.raises(UserError, match="no training labels"):
        crossreel.train("icca", **tiny("icca", tmp_path / "b", data=data, model__pair_share=0))


def test_unknown_words_are_refused_and_cuts_reported(sources, trained, capsys):
    run = trained("icca", texts="words")
    assert crossreel.evaluate(data=sources / "icca", model=run) == results_of(run)["test"]
    with pytest.raises(UserError, match="knows no word of 'zebra'"):
        crossreel.PairEncoder(run).encode_texts(["zebra"])
    crossreel.PairEncoder(trained("icca")).encode_texts(["ball " * 99])
    assert "Texts cut to" in capsys.readouterr().err


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def members_of(rows, sources, *facts):
    members = {}
    for row in rows:
        key = row["image"].removesuffix(".png")
        members[f"{key}.json"] = json.dumps({name: row[name] for name in facts}).encode()
        members[f"{key}.png"] = (sources / row["image"]).read_bytes()
        members[f"{key}.txt"] = row["text"].encode()
    return members


def test_tars_train_like_their_manifest_and_are_not_copied(
    sources, rows, tiny, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(prepare_tars, "_PAIRS_PER_BLOCK", 7)
    for number in range(2):
        members = members_of(rows[29 * number :][:29], sources, "labels", "split")
        write_tar(tmp_path / f"{number:05d}.tar", members)
    data = tmp_path / "data"
    crossreel.prepare_pairs(source=tmp_path / "{00000..00001}.tar", out=data)
    assert not any(b"PNG" in file.read_bytes() for file in data.rglob("*.*"))
    results = crossreel.train("icca", **tiny("icca", tmp_path / "run", data=data))
    assert_same_weights(tmp_path / "run", trained("icca"))
    assert results["test"] == results_of(trained("icca"))["test"]
    pairs = open_pairs(Dataset(data, "pairs"), ["train"])
    write_tar(tmp_path / "00000.tar", members_of(rows[1:30], sources))
    with pytest.raises(UserError, match=r"00000\.tar has changed"):
        pairs.jpegs(np.arange(3))


def test_tars_are_split_by_name_or_by_content(sources, rows, tmp_path, capsys):
    for name, own in (("train/0", rows[:40]), ("train/1", rows[:40]), ("set-test-0", rows[39:])):
        write_tar(tmp_path / f"{name}.tar", members_of(own, sources))
    storage.copy_files(tmp_path, storage.locate("memory://tars"))
    crossreel.prepare_pairs(source="memory://tars", out=tmp_path / "data")
    data = Dataset(tmp_path / "data", "pairs")
    pairs = open_pairs(data, data.splits)
    assert {name: len(own) for name, own in pairs.splits.items()} == {
        "train": 72,
        "val": 8,
        "test": 19,
    }
    train, val = ({*pairs.contents(pairs.splits[name].images)} for name in ("train", "val"))
    assert not train & val and len(data.manifest["overlap"]["test"]) == 1
    assert [row["captions"] for row in pairs.rows("test")] == [[row["text"]] for row in rows[39:]]
    assert len({*pairs.jpegs(pairs.splits["val"].images)}) == 4
    assert "72 train, 8 val, 19 test" in capsys.readouterr().err


def test_bad_tars_are_refused_and_bad_samples_listed(sources, rows, tmp_path):
    def prepare(source):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        crossreel.prepare_pairs(source=source, out=tmp_path / "data")

    tar, image = tmp_path / "0.tar", (sources / rows[0]["image"]).read_bytes()
    faulty = {"a.jpg": b"no picture", "a.txt": b"x", "b.png": image, "c.pyd": b"cos\nsystem"}
    write_tar(tar, members_of(rows[:5], sources) | faulty)
    prepare(tar)
    assert [name[-1] for name in Dataset(tmp_path / "data", "pairs").manifest["skipped"]] == [
        *"abc"
    ]
    with tarfile.open(tar) as whole:
        between_samples = whole.getmembers()[6].offset
    (tmp_path / "cut.tar").write_bytes(tar.read_bytes()[:between_samples])
    for source, cause in (
        (tmp_path / "cut.tar", "breaks off"),
        (tmp_path / "{0..1}.tar", r"1\.tar does not exist"),
        (tmp_path / "0.tar.gz", "compressed"),
        ("pipe:cat 0.tar", "none is run"),
    ):
        with pytest.raises(UserError, match=cause):
            prepare(source)
