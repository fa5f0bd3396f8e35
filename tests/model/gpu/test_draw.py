"""The sampling kernel against plain torch: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from serve_app.engine.sampling import choosing
from serve_app.loading import build_engine, prepare
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.tuning import Tuning
from serve_app.settings.engine import EngineSettings
from tests.support.draws import draws_of_broken_rows, draws_of_random_logits
from tests.support.engines import ask, drain
from tests.support.gpu import SMALL, best_gpu

GPU = best_gpu()
DRAW = FusedBackend(SMALL, GPU.device, torch.float32, processors=1, tuning=Tuning()).draw


@pytest.mark.parametrize(
    ("width", "repeats"), [(45, 8), (5000, 2), pytest.param(50400, 50, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("ties", [False, True])
def test_a_seed_draws_the_token_that_it_does_in_plain_torch(width, repeats, ties):
    found, expected = draws_of_random_logits(DRAW, GPU.device, width, repeats, ties)
    assert found == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_ends_with_a_token_that_exists(value):
    assert all(0 <= token < 45 for token in draws_of_broken_rows(DRAW, GPU.device, value))


def test_a_kernel_that_disagrees_or_fails_is_dropped(caplog):
    like = torch.empty(1, 45, device=GPU.device)
    assert choosing.checked(DRAW, like) == DRAW and not caplog.text
    assert choosing.checked(lambda *given: DRAW(*given).roll(1), like) is None
    assert choosing.checked(lambda *_: 1 / 0, like) is None
    assert "other tokens" in caplog.text and "ZeroDivisionError" in caplog.text


class Passes(TorchDispatchMode):
    """The operations that read a whole row of logits, or that would wait for a device."""

    def __init__(self, width):
        super().__init__()
        self.width, self.seen, self.counting = width, [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        whole = isinstance(args[0], torch.Tensor) and args[0].shape[-1:] == (self.width,)
        touches_few = name in ("index_fill_", "new_empty") or operation.is_view
        waits = name in ("item", "_local_scalar_dense", "is_nonzero", "nonzero")
        if self.counting and (waits or (whole and not touches_few)):
            self.seen.append(name)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, ["sum", "max", "download"]),
        ({}, ["sum", "kernel", "download"]),
        ({"top_p": 0.9, "min_p": 0.1}, ["sum", "kernel", "download"]),
        ({"top_p": 0.9, "top_k": 9}, ["sum", "topk", "kernel", "download"]),
    ],
)
def test_passes_over_the_vocabulary_and_synchronisations(
    offline_folder, monkeypatch, options, expected
):
    engine = build_engine(*prepare(EngineSettings(model=offline_folder, speculate=0)))
    passes, logits = Passes(engine.card.config.vocab_size), engine.executor.logits

    def uncounted(work, name=()):
        def run(*given):
            passes.counting = False
            result = work(*given)
            passes.counting = True
            passes.seen += name
            return result

        return run

    def draw(*given):
        return DRAW(*(tensor.to(GPU.device) for tensor in given)).cpu()

    # On a CPU that pass is numpy's, which torch does not see.
    monkeypatch.setattr(choosing, "_best", uncounted(choosing._best, ["max"]))
    engine.executor.draw = uncounted(draw, ["kernel"])
    engine.executor.logits = uncounted(logits)
    engine.executor.download = uncounted(engine.executor.download, ["download"])
    engine = build_engine(engine.card, (), engine.executor)
    assert "sampling in one kernel" in engine.describe()
    engine.add(ask(engine, [1, 2], max_tokens=3, ignore_eos=True, **options))
    passes.seen.clear()
    with passes:
        drain(engine)
    assert passes.seen == expected * 3
