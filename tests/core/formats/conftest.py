import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Save text, or anything else as JSON, and return the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write
