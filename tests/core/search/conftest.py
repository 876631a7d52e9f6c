import pytest

import crossreel
from crossreel.core.media.sampling import Sampling
from crossreel.trainers.generated_videos import write_backbone


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    write_backbone(folder := tmp_path_factory.mktemp("backbone"))
    return folder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


@pytest.fixture
def update(folder, backbone, tmp_path):
    """Runs `index`. The backbone's text tower also serves as the sentence encoder."""

    def run(folders=folder, out=tmp_path / "index", **options):
        crossreel.index(folders, out=out, backbone=backbone, sentence_encoder=backbone, **options)
        return out

    return run


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names, read = [], Sampling.read
    monkeypatch.setattr(
        Sampling, "read", lambda *given: (names.append(given[1].name), read(*given))[1]
    )
    return names
