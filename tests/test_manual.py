"""Every link in the manual leads somewhere, and the first hour's commands do what it says."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.private_ray import free_port, private_ray
from serve_app.settings.api import DEFAULT_URL
from tests.support.http import Api
from tests.support.models import TRAINED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.ray
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("trained_folder")  # This fixture downloads the model.
def test_the_first_hour(tmp_path, monkeypatch):
    """Run the guide as it is written, but with a smaller Pythia, a free port and one core."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    page = (ROOT / "docs/guides/first-hour.md").read_text("utf-8").replace(DEFAULT_URL, url)
    page = page.replace("EleutherAI/pythia-160m", TRAINED)
    blocks = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    _install, serve, ask, tune, evaluate, label, shrink, make_key, *blocks = blocks
    serve_tuned, export_key, client, printed, bench, roll_out = blocks
    monkeypatch.chdir(tmp_path)

    with private_ray() as env:
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"

        def run(script, *arguments):
            command = ["sh", "-ec", script, *arguments]
            return subprocess.check_output(command, env=env, text=True, timeout=900)

        def start(command):
            settings = {"GPTJ_PORT": str(port), "GPTJ_CPUS_PER_REPLICA": "1"}
            server = Cluster(env, 0).launch(url, *command.split(), **settings)
            server.wait_until_ready(240)
            return server

        server = start(serve)
        assert json.loads(run(ask))["usage"]["completion_tokens"] == 16
        assert server.stop(signal.SIGINT) == 0
        run('python -c "$0"', tune)
        assert re.search(r"^run .* (75|100)\.0% \(", run(evaluate), re.MULTILINE)
        run(label)
        header, *rows = openpyxl.load_workbook("labelled.xlsx").active.values
        assert [row[header.index("text")] for row in rows[:2]] == ["billing", "shipping"]
        assert re.search(r"perplexity went from.*base-int8,adapters=run", run(shrink), re.DOTALL)
        run(make_key)
        server = start(serve_tuned)
        assert Api(url).post("/v1/completions", {}).status_code == 401
        assert run(f'{export_key}python -c "$0"', client) == printed
        assert "one at a time" in run(export_key + bench)
        before = run(f"{export_key}gptj status --url {url}")
        after = run(export_key + roll_out)
        versions = re.findall(r"^triage +(\w{8}) ", before + after, re.MULTILINE)
        assert len(set(versions)) == 2 and "key=me model=triage" in server.log()
        assert server.stop(signal.SIGINT) == 0
