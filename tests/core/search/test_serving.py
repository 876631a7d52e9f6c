"""The JSON API, and the page in a real browser, on a real server."""

import io
import json
import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from itertools import combinations

import av
import pytest
from PIL import Image

import crossreel
from crossreel import Library
from crossreel.core.media import cut
from crossreel.core.media import video as decoding
from crossreel.core.search.web import media
from crossreel.core.search.web.server import Server, create_app
from tests.core.media.numbered_videos import number_in, write
from tests.core.media.test_clock import RATE, record
from tests.core.search.libraries import subtitles, video


@contextmanager
def serving(index, port=0):
    with Server(Library(index), "127.0.0.1", port) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="module")
def awkward(backbone, tmp_path_factory):
    """An index of files that browsers, or pages, get wrong."""
    folder, out = tmp_path_factory.mktemp("awkward"), tmp_path_factory.mktemp("index")
    record(folder / "ac3.mp4", "h264", "ac3")  # with open groups, which Chromium cannot seek in
    record(folder / "late.mkv", "libx264", "aac", clock=10)
    record(folder / "old.avi", "mpeg4", "mp2", range(500))
    write(folder / "portrait.mp4", size=(96, 160), milliseconds=[0, 1000])
    for seed, name in enumerate(["2023/a.mp4", "2024/a.mp4", "caf\udce9.mp4"]):
        video(folder / name, seed, 40)
    for seed in range(3, 10):
        video(folder / "more" / f"{seed}.mp4", seed, 40)
    Image.new("RGB", (60, 40), "red").save(folder / "scan.tiff")
    for stem in ("ac3", "late", "old", "portrait", "2023/a", "2024/a", "caf\udce9"):
        word = stem.replace("/", "").replace("\udce9", "e")
        subtitles(folder / f"{stem}.srt", (2, 3, f"This is <b>{word}</b> &lt;img src=x&gt;"))
    crossreel.index(folder, out=out, backbone=backbone, sentence_encoder=backbone)
    return out


@pytest.fixture(scope="module")
def url(awkward):
    with serving(awkward) as address:
        yield address


@pytest.fixture
def page(page):
    problems = []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda r: "//127.0.0.1:" in r.url or r.url[:4] != "http" or problems.append(r)
    )
    yield page
    assert not problems


def search(page, query):
    page.fill("#query", query)
    with page.expect_response("**/page/search*"):
        page.keyboard.press("Enter")
    settle(page)


def settle(page):
    page.wait_for_selector("main[aria-busy=false]", state="attached")


def play_first(page, url, query):
    page.goto(url)
    search(page, query)
    page.locator(".hit").first.click()
    page.wait_for_function("() => document.querySelector('video').played.length")


def player(page, expression):
    return page.eval_on_selector("video", f"video => {expression}")


def shown_frame(page, seconds):
    """The number in the frame that the player shows at that time."""
    jpeg = page.eval_on_selector(
        "video",
        """async (video, seconds) => {
            video.pause();
            await new Promise(done => { video.onseeked = done; video.currentTime = seconds; });
            const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
            canvas.getContext("2d").drawImage(video, 0, 0);
            const blob = await canvas.convertToBlob({type: "image/jpeg"});
            return [...new Uint8Array(await blob.arrayBuffer())];
        }""",
        seconds,
    )
    return number_in(bytes(jpeg))


def test_the_api_gives_the_commands_json_and_only_with_the_token(awkward):
    library = Library(awkward)
    client = create_app(library, "secret", ["localhost"]).test_client()
    expected = [asdict(hit) for hit in library.search("red ball", 7)]
    assert client.get("/api/search?q=red+ball&top=7&token=secret").json == expected
    client.environ_base["HTTP_AUTHORIZATION"] = "Bearer wröng"
    id_ = next(iter(library.store.files.values())).key
    closed = ["/", "/api/search?q=a", "/api/health", f"/file/{id_}", f"/thumbnail/{id_}?token="]
    assert {client.get(path).status_code for path in closed} == {401}
    assert client.get("/health").json == {"status": "ok"}
    client.environ_base["HTTP_AUTHORIZATION"] = "Bearer secret"
    assert client.get("/api/search?q=red+ball&top=7").json == expected
    assert client.get("/api/health").json == {"status": "ok", "files": 15, "missing": 0}
    assert "cut" in client.get("/api/search?q=" + "ball+" * 99).headers["Crossreel-Notes"]
    photo = next(path for path in library.store.files if path.endswith("tiff"))
    refused = ["q=", "q=a&top=0", "q=a&top=x", "q=a&top=1001", f"q={photo}"]
    for answer in (client.get(f"/api/search?{query}") for query in refused):
        assert answer.status_code == 400 and answer.json["error"]
    with open(photo, "rb") as file:  # noqa: PTH123
        assert client.post("/api/search", data={"picture": file}).json[0]["image"] == photo
    assert client.post("/api/search", data={"picture": (io.BytesIO(b"x"), "x")}).status_code == 400
    for path in ("/file/0", "/file/../index.json", "/static/../server.py"):
        assert client.get(path).status_code == 404
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400


def test_a_click_plays_names_and_marks_the_moment_and_its_link_opens_it(page, url):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    play_first(page, url, "2024a")
    assert player(page, "video.played.start(0)") == pytest.approx(2, abs=0.3)
    assert page.inner_text("#playing") == page.inner_text("[aria-current] .name") == "2024/a.mp4"
    assert "This is 2024a <img src=x>" in page.inner_text("#words")
    assert "said" in page.inner_text("#strong .why")
    page.locator("#filmstrip button").last.click()
    assert player(page, "video.currentTime") > 20
    with page.expect_download() as download:
        page.click("#save")
    with av.open(str(download.value.path())) as clip:
        assert clip.duration / av.time_base == pytest.approx(1, abs=0.2)
    page.click("#copy")
    page.goto(page.evaluate("navigator.clipboard.readText()"))
    page.wait_for_function("() => document.querySelector('video').readyState")
    assert page.inner_text("#playing") == "2024/a.mp4" and player(page, "video.currentTime") >= 2


def test_ac3_has_sound(page, url):
    play_first(page, url, "ac3")
    page.wait_for_function("() => document.querySelector('video').webkitAudioDecodedByteCount")


def test_a_late_clock_plays_the_thumbnails_scene(page, url):
    play_first(page, url, "late")
    thumbnail = page.request.get(page.eval_on_selector(".hit img", "image => image.src")).body()
    assert shown_frame(page, 2.5) == pytest.approx(number_in(thumbnail), abs=1)
    assert number_in(thumbnail) == int(2.5 * RATE)


def test_a_converted_video_plays_at_once_and_then_seeks_over_its_whole_length(
    page, url, monkeypatch
):
    may_convert, convert = threading.Event(), cut.write_playable
    monkeypatch.setattr(media, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(cut, "write_playable", lambda *given: (may_convert.wait(), convert(*given)))
    play_first(page, url, "this is old")
    assert "/clip/" in player(page, "video.src") and "Converting" in page.inner_text("#viewer-note")
    may_convert.set()
    page.wait_for_function("() => document.querySelector('video[src*=converted]')?.readyState")
    assert player(page, "video.seekable.end(0)") == pytest.approx(20, abs=0.2)
    assert shown_frame(page, 17.02) == pytest.approx(17 * RATE, abs=1)
    part = page.request.get(player(page, "video.src"), headers={"Range": "bytes=100-"})
    assert part.status == 206


def test_thumbnails_are_kept(page, url, monkeypatch):
    page.goto(url)
    search(page, "this is old")
    address = page.eval_on_selector(".hit img", "image => image.src")
    first = page.request.get(address).body()
    monkeypatch.setattr(decoding, "read_frame", lambda *_: b"")
    assert page.request.get(address).body() == first


def test_odd_names_shapes_and_formats_are_shown(page, url, monkeypatch):
    page.goto(url)
    search(page, "this is")
    names = page.locator(".hit .name").all_inner_texts()
    assert {"2023/a.mp4", "2024/a.mp4", "caf�.mp4", "portrait.mp4"} <= set(names)
    page.wait_for_function(
        "() => [...document.querySelectorAll('.hit img')].every(i => i.naturalWidth)"
    )
    assert page.eval_on_selector(".hit img", "i => getComputedStyle(i).objectFit") == "contain"
    page.get_by_text("caf�.mp4").first.click()
    page.wait_for_function("() => document.querySelector('video').played.length")

    monkeypatch.setattr("crossreel.core.search.web.server.PROBABLE", 0.97)
    Image.new("RGB", (30, 20), "red").save(png := io.BytesIO(), "PNG")
    page.set_input_files(
        "#upload", {"name": "a.png", "mimeType": "image/png", "buffer": png.getvalue()}
    )
    page.wait_for_function("() => document.querySelector('.hit .name')?.innerText == 'scan.tiff'")
    page.locator(".hit").first.click()
    page.wait_for_function("() => document.querySelector('#photo').naturalWidth")
    assert page.locator("#strong .hit").count() and page.locator("#weak .hit").count()
    with page.expect_response("**/page/search*") as similar:
        page.click("#similar")
    assert similar.value.json()["hits"][0]["name"] == "scan.tiff"


def test_back_long_queries_and_more_distinct_results(page, url):
    page.goto(url)
    search(page, "red ball")
    first = page.locator(".hit").all_inner_texts()
    search(page, "ball " * 100)
    assert "was cut" in page.inner_text("#notes")
    with page.expect_response("**/page/search*"):
        page.go_back()
    settle(page)
    assert page.input_value("#query") == "red ball" and not page.is_visible("#notes")
    assert page.locator(".hit").all_inner_texts() == first and len(first) == 24
    with page.expect_response("**/page/search*") as more:
        page.click("#more")
    settle(page)
    assert page.locator(".hit").count() > 24
    for a, b in combinations([h for h in more.value.json()["hits"] if "start" in h], 2):
        is_nested = (a["start"] - b["start"]) * (a["end"] - b["end"]) <= 0
        assert not (is_nested and (a["id"], a["source"]) == (b["id"], b["source"]))
    search(page, "ball " * 14_400)
    assert "72,000" in page.inner_text("#problem").replace("71,999", "72,000")


def test_a_phone_and_a_keyboard_are_enough(page, url):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(url)
    search(page, "2024a")
    for key in ("ArrowDown", "ArrowRight", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.wait_for_function("() => document.querySelector('video').played.length")
    page.keyboard.press("l")
    assert player(page, "video.currentTime") >= 12
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.keyboard.press("Escape")
    assert not page.is_visible("#viewer") and "2024/a.mp4" in page.inner_text(":focus")


def test_updates_restarts_and_moves_under_an_open_tab(page, folder, update, tmp_path):
    def names():
        search(page, "red ball")
        return set(page.locator(".hit .name").all_inner_texts())

    def keep_searching():
        answers = []
        while not updated.is_set():
            with urllib.request.urlopen(url.replace("/?", "/api/search?q=ball&")) as response:
                answers.append(json.load(response))
            updated.wait(0.2)
        return answers

    for seed, name in enumerate("bcd"):
        video(folder / f"{name}.mp4", seed, 20)
    updated = threading.Event()
    with serving(index := update()) as url, ThreadPoolExecutor(8) as clients:
        page.goto(url)
        assert names() == {"b.mp4", "c.mp4", "d.mp4"}
        searching = [clients.submit(keep_searching) for _ in range(8)]
        try:
            for seed in (3, 4):
                video(folder / "a.mp4", seed), video(folder / "b.mp4", 10 + seed, 2)
                (folder / "c.mp4").unlink(missing_ok=True)
                update(prune=True)
        finally:
            updated.set()
        assert all(hits for client in searching for hits in client.result())
        assert names() == {"a.mp4", "b.mp4", "d.mp4"}
        assert all(
            t[-1] <= "2" for t in page.locator(".hit:has-text('b.mp4') .time").all_inner_texts()
        )
    video(folder / "0.mp4", 5)
    with serving(update(), int(url.split(":")[2].split("/")[0])) as again:
        assert again == url
        page.get_by_text("d.mp4").first.click()
        page.wait_for_function("() => document.querySelector('video').played.length")
        played = page.request.get(player(page, "video.src")).body()
        assert played == (folder / "d.mp4").read_bytes()
        shutil.move(folder, tmp_path / "elsewhere")
        page.get_by_text("a.mp4").first.click()
        page.wait_for_selector("#viewer-note:has-text('a.mp4 has been moved')")
        assert not names() and "missing or changed" in page.inner_text("#notes")
        update(tmp_path / "elsewhere", index)
        assert len(names()) == 4
