import os

import pytest

from crossreel.core.media.listing import VIDEO_SUFFIXES, MediaFolder, list_files, survey
from crossreel.core.runtime.errors import UserError


def fill(folder, *names, content=b"\0"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_source_code_and_companions_are_passed_over_in_silence(tmp_path, capsys):
    videos = ["a.ASF", "cam/b.MOD", "c.ts", "d.vob", "e.mts"]
    fill(tmp_path, *videos, "c.srt", "._c.ts", ".DS_Store")
    fill(tmp_path, "app.ts", "app.mts", "go.mod", content=b"Greeting: string\n" * 99)
    fill(tmp_path, "index.ts", content=b"")
    assert list_files(tmp_path, VIDEO_SUFFIXES) == sorted(videos)
    assert capsys.readouterr().err == ""


def test_whatever_is_left_out_is_counted(tmp_path, capsys, monkeypatch):
    fill(tmp_path, "a.mp4", "b.braw", "c.BRAW", ".d.mp4", "locked/e.mp4")
    fill(tmp_path, "x/@eaDir/a.mp4/small.mp4", "#recycle/f.mp4", "$RECYCLE.BIN/g.mp4")
    (tmp_path / "disk").symlink_to(tmp_path / "unmounted")
    (tmp_path / "loop").symlink_to(tmp_path)
    scandir = os.scandir

    def refusing(path):  # permissions do not bind root
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        assert list_files(tmp_path, VIDEO_SUFFIXES) == ["a.mp4"]
        assert survey(tmp_path, VIDEO_SUFFIXES).unreadable == ["disk", "locked"]
        with pytest.raises(UserError, match="Permission denied"):
            list_files(tmp_path / "locked", VIDEO_SUFFIXES)
    said = capsys.readouterr().err
    for part in ("cannot be read: 2", f"{tmp_path}: 3\n", "x/@eaDir", "3 (2 .braw, 1 hidden)"):
        assert part in said


def test_a_missing_file_is_none_with_a_hint_and_an_ambiguous_one_an_error(tmp_path):
    fill(tmp_path, "abc_60.0_210.0.npz", "007.npy", "x/two.npz", "y/two.npz", "old.pt")
    folder = MediaFolder(tmp_path, frozenset([".npz", ".npy"]))
    assert folder.lookup("abc_60.0_210.0", "here") == "abc_60.0_210.0.npz"
    assert folder.lookup("y\\two.NPZ", "here") == "y/two.npz"
    assert [folder.lookup(id_, "here") for id_ in ("abc_60.0_210", "7", "old")] == [None] * 3
    assert "'007'" in folder.hint("7") and "old.pt" in folder.hint("old") and not folder.hint("8")
    with pytest.raises(UserError, match="could be"):
        folder.lookup("two", "here")
