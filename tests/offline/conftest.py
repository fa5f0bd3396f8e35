import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from serve_app.loading import build_engine, prepare
from serve_app.offline.job import load_job
from serve_app.offline.pool.worker import Worker
from serve_app.offline.run import run_job


@pytest.fixture(scope="session")
def engines():
    return {}


@pytest.fixture
def job_model(tiny_folder):
    return tiny_folder


@pytest.fixture
def batch(tmp_path, monkeypatch, job_model, engines):
    """Runs a whole job in `tmp_path` on a real engine in this process, in place of Ray's pool."""
    monkeypatch.chdir(tmp_path)

    def run(rows=None, *, stop_after=None, during=lambda: None, params=None, **flags):
        if rows is not None:
            Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        run.notes, run.computed = [], []

        @contextmanager
        def start(job, _rows):
            if job.engine not in engines:
                engines[job.engine] = build_engine(*prepare(job.engine))
            worker = Worker(job, lambda: engines[job.engine])

            def replies(bundles, _most=None):
                for number, bundle in enumerate(list(bundles)[::-1]):
                    if number == stop_after:
                        raise KeyboardInterrupt
                    during()
                    run.computed += [index for index, _ in bundle]
                    yield worker.answer(bundle)

            try:
                processor = engines[job.engine].processor
                yield SimpleNamespace(processor=processor, bundle_rows=2, run=replies)
            finally:
                worker.thread.close()

        paths = {} if "text" in flags else {"input": "in.jsonl", "output": "out.jsonl"}
        engine = {"model": str(job_model), "dtype": "float32", "kv_cache_tokens": 1024}
        job = load_job(paths | engine | flags, params)
        return run_job(job, run.notes.append, start)

    run.records = lambda name="out.jsonl": [*map(json.loads, Path(name).read_bytes().splitlines())]
    return run
