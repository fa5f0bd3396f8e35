import pytest

from serve_app.offline.job import load_job
from serve_app.offline.rows import job_rows


@pytest.fixture
def read(tmp_path):
    """Reads a file in `tmp_path` with the flags of `gptj batch`, which uses every kind of field."""

    def read(name, content=None, **flags):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        job = load_job({"input": str(path), "show_rows": True, **flags})
        return list(job_rows(job, read.notes.append))

    read.notes = []
    return read
