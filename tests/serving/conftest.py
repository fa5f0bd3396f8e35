import pytest

from benchmarks.harness.server import running_server


@pytest.fixture(scope="session")
def server(trained_folder):
    """Plain `serve run serve_app:app` on trained weights, for tests that break nothing."""
    with running_server(model=trained_folder, dtype="float32") as running:
        yield running
