"""A draft model makes steps fewer, and changes no token."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from serve_app.errors import CheckpointError, SettingsError
from serve_app.model.draft import DRAFT_CONTEXT
from tests.support.drafts import gpt_neo_folder, guesses_of
from tests.support.engines import STORY, ask, load_engine, reference_greedy, run, run_together
from tests.support.models import TRAINED

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 0.7, "seed": 3, "max_tokens": 40, "ignore_eos": True, "logprobs": 2}


def downloaded(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])


@pytest.fixture(scope="module")
def plain(trained_folder):
    return load_engine(trained_folder, speculate=0)


@pytest.fixture(scope="module")
def drafting(trained_folder):
    return load_engine(trained_folder, draft_model=downloaded("EleutherAI/pythia-14m"))


def counted(engine, work):
    before = engine.stats()
    result = work()
    after = engine.stats()
    names = ("steps", "drafted_tokens", "accepted_tokens")
    return result, *(getattr(after, name) - getattr(before, name) for name in names)


def written(choices):
    return [(one.token_ids, one.scores) for one in choices]


def test_greedy_text_is_transformers(drafting, trained_folder):
    prompt = drafting.processor.tokenizer.encode(STORY)[:20]
    (choice,) = run(drafting, prompt, temperature=0, max_tokens=30, ignore_eos=True)
    assert list(choice.token_ids) == reference_greedy(trained_folder, prompt, 30)
    assert "drafts by" in drafting.describe()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_p": 0.9, "top_k": 20},
        {"n": 2},
        {"repetition_penalty": 1.2},
        {"attention_window": 16},
        {"structured_outputs": {"regex": "[a-z ]{300}"}, "ignore_eos": False},
    ],
    ids=str,
)
def test_sampled_text_and_its_logprobs_are_the_same_in_fewer_steps(drafting, plain, options):
    options = SAMPLED | options
    found, steps, _, accepted = counted(drafting, lambda: run(drafting, STORY[:60], **options))
    expected, plain_steps, *_ = counted(plain, lambda: run(plain, STORY[:60], **options))
    assert written(found) == written(expected)
    assert accepted >= 5
    assert steps < plain_steps


def test_stopping_drafts_early_has_more_of_their_tokens_accepted(drafting, plain, monkeypatch):
    def write(engine):
        return [written(run(engine, "Once", **SAMPLED | {"seed": seed})) for seed in range(8)]

    shares, expected = {}, write(plain)
    for stops_early in (False, True):
        monkeypatch.setattr(drafting.draft_model, "stops_early", stops_early)
        found, _, drafted, accepted = counted(drafting, lambda: write(drafting))
        assert found == expected
        shares[stops_early] = accepted / drafted
    assert shares[True] > shares[False]


def test_a_sequence_may_outgrow_the_drafts_context_again_and_again(drafting, plain):
    prompt = (drafting.processor.tokenizer.encode(STORY) * 9)[: DRAFT_CONTEXT - 9]
    options = SAMPLED | {"max_tokens": 160, "temperature": 1.0}
    found, _, _, accepted = counted(drafting, lambda: run(drafting, prompt, **options))
    assert written(found) == written(run(plain, prompt, **options))
    assert accepted > 30


def test_requests_that_come_and_go_take_turns_in_its_cache(drafting, plain):
    def crowd(engine):
        lengths = [5, 30, 12, 40, 22, 50]
        options = [SAMPLED | {"seed": count, "max_tokens": count} for count in lengths]
        requests = [ask(engine, STORY[: 20 + own["seed"]], **own) for own in options]
        return [written(choices) for choices in run_together(engine, requests)]

    assert crowd(drafting) == crowd(plain)


def test_a_full_batch_does_not_run_it(drafting, monkeypatch):
    monkeypatch.setattr(drafting.draft_model, "guess", pytest.fail)
    assert len(run(drafting, "Once upon a time", **SAMPLED | {"n": 4})) == 4


def test_one_that_is_always_wrong_is_soon_only_tried_now_and_then(drafting, monkeypatch):
    asked = []

    def guess(sequences, count, stopping):
        asked.append((len(sequences[0].tokens), count))
        return [[50000] * count]

    monkeypatch.setattr(drafting.draft_model, "guess", guess)
    run(drafting, [510], **SAMPLED | {"max_tokens": 120, "temperature": 1.5})
    late = [count for length, count in asked if length > 40]
    assert 1 <= len(late) <= 80 / 16
    assert set(late) == {1}


def test_one_that_costs_as_much_as_the_model_is_never_run(trained_folder, monkeypatch):
    engine = load_engine(trained_folder, draft_model=str(trained_folder), quantize="int4")
    monkeypatch.setattr(engine.draft_model, "guess", pytest.fail)
    assert len(run(engine, "Once upon a time", **SAMPLED)[0].token_ids) == 40


def test_the_model_itself_as_a_draft_is_nearly_always_right_at_any_temperature(trained_folder):
    engine = load_engine(trained_folder, draft_model=downloaded(TRAINED))
    options = SAMPLED | {"temperature": 1.3, "max_tokens": 100}
    _, _, drafted, accepted = counted(engine, lambda: run(engine, "Once", **options))
    assert accepted > 50
    assert accepted > 0.7 * drafted


def test_gpt_neo_125m_guesses_what_transformers_gives(tiny_folder):
    from transformers import GPTNeoForCausalLM

    folder = downloaded("EleutherAI/gpt-neo-125m")
    engine = load_engine(tiny_folder, draft_model=folder)
    prompt = engine.processor.tokenizer.encode(STORY)
    guess, logits = guesses_of(engine, prompt, 4)
    with torch.no_grad():
        expected = GPTNeoForCausalLM.from_pretrained(folder)(torch.tensor([prompt + guess[:-1]]))
    expected = expected.logits[0, -4:]
    assert guess == expected.argmax(1).tolist()
    divergence = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1)
    assert divergence.max() < 0.01  # Its weights are rounded to int8.


def test_tokens_that_only_one_of_the_two_has_do_no_harm(offline_folder, tmp_path):
    plain = load_engine(offline_folder, speculate=0)
    rows = plain.info.config.vocab_size
    for draft_rows in (257, rows + 500):
        draft = gpt_neo_folder(tmp_path / str(draft_rows), offline_folder, vocab_size=draft_rows)
        engine = load_engine(offline_folder, draft_model=str(draft))
        engine.draft_model.cost = 0
        prompt = np.arange(rows - 30, rows).tolist()
        found, _, drafted, _ = counted(engine, lambda e=engine, p=prompt: run(e, p, **SAMPLED))
        assert written(found) == written(run(plain, prompt, **SAMPLED))
        assert drafted > 40


def test_what_cannot_work_is_refused(tiny_folder, trained_folder, offline_folder, tmp_path):
    with pytest.raises(SettingsError, match=r"draft_model: .* has another tokenizer than"):
        load_engine(tiny_folder, draft_model=str(trained_folder))
    with pytest.raises(SettingsError, match="speculate=0"):
        load_engine(tiny_folder, draft_model=str(tiny_folder), speculate=0)
    with pytest.raises(CheckpointError, match="GPT-Neo as a draft_model"):
        load_engine(gpt_neo_folder(tmp_path, offline_folder))
