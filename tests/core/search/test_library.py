"""What a search finds."""

import shutil
from itertools import combinations

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import crossreel
from crossreel import Library, UserError
from crossreel.core.media.video import read_frame
from crossreel.core.search.hits import file_of
from crossreel.core.search.query import Query
from tests.core.search.libraries import names, results, subtitles, video, write_frames
from tests.helpers import TINY


def frame(path, seconds, out):
    out.write_bytes(read_frame(path, seconds, 224))
    return out


@pytest.mark.parametrize(
    "kinds", [("vmrnet",), ("dual_encoding",), ("dual_encoding", "vmrnet")], ids=str
)
def test_trained_models_index_videos_and_photos(trained, folder, tmp_path, decoded, kinds):
    models = dict(zip(("model", "moments"), map(trained, kinds), strict=False))
    first = video(folder / "a.mp4", 0, 20)
    crossreel.index(folder, out=tmp_path / "old", **models)
    photo = frame(video(folder / "b.mp4", 1, 20), 0.5, folder / "b.jpg")
    (folder / "broken.mp4").write_bytes(b"")
    decoded.clear()
    crossreel.index(folder, out=tmp_path / "old")
    assert sorted(decoded) == ["b.jpg", "b.mp4", "broken.mp4"]
    crossreel.index(folder, out=tmp_path / "new", **models)
    library = Library(tmp_path / "old")
    assert results(library) == results(tmp_path / "new")
    assert names(library) == {"a.mp4", "b.mp4", "b.jpg"}
    moment = next(hit for hit in library.search("red ball", 9) if file_of(hit) == str(first))
    assert bool(moment.concepts) == ("dual_encoding" in kinds)
    assert {file_of(hit)[-5:] for hit in library.search(photo, 2)} == {"b.jpg", "b.mp4"}


def test_hits_are_distinct_and_ordered_by_match(folder, update):
    video(folder / "a.mp4", 0, 60), video(folder / "b.mp4", 1, 60)
    library = Library(update())
    hits = library.search("red ball", 24)
    assert len(hits) > 4 and [h.match for h in hits] == sorted(
        (h.match for h in hits), reverse=True
    )
    for a, b in combinations(hits, 2):
        shared = min(a.end, b.end) - max(a.start, b.start)
        assert a.video != b.video or shared < min(a.end - a.start, b.end - b.start) / 2
    assert all(hit.match >= 0.5 for hit in library.search("red ball", all=True))


def test_a_picture_finds_every_time_that_its_scene_is_shown(folder, tmp_path, update):
    colours = np.array([[250, 0, 0], [0, 0, 250], [0, 250, 0]], np.uint8)
    scenes = np.tile(colours[[1, 0, 1, 2, 0, 1]].repeat(4, 0)[:, None, None], (1, 32, 32, 1))
    write_frames(folder / "a.mp4", scenes)
    for name, colour in zip(("red.png", "blue.tiff"), colours, strict=False):
        Image.new("RGB", (40, 30), tuple(colour)).save(folder / name)
    hits = crossreel.search(update(), str(folder / "red.png"), top=1, all=True)
    assert [
        (file_of(hit), getattr(hit, "start", None), getattr(hit, "end", None)) for hit in hits
    ] == [
        (str(folder / "red.png"), None, None),
        (str(folder / "a.mp4"), 4, 8),
        (str(folder / "a.mp4"), 16, 20),
    ]


def test_a_long_video_takes_one_place_on_the_shortlist(folder, tmp_path, update):
    for seed in range(6):
        video(folder / f"{seed}.mp4", seed)
    write_frames(folder / "long.mp4", np.full((1000, 32, 32, 3), 200, np.uint8))
    grey = frame(folder / "long.mp4", 0, tmp_path / "grey.jpg")
    assert len({hit.video for hit in crossreel.search(update(), grey, top=20)}) == 7


@pytest.mark.parametrize(
    "typed", ["nosuch.jpg", "My Photos/cat 1.JPG", "cat.jgp", "photos/cat.jpe", "./cat", "~/a.png "]
)
def test_a_mistyped_path_is_never_searched_as_a_sentence(typed):
    with pytest.raises(UserError, match="no such file"):
        Query.typed(typed)


@pytest.mark.parametrize("typed", ["node.js", "AC/DC", "a cat.", "amazon.com", "1.5", "a " * 900])
def test_a_sentence_is_not_taken_for_a_path(typed):
    assert Query.typed(typed).text == typed.strip()


def test_the_caller_is_told_of_a_cut_and_an_endless_query_is_refused(folder, update, capsys):
    video(folder / "a.mp4", 0)
    library = Library(update())
    assert library.search("ball " * 100) and "was cut" in capsys.readouterr().err
    assert library.search("ball") and "was cut" not in capsys.readouterr().err
    with pytest.raises(UserError, match="the limit is 2,000"):
        library.search("ball " * 1000)


def test_images_by_text_and_texts_by_image(trained, sources, tmp_path):
    folder = shutil.copytree(sources / "images", tmp_path / "images")
    lines = ["the red ball", "a blue ball", "white"]
    (folder / "notes.txt").write_text("\n\n".join(lines))
    crossreel.index(folder, out=tmp_path / "index", model=trained("icca"))
    encoder, images = crossreel.PairEncoder(trained("icca")), sorted(folder.glob("*.png"))
    scores = encoder.encode_texts(lines) @ encoder.encode_images(images).T
    library = Library(tmp_path / "index")
    assert library.search(lines[0])[0].image == str(images[scores[0].argmax()])
    assert library.search(str(images[0]))[0].text == lines[scores[:, 0].argmax()]
    assert all(0 <= hit.match <= 1 for hit in library.search(lines[0]))


def test_exported_vectors_answer_encoded_queries(folder, tmp_path, update):
    video(folder / "a.mp4", 0, 15), video(folder / "caf\udce9.mp4", 1)
    subtitles(folder / "a.srt", (1, 3, "the red ball"), (9, 11, "a blue ball"))
    photo = frame(folder / "a.mp4", 1, folder / "a.jpg")
    library, out = Library(update()), tmp_path / "vectors.parquet"
    for _ in range(2):
        crossreel.export(library.folder, out=out)
    rows = pq.read_table(out).to_pylist()
    assert [(r["kind"], r["file"][len(str(folder)) + 1 :], r["start"], r["end"]) for r in rows] == [
        ("video", "a.mp4", 0, 8),
        ("video", "a.mp4", 4, 12),
        ("video", "a.mp4", 8, 15),
        ("video", "caf\\xe9.mp4", 0, 8),
        ("image", "a.jpg", None, None),
        ("speech", "a.mp4", 1, 3),
        ("speech", "a.mp4", 9, 11),
    ]
    asked = library.encode_query("a blue ball")
    scores = [asked[row["kind"]] @ row["vector"] for row in rows]
    found = next(hit for hit in library.search("a blue ball", 99) if file_of(hit) == str(photo))
    assert scores[4] == pytest.approx(found.score, abs=1e-4)
    assert scores[6] > scores[5] and rows[6]["text"] == "a blue ball"
    with pytest.raises(UserError, match="not an earlier export"):
        crossreel.export(library.folder, out=photo)


def test_an_index_of_ready_features_follows_every_stream(backbone, tmp_path, capsys):
    rng, streams = np.random.default_rng(0), [tmp_path / "clip", tmp_path / "motion"]
    for stream, width in zip(streams, (64, 5), strict=True):
        stream.mkdir()
        for number in range(4):
            np.save(stream / f"{number}.npy", rng.normal(size=(20, width)))
    (tmp_path / "train.txt").write_text("".join(f"{n} 2 8##a red ball\n" for n in range(3)))
    (tmp_path / "val.txt").write_text("3 2 8##a blue ball\n")
    splits = {split: tmp_path / f"{split}.txt" for split in ("train", "val")}
    crossreel.prepare("moments", features=streams, fps=1, out=tmp_path / "data", **splits)
    places = {"data": tmp_path / "data", "run": tmp_path / "run", "backbone": backbone}
    crossreel.train("vmrnet", **TINY["vmrnet"] | places | {"epochs": 1})
    crossreel.index(streams[0], out=(out := tmp_path / "index"), model=tmp_path / "run")
    assert names(out) == {f"{number}.npy" for number in range(4)}
    np.save(streams[1] / "0.npy", rng.normal(size=(20, 5)))
    assert "0.npy" not in names(out)
    crossreel.index(streams[0], out=out)
    assert "1 encoded, 3 unchanged" in capsys.readouterr().err and "0.npy" in names(out)
