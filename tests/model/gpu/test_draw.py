"""The sampling kernel against plain torch: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from serve_app.engine.sampling import choosing
from serve_app.loading import build_engine, prepare
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.tuning import Tuning
from serve_app.model.noise import noise_keys
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from tests.support.engines import ask, drain
from tests.support.gpu import SMALL, best_gpu

GPU = best_gpu()
DRAW = FusedBackend(SMALL, GPU.device, torch.float32, processors=1, tuning=Tuning()).draw
OPTIONS = [
    {"temperature": 0},
    {},
    {"temperature": 2e-5},
    {"temperature": 3},
    {"top_p": 0.9},
    {"top_p": 0.1},
    {"top_p": 1e-9},
    {"top_k": 5, "top_p": 0.7},
    {"min_p": 0.2, "temperature": 1.5},
    {"typical_p": 0.5, "temperature": 0.7},
]


def both(logits, options):
    random = [row for row, own in enumerate(options) if not own.greedy]
    keys = noise_keys((7, 0, row) for row in range(len(options)))
    found = choosing.choose_in_kernel(DRAW, logits.to(GPU.device, copy=True), options, random, keys)
    return found.flatten().tolist(), choosing.choose_plainly(
        logits, options, random, keys
    ).flatten().tolist()


@pytest.mark.parametrize(
    ("width", "repeats"), [(45, 8), (5000, 2), pytest.param(50400, 50, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("ties", [False, True])
def test_a_seed_draws_the_token_that_it_does_in_plain_torch(width, repeats, ties):
    options = [Options.of(given) for given in OPTIONS * repeats]
    logits = 2 * torch.randn(len(options), width, generator=torch.manual_seed(0))
    logits[:, :7] = -torch.inf
    found, expected = both(logits.round() if ties else logits, options)
    assert found == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_ends_with_a_token_that_exists(value):
    found, _ = both(torch.full((2, 45), value), [Options(top_p=0.5), Options(temperature=0)])
    assert all(0 <= token < 45 for token in found)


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
def test_passes_over_the_vocabulary_and_synchronisations(offline_folder, options, expected):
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
