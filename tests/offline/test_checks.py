"""Adapters and soft prompts that a job loads must be used by some row."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from serve_app.errors import SettingsError
from tests.support.adapters import KINDS, peft_greedy, save_adapter
from tests.support.engines import reference

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7]
GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    """A folder that holds the adapter `wide`, and PEFT's tokens with it and without."""
    folder, model = tmp_path_factory.mktemp("adapters"), reference(tiny_folder)
    adapted = save_adapter(model, folder / "wide", **KINDS["wide"])
    return folder, peft_greedy(adapted, PROMPT, 4), peft_greedy(model, PROMPT, 4)


def call(**body):
    return {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROMPT} | body}


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([PROMPT], {}),
        ([PROMPT], {"choice": ["yes", "no"]}),
        ([PROMPT], {"score": True}),
        ([PROMPT], {"validate_only": True}),
        (None, {"text": "Hi"}),
        ([{"prompt": PROMPT, "adapter": "wdie"}, PROMPT], {}),
        ([{"prompt": PROMPT, "adapter": "wide"}], {"keep": ["adapter"]}),
        ([call(model="gpt-3.5-turbo-instruct")], {}),
    ],
)
@pytest.mark.parametrize("setting", ["adapters", "adapters_dir"])
def test_a_job_in_which_no_row_uses_an_adapter_is_refused(batch, tuned, setting, rows, flags):
    source = tuned[0] / "wide" if setting == "adapters" else tuned[0]
    with pytest.raises(SettingsError, match=r"no row uses any of the adapters.*--adapter wide"):
        batch(rows, **flags, **{setting: str(source)})
    assert not batch.computed and not list(Path().glob("out*"))


@pytest.mark.parametrize("row", [{"prompt": PROMPT, "adapter": "wide"}, call(model="wide")])
def test_one_row_is_enough_and_the_others_get_the_base_model(batch, tuned, row):
    folder, adapted, base = tuned
    batch([PROMPT, row], adapters=str(folder / "wide"), **GREEDY)
    assert [record["token_ids"] for record in batch.records()] == [base, adapted]


def test_the_refusal_spares_an_unfinished_job(batch, tuned):
    flags = {"adapters": str(tuned[0] / "wide")} | GREEDY
    with pytest.raises(KeyboardInterrupt):
        batch([PROMPT] * 4, stop_after=1, adapter="wide", **flags)
    with pytest.raises(SettingsError, match="no row uses"):
        batch(overwrite=True, **flags)
    batch(adapter="wide", **flags)
    assert len(batch.computed) == 2
    assert [record["token_ids"] for record in batch.records()] == [tuned[1]] * 4


def test_soft_prompts_that_no_row_uses_are_refused(batch, tmp_path):
    np.save(story := tmp_path / "story.npy", np.ones((3, 64), np.float32))
    with pytest.raises(SettingsError, match="no row uses any of the soft prompts"):
        batch([PROMPT], soft_prompts=str(story))
    assert batch([{"prompt": PROMPT, "soft_prompt": 0}], soft_prompts=str(story)) == 0


def test_folders_that_cannot_be_used_are_named(batch, tuned, caplog):
    for place in ("wide", "wide/checkpoint-5", "moved", "moved/.new", "unzipped/wide", ".hidden"):
        shutil.copytree(tuned[0] / "wide", f"live/{place}")
    Path("live/empty").mkdir()
    Path("live/link").symlink_to("nowhere")
    Path("live/README").touch()
    batch([PROMPT], adapters_dir="live", show_rows=True)
    causes = ["empty has no adapter_config", "link cannot be read", "'moved/.new' is nested"]
    for message, cause in zip(caplog.messages, [*causes, "'unzipped/wide' is nested"], strict=True):
        assert cause in message
