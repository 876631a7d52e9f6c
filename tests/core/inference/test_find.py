import errno
import json
import os
import shutil
from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

import crossreel
from crossreel.core.media.cut import write_clip
from crossreel.core.media.sampling import Sampling
from crossreel.core.media.video import read_frames
from crossreel.core.metrics.retrieval import label_precision
from crossreel.core.models.vmrnet.spans import Votes
from tests.core.media.numbered_videos import number_in, write


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_find_and_predict_give_the_windows_of_the_trainers_evaluation(trained, sources, tmp_path):
    run = trained("vmrnet", features__precision="auto")
    crossreel.predict(
        model=run,
        videos=sources / "videos",
        queries=sources / "val.jsonl",
        out=tmp_path / "p.jsonl",
    )
    finder = crossreel.Finder(run)
    for line, predicted in zip(
        lines_of(run / "predictions_val.jsonl"), lines_of(tmp_path / "p.jsonl"), strict=True
    ):
        found = finder.encode(sources / "videos" / line["vid"]).find(line["query"], top=10)
        for windows in (
            predicted["pred_relevant_windows"],
            [[m.start, m.end, m.score] for m in found],
        ):
            np.testing.assert_allclose(windows, line["pred_relevant_windows"], atol=0.011)


def test_a_model_offers_no_span_far_longer_than_it_was_trained_on(trained, sources):
    finder = crossreel.Finder(trained("vmrnet"))
    video = finder.encode(sources / "videos" / "val000.mp4")
    longest, arrays = finder.network.widths.longest, video.features.arrays
    finder.network.out.bias.data[..., Votes._fields.index("seconds")] = 100  # the longer the better
    repeated = {name: np.concatenate([rows] * 20) for name, rows in arrays.items()}
    pair = crossreel.Pair(repeated, finder.encode_queries(["a red ball"])[0])
    (found,) = finder.predictor.predict([(pair, float(len(pair)))], top=1)
    start, end, _ = found.windows[0]
    assert 0.9 * longest < end - start < 1.1 * longest < len(pair) / 5


def test_features_are_reused_until_the_file_changes(sources, tmp_path, monkeypatch):
    video = shutil.copy(sources / "videos" / "val000.mp4", tmp_path / "a.mp4")
    first = crossreel.find(video, "red ball", backbone=sources / "backbone")
    with monkeypatch.context() as patch:
        patch.delattr(Sampling, "read")
        assert crossreel.find(video, "red ball", backbone=sources / "backbone") == first
    before = video.stat()
    shutil.copy(sources / "videos" / "val001.mp4", video)
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert crossreel.find(video, "red ball", backbone=sources / "backbone") != first


def test_clips_and_timeline(sources, tmp_path):
    video, backbone = sources / "videos" / "val000.mp4", sources / "backbone"
    moments = crossreel.find(
        video,
        "red",
        backbone=backbone,
        top=2,
        clips=tmp_path / "clips",
        timeline=tmp_path / "t.png",
    )
    lengths = sorted(read_frames(clip, 1, 32).duration for clip in (tmp_path / "clips").iterdir())
    assert lengths == pytest.approx(
        sorted(moment.end - moment.start for moment in moments), abs=0.6
    )
    assert Image.open(tmp_path / "t.png").width > 1000


@pytest.mark.parametrize(
    "options", [{"sound": True, "turn": 90}, {"milliseconds": range(7300, 13300, 100)}]
)
def test_a_clip_holds_the_frames_of_its_window(tmp_path, options):
    with (tmp_path / "clip.mp4").open("wb") as out:
        write_clip(write(tmp_path / "a.mp4", **options), 2.31, 4.0, out)
    assert [number_in(jpeg) for jpeg in read_frames(tmp_path / "clip.mp4", 10, 64).jpegs] == [
        *range(23, 40)
    ]
    with av.open(tmp_path / "clip.mp4") as clip:
        assert len(clip.streams.audio) == ("sound" in options)


def test_find_replaces_no_file_that_it_did_not_write(sources, tmp_path):
    find = partial(
        crossreel.find, sources / "videos/val000.mp4", "red", backbone=sources / "backbone", top=1
    )
    for _ in range(2):
        find(clips=tmp_path / "clips", timeline=tmp_path / "own.png")
    (clip,) = (tmp_path / "clips").iterdir()
    clip.write_bytes(b"edited")
    find(clips=tmp_path / "clips")
    assert clip.read_bytes() == b"edited" and len([*clip.parent.iterdir()]) == 2
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    with pytest.raises(crossreel.UserError, match="is not a timeline"):
        find(timeline=tmp_path / "photo.png")


def test_a_full_disk_under_a_clip_is_named(sources, tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    video = crossreel.Finder(backbone=sources / "backbone").encode(sources / "videos/val000.mp4")
    moments = video.find("red", top=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(crossreel.UserError, match=r"Cannot write .*val000.*No space"):
        video.cut(moments, tmp_path)
    assert not list(tmp_path.iterdir())


def test_predict_never_overwrites_other_files(sources):
    with pytest.raises(crossreel.UserError, match="other than predictions"):
        crossreel.predict(
            videos=sources / "videos", queries=sources / "val.jsonl", out=sources / "val.jsonl"
        )


def test_a_model_refuses_another_backbone_and_accepts_a_moved_one(trained, sources, tmp_path):
    moved = shutil.copytree(sources / "backbone", tmp_path / "moved")
    assert (
        crossreel.Finder(trained("vmrnet"), moved)
        .encode(sources / "videos" / "val000.mp4")
        .find("red")
    )
    (moved / "config.json").write_text(
        (moved / "config.json").read_text().replace("quick_gelu", "gelu")
    )
    with pytest.raises(crossreel.UserError, match="differs"):
        crossreel.Finder(trained("vmrnet"), moved)


@pytest.mark.parametrize("texts", ["auto", "words"])
def test_the_saved_student_reproduces_the_test_figure_from_raw_files(trained, sources, texts):
    run = trained("icca", texts=texts)
    rows = [row for row in lines_of(sources / "pairs.jsonl") if row["split"] == "test"]
    encoder = crossreel.PairEncoder(run)
    labels = np.array([[name in row["labels"] for name in encoder.labels] for row in rows])
    images = encoder.encode_images(sources / row["image"] for row in rows)
    found = label_precision(
        images, labels, encoder.encode_texts(row["text"] for row in rows), labels
    )
    assert found.mean_average == pytest.approx(
        json.loads((run / "results.json").read_text())["test"]["i2t_mAP"], abs=1e-4
    )
