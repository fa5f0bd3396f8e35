import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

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
