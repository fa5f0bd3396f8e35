"""The compiled sampling kernel against plain torch."""

import pytest
import torch

from serve_app.model.cpu.backend import CompiledBackend
from tests.support.draws import draws_of_broken_rows, draws_of_random_logits
from tests.support.gpu import SMALL

CPU = torch.device("cpu")


@pytest.fixture
def sample_tokens(library):
    return CompiledBackend(SMALL, CPU, torch.float32, 0, library=library).sample_tokens


@pytest.mark.parametrize(("width", "repeats"), [(45, 300), (512, 100), (50400, 5)])
@pytest.mark.parametrize("ties", [False, True])
def test_a_seed_draws_the_token_that_it_does_in_plain_torch(sample_tokens, width, repeats, ties):
    found, expected = draws_of_random_logits(sample_tokens, CPU, width, repeats, ties)
    assert found == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_ends_with_a_token_that_exists(sample_tokens, value):
    assert all(0 <= token < 45 for token in draws_of_broken_rows(sample_tokens, CPU, value))
