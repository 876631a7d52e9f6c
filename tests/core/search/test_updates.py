"""An index follows its folders, and loses nothing to accidents."""

import errno
import functools
import os
import shutil
import uuid
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import crossreel
from crossreel import Library, UserError
from crossreel.core.runtime import storage
from crossreel.core.runtime.disk_cache import DiskCache
from crossreel.core.search import index
from crossreel.core.search import update as updating
from crossreel.core.search.searchers.video_searcher import VideoSearcher
from tests.core.search.libraries import names, results, subtitles, video


def fill(folder, count, first=0):
    return [video(folder / f"{seed}.mp4", seed) for seed in range(first, first + count)]


def size_of(out):
    return sum(file.stat().st_size for file in (out / "segments").iterdir())


@pytest.mark.parametrize("linked", [False, True], ids=["mount point", "links"])
def test_files_on_an_unmounted_disk_are_hidden_and_come_back(
    folder, tmp_path, update, decoded, linked
):
    disk = tmp_path / "disk" if linked else folder / "nas"
    for file in fill(disk, 3) * linked:
        (folder / file.name).symlink_to(file)
    video(folder / "intro.mp4", 9)
    before = results(out := update())
    disk.rename(tmp_path / "unmounted")
    assert names(out) == names(update()) == {"intro.mp4"}
    (tmp_path / "unmounted").rename(disk)
    decoded.clear()
    assert results(out) == results(update()) == before
    assert not decoded


def test_an_empty_folder_is_refused_even_with_prune(folder, update, tmp_path, capsys):
    fill(folder, 2)
    before = results(out := update())
    folder.rename(tmp_path / "away")
    folder.mkdir()
    with pytest.raises(UserError, match="holds no video"):
        update(prune=True)
    assert not results(out) and "0.mp4 and 1 more are missing" in capsys.readouterr().err
    (tmp_path / "away").replace(folder)
    assert results(out) == before


def test_folders_add_up_until_they_are_pruned(tmp_path, update, decoded):
    first, second, third = (tmp_path / name for name in "abc")
    fill(first, 2), fill(second, 1, 2), video(third / "0.mp4", 3)
    assert len(names(update([first, second]))) == 3
    assert len({file for file, *_ in results(update(third))}) == 4
    first.rename(tmp_path / "unmounted")
    with pytest.raises(UserError, match="nothing is pruned"):
        update([first, second], prune=True)
    assert names(update(second, prune=True)) == {"2.mp4"}
    assert len(decoded) == 4


def test_copies_moves_and_renames_are_not_encoded_again(folder, tmp_path, update, decoded, capsys):
    first, second, _ = fill(folder, 3)
    update()
    decoded.clear()
    moved = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert {os.path.dirname(file) for file, *_ in results(update(moved))} == {str(moved)}  # noqa: PTH120
    shutil.copy(first, moved / "again.mp4")
    (moved / second.name).rename(moved / "renamed.mp4")
    assert names(update(moved)) == {"0.mp4", "again.mp4", "renamed.mp4", "2.mp4"}
    assert not decoded and "0 encoded, 4 unchanged, 0 missing" in capsys.readouterr().err


def test_a_replaced_file_gives_no_stale_hit_even_with_its_size_and_time(folder, update, capsys):
    first, second = fill(folder, 2)
    out, status = update(), first.stat()
    second.touch()
    first.write_bytes(first.read_bytes()[::-1])
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert names(out) == {"1.mp4"} and "0.mp4 is missing or changed" in capsys.readouterr().err


def test_a_file_that_changes_while_it_is_read_is_left_for_the_next_update(
    folder, update, monkeypatch, tmp_path
):
    first, _ = fill(folder, 2)
    encode = VideoSearcher.encode
    with monkeypatch.context() as patch:
        patch.setattr(VideoSearcher, "encode", lambda *given: (video(first, 7), encode(*given))[1])
        update()
    video(first, 0)
    assert results(update()) == results(update(out=tmp_path / "fresh"))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda out: flip(out / "segments/000003.npy", -1), {"2.mp4"}),
        (lambda out: flip(out / "segments/000003.tar", 700), {"1.mp4"}),
        (lambda out: (out / "segments/000003.npy").write_bytes(b""), {"1.mp4", "2.mp4"}),
        (lambda out: (out / "segments/000003.tar").unlink(), {"1.mp4", "2.mp4"}),
        (lambda out: (out / "segments/000003.json").write_text("{"), {"1.mp4", "2.mp4"}),
        (lambda out: (out / "index.json").write_text(""), set()),
    ],
)
def test_damage_costs_only_its_own_files_and_an_update_mends_it(
    folder, update, decoded, capsys, damage, lost
):
    fill(folder, 1), update(), fill(folder, 2, 1)
    before = results(out := update())
    damage(out)
    decoded.clear()
    assert names(out) == {"0.mp4", "1.mp4", "2.mp4"} - lost
    assert ("Damaged" in capsys.readouterr().err) == bool(lost)
    assert results(update()) == before and set(decoded) == lost


def test_a_disk_that_fails_for_a_moment_costs_nothing(folder, update, decoded, monkeypatch):
    def fail(path, *span):
        if path.parent.name == "segments":
            raise OSError(errno.EIO, "Input/output error")
        return read(path, *span)

    read = storage.read_range
    fill(folder, 2)
    before = results(update())
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Input/output"):
        patch.setattr(storage, "read_range", fail)
        update()
    assert results(update()) == before and len(decoded) == 2


def test_an_index_shrinks_and_small_updates_are_merged(folder, update):
    files = fill(folder, 12)
    full = size_of(out := update())
    for file in files[1:]:
        file.unlink()
    assert size_of(update()) == full > 4 * size_of(update(prune=True))
    for seed in range(20, 29):
        video(folder / "0.mp4", seed), video(folder / f"{seed}.mp4", 100 + seed)
        update()
    assert len(list(out.glob("segments/*.tar"))) <= 8 and size_of(out) < 1.3 * full


def test_an_open_library_follows_an_update_in_the_middle_of_a_search(folder, update, monkeypatch):
    fill(folder, 2)
    library, search = Library(update()), VideoSearcher.search

    def update_first(*given):
        monkeypatch.undo()
        video(folder / "1.mp4", 5), video(folder / "2.mp4", 6)
        update()
        return search(*given)

    monkeypatch.setattr(VideoSearcher, "search", update_first)
    assert results(library) == results(library.folder) and len(names(library)) == 3


def test_an_index_at_a_url(folder, update):
    fill(folder, 2)
    url = f"memory://{uuid.uuid4().hex}/index"
    library = Library(update(out=url))
    video(folder / "1.mp4", 5)
    update(out=url)
    assert results(library) == results(update()) and len(names(library)) == 2


def test_an_index_keeps_its_model_and_refuses_another(trained, folder, tmp_path):
    run, out = shutil.copytree(trained("vmrnet"), tmp_path / "run"), tmp_path / "index"
    fill(folder, 1)
    crossreel.index(folder, out=out, model=run)
    shutil.rmtree(run)
    with pytest.raises(UserError, match="another model"):
        crossreel.index(folder, out=out, model=trained("dual_encoding"))
    assert names(out) == {"0.mp4"}


def test_an_interrupted_update_keeps_what_it_encoded(folder, update, monkeypatch, decoded):
    fill(folder, 4)
    entry = VideoSearcher.entry
    left = iter(range(2))

    def twice(*given):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return entry(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(updating, "SEGMENT_ROWS", 1)
        patch.setattr(VideoSearcher, "entry", twice)
        update()
    decoded.clear()
    assert len(names(update())) == 4 and sorted(decoded) == ["2.mp4", "3.mp4"]


NAMES = st.sampled_from(["a", "b", "c", "in/a"])
STEPS = st.one_of(
    st.tuples(st.just("write"), NAMES, st.integers(0, 4)),
    st.tuples(st.just("say"), NAMES, st.integers(0, 2)),
    st.tuples(st.sampled_from(["copy", "move"]), NAMES, NAMES),
    st.tuples(st.sampled_from(["hide", "restore"]), NAMES, st.none()),
    st.tuples(st.just("index"), st.booleans(), st.integers(0, 12)),
)


@settings(
    max_examples=20,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(STEPS, min_size=6, max_size=14))
def test_any_history_gives_the_hits_of_a_fresh_build(
    backbone, tmp_path_factory, monkeypatch, steps
):
    root = tmp_path_factory.mktemp("history")
    folder = video(root / "videos" / "in" / "stays.mp4", 9).parents[1]
    (searcher, speech), replace = _searchers(str(backbone)), storage.atomic_writer
    monkeypatch.setattr(updating, "open_searcher", lambda *_: searcher)
    monkeypatch.setattr(index, "open_searcher", lambda *_: searcher)
    monkeypatch.setattr(index, "SpeechSearcher", lambda **_: speech)
    monkeypatch.setattr(updating, "SEGMENT_ROWS", 1)

    def update(out, prune=False, writes=10**6):
        """Is killed before its write of that number."""
        allowed = iter(range(writes))

        def write_or_die(path):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            return replace(path)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(storage, "atomic_writer", write_or_die)
            crossreel.index(folder, out=out, sentence_encoder=backbone, prune=prune)
        return out

    video(folder / "a.mp4", 0), video(folder / "b.mp4", 1)
    library = Library(update(root / "index"))
    for action, name, other in steps:
        path, away = folder / f"{name}.mp4", root / f"away-{hash(name)}"
        with suppress(FileNotFoundError, shutil.SameFileError):
            match action:
                case "write":
                    video(path, other)
                case "say":
                    subtitles(path.with_suffix(".srt"), (9 + other, 14, f"it is red {other}"))
                case "copy" | "move":
                    getattr(shutil, action)(path, folder / f"{other}.mp4")
                case "hide":
                    path.rename(away)
                case "restore":
                    away.rename(path)
                case "index":
                    update(root / "index", prune=name, writes=other + 100 * (other > 9))
    fresh, meanwhile = results(update(root / "fresh")), results(library)
    assert set(meanwhile) <= set(fresh)
    update(root / "index")
    assert results(library) == fresh


@functools.cache
def _searchers(backbone):
    """Loaded once, for speed."""
    return VideoSearcher({}, backbone), index.SpeechSearcher(None, backbone)


def test_a_cache_keeps_the_recently_used_within_its_limit_and_distrusts_damage():
    cache, content = DiskCache(uuid.uuid4().hex, gigabytes=1e-4), np.arange(1200).tobytes()
    for number in range(30):
        cache.put(str(number), content)
        os.utime(cache.folder / str(number), (number, number))
        assert cache.get("0") == content
    assert sum(file.stat().st_size for file in cache.folder.iterdir()) <= cache.capacity
    flip(cache.folder / "29", -1)
    assert [cache.get(key) for key in ("1", "28", "29")] == [None, content, None]
