"""Programs written for a release keep working, and the files that it stored still open.

`unfinished/` is a batch job that release 7290a13 began, with the params file that it wrote.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import pytest

from benchmarks.harness.private_ray import private_ray
from benchmarks.harness.server import running_server
from tests.compatibility import program

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())

pytestmark = pytest.mark.usefixtures("trained_folder")  # This fixture downloads the model.


def assert_kept(found, recorded, where="result"):
    """Compare a result with the recorded one. A dict may gain fields, and floats may differ by
    2% or 0.02, because processors round differently.
    """
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert name in found, f"{where} lost {name}"
            assert_kept(found[name], value, f"{where}[{name!r}]")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), f"{where}: {found}"
        for index, value in enumerate(recorded):
            assert_kept(found[index], value, f"{where}[{index}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=0.02, abs=0.02), where
    else:
        assert found == recorded, where


@pytest.mark.slow
def test_llm():
    assert_kept(program.python_api(), RECORDED["llm"])


@pytest.mark.slow
def test_convert_and_inspect(tmp_path):
    with private_ray() as env:
        found = program.convert_and_inspect(env, tmp_path)
    found["convert"][2].remove("pythia_norms.npz")  # The one file that a folder has gained since.
    assert_kept(found, RECORDED["files"])


@pytest.mark.ray
def test_serve_its_routes_the_client_and_complete(tmp_path):
    env = {"GPTJ_API_KEY": program.KEY, "GPTJ_DEVICE": "cpu"}
    with running_server(launcher="gptj", env=env, model=program.MODEL, dtype="float32") as server:
        # The changelog has the upgrade step for this code, which was null.
        recorded = deepcopy(RECORDED["routes"])
        recorded["400"][3]["error"]["code"] = "context_length_exceeded"
        assert_kept(program.routes(server.url), recorded)
        assert_kept(program.client(server.url), RECORDED["client"])
        assert_kept(program.complete(server.env, tmp_path, server.url), RECORDED["complete"])
        assert server.stop() == 0


@pytest.mark.ray
def test_an_unfinished_batch_job_resumes(tmp_path):
    shutil.copytree(HERE / "unfinished", tmp_path, dirs_exist_ok=True)
    with closing(sqlite3.connect(tmp_path / "out.jsonl.partial/journal.sqlite")) as journal:
        counts = "SELECT (SELECT count(*) FROM results), (SELECT count(*) FROM rows)"
        assert journal.execute(counts).fetchone() == (3, 7)
    # The job's seed was drawn at random, so a job that started over would give other text.
    with private_ray() as env:
        assert_kept(program.finish_batch(env, tmp_path), RECORDED["batch"])
