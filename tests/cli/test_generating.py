"""The flags that `gptj complete` and `gptj chat` share, and a model in the command's process."""

import gc
import re
import shlex
from pathlib import Path

import pytest

from serve_app.settings.api import DEFAULT_URL
from tests.support.commands import gptj, one_line

GUIDE = Path(__file__).parents[2] / "docs/guides/terminal.md"


@pytest.fixture(autouse=True)
def collectable_afterwards():
    yield
    gc.unfreeze()


def test_complete_prints_the_same_text_here_and_from_a_server(tiny_folder, server, greedy, capsys):
    lines = re.findall(r'^gptj (complete ".*)', GUIDE.read_text("utf-8"), re.MULTILINE)
    assert len(lines) == 2
    for line in lines:
        line = line.replace(
            "EleutherAI/pythia-70m", f"'{tiny_folder}' --dtype float32 --device cpu"
        )
        ran = gptj(capsys, *shlex.split(line.replace(DEFAULT_URL, server.url)))
        assert (ran.code, ran.out) == (0, greedy("Once upon a time", 16) + "\n")


def test_variables_configure_a_model_but_do_not_choose_one(
    tiny_folder, server, capsys, monkeypatch
):
    monkeypatch.setenv("GPTJ_MODEL", "/absent")
    monkeypatch.setenv("GPTJ_CHAT_TEMPLATE", "absent")
    assert gptj(capsys, "complete", "a", "--url", server.url, "--max-tokens", 1).code == 0
    assert "chat_template: absent" in one_line(
        gptj(capsys, "complete", "a", "--model", tiny_folder)
    )


@pytest.mark.parametrize("command", ["chat", "complete"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quantize int8 --no-pack-weights", "--pack-weights, --quantize can only be given with"),
        ("--model m --url http://127.0.0.1:1", "not both"),
        ("--model ''", "model: must not be empty"),
        ("--model m --dtype int3", "dtype: must be"),
        ("--model m --top-p 2", "top_p: must be at most 1"),
        ("--url ''", "http://"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_before_any_input_is_read(command, flags, words, capsys):
    assert words in one_line(gptj(capsys, command, *shlex.split(flags)))


def test_another_architecture_is_refused_with_the_families_that_are_served(tmp_path, capsys):
    from transformers import GPT2Config

    GPT2Config().save_pretrained(tmp_path)
    error = one_line(gptj(capsys, "complete", "a", "--model", tmp_path))
    assert '"gpt2"' in error and "GPT-J, CodeGen and Pythia" in error
