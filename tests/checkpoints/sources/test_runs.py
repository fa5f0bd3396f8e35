"""The folder of a training run, as transformers' Trainer really leaves it."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import GPTJForCausalLM, Trainer, TrainingArguments

from serve_app import LLM
from serve_app.checkpoints.adapters.places import AdapterFolder
from serve_app.checkpoints.identity import identify
from serve_app.checkpoints.sources.runs import within_run
from serve_app.checkpoints.survey import survey
from serve_app.errors import CheckpointError
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import IDS, byte_tokenizer, small_gptj

pytestmark = pytest.mark.slow


def train(model, folder, **more):
    """Checkpoints 4, 8 and 12. If it evaluates, the first is the best, as it wants a high loss."""
    rows = [{"input_ids": IDS[0], "labels": IDS[0]}] * 4
    steps = {"max_steps": 12, "save_steps": 4, "learning_rate": 1e-2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(str(folder), **steps, **quiet, **more)
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
    return folder


def our_logits(folder, adapter=None, **settings):
    llm = LLM(folder, kv_cache_tokens=64, **settings)
    return llm.generate(IDS[0], max_tokens=0, logits=True, adapter=adapter)[0].prompt_logits


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    best = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
    folder = train(small_gptj(), tmp_path_factory.mktemp("run"), greater_is_better=True, **best)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """Moved, so the path of its best checkpoint is out of date."""
    return shutil.copytree(finished, tmp_path / "moved")


def test_the_best_checkpoint_is_served_and_named(run, caplog):
    wanted = GPTJForCausalLM.from_pretrained(run / "checkpoint-4")(IDS).logits[0].detach()
    np.testing.assert_allclose(our_logits(run), wanted, atol=1e-4)
    assert "checkpoint-4, which the Trainer names as the run's best" in caplog.text
    assert survey(EngineSettings(model=run)).width == 32


def test_a_folder_that_a_shorter_run_has_reused_is_refused(run):
    rows = [{"input_ids": IDS[0], "labels": IDS[0]}] * 4
    arguments = TrainingArguments(str(run), max_steps=2, report_to=[], use_cpu=True)
    Trainer(small_gptj(), arguments, train_dataset=rows).train()
    with pytest.raises(CheckpointError, match="checkpoint-2 is newer than checkpoint-12"):
        within_run(run)


def test_else_the_latest_that_is_complete(run):
    identities = [identify(EngineSettings(model=run))]
    for lost, chosen in [("4/config.json", 12), ("12/trainer_state.json", 8)]:
        (run / f"checkpoint-{lost}").unlink()
        assert within_run(run).name == f"checkpoint-{chosen}"
        identities.append(identify(EngineSettings(model=run)))
    assert len(set(map(str, identities))) == 3
    (run / "checkpoint-8/model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="training run with no complete checkpoint"):
        LLM(run)


def test_a_final_save_wins_but_a_config_alone_does_not(run):
    shutil.copy(run / "checkpoint-8/config.json", run)
    assert within_run(run) != run
    shutil.copy(run / "checkpoint-8/model.safetensors", run)
    assert within_run(run) == run


def test_an_adapters_run_merged_listed_or_in_a_folder(pristine, tmp_path, caplog):
    tuned = get_peft_model(small_gptj(), LoraConfig(task_type="CAUSAL_LM"))
    run = train(tuned, tmp_path / "live/mine")
    with torch.no_grad():
        wanted = PeftModel.from_pretrained(small_gptj(), run / "checkpoint-12")(IDS).logits[0]
    for adapter, settings in [
        (None, {"lora": run}),
        ("mine", {"adapters": run}),
        ("mine", {"adapters_dir": run.parent}),
    ]:
        caplog.clear()
        np.testing.assert_allclose(our_logits(pristine, adapter, **settings), wanted, atol=1e-4)
        assert caplog.text.count("checkpoint-12, the run's latest complete checkpoint") == 1
    (run.parent / "begun/checkpoint-4").mkdir(parents=True)
    folder = AdapterFolder(str(run.parent))
    assert list(folder.sources()) == ["mine"]
    assert folder.problems()["begun"].startswith("begun is a training run with no complete")
