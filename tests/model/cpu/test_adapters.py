from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.model.adapters.weights import CONTRACTING, EXPANDING, NO_ADAPTER, Factors
from serve_app.model.cpu.adapters import CompiledSlots, cpu_slots
from serve_app.model.cpu.backend import CompiledBackend
from tests.support.gpu import SMALL

pytestmark = pytest.mark.slow

CONFIG = replace(SMALL, layers=2, width=96, heads=2, inner=208, rotary_dim=16)
LAYER = 1
ADAPTERS = [(1, EXPANDING + CONTRACTING), (7, ("q", "v", "fc_out")), (16, ("fc_in", "out"))]


@pytest.fixture
def loaded(library):
    slots = cpu_slots(
        CompiledBackend(CONFIG, torch.device("cpu"), torch.float32, 0, library=library)
    )
    assert isinstance(slots, CompiledSlots)
    random, held = np.random.default_rng(0), []
    for slot, (rank, targets) in enumerate(ADAPTERS):
        held.append({})
        for target in targets:
            inputs, outputs = (span.stop - span.start for span in slots.columns[target])
            down, up = (random.standard_normal((size, rank)).T for size in (inputs, outputs))
            held[slot][LAYER, target] = Factors(down, random.standard_normal(rank), up)
        slots.load(slot, held[slot])
    return slots, held


def adapted(slots, host, targets, x, dtype=torch.float32):
    out = torch.ones(len(x), slots.columns[targets[-1]][1].stop, dtype=dtype)
    slots.select(host, torch.from_numpy(host))(LAYER, targets, x, out)
    return out


def step(slots, targets, rows):
    random = np.random.default_rng(rows)
    x = random.standard_normal((rows, slots.columns[targets[-1]][0].stop), np.float32)
    return random.integers(NO_ADAPTER, len(ADAPTERS), rows), torch.from_numpy(x)


@pytest.mark.parametrize("targets", [EXPANDING, CONTRACTING])
@pytest.mark.parametrize(
    ("rows", "dtype", "error"),
    [(3, torch.float32, 1e-3), (70, torch.float32, 1e-3), (9, torch.bfloat16, 2)],
)
def test_each_row_gets_its_own_adapter(loaded, targets, rows, dtype, error):
    slots, held = loaded
    host, x = step(slots, targets, rows)
    got = adapted(slots, host, targets, x, dtype).double().numpy()
    expected = np.ones_like(got)
    for row in np.flatnonzero(host != NO_ADAPTER):
        for (_, target), (down, shift, up) in held[host[row]].items():
            if target in targets:
                given, made = slots.columns[target]
                expected[row, made] += (x[row, given].numpy() @ down.T + shift) @ up
    np.testing.assert_allclose(got, expected, atol=error, rtol=0)


def test_a_rows_result_does_not_depend_on_the_batch(loaded):
    slots, _ = loaded
    host, x = step(slots, CONTRACTING, 40)
    alone = [adapted(slots, host[[row]], CONTRACTING, x[[row]]) for row in range(len(x))]
    assert torch.equal(adapted(slots, host, CONTRACTING, x), torch.cat(alone))


def test_factors_of_another_shape_are_refused(loaded):
    slots, held = loaded
    with pytest.raises(ValueError, match="does not match this model's shape"):
        slots.load(0, {(LAYER, "q"): held[0][LAYER, "fc_in"]})
