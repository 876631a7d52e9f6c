import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import crossreel
from crossreel import Library, UserError
from crossreel.core.media.sampling import Sampling
from crossreel.core.search import index, shortlist
from crossreel.core.search.server import create_app, open_server
from crossreel.core.search.store import IndexedFile, Store
from crossreel.core.shards import Sample
from tests.core.media.numbered_videos import write


@pytest.fixture
def folder(sources, tmp_path):
    shutil.copytree(
        sources / "videos", tmp_path / "videos", ignore=shutil.ignore_patterns("train*")
    )
    return tmp_path / "videos"


@pytest.fixture
def decoded(monkeypatch):
    names, read = [], Sampling.read
    monkeypatch.setattr(
        Sampling, "read", lambda *given: (names.append(given[1].name), read(*given))[1]
    )
    return names


def results(out, query="the red ball moves left"):
    return [
        (hit.video, hit.start, hit.end, round(hit.score, 4))
        for hit in Library(out).search(query, 50)
    ]


@pytest.mark.parametrize(
    "kinds", [(), ("vmrnet",), ("dual_encoding",), ("dual_encoding", "vmrnet")], ids=str
)
def test_an_updated_index_equals_a_new_one(sources, trained, folder, tmp_path, decoded, kinds):
    models = dict(zip(("model", "moments"), map(trained, kinds), strict=False)) or {
        "backbone": sources / "backbone"
    }
    crossreel.index(folder, out=tmp_path / "old", **models)
    (folder / "val000.mp4").unlink()
    shutil.copy(sources / "videos" / "train000.mp4", folder / "new.mp4")
    shutil.copy(sources / "videos" / "train001.mp4", folder / "val001.mp4")
    (folder / "broken.mp4").write_bytes(b"")
    decoded.clear()
    crossreel.index(folder, out=tmp_path / "old")
    assert sorted(decoded) == ["broken.mp4", "new.mp4", "val001.mp4"]
    crossreel.index(folder, out=tmp_path / "new", **models)
    assert results(tmp_path / "old") == results(tmp_path / "new")
    assert len({video for video, *_ in results(tmp_path / "old")}) == 5
    assert bool(crossreel.search(tmp_path / "old", "red ball")[0].concepts) == (
        "dual_encoding" in kinds
    )


def test_an_interrupted_update_leaves_an_index_that_works(
    sources, folder, tmp_path, monkeypatch, decoded
):
    add, out = Store.add, tmp_path / "index"

    def die_after_writing_the_third(store, *arguments):
        add(store, *arguments)
        if len(store.segments) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index, "_SEGMENT_ROWS", 1)
        patch.setattr(Store, "add", die_after_writing_the_third)
        crossreel.index(folder, out=out, backbone=sources / "backbone")
    assert len({video for video, *_ in results(out)}) == 2
    decoded.clear()
    crossreel.index(folder, out=out)
    assert (len(decoded), len({video for video, *_ in results(out)})) == (3, 5)


def test_an_index_keeps_its_model_and_refuses_another(trained, folder, tmp_path):
    run, out = shutil.copytree(trained("vmrnet"), tmp_path / "run"), tmp_path / "index"
    crossreel.index(folder, out=out, model=run)
    shutil.rmtree(run)
    before = results(out)
    with pytest.raises(UserError, match="another model"):
        crossreel.index(folder, out=out, model=trained("dual_encoding"))
    shutil.rmtree(folder)
    folder.mkdir()  # as an unmounted disk looks
    with pytest.raises(UserError, match="holds no video"):
        crossreel.index(folder, out=out)
    assert results(out) == before


def test_images_by_text_and_texts_by_image(trained, sources, tmp_path):
    folder = shutil.copytree(sources / "images", tmp_path / "images")
    lines = ["the red ball", "a blue ball", "white"]
    (folder / "notes.txt").write_text("\n\n".join(lines))
    crossreel.index(folder, out=tmp_path / "index", model=trained("icca"))
    encoder, images = crossreel.PairEncoder(trained("icca")), sorted(folder.glob("*.png"))
    scores = encoder.encode_texts(lines) @ encoder.encode_images(images).T
    assert crossreel.search(tmp_path / "index", lines[0])[0].image == str(
        images[scores[0].argmax()]
    )
    assert (
        crossreel.search(tmp_path / "index", str(images[0]))[0].text == lines[scores[:, 0].argmax()]
    )


def test_approximate_search_follows_additions_and_removals(tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "EXACT_UP_TO", 1000)
    rng, store = np.random.default_rng(0), Store.create(tmp_path)
    vectors = rng.normal(size=(40, 1, 24)) + 0.3 * rng.normal(size=(40, 100, 24))
    vectors = (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)

    def add(files):
        store.add("video", [IndexedFile(Sample(str(file), {}), vectors[file]) for file in files])

    def best(file):
        return store.locate(shortlist.Shortlist(store, "video").nearest(vectors[file, 7], 3)[0])[1:]

    add(range(30))
    shortlist.update_approximate(store, "video")
    add(range(30, 40))
    assert (best(3), best(35)) == (("3", 7), ("35", 7))
    store.remove({"3"})
    shortlist.update_approximate(store, "video")
    assert store.manifest["approximate"]["video"]["rows"] == 4000
    assert best(35) == ("35", 7) and best(3)[0] != "3"


def test_the_server_gives_only_indexed_files_to_this_machine(sources, folder, tmp_path):
    crossreel.index(folder, out=tmp_path / "index", backbone=sources / "backbone")
    client = create_app(Library(tmp_path / "index")).test_client()
    assert client.get("/file/0").data == (folder / "test000.mp4").read_bytes()
    assert [
        client.get(path).status_code for path in ("/file/5", "/file/../index.json", "/static/x")
    ] == [404] * 3
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400
    assert "<script>red" not in client.get("/", query_string={"q": '"><script>red'}).text


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


def test_typing_a_query_and_clicking_a_result_plays_the_moment(sources, folder, tmp_path, page):
    for spare in folder.glob("*00[12].mp4"):
        spare.unlink()
    write(folder / "old.avi", "mpeg4")
    crossreel.index(folder, out=tmp_path / "index", backbone=sources / "backbone")
    library = Library(tmp_path / "index")
    hits, server = library.search("red ball", 24), open_server(library, 0)
    host, port = server.socket.getsockname()
    assert host == "127.0.0.1"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    try:
        page.goto(f"http://{host}:{port}/")
        page.keyboard.type("red ball\n")
        rank, hit = next(
            (n, h) for n, h in enumerate(hits) if h.start > 5 and h.video.endswith("mp4")
        )
        page.locator(".hit").nth(rank).click()
        page.wait_for_function("() => document.querySelector('video').played.length")
        played_from, source = page.eval_on_selector(
            "video", "v => [v.played.start(0), v.currentSrc]"
        )
        assert played_from == pytest.approx(hit.start, abs=0.3)
        assert page.request.get(source).body() == Path(hit.video).read_bytes()
        page.wait_for_function("() => [...document.images].every(image => image.naturalWidth)")

        page.get_by_text("old.avi").first.click()  # which the browser cannot play as it is
        page.wait_for_function("() => document.querySelector('video[src*=clip]')?.played.length")
        assert all(url.startswith((f"http://{host}:{port}/", "data:")) for url in asked)
    finally:
        server.shutdown()


def test_a_query_shows_as_text_in_the_report(sources, tiny, tmp_path, page):
    query = "<script>document.title='run'</script><img src=x>"
    (tmp_path / "val.txt").write_text(f"val000 1 5##{query}")
    crossreel.prepare_moments(
        videos=sources / "videos",
        train=sources / "train.jsonl",
        val=tmp_path / "val.txt",
        out=tmp_path / "data",
        fps=1,
    )
    crossreel.train("vmrnet", **tiny("vmrnet", tmp_path / "named", data=tmp_path / "data"))
    page.goto((tmp_path / "named" / "report.html").as_uri())
    assert query in page.inner_text("body") and "zero-shot" in page.inner_text("body")
    assert page.title() == "named"
    assert page.evaluate(
        "[...document.images].every(i => i.src.startsWith('data:') && i.naturalWidth)"
    )
