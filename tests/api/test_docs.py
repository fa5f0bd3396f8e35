"""The examples in docs/guides/clients.md run, and docs/reference/http.md misses nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from serve_app.api import limits
from serve_app.protocol.options import Options
from serve_app.settings.api import DEFAULT_URL
from tests.support.http import PATIENCE, serving

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = re.findall(
    r"```(\w+)\n(.*?)```", (DOCS / "guides/clients.md").read_text("utf-8"), re.DOTALL
)
RUNNERS = {
    "sh": ["sh", "-ec"],
    "python": [sys.executable, "-c"],
    "js": ["node", "--input-type=module", "-e"],
}


@pytest.fixture(scope="module")
def server(trained_api):
    with serving(trained_api.engine_client, api_key="sesame", served_names="my-finetune") as keyed:
        yield keyed


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_an_example_prints_the_text_of_transformers(server, trained_reference, language, code):
    program = "curl" if code.startswith("curl") else RUNNERS[language][0]
    if not shutil.which(program):
        pytest.skip(f"no {program} on PATH")
    code = code.replace(DEFAULT_URL, server.url).replace(
        "gptj complete", f"'{sys.executable}' -m serve_app complete --url {server.url}"
    )
    printed = subprocess.check_output(
        [*RUNNERS[language], code],
        env=os.environ | {"GPTJ_API_KEY": "sesame"},
        text=True,
        timeout=PATIENCE,
    )
    wanted = trained_reference.text("Once upon a time", 16)
    wanted = json.dumps(wanted, ensure_ascii=False)[1:-1] if program == "curl" else wanted
    assert printed.count(wanted) == (2 if language == "sh" else 1)
    assert '"error"' not in printed


def test_the_reference_names_every_route_option_and_limit(api):
    page = "".join(
        (DOCS / "reference" / name).read_text("utf-8") for name in ("http.md", "kobold.md")
    )
    paths = [path.split("{")[0] for path in api.get("/openapi.json").json()["paths"]]
    options = [f"`{name}`" for name in Options.model_fields]
    numbers = [f"| {n:,} |" for name, n in vars(limits).items() if name.startswith("MAX_")]
    assert [word for word in paths + options + numbers if word not in page] == []
