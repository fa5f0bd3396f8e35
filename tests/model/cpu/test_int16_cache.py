"""Tests particular to a KV cache in int16. `test_attention` has those that all caches share."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.model.cpu import native
from serve_app.model.cpu.backend import cpu_backend
from tests.model.cpu.test_attention import CONFIG, attend_and_activate, both, poisoned_cache
from tests.support.steps import step

SIZE = 256
ONE_HEAD = replace(CONFIG, width=SIZE, heads=1, rotary_dim=8, context=200)
TOKENS = 150


def attended(backend, queries, keys, values):
    fused = torch.cat([queries, keys, values, torch.zeros(TOKENS, ONE_HEAD.inner)], dim=1)
    host = step([(0, TOKENS)], 1 + np.arange(10)[None], [0], [0], 0)
    return attend_and_activate(backend, fused, poisoned_cache(backend, 11), host)[:, :SIZE]


def heads():
    return torch.randn(3, TOKENS, SIZE, generator=torch.Generator().manual_seed(0))


def test_keys_with_a_large_bias_lose_far_less_than_in_bfloat16(library):
    in_int16, exact = both(library, ONE_HEAD, torch.int16)
    _, in_bfloat16 = both(library, ONE_HEAD, torch.bfloat16)
    queries, keys, values = heads()
    queries[:, 100:104] += 40
    keys[:, 100:104] += 40
    expected = attended(exact, queries, keys, values)
    ours, theirs = (
        (attended(backend, queries, keys, values) - expected).norm()
        for backend in (in_int16, in_bfloat16)
    )
    assert ours < theirs / 10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("spread", [1, 2, SIZE - 8])
def test_the_largest_sums_do_not_overflow(library, sign, spread):
    """Queries, keys and values all point in one direction, which makes the sums largest."""
    fast, exact = both(library, ONE_HEAD, torch.int16)
    along = torch.zeros(TOKENS, SIZE)
    along[:, -spread:] = spread**-0.5
    keys = along * torch.linspace(1, 9, TOKENS)[:, None]
    got, expected = (attended(b, sign * 4 * along, keys, sign * keys) for b in (fast, exact))
    torch.testing.assert_close(got, expected, atol=0, rtol=2e-3)


@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_heads_of_any_size_keep_their_precision(library, size):
    fast, exact = both(library, ONE_HEAD, torch.int16)
    queries, keys, values = heads()
    given = (queries / (size or 1), keys * size, values * size)
    got, expected = (attended(backend, *given) for backend in (fast, exact))
    torch.testing.assert_close(got, expected, atol=2e-3 * size, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", ["key", "value"])
def test_what_is_not_finite_spoils_the_tokens_that_see_it_and_no_others(library, part, bad):
    fast, _ = both(library, ONE_HEAD, torch.int16)
    queries, keys, values = heads()
    (keys if part == "key" else values)[70, 20] = bad
    got = attended(fast, queries, keys, values)
    assert got[:70].isfinite().all()
    assert got[70:].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "int8_cache", "expected"),
    [
        (torch.bfloat16, False, torch.int16),
        (torch.bfloat16, True, torch.int8),
        (torch.float16, False, torch.float16),
        (torch.float32, False, torch.float32),
    ],
)
def test_it_takes_the_place_of_bfloat16_alone(dtype, int8_cache, expected):
    if not native.prefers_int16(native.kernels()):
        pytest.skip("this processor has no attention in int16")
    backend = cpu_backend(ONE_HEAD, dtype, sinks=4, int8_cache=int8_cache)
    assert backend.kv_dtype == expected
    assert ("in int16" in backend.describe()) == (expected == torch.int16)
