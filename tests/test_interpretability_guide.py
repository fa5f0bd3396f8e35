"""The guide's examples run as they are written, and find what the guide says that they find."""

import re
from pathlib import Path

import pytest

from serve_app import LLM
from tests.support.models import TRAINED

GUIDE = Path(__file__).parents[1] / "docs/guides/interpretability.md"


@pytest.mark.slow
def test_the_probe_the_steering_and_the_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    names["llm"].close()

    assert "layer 3: 100%" in capsys.readouterr().out

    plain, french, _ = (choice.text for choice in names["steered"])
    assert " the " in plain and " the " not in french and " de " in french
    with LLM(TRAINED, dtype="float32", vectors="french.3.npy") as llm:
        options = {"max_tokens": 16, "temperature": 0, "repetition_penalty": 1.3}
        [by_name] = llm.generate("Yesterday,", interventions=[{"add": "french"}], **options)
    assert by_name.text == french

    trace, name = names["trace"], names["tokens"].index(" Wood")
    assert trace[0].argmax() == name and trace[-1].argmax() == len(names["tokens"]) - 1
    assert min(trace[0].max(), trace[-1].max()) > 10 * trace[0, 0]
    assert Path("trace.png").stat().st_size
