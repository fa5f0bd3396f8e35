"""Nothing is lost: stopping, resuming, and files that are already there."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from serve_app.errors import GptjError
from serve_app.offline.resuming.journal import Journal
from serve_app.offline.writers import destination
from tests.checkpoints.builders import save, small_gptj

pytestmark = pytest.mark.slow

ROWS = ["same prompt"] * 8


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def job_model(narrow_folder):
    """These tests start many jobs, and each start loads the tokenizer, which is small here."""
    return narrow_folder


@pytest.fixture
def stopped(batch):
    def stop(rows=ROWS, **flags):
        with pytest.raises(KeyboardInterrupt):
            batch(rows, stop_after=1, **flags)
        assert batch.computed == [6, 7] and not Path("out.jsonl").exists()

    return stop


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_resumed_job_samples_what_an_unbroken_one_would(batch, stopped, overwrite):
    stopped(overwrite=overwrite)
    batch(overwrite=overwrite, max_batch_size=4, log_steps=1)
    assert sorted(batch.computed) == [0, 1, 2, 3, 4, 5]
    assert names() == ["in.jsonl", "out.jsonl", "out.jsonl.params.yaml"]
    seed = yaml.safe_load(Path("out.jsonl.params.yaml").read_text())["seed"]
    batch(output="unbroken.jsonl", seed=seed)
    assert batch.records() == batch.records("unbroken.jsonl")
    batch(output="next.jsonl", seed=seed + 1)
    assert len({record["text"] for record in batch.records() + batch.records("next.jsonl")}) == 16


def test_a_rows_own_seed_ignores_its_place(batch):
    batch([{"prompt": "a", "seed": 5}] * 2)
    first, second = batch.records()
    assert first["token_ids"] == second["token_ids"]


def test_logits_survive_a_stop(batch, stopped):
    stopped(logits=True, max_tokens=1)
    batch(logits=True, max_tokens=1)
    assert names("out.jsonl.logits") == [f"row_{index}.npz" for index in range(8)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows": [*ROWS[1:], "same prompT"]}, "the input"),
        ({"temperature": 0.5}, r"temperature \(was 1.0\)"),
        ({"seed": 1}, "seed"),
        ({"quantize": "int8"}, "quantize"),
        ({"steps": 1}, "steps"),
        ({"logits": True}, "logits"),
    ],
)
def test_a_changed_job_is_refused_and_the_work_kept(batch, stopped, change, cause):
    stopped()
    with pytest.raises(GptjError, match=f"cannot resume.*{cause}"):
        batch(**change)
    batch(ROWS)
    assert len(batch.computed) == 6


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_model_changed_in_place_is_refused(batch, stopped, engines, job_model, file):
    path = shutil.copytree(job_model, Path("model").resolve()) / file
    stopped(model=str(path.parent))
    data = path.read_bytes()
    if file == "config.json":
        path.write_bytes(data.replace(b'"n_positions": 256', b'"n_positions": 128'))
    else:
        path.write_bytes(data[:-4] + bytes(4))
    engines.popitem()
    with pytest.raises(GptjError, match=r"cannot resume.*the model's files"):
        batch(model=str(path.parent))
    path.write_bytes(data)
    (path.parent / "train.log").write_text("no part of the model")
    batch(model=str(path.parent))
    assert len(batch.computed) == 6


def test_a_new_upload_to_a_bucket_is_refused_or_starts_the_job_over(
    batch,
    stopped,
    engines,
    upload,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    flags = {"model": upload(save(small_gptj(), tmp_path / "old"), "latest"), "max_tokens": 2}
    stopped(**flags)
    upload(save(small_gptj(seed=1), tmp_path / "new"), "latest")
    engines.popitem()
    with pytest.raises(GptjError, match=r"cannot resume.*the model's files"):
        batch(**flags)
    batch(overwrite=True, **flags)
    assert len(batch.computed) == 8


def test_an_option_that_the_checkpoint_filled_in_cannot_be_given_later(batch, stopped, tmp_path):
    folder = save(small_gptj(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.2}')
    stopped(model=str(folder))
    with pytest.raises(GptjError, match=r"cannot resume.*options that the checkpoint fills in"):
        batch(model=str(folder), temperature=1.0)


@pytest.fixture
def released(batch):
    """A job that release f475959 stopped after 2 of its 6 rows, with what it finished it as."""
    here = Path(__file__).parent
    shutil.copytree(here.parents[1] / "compatibility/int8-version-1", "model")
    shutil.copytree(here / "f475959", ".", dirs_exist_ok=True)
    return {"model": "model"}


def test_a_released_job_resumes_under_the_defaults_that_it_began_with(batch, released):
    with pytest.raises(KeyboardInterrupt):
        batch(stop_after=1, **released)
    batch(**released)
    assert len(batch.computed) == 2
    assert batch.records() == batch.records("finished.jsonl")
    for params in ("out.jsonl.params.yaml", "finished.jsonl.params.yaml"):
        batch(params=params, output="again.jsonl", overwrite=True, **released)
        assert batch.records("again.jsonl") == batch.records()


def test_a_released_job_still_notices_new_weights(batch, released):
    [path] = Path("model").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(GptjError, match=r"cannot resume.*the weights"):
        batch(**released)


def test_overwrite_starts_a_changed_job_over(batch, stopped):
    stopped(logits=True, max_tokens=1)
    batch(ROWS[:3], overwrite=True, logits=True, max_tokens=1)
    assert len(batch.records()) == len(names("out.jsonl.logits")) == 3


def test_a_job_that_computed_nothing_leaves_nothing(batch):
    with pytest.raises(GptjError):
        batch(ROWS, model="./missing")
    with pytest.raises(GptjError, match=r"no row of in\.jsonl can be read"):
        batch([{"question": "why"}])
    assert names() == ["in.jsonl"]


def test_two_jobs_cannot_share_an_output(batch, stopped):
    stopped()
    with closing(Journal(Path("out.jsonl.partial"))), pytest.raises(GptjError, match="another job"):
        batch(overwrite=True)
    batch()
    assert len(batch.computed) == 6


def test_a_journal_that_cannot_be_read_is_left_alone(batch, stopped):
    stopped()
    path = Path("out.jsonl.partial/journal.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(GptjError, match="has version 3"):
        batch()
    path.write_text("not a database" * 100)
    with pytest.raises(GptjError, match="cannot be read"):
        batch()
    assert path.exists()


def test_existing_output_needs_overwrite_which_clears_what_was_beside_it(batch):
    batch(["a", 7], output="out", logits=True, batch_size=1)
    before = names()
    assert before == ["in.jsonl", "out", "out.errors.jsonl", "out.logits", "out.params.yaml"]
    with pytest.raises(GptjError, match="already exists; --overwrite"):
        batch(["b"], output="out")
    assert names() == before and len(names("out")) == 2
    batch(output="out", overwrite=True)
    assert (names(), names("out")) == (["in.jsonl", "out", "out.params.yaml"], ["prediction_1.npz"])


def test_a_file_that_appears_during_the_job_is_kept_and_so_is_the_work(batch):
    with pytest.raises(GptjError, match="already exists"):
        batch(ROWS, during=lambda: Path("out.jsonl").write_text("mine"))
    assert Path("out.jsonl").read_text() == "mine"
    batch(overwrite=True)
    assert not batch.computed and len(batch.records()) == 8


@pytest.mark.parametrize("moves", range(1, 5))
def test_a_failure_while_publishing_loses_nothing(batch, monkeypatch, moves):
    move, done = destination._move, []

    def failing(source, target):
        move(source, target)
        done.append(target)
        if len(done) == moves:
            raise OSError(28, os.strerror(28))

    monkeypatch.setattr(destination, "_move", failing)
    with pytest.raises(GptjError, match="No space left"):
        batch(["a", "b"], logits=True, max_tokens=1)
    batch(logits=True, max_tokens=1)
    assert not batch.computed and len(batch.records()) == len(names("out.jsonl.logits")) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"output": "./in.jsonl"}, "is the input"),
        ({"output": "."}, "holds '(in.jsonl|link.jsonl)', which no job wrote"),
        ({"output": "link.jsonl"}, "is the input"),
        ({"output": "out.xls"}, "must end in one of"),
        ({"token_ids": True}, "needs a .csv"),
        ({"output": "out.csv", "logprobs": 1}, "needs a .jsonl or .parquet"),
    ],
)
def test_impossible_outputs_are_refused_even_with_overwrite(batch, flags, cause):
    Path("link.jsonl").symlink_to("in.jsonl")
    with pytest.raises(GptjError, match=cause):
        batch(ROWS, overwrite=True, **flags)
    assert names() == ["in.jsonl", "link.jsonl"]


def test_a_released_job_whose_table_is_now_ambiguous_resumes_as_it_began(batch):
    Path("in.csv").write_text("prompt,n\n" + "a,2\n" * 4)
    job = {"input": "in.csv", "max_tokens": 1}
    with pytest.raises(KeyboardInterrupt):
        batch(stop_after=1, option_column="n", **job)
    with closing(sqlite3.connect("out.jsonl.partial/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE facts SET value = json_remove(value, '$.data_column')")
    with pytest.raises(GptjError, match="changed: data_column"):
        batch(data_column="n", **job)
    batch(**job)
    assert batch.computed == [0, 1] and len(batch.records()) == 8
