"""The sampling kernel against plain torch."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.harness.shapes_only import engine_of_shapes
from serve_app.engine.sampling import choosing
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.memory import SAMPLING_COPIES
from serve_app.model.gpu.tuning import Tuning
from serve_app.model.runner import LOGIT_ROWS
from serve_app.protocol.chain import Chain
from serve_app.protocol.options import Options
from tests.support import card as simulated
from tests.support.draws import draws_of_broken_rows, draws_of_random_logits
from tests.support.engines import ask, drain
from tests.support.gpu import SMALL

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def sample_tokens():
    return FusedBackend(SMALL, CUDA, torch.float32, processors=1, tuning=Tuning()).sample_tokens


@pytest.mark.parametrize(
    ("width", "repeats"),
    [(45, 8), (5000, 2), (50400, 1), pytest.param(50400, 50, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("ties", [False, True])
def test_a_seed_draws_the_token_that_it_does_in_plain_torch(sample_tokens, width, repeats, ties):
    if width * repeats > 10**6 and simulated.installed():
        pytest.skip("Triton's interpreter needs minutes for so many rows")
    found, expected = draws_of_random_logits(sample_tokens, CUDA, width, repeats, ties)
    assert found == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_ends_with_a_token_that_exists(sample_tokens, value):
    assert all(0 <= token < 45 for token in draws_of_broken_rows(sample_tokens, CUDA, value))


@pytest.mark.warns
def test_a_kernel_that_disagrees_or_fails_is_dropped(sample_tokens, caplog):
    like = torch.empty(1, 45, device=CUDA)
    assert choosing.checked(sample_tokens, like) == sample_tokens and not caplog.text
    assert choosing.checked(lambda *given: sample_tokens(*given).roll(1), like) is None
    assert choosing.checked(lambda *_: 1 / 0, like) is None
    assert "other tokens" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, ["sum", "max"]),
        ({}, ["sum", "sample_tokens"]),
        ({"top_p": 0.9, "min_p": 0.1}, ["sum", "sample_tokens"]),
        ({"top_p": 0.9, "top_k": 9}, ["sum", "topk", "sample_tokens"]),
    ],
)
def test_passes_over_the_vocabulary_and_waits(card, engine, options, expected):
    def reads_whole_rows(launch):
        first = launch.arguments.get("self", launch.arguments.get("logits"))
        is_logits = first is not None and first.shape == (1, engine.info.config.vocab_size)
        return is_logits and launch.name != "index_fill_"

    engine.add(ask(engine, [1, 2], max_tokens=3, ignore_eos=True, **options))
    waits = card.waits
    with card.recording() as launches:
        drain(engine)
    assert [launch.name for launch in launches if reads_whole_rows(launch)] == expected * 3
    assert card.waits - waits == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"typical_p": 0.5, "top_p": 0.9, "top_k": 500, "logprobs": 5}, None),
        ({"num_beams": 4, "logprobs": 5}, None),
        ({"allowed_token_ids": [1, 2], "logprobs": 1}, None),
        ({"logprobs": 0}, {"typical_p": 0.5, "tfs": 0.9, "top_a": 0.1, "mirostat": 1}),
    ],
    ids=["typical_p", "beams", "masks", "Kobold"],
)
@pytest.mark.parametrize("gpu_path", ["kernels", "plain"])
def test_sampling_stays_within_the_memory_kept_for_it(card, options, stages, gpu_path):
    """One row is greedy, which makes the sampler copy the other rows."""
    config = replace(SMALL, vocab_size=50400)
    engine = engine_of_shapes(config, gpu_path=gpu_path, max_batch_size=LOGIT_ROWS)
    given = [Options(temperature=0, max_tokens=2)]
    given += [Options.of(options | {"max_tokens": 2})] * (
        (LOGIT_ROWS - 1) // options.get("num_beams", 1)
    )
    for own in given:
        engine.add(engine.processor.request([1], own, chain=stages and Chain(stages=stages)))
    before = card.peak = card.used
    drain(engine)
    copies = (card.peak - before) / (LOGIT_ROWS * config.vocab_size * 4)
    assert 1 < copies <= 1 + SAMPLING_COPIES
