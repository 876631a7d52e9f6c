import shutil

import pytest

from crossreel import UserError
from tests.core.backbones.tiny_models import encoder


def test_a_backbone_that_cannot_load_gets_one_message(sources, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        encoder(tmp_path / "absent")
    folder = shutil.copytree(sources / "backbone", tmp_path / "backbone")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="Cannot load the backbone"):
        next(encoder(folder).encode_texts(["red"]))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are never opened"):
        encoder(folder)
