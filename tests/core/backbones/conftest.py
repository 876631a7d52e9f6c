from functools import cache

import pytest

from tests.core.backbones import tiny_models


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a family's tiny model."""

    @cache
    def folder(family):
        own = tmp_path_factory.mktemp(family)
        tiny_models.write(family, own, None if family == "clip" else folder("clip"))
        return own

    return folder
