"""Ready features, ready queries and transcripts, from `prepare` to `find`."""

import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

import crossreel
from crossreel import UserError
from crossreel.core import shards
from crossreel.core.data import streams
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.features import StoredFeatures, in_pieces
from crossreel.core.formats.features.feature_files import FeatureFiles, unit_rows
from crossreel.core.runtime import settings
from crossreel.core.runtime.compute.world import World
from crossreel.trainers.vmrnet import VMRNetConfig, VMRNetTask
from tests.helpers import TINY

VIDEOS, WIDTH = 24, 32


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    """Videos of 20 s at 1 fps. In `clip`, a moment's rows lie near its query. `slowfast` is as wide
    and tells as much, but is rotated, and some of its videos are a row short."""
    folder, rng = tmp_path_factory.mktemp("ready"), np.random.default_rng(0)
    rotation, rows = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0], []
    for name in ("clip", "slowfast", "text"):
        (folder / name).mkdir()
    for qid in range(VIDEOS):
        video, query, start = f"v{qid}_60.0_80.0", rng.normal(size=WIDTH), int(rng.integers(12))
        frames = 0.5 * rng.normal(size=(20, WIDTH))
        frames[start : start + 6] += query
        np.savez(folder / "clip" / f"{video}.npz", features=frames)
        np.save(folder / "slowfast" / f"{video}.npy", frames[: 20 - qid % 2] @ rotation)
        tokens = rng.normal(size=(3 + qid % 3, 10))
        np.savez(folder / "text" / f"qid{qid}.npz", last_hidden_state=tokens, pooler_output=query)
        line = {"qid": qid, "query": f"a red ball {qid}", "vid": video, "duration": 20}
        rows.append(line | {"relevant_windows": [[start, start + 6]]})
    write_lines(folder / "train.jsonl", rows[:18]), write_lines(folder / "val.jsonl", rows[18:])
    return folder


def prepare(ready, out, *names, kind="moments", **options):
    splits = {split: ready / f"{split}.jsonl" for split in ("train", "val")}
    given = {
        "features": [ready / name for name in names],
        "query_features": ready / "text",
        "fps": 1,
    }
    crossreel.prepare(kind, out=out, **splits | given | options)
    return out


def test_every_layout_gives_the_same_rows(tmp_path):
    rows = np.random.default_rng(0).integers(1, 9, (7, 6)).astype(np.float32)
    patches = np.concatenate([rows.reshape(7, 2, 1, 3), np.ones((7, 2, 4, 3))], 2)
    np.savez(tmp_path / "a.1.npz", features=rows, timestamps=np.arange(7.0))
    np.save(tmp_path / "b.npy", rows.astype(np.float16)[:, :, None, None])
    np.save(tmp_path / "c-cam-002.npy", patches)
    safetensors.numpy.save_file({"x": rows}, tmp_path / "d.safetensors")
    torch.save(torch.from_numpy(rows.T.copy()).bfloat16().T, tmp_path / "e.pt")
    with h5py.File(tmp_path / "all.hdf5", "w") as file:
        file.update({"v_f/c3d_features": rows, "g.avi": rows})
    for path, ids in ((tmp_path, ["a.1", "b.mp4", "c", "d", "e"]), (tmp_path / "all.hdf5", "fg")):
        files = FeatureFiles(path)
        for id_ in ids:
            np.testing.assert_array_equal(files.video(files.find(id_)), unit_rows(rows), id_)


def test_pickles_and_damaged_files_are_skipped_and_never_run(ready, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(ready / "clip", tmp_path / "clip")
    first, second, third = sorted(folder.iterdir())[:3]
    np.savez(first, features=np.array([Touch()], object))
    second.write_bytes(pickle.dumps(Touch()))
    third.unlink(), torch.save(Touch(), third.with_suffix(".pt"))
    data = Dataset(prepare(ready, tmp_path / "data", features=folder), "moments")
    assert set(data.manifest["skipped"]) == {first.stem, second.stem, third.stem}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fps", [None, 2, 5])
def test_a_wrong_rate_is_refused_with_the_likely_one(ready, tmp_path, fps):
    with pytest.raises(UserError, match=r"Give --fps 1\."):
        prepare(ready, tmp_path / "data", "clip", fps=fps)
    assert Dataset(prepare(ready, tmp_path / "data", "clip"), "moments").fps == 1


def test_with_no_durations_the_rate_is_asked_for_and_checked(ready, tmp_path):
    (tmp_path / "a.txt").write_text("v0_60.0_80.0 12 19##a\nv1_60.0_80.0 10 20##b\n")
    options = {"train": tmp_path / "a.txt", "val": None, "query_features": None}
    for fps, message in ((None, "Give --fps, their"), (5, r"Give --fps 1\.")):
        with pytest.raises(UserError, match=message):
            prepare(ready, tmp_path / "data", "clip", fps=fps, **options)


def test_one_video_at_another_rate_is_refused_or_stretched(ready, tmp_path):
    folder = shutil.copytree(ready / "clip", tmp_path / "clip")
    rows = np.load(folder / "v3_60.0_80.0.npz")["features"]
    np.savez(folder / "v3_60.0_80.0.npz", features=rows.repeat(3, 0))
    with pytest.raises(UserError, match="60 rows, which is 3 a second"):
        prepare(ready, tmp_path / "data", features=folder)
    data = Dataset(prepare(ready, tmp_path / "data", features=folder, stretch=True), "moments")
    (stored,) = StoredFeatures(data.shards).read_arrays(["v3_60.0_80.0"])
    np.testing.assert_allclose(stored["clip"], unit_rows(rows), atol=1e-3)


def test_a_shared_space_is_found_out_and_serves_zero_shot(ready, tmp_path):
    both = prepare(ready, tmp_path / "both", "slowfast", "clip")
    assert crossreel.evaluate(data=both, split="train")["MR-full-R1@0.5"] >= 90
    captions = prepare(ready, tmp_path / "captions", "slowfast", "clip", kind="captions")
    assert crossreel.evaluate(data=captions)["t2v_R@1"] == 100
    with pytest.raises(UserError, match="share no space"):
        crossreel.evaluate(data=prepare(ready, tmp_path / "rotated", "slowfast"))


@given(seed=st.integers(0, 2**32), topics=st.integers(2, 50))
def test_a_rotated_space_is_never_taken_for_shared(seed, topics):
    rng = np.random.default_rng(seed)
    queries = rng.normal(size=(topics, 64))[rng.permutation(200) % topics] + 3
    moments = queries + rng.normal(size=queries.shape)
    assert streams.share_a_space(queries, moments)
    assert not streams.share_a_space(queries, moments @ np.linalg.qr(rng.normal(size=(64, 64)))[0])


@pytest.mark.parametrize("names", [("clip", "slowfast"), ("slowfast",)], ids=str)
def test_a_model_of_ready_features_trains_evaluates_and_finds(ready, tmp_path, names):
    data, run = prepare(ready, tmp_path / "data", *names), tmp_path / "run"
    results = crossreel.train("vmrnet", **TINY["vmrnet"], data=data, run=run)
    assert crossreel.evaluate(data=data, model=run) == results["val"]
    line = json.loads((run / "predictions_val.jsonl").read_text().splitlines()[0])
    (file,) = (ready / names[0]).glob(f"{line['vid']}.*")
    best = crossreel.find(file, str(ready / "text" / f"qid{line['qid']}.npz"), model=run)[0]
    assert [best.start, best.end] == pytest.approx(line["pred_relevant_windows"][0][:2], abs=0.011)
    with pytest.raises(UserError, match="Prepare the data as the model's was"):
        crossreel.evaluate(data=prepare(ready, tmp_path / "other", "slowfast", "clip"), model=run)


@pytest.mark.parametrize("with_frames", [False, True])
@pytest.mark.parametrize("kind", ["vmrnet", "dual_encoding"])
def test_transcripts_are_a_stream_alone_or_beside_frames(
    sources, tiny, tmp_path, kind, with_frames
):
    videos, said = shutil.copytree(sources / "videos", tmp_path / "videos"), tmp_path / "said"
    said.mkdir()
    splits = {split: sources / f"{split}.jsonl" for split in ("train", "val")}
    for row in (json.loads(line) for file in splits.values() for line in file.open()):
        ((start, end),) = row["relevant_windows"]
        with (said / f"{row['vid']}.en.vtt").open("a") as file:
            file.write(f"00:{start:06.3f} --> 00:{end:06.3f}\n{row['query']}\n\n")
    data, run, encoder = tmp_path / "data", tmp_path / "run", sources / "backbone"
    options = {
        "videos": videos if with_frames else None,
        "transcripts": said,
        "fps": 1,
        "out": data,
    }
    crossreel.prepare("moments" if kind == "vmrnet" else "captions", **splits, **options)
    results = crossreel.train(kind, **tiny(kind, run, data=data, sentence_encoder=encoder))
    assert crossreel.evaluate(data=data, model=run) == results["val"]
    if kind == "vmrnet" and with_frames:
        line = json.loads((run / "predictions_val.jsonl").read_text().splitlines()[0])
        best = crossreel.find(videos / line["vid"], line["query"], model=run)[0]
        assert [best.start, best.end] == pytest.approx(
            line["pred_relevant_windows"][0][:2], abs=0.02
        )
    elif kind == "vmrnet":  # each query is said word for word, so even random weights find it
        assert crossreel.evaluate(data=data, backbone=encoder)["MR-full-R1@0.5"] >= 60


@given(rows=st.integers(1, 700), ends=st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_any_stretch_of_a_video_reads_back(tmp_path_factory, rows, ends):
    array, first = np.arange(2 * rows).reshape(rows, 2), min(int(min(ends) * rows), rows - 1)
    wanted = slice(first, max(int(max(ends) * rows), first + 1))
    stored = shards.write_shards(tmp_path_factory.mktemp("rows"), in_pieces("a", {"x": array}), 9)
    part, whole = StoredFeatures(stored).read_arrays(["a", "a"], [wanted, slice(None)])
    np.testing.assert_equal([part["x"], whole["x"]], [array[wanted], array])


def test_a_step_reads_a_bounded_stretch_of_a_three_hour_video(sources, tmp_path, monkeypatch):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows" / "talk.npy", np.random.default_rng(0).normal(size=(5400, 8)))
    rows = [
        {"query": "ball", "vid": "talk", "duration": 10800, "relevant_windows": [[at, at + 9]]}
        for at in (0, 333, 5000, 10791)
    ]
    train, data = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "data"
    crossreel.prepare_moments(features=tmp_path / "rows", train=train, out=data)
    options = {"data": data, "backbone": sources / "backbone"}
    task = VMRNetTask(settings.build(VMRNetConfig, [("test", options)], ""), World())
    task.prepare()
    for sample, row in enumerate(rows):
        for epoch in range(20):
            stretch, example = task._crop(sample, epoch)
            assert stretch.stop - stretch.start == example.frames == 512
            assert (
                np.add(example.query.windows, 2 * stretch.start).tolist() == row["relevant_windows"]
            )
