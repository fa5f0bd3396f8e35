import numpy as np
import pytest

from serve_app.engine.decoding.draft_length import Record, best_draft_length


@pytest.mark.parametrize("cost", [0, 0.05, 0.16, 0.4, 1.2])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.3, 0.52, 0.8, 1])
def test_no_other_draft_length_writes_faster_in_a_simulation(acceptance, cost):
    is_right = np.random.default_rng(0).random((50_000, 4)) < acceptance
    accepted = is_right.cumprod(axis=1)
    rates = [
        (1 + accepted[:, :length].sum(axis=1).mean()) / (1 + cost * length) for length in range(5)
    ]
    assert rates[best_draft_length(acceptance, cost, 4)] > 0.995 * max(rates)


def test_a_token_that_pays_for_itself_is_left_out_if_it_lowers_the_rate():
    """The third is accepted more often than it costs: 1.875 tokens in 1.36 steps, 1.75 in 1.24."""
    assert best_draft_length(0.5, 0.12, 4) == 2
    assert best_draft_length(0.5, 0.12, 1) == 1
    assert best_draft_length(0.5, 0.12, 0) == 0


def length_of_draft(record, probabilities, cost=0.15):
    stopping = record.stopping(cost, len(probabilities))
    return 1 + sum(map(stopping.goes_on, probabilities[:-1]))


def test_a_draft_goes_on_while_its_model_is_sure():
    half_right = Record(right=10, tried=20)
    assert length_of_draft(half_right, [0.99, 0.99, 0.99, 0.99]) == 4
    assert length_of_draft(half_right, [0.99, 0.01, 0.99, 0.99]) == 2
    assert length_of_draft(half_right, [0.01, 0.99, 0.99, 0.99]) == 1


def test_a_model_that_is_always_right_goes_on_however_unsure_it_is():
    assert length_of_draft(Record(right=20, tried=20), [0.01] * 4) == 4
