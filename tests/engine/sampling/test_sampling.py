from dataclasses import replace

import pytest
import torch

from serve_app.engine.sampling.filters import filter_logits
from serve_app.engine.sampling.params import params_of
from serve_app.engine.sampling.top import top_of
from serve_app.loading import build_engine, prepare
from serve_app.model.noise import gumbel_noise, noise_keys
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from tests.support.engines import (
    STORY,
    ask,
    reference_greedy,
    reference_logits,
    run,
    run_together,
)

FILTERS = [
    {"temperature": 0.5},
    {"top_k": 7},
    {"top_p": 0.7},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"typical_p": 0.4},
    {"temperature": 1.7, "top_k": 300, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.8},
]


def test_each_row_is_filtered_as_transformers_would():
    import transformers as hf

    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "typical_p": hf.TypicalLogitsWarper,
    }
    logits = 3 * torch.randn(len(FILTERS), 5000, generator=torch.Generator().manual_seed(0))
    logits[:, :10] = -torch.inf
    ours = filter_logits(logits, params_of([Options(**options) for options in FILTERS]))
    for row, options in enumerate(FILTERS):
        theirs = logits[row, None]
        for name, value in options.items():
            theirs = warpers[name](value)(None, theirs)
        assert torch.equal(ours[row].isinf(), theirs[0].isinf())
        torch.testing.assert_close(ours[row].softmax(0), theirs[0].softmax(0))


@pytest.mark.parametrize("width", [50304, 50400, 50257])
@pytest.mark.parametrize("count", [0, 1, 20])
def test_the_top_values_are_those_of_topk(width, count):
    values = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    values[1, -30:] += 10  # The best are neighbours.
    values[2, 3:] = -torch.inf
    values[3].round_()  # The best are tied.
    best, columns = top_of(values, count)
    assert torch.equal(best, values.topk(count).values)
    assert torch.equal(best, values.gather(1, columns))
    assert all(len(set(row)) == count for row in columns.tolist())


@pytest.mark.parametrize("varied", range(3))
def test_draws_follow_the_distribution_across_seeds_branches_and_positions(varied):
    probabilities, count = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.02, 0.01]), 20_000
    draws = [tuple(n if part == varied else 0 for part in range(3)) for n in range(count)]
    logits = probabilities.log().expand(count, -1)
    seen = (logits + gumbel_noise(noise_keys(draws), logits)).argmax(1).bincount(minlength=6)
    chi_squared = ((seen - count * probabilities) ** 2 / (count * probabilities)).sum()
    assert chi_squared < 20.5  # Exceeded once in a thousand with five degrees of freedom.


def test_a_long_tail_gets_its_share_of_draws():
    logits = torch.zeros(600, 20_001)
    logits[:, 0] = torch.tensor(20_000.0).log()
    winners = (logits + gumbel_noise(noise_keys((n, 0, 0) for n in range(600)), logits)).argmax(1)
    assert 0.43 < (winners == 0).float().mean() < 0.57


def test_a_seed_repeats_in_any_batch_and_branches_differ(tiny):
    alone = [c.token_ids for c in run(tiny, "Hello", seed=7, n=3, top_p=0.9)]
    others = [ask(tiny, STORY, seed=8), ask(tiny, "Hello", seed=7, top_p=0.9)]
    together = run_together(tiny, [*others, ask(tiny, "Hello", seed=7, n=3, top_p=0.9)])
    assert [c.token_ids for c in together[2]] == alone
    assert together[1][0].token_ids == alone[0]
    assert len(set(map(tuple, alone))) == 3


@pytest.mark.parametrize("temperature", [0, 1e-9, 2e-5])
def test_a_vanishing_temperature_is_greedy(tiny, tiny_folder, temperature):
    (choice,) = run(tiny, [5, 6], temperature=temperature, max_tokens=4, seed=0)
    assert choice.token_ids == reference_greedy(tiny_folder, [5, 6], 4)


def test_repetition_penalty_and_bad_words_equal_transformers(trained, trained_folder):
    encode = trained.processor.tokenizer.encode
    ids = encode("The river rose all night, and the river rose")
    plain = run(trained, ids, temperature=0)[0]
    phrase = trained.processor.tokenizer.decode(plain.token_ids[:2]).strip()
    banned = [encode(form) for word in (phrase, "river") for form in (word, " " + word)]
    for ours, theirs in [
        ({"repetition_penalty": 1.4}, {"repetition_penalty": 1.4}),
        ({"bad_words": [phrase, "river"]}, {"bad_words_ids": banned}),
    ]:
        found = run(trained, ids, temperature=0, **ours)[0].token_ids
        assert found == reference_greedy(trained_folder, ids, 16, **theirs) != plain.token_ids


def test_presence_and_frequency_penalties_count_only_the_output(tiny, tiny_folder):
    bias = {7: 30.0, 8: 29.0, 9: 28.0}
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.7}
    (choice,) = run(tiny, [7, 7], temperature=0, max_tokens=24, logit_bias=bias, **penalties)
    logits = reference_logits(tiny_folder, [7, 7, *choice.token_ids])[1:-1]
    for step, row in enumerate(logits):
        for token, amount in bias.items():
            count = choice.token_ids[:step].count(token)
            row[token] += amount - 1.5 * (count > 0) - 0.7 * count
    assert choice.token_ids == logits.argmax(1).tolist()
    assert len(set(choice.token_ids)) > 1


def test_min_tokens_holds_back_the_end_token(tiny):
    (choice,) = run(tiny, "Hi", logit_bias={50256: 100}, min_tokens=3)
    assert choice.token_ids[3:] == [50256] and choice.finish_reason == "stop"
    assert "<|endoftext|>" not in choice.text


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 0}, {"num_beams": 2}])
def test_padding_rows_are_never_chosen(tiny, options):
    (choice,) = run(tiny, "Hi", logit_bias={50300: 100}, **options)
    assert max(choice.token_ids) <= 50256


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 0}, {"num_beams": 2}])
def test_a_padding_row_that_ends_the_text_is_chosen(tiny, tiny_folder, options):
    """As `<|extratoken_1|>` does for some fine-tunes, and for that request or model alone."""
    options = {"logit_bias": {50257: 100}, **options}
    stopping, other = ask(tiny, "Hi", stop_token_ids=[50257], **options), ask(tiny, "Hi", **options)
    [stopped], [going] = run_together(tiny, [stopping, other])
    assert (stopped.token_ids, stopped.finish_reason) == ([50257], "stop")
    assert max(going.token_ids) <= 50256
    info, parts = prepare(EngineSettings(model=tiny_folder, device="cpu", kv_cache_tokens=256))
    ending = build_engine(replace(info, other_end_tokens=(50257,)), parts)
    assert run(ending, "Hi", **options)[0].token_ids == [50257]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_no_repeat_ngram_size_equals_transformers(trained, trained_folder, size):
    """The prompt repeats itself, so drafts are made and the bans decide what follows."""
    ids = trained.processor.tokenizer.encode("red, green, blue, " * 3)
    [choice] = run(trained, ids, temperature=0, max_tokens=40, no_repeat_ngram_size=size)
    assert choice.token_ids == reference_greedy(trained_folder, ids, 40, no_repeat_ngram_size=size)


def test_best_of_returns_the_likeliest(tiny):
    every = run(tiny, "Hi", n=4, seed=2, logprobs=0)
    every.sort(key=lambda c: -sum(score.logprob for score in c.scores) / len(c.scores))
    best = run(tiny, "Hi", n=2, best_of=4, seed=2)
    assert [c.token_ids for c in best] == [c.token_ids for c in every[:2]]
