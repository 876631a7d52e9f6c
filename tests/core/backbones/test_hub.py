"""The hub's own client, against a server on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub
import numpy as np
import pytest
import torch

from crossreel import UserError
from crossreel.core.backbones.encoder import Encoder
from tests.core.backbones.tiny_models import embeddings, encoder

COMMIT = "c0ffee" * 6 + "beef"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        self.server.asked.append(path)
        if "/lab/tiny" not in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            rows = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(rows).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            facts = {"id": "lab/tiny", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(facts).encode())
        data = files[path.split("/", 5)[5]]
        return self.answer(200, data, {"ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, url = [], f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("family", ["siglip", "sentence"])
def test_a_hub_model_is_fetched_once_and_equals_its_folder(hub, folder_of, family):
    folder = folder_of(family)
    files = [file for file in folder.rglob("*") if file.is_file()]
    hub.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    hub.files |= {"pytorch_model.bin": b"pickle", "onnx/model.safetensors": b"other"}
    fetched, local = encoder("lab/tiny"), encoder(folder)
    np.testing.assert_equal(embeddings(fetched), embeddings(local))
    described = fetched.describe()
    assert (described["revision"], described["content"]) == (COMMIT, local.describe()["content"])
    assert not any(path.endswith(".bin") or "onnx" in path for path in hub.asked)

    hub.asked.clear()
    assert Encoder.restore(described, torch.device("cpu")).key() == encoder("lab/tiny").key()
    assert not hub.asked

    snapshot = fetched.backbone.files.folder  # as another program might have left it
    shutil.rmtree(snapshot / "1_Pooling", ignore_errors=True)
    (snapshot / "preprocessor_config.json").unlink(missing_ok=True)
    assert encoder("lab/tiny").describe() == described


def test_an_unknown_id_gets_one_message(hub):
    with pytest.raises(UserError, match="Cannot load the backbone 'lab/absent'"):
        encoder("lab/absent")
