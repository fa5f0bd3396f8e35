"""Jobs with --hidden-states, --lens and interventions, against transformers with hooks."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serve_app.errors import GptjError
from serve_app.offline.resuming.states import StateFiles, lay_out
from tests.support.engines import reference
from tests.support.hooks import hooked

pytestmark = pytest.mark.slow

PROMPTS = [[5, 6, 7], list(range(40, 60)), [9, 8], [1, 2, 3, 4]]
VECTOR = [1.5, -2.0] * 16


@pytest.fixture
def job_model(narrow_folder):
    return narrow_folder


def rows_states(output="out.jsonl"):
    states = np.load(f"{output}.states/states.npy", mmap_mode="r")
    offsets = np.load(f"{output}.states/offsets.npy")
    assert (offsets[0], offsets[-1], states.dtype) == (0, states.shape[1], np.float32)
    return np.split(states, offsets[1:-1], axis=1)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted.numpy(), atol=1e-4, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("positions", "pick", "failed_count"),
    [
        ([], lambda states: states[:, -1:], 1),
        (["all"], lambda states: states, 1),
        (["mean"], lambda states: states.mean(1, keepdim=True), 1),
        (["-1,0"], lambda states: states[:, [-1, 0]], 2),
    ],
)
def test_states_are_in_the_rows_order_and_a_failed_row_is_nan(
    batch, job_model, positions, pick, failed_count
):
    rows = [{"id": f"r{n}", "token_ids": prompt} for n, prompt in enumerate(PROMPTS)]
    rows[1:1] = [{"id": "unreadable"}, {"id": "too long", "token_ids": [1] * 300}]
    assert batch(rows, hidden_states=True, layers=["2,0"], positions=positions) == 2
    records, states = batch.records(), rows_states()
    assert [record["id"] for record in records] == [row["id"] for row in rows]
    for row, record, own in zip(rows, records, states, strict=True):
        if row["id"].startswith("r"):
            assert record["token_ids"] == row["token_ids"]
            close(own, pick(hooked(job_model, row["token_ids"])[0][[2, 0]]))
        else:
            assert record["error"] and own.shape == (2, failed_count, 32) and np.isnan(own).all()
    about = json.loads(Path("out.jsonl.states/about.json").read_text())
    assert (about["version"], about["layers"]) == (1, [2, 0])


def test_a_stopped_job_fills_in_only_the_rows_that_are_left(batch, job_model):
    job = {"hidden_states": True, "positions": ["all"], "output": "out.parquet"}
    with pytest.raises(KeyboardInterrupt):
        batch(PROMPTS, stop_after=1, **job)
    assert not Path("out.parquet.states").exists()
    for change in ({"layers": ["1"]}, {"interventions": [{"layer": 0, "add": VECTOR}]}):
        with pytest.raises(GptjError, match=f"these changed: {next(iter(change))}"):
            batch(**job | change)
    assert batch(**job) == 0 and batch.computed == [0, 1]
    assert pq.read_table("out.parquet")["token_ids"].to_pylist() == PROMPTS
    for prompt, own in zip(PROMPTS, rows_states("out.parquet"), strict=True):
        close(own, hooked(job_model, prompt)[0])


def test_arrays_that_were_lost_meanwhile_are_not_replaced_by_zeros(batch):
    with pytest.raises(KeyboardInterrupt):
        batch(PROMPTS, stop_after=1, hidden_states=True)
    Path("out.jsonl.partial/states/states.npy").unlink()
    with pytest.raises(GptjError, match=r"states\.npy is missing"):
        batch(hidden_states=True)


def test_a_job_that_is_stopped_between_its_last_renames_finishes(batch, job_model, monkeypatch):
    rename = Path.replace

    def interrupted(source, target):
        if target.name == "out.jsonl":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        batch(PROMPTS[:1], hidden_states=True)
    assert batch(hidden_states=True) == 0 and batch.computed == []
    close(rows_states()[0], hooked(job_model, PROMPTS[0])[0][:, -1:])


def test_earlier_states_are_replaced_only_with_overwrite(batch):
    batch(PROMPTS, hidden_states=True)
    Path("out.jsonl").unlink()
    with pytest.raises(GptjError, match=r"out\.jsonl\.states already exists"):
        batch(hidden_states=True)
    batch(PROMPTS[:1], hidden_states=True, overwrite=True)
    assert len(rows_states()) == 1
    Path("out.jsonl.states/probe.npy").touch()
    with pytest.raises(GptjError, match=r"holds 'probe\.npy', which no job wrote"):
        batch(hidden_states=True, overwrite=True)


@pytest.mark.parametrize("validate_only", [False, True])
def test_a_disk_that_is_too_small_is_refused_before_any_row_runs(batch, monkeypatch, validate_only):
    needed = 3 * sum(map(len, PROMPTS)) * 32 * 4
    job = {"hidden_states": True, "positions": ["all"], "validate_only": validate_only}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(GptjError, match=r"the hidden states need .* Make room"):
        batch(PROMPTS, **job)
    assert batch.computed == [] and [path.name for path in Path().iterdir()] == ["in.jsonl"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    assert batch(**job) == 0


@pytest.mark.parametrize(("longest", "at_once"), [(1, 64), (64, 4), (200, 2)])
def test_the_states_in_flight_are_bounded(tmp_path, longest, at_once):
    counts = [1] * 9 + [longest] + [1] * 6  # Each position takes 1 MiB.
    lay_out(tmp_path, counts, 2**18, {"layers": [0]})
    files = StateFiles(tmp_path)
    bundles = list(files.split([list(enumerate(counts))]))
    assert [row for bundle in bundles for row in bundle] == list(enumerate(counts))
    assert max(sum(count for _, count in bundle) for bundle in bundles) == max(longest, 4)
    assert files.bundles_per_engine == at_once


def test_interventions_of_the_job_and_of_a_row_and_their_params_file(batch, job_model):
    np.save("joy.1.npy", np.array(VECTOR, np.float32))
    own = [{"layer": 2, "set": VECTOR, "positions": [-1]}]
    rows = [{"token_ids": PROMPTS[0], "interventions": given} for given in (None, own, [])]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    job = {"input": "in.parquet", "hidden_states": True, "positions": ["all"]}
    assert batch(**job, vectors="joy.1.npy", interventions='[{"add": "joy", "scale": 3}]') == 0
    assert batch(params="out.jsonl.params.yaml", input="in.parquet", output="again.csv") == 0
    changes = [[{"layer": 1, "add": VECTOR, "scale": 3}], own, []]
    for output in ("out.jsonl", "again.csv"):
        for states, change in zip(rows_states(output), changes, strict=True):
            close(states, hooked(job_model, PROMPTS[0], change)[0])
    with pytest.raises(GptjError, match="no row uses any of the vectors"):
        batch(PROMPTS, vectors="joy.1.npy", output="unused.jsonl")


def test_steered_generation_from_a_cell_and_from_an_openai_row(batch, job_model):
    steer = [{"layer": 2, "add": VECTOR, "scale": 5}]
    plain, steered = (
        hooked(job_model, PROMPTS[0], changes)[1][-1].argmax().item() for changes in ([], steer)
    )
    assert plain != steered
    options = {"temperature": 0, "max_tokens": 1}
    Path("in.tsv").write_text(f"token_ids\tInterventions\n5 6 7\t{json.dumps(steer)}\n5 6 7\t\n")
    assert batch(input="in.tsv", **options) == 0
    assert [record["token_ids"] for record in batch.records()] == [[steered], [plain]]
    call = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROMPTS[0]}}
    assert batch([call], interventions=steer, overwrite=True, **options) == 0
    assert batch.records()[0]["token_ids"] == [steered]


def test_a_row_that_steers_itself_into_nan_fails_alone(batch, job_model):
    huge = [{"layer": 0, "add": [3e38] * 32, "scale": 10}]
    rows = [{"token_ids": PROMPTS[0], "interventions": huge}, PROMPTS[0]]
    assert batch(rows, hidden_states=True) == 1
    failed, good = rows_states()
    assert np.isnan(failed).all() and "interventions" in batch.records()[0]["error"]
    close(good, hooked(job_model, PROMPTS[0])[0][:, -1:])


def test_the_lens(batch, job_model):
    assert batch(PROMPTS[:1], lens=True, top=2, layers=["1", "2"]) == 0
    lens, model = batch.records()[0]["lens"], reference(job_model)
    states = hooked(job_model, PROMPTS[0])[0][1:]
    wanted = model.lm_head(model.transformer.ln_f(states)).log_softmax(-1).topk(2)
    assert (lens["tokens"], lens["layers"], lens["positions"]) == (list("&'("), [1, 2], [0, 1, 2])
    assert lens["token_ids"] == wanted.indices.tolist()
    close(np.float32(lens["logprobs"]), wanted.values)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"layers": ["1"]}, "--layers is only for --hidden-states and --lens"),
        ({"hidden_states": True, "output": "out.npy"}, r"written beside it, to OUTPUT\.states/"),
        ({"hidden_states": True, "embed": True}, "cannot be combined with --hidden-states"),
        ({"hidden_states": True, "layers": ["1-3"]}, "layers: must be a whole number, not '1-3'"),
        ({"hidden_states": True, "layers": ["3"]}, "a layer must be from 0 to 2, not 3"),
        ({"hidden_states": True, "positions": ["first"]}, "positions: must be .*last"),
        ({"hidden_states": True, "max_tokens": 4}, "does not apply to --hidden-states"),
        ({"lens": True, "output": "out.csv"}, r"--lens needs a \.jsonl"),
        ({"interventions": [{"layer": 1, "add": [1.0]}]}, "has width 1, but the model's .* 32"),
        ({"interventions": [{"add": "joy"}]}, "'joy' is not a stored vector"),
    ],
)
def test_a_job_that_cannot_work_runs_no_row(batch, flags, words):
    with pytest.raises(GptjError, match=words):
        batch(PROMPTS, **flags)
    assert batch.computed == []
