import json
import re
import shutil

import av
import numpy as np
import pytest

import crossreel
from crossreel import UserError
from crossreel.core.data import dataset, frame_shards
from crossreel.core.data.dataset import Dataset
from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.media.listing import MediaFolder
from tests.core.media.numbered_videos import add_silence


@pytest.fixture
def videos(sources, tmp_path):
    return shutil.copytree(sources / "videos", tmp_path / "videos")


def prepare(sources, videos, out, **options):
    splits = {split: sources / f"{split}.jsonl" for split in ("train", "val", "test")}
    crossreel.prepare_moments(videos=videos, out=out, fps=1, **splits | options)
    return Dataset(out, "moments")


def test_ids_name_files_in_any_spelling(tmp_path):
    for name in ("a/b/Clip 1.5.MP4", "cafe\u0301.mkv", "x/same.mp4", "y/same.mp4", "007.avi"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folder = MediaFolder(tmp_path)
    for id_ in (
        "Clip 1.5",
        "Clip 1.5.mp4",
        "Clip 1.5.MP4",
        "a\\b\\Clip 1.5",
        f"{tmp_path}/a/b/Clip 1.5.MP4",
    ):
        assert folder.find(id_, "") == "a/b/Clip 1.5.MP4"
    assert folder.find("caf\u00e9", "") == "cafe\u0301.mkv"
    assert folder.find("y/same", "") == "y/same.mp4"
    for id_, message in (("same", "could be"), ("7", "zeros of '007'"), ("../007.avi", "no file")):
        with pytest.raises(UserError, match=message):
            folder.find(id_, "")


def test_missing_videos_are_named_together_and_count_as_skipped(sources, videos, tmp_path):
    (videos / "train001.mp4").unlink(), (videos / "val002.mp4").unlink()
    with pytest.raises(UserError, match=r"train001: no file.*train\.jsonl, line 5.*val002: no"):
        prepare(sources, videos, tmp_path / "data", max_skipped=0)
    assert not (tmp_path / "data").exists()
    assert list(prepare(sources, videos, tmp_path / "data").manifest["skipped"]) == [
        "train001",
        "val002",
    ]


def test_annotations_of_another_cut_are_not_laid_on_a_video(sources, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"vid": "val000", "query": "x", "duration": 4, "relevant_windows": [[1, 3]]}'
    )
    data = prepare(sources, sources / "videos", tmp_path / "data", val=tmp_path / "a.jsonl")
    assert "says 4 s" in data.manifest["skipped"]["val000.mp4"] and "val000.mp4" not in data.videos


def test_copies_stay_on_one_side_of_a_carved_split(videos, tmp_path):
    for file in sorted(videos.iterdir()):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    rows = "".join(f"{file.stem},x,1,5\n" for file in videos.iterdir())
    (tmp_path / "a.csv").write_text("video,query,start,end\n" + rows)
    crossreel.prepare_moments(videos=videos, train=tmp_path / "a.csv", out=tmp_path / "data")
    data = Dataset(tmp_path / "data", "moments")
    train, val = (
        {re.split(r"[ .]", q.video)[0] for q in data.queries(s)} for s in ("train", "val")
    )
    assert len(val) == 2 and train.isdisjoint(val)


def test_a_resumed_prepare_sees_replaced_and_repaired_files_and_bars_a_second_one(
    sources, videos, tmp_path, monkeypatch
):
    def try_another_then_stop(*given, **options):
        with pytest.raises(UserError, match="being written now"):
            prepare(sources, videos, tmp_path / "data")
        raise KeyboardInterrupt

    (videos / "train001.mp4").write_bytes(b"still being copied")
    shutil.copy(videos / "val001.mp4", videos / "train002.mp4")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset, "finish", try_another_then_stop)
        prepare(sources, videos, tmp_path / "data")
    shutil.copytree(sources / "videos", videos, dirs_exist_ok=True)
    resumed = prepare(sources, videos, tmp_path / "data")
    assert resumed.fingerprint() == Dataset(sources / "vmrnet", "moments").fingerprint()


def test_an_existing_folder_is_never_overwritten(sources):
    for out in (sources / "vmrnet", sources / "videos"):
        with pytest.raises(UserError, match="never overwritten"):
            prepare(sources, sources / "videos", out)


def test_unreadable_videos_are_listed_and_their_queries_miss(sources, videos, tiny, tmp_path):
    (videos / "train001.mp4").write_bytes(b"")
    (videos / "train002.mp4").write_bytes(b"not a video" * 99)
    with av.open(videos / "val001.mp4", "w") as container:
        add_silence(container, 1)
    skipped = prepare(sources, videos, tmp_path / "data").manifest["skipped"]
    assert list(skipped) == ["train001.mp4", "train002.mp4", "val001.mp4"]
    assert "empty" in skipped["train001.mp4"] and "no video stream" in skipped["val001.mp4"]

    results = crossreel.train("vmrnet", **tiny("vmrnet", tmp_path / "run", data=tmp_path / "data"))
    predictions = tmp_path / "run" / "predictions_val.jsonl"
    lines = [json.loads(line) for line in predictions.read_text().splitlines()]
    assert [not line["pred_relevant_windows"] for line in lines] == [False] * 4 + [True] * 4 + [
        False
    ] * 4
    assert results["val"] == crossreel.evaluate(
        predictions=predictions, annotations=sources / "val.jsonl"
    )


def test_too_many_failures_stop_it_and_it_resumes_after_repair(
    sources, videos, tmp_path, monkeypatch
):
    for number in range(4, 8):
        (videos / f"train00{number}.mp4").write_bytes(b"")
    with pytest.raises(UserError, match="Too many files"):
        prepare(sources, videos, tmp_path / "data")
    shutil.copytree(sources / "videos", videos, dirs_exist_ok=True)
    read, decoded = frame_shards.Sampling.read, []
    monkeypatch.setattr(
        frame_shards.Sampling, "read", lambda *given: (decoded.append(given), read(*given))[1]
    )
    resumed = prepare(sources, videos, tmp_path / "data")
    assert len(decoded) == 9
    assert resumed.fingerprint() == Dataset(sources / "vmrnet", "moments").fingerprint()


def test_faulty_windows_and_leaks_are_reported_by_line(sources, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(
        "val000 5 2##a\nval000 2 2##b\nval000 900 901##c\nval000 1 900##d\n"
    )
    data = prepare(sources, sources / "videos", tmp_path / "data", train=tmp_path / "a.txt")
    faults = data.manifest["faulty_windows"]
    for line, fault in enumerate(["reversed", "empty", "out-of-range", "overrunning"], 1):
        assert len(faults[fault]) == 1 and f"line {line}:" in faults[fault][0]
    assert data.rows("train")[3]["relevant_windows"] == [[1, 900]]
    assert "In both train and val" in capsys.readouterr().err


def test_bigfile_frames_are_grouped_in_order_and_train(tmp_path):
    ids = [f"my_video{video}_{frame}" for frame in (10, 2, 1) for video in range(12)]
    features = np.random.default_rng(0).random((len(ids), 6), np.float32)
    features.tofile(tmp_path / "feature.bin")
    (tmp_path / "id.txt").write_text(" ".join(ids))
    (tmp_path / "shape.txt").write_text(f"{len(ids)} 6")
    (tmp_path / "c.txt").write_text(
        "".join(f"my_video{v}#enc#0 a dog number{v}\n" for v in range(12))
    )
    crossreel.prepare_captions(videos=tmp_path, train=tmp_path / "c.txt", out=tmp_path / "data")
    (stored,) = Dataset(tmp_path / "data", "captions").shards.read_arrays(["my_video3"])[0].values()
    np.testing.assert_array_equal(stored, unit_rows(features[[27, 15, 3]]))
    results = crossreel.train(
        "dual_encoding", data=tmp_path / "data", run=tmp_path / "run", epochs=1
    )
    assert "t2v_R@1" in results["val"]
