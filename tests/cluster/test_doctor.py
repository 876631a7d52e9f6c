"""`doctor` finds faults. tests/test_command_line.py holds that it passes a sound machine."""

import pytest

import crossreel
from crossreel import cli
from crossreel.kernels.jaccard import in_torch


@pytest.fixture(autouse=True)
def pytorchs_path(monkeypatch):
    monkeypatch.setenv("CROSSREEL_KERNELS", "torch")


def faults(**options):
    return {check.name: check.detail for check in crossreel.doctor(**options) if not check.ok}


def test_a_wrong_gradient_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(in_torch, "step_sums", lambda *tensors: tensors[-1].fill_(1))
    found = faults()
    assert found and all("jaccard" in name and "off by" in found[name] for name in found)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["doctor"])
    assert "off by" in capsys.readouterr().out


def test_storage_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in faults(storage=tmp_path / "file/folder")["workers and storage"]
