import hashlib
import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from serve_app.checkpoints.sources.commits import begin_start
from tests.checkpoints import builders
from tests.checkpoints.mesh_builder import MeshModel


@pytest.fixture(scope="session")
def model():
    return builders.small_gptj()


@pytest.fixture(scope="session")
def expected(model):
    return builders.logits(model)


@pytest.fixture(scope="session")
def pristine(model, tmp_path_factory):
    return builders.save(model, tmp_path_factory.mktemp("pristine"))


@pytest.fixture
def folder(pristine, tmp_path):
    """A copy of the small model, for a test to alter."""
    return shutil.copytree(pristine, tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def mesh():
    return MeshModel(layers=2)


@pytest.fixture
def mesh_options(mesh, tmp_path):
    return mesh.options(tmp_path)


@pytest.fixture(autouse=True)
def archive_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def listen(monkeypatch):
    """Serves `answer(request) -> (status, headers, body)` on loopback, and gives its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                with suppress(ConnectionError):  # The client may have given up.
                    self.end_headers()
                    self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(folder, listen, tmp_path, monkeypatch):
    """A stand-in for Hugging Face's hub on loopback, with the small model as its one repository."""
    hub = SimpleNamespace(name="me/tuned", branch="main", folder=folder, asked=[], downloaded=[])
    hub.commit = "c0ffee" + "0" * 34
    hub.down = lambda path: False
    hub.absent = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit}

    def push(digit):
        hub.commit = digit * 40
        hub.absent["X-Repo-Commit"] = hub.commit

    hub.push = push

    def answer(request):
        hub.asked.append(request.path)
        if hub.down(request.path):
            return 503, {}, b""
        if hub.name not in request.path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/tree/" in request.path:
            files = [
                {"type": "file", "path": str(p.relative_to(hub.folder)), "oid": "0" * 40}
                | {"size": p.stat().st_size}
                for p in hub.folder.rglob("*")
                if p.is_file()
            ]
            return 200, {}, json.dumps(files).encode()
        if request.path.startswith("/api/"):
            if (request.path.partition("/revision/")[2] or "main").partition("?")[0] != hub.branch:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"id": hub.name, "sha": hub.commit}).encode()
        revision, _, name = request.path.partition("/resolve/")[2].partition("/")
        if revision not in (hub.branch, hub.commit):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (hub.folder / name).exists():
            return 404, hub.absent, b""
        body = (hub.folder / name).read_bytes()
        if request.command == "GET":
            hub.downloaded.append(name)
        return 200, {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(body).hexdigest()}, body

    url = listen(answer)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    begin_start()
    yield hub
    begin_start()
