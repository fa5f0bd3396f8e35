from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from serve_app.model.batch import to_device
from serve_app.model.config import ModelConfig
from serve_app.model.cpu import native
from serve_app.model.cpu.backend import CompiledBackend
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv
from serve_app.model.plain.backend import Backend
from serve_app.model.weights import Norm
from tests.support.gpu import random_parts
from tests.support.steps import step

CPU = torch.device("cpu")
CONFIG = ModelConfig(
    vocab_size=8, width=32, layers=1, heads=2, inner=48, rotary_dim=8, context=100, eos_token_id=0
)


def both(library, config, dtype, sinks=0):
    """Return the compiled and the plain back end. For an int16 cache, the plain one has float32."""
    int8, int16 = dtype == torch.int8, dtype == torch.int16
    if int16 and not native.prefers_int16(library):
        pytest.skip("this build has no attention in int16")
    common = (config, CPU, dtype if dtype.is_floating_point else torch.float32, sinks)
    return [
        CompiledBackend(*common, library=library, int8_cache=int8, int16_cache=int16),
        Backend(*common, int8_cache=int8),
    ]


def poisoned_cache(backend, blocks):
    poison = torch.nan if backend.kv_dtype.is_floating_point else -1  # All ones are a NaN scale.
    return torch.full((2, blocks, *backend.block_shape), poison, dtype=backend.kv_dtype)


def attend_and_activate(backend, fused, cache, host):
    batch = to_device(host, CPU)
    return backend.attend_and_activate(fused, cache, batch, backend.plan(host, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        (torch.float32, 2e-5),
        (torch.bfloat16, 1e-2),
        (torch.float16, 2e-3),
        (torch.int8, 2e-2),
        (torch.int16, 2e-3),
    ],
)
@pytest.mark.parametrize(
    ("head_size", "rotary", "sinks"), [(16, 16, 0), (80, 20, 16), (256, 64, 4)]
)
def test_chunks_and_decodes_match_plain_torch(library, dtype, limit, head_size, rotary, sinks):
    config = replace(CONFIG, width=2 * head_size, rotary_dim=rotary)
    backends = both(library, config, dtype, sinks)
    random = np.random.default_rng(head_size)
    torch.manual_seed(0)
    windows, bidirectional = [0, 16, 70, 0, 33], [0, 0, 0, 70, 0]
    tables = 1 + random.permutation(5 * 40).reshape(5, 40)
    caches = [poisoned_cache(backend, 1 + tables.size) for backend in backends]
    done, new = np.zeros(5, int), np.array([1, 2, 64, 75, 110])
    for _ in range(8):
        host = step(list(zip(done, done + new, strict=True)), tables, windows, bidirectional, sinks)
        fused = torch.randn(new.sum(), 3 * config.width + config.inner)
        got, expected = (
            attend_and_activate(b, fused, c, host) for b, c in zip(backends, caches, strict=True)
        )
        torch.testing.assert_close(got, expected, atol=limit, rtol=0)
        done, new = done + new, random.choice([1, 1, 1, 2, 3, 4, 5, 6, 7, 50, 65], 5)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_over_its_whole_range(library, activation):
    backend, _ = both(library, replace(CONFIG, inner=4096, activation=activation), torch.float32)
    values = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([-1e20, -300, 300, 1e20])])
    fused = torch.cat([torch.zeros(96), values])[None]
    host = step([(0, 1)], np.array([[1]]), [0], [0], 0)
    got = attend_and_activate(backend, fused, poisoned_cache(backend, 2), host)[0, 32:]
    form = "tanh" if activation == "gelu_tanh" else "none"
    expected = torch.nn.functional.gelu(values.double(), approximate=form)
    torch.testing.assert_close(got.double(), expected, atol=5e-7, rtol=3e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(library, dtype):
    backend, _ = both(library, replace(CONFIG, width=8192, heads=32), dtype)
    torch.manual_seed(0)
    values = torch.randn(8192) * 2.0 ** torch.randint(-28, 14, (8192,))
    values[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11])
    values[4:7] = torch.tensor([65519, torch.nan, 2**-14 - 2**-26])
    fused = torch.cat([torch.zeros(2 * 8192), values, torch.zeros(48)])[None]
    host = step([(0, 1)], np.array([[1]]), [0], [0], 0)
    got = attend_and_activate(backend, fused, poisoned_cache(backend, 2), host)[0, :8192]
    torch.testing.assert_close(got, values.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int16])
def test_a_nan_score_stays_in_its_own_sequence(library, dtype):
    backend, _ = both(library, CONFIG, dtype)
    fused = torch.ones(6, 144)
    fused[0, 32:64] = torch.nan
    host = step([(0, 3), (0, 3)], np.array([[1], [2]]), [0, 0], [0, 0], 0)
    got = attend_and_activate(backend, fused, poisoned_cache(backend, 3), host)
    assert got[:3, :32].isnan().all()
    assert got[3:].isfinite().all()


@pytest.mark.parametrize("rows", [1, 30])
def test_norm_matches_torch_far_from_zero(library, rows):
    fast, plain = both(library, replace(CONFIG, width=512), torch.float32)
    torch.manual_seed(0)
    hidden, norm = torch.randn(rows, 512) + 50, Norm(torch.randn(512), torch.randn(512))
    torch.testing.assert_close(fast.norm(hidden, norm), plain.norm(hidden, norm), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
@pytest.mark.parametrize(("inner", "tokens"), [(96, 20), (1120, 70)])
def test_all_layers_in_one_call_equal_one_operation_at_a_time(
    library, scheme, dtype, inner, tokens
):
    config = replace(CONFIG, layers=3, inner=inner)
    backend, _ = both(library, config, dtype)
    model = GPTJ(backend, random_parts(config, backend.dtype, scheme=scheme, device="cpu"))
    tables = np.array([[1, 2, 4, 5, 6], [3, 0, 0, 0, 0]])
    host = step([(0, tokens), (0, 1)], tables, [0, 0], [0, 0], 0)
    batch, hidden, results = to_device(host, CPU), torch.randn(tokens + 1, 32), []
    assert model.joined
    for model.joined in (model.joined, None):  # noqa: B020
        kv = allocate_kv(backend, 3, 7)
        results.append((model.transform(hidden.clone(), kv, batch, backend.plan(host, batch)), kv))
    assert all(map(torch.equal, *results))
    assert model.layers_run == 6


@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("outputs", [[], [149, 150, 240, 0, 16, 149, 17, 160, 151]])
def test_the_last_layer_finishes_only_the_outputs_and_gives_them_the_same_bits(
    library, scheme, layers, outputs
):
    config = replace(CONFIG, layers=layers, inner=96)
    backend, _ = both(library, config, torch.bfloat16, sinks=4)
    model = GPTJ(backend, random_parts(config, torch.bfloat16, scheme=scheme, device="cpu"))
    tables = 1 + np.arange(30).reshape(3, 10)
    every = step([(0, 150), (0, 1), (0, 90)], tables, [40, 0, 0], [0, 0, 30], 4)
    hidden, results = torch.randn(241, 32), []
    for host in (every, replace(every, output_rows=np.array(outputs, np.int64))):
        kv, batch = allocate_kv(backend, layers, 31), to_device(host, CPU)
        results.append((model.transform(hidden.clone(), kv, batch, backend.plan(host, batch)), kv))
    (whole, whole_kv), (trimmed, trimmed_kv) = results
    assert torch.equal(trimmed_kv, whole_kv)
    assert (trimmed == whole).all(1).nonzero().flatten().tolist() == sorted(set(outputs))
    assert model.layers_run == 2 * layers


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rise", [0.01, 0.07, 3.0, -3.0])
def test_scores_that_climb_or_fall_along_the_sequence(library, dtype, limit, rise):
    """Across a span of keys, scores move by less than the softmax's headroom, by more, or far
    more.
    """
    backends = both(library, CONFIG, dtype)
    torch.manual_seed(0)
    fused = torch.zeros(300, 144)
    fused[:, 64:96] = torch.randn(300, 32)
    fused[:, 15] = 4  # With the last value of a key, which is not rotated, that is the score.
    fused[:, 32 + 15] = (rise * torch.arange(300)).to(dtype)
    host = step([(0, 300)], 1 + np.arange(19)[None], [0], [0], 0)
    got, expected = (attend_and_activate(b, fused, poisoned_cache(b, 20), host) for b in backends)
    torch.testing.assert_close(got, expected, atol=limit, rtol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int16]
)
@pytest.mark.parametrize("window", [0, 70])
def test_a_query_has_the_same_bits_however_its_prompt_is_cut(library, dtype, window):
    config = replace(CONFIG, width=160)
    backend, _ = both(library, config, dtype, sinks=4)
    fused, tables = torch.randn(200, 3 * 160 + 48), 1 + np.arange(13)[None]

    def in_steps(ends):
        cache = poisoned_cache(backend, 14)
        return torch.cat(
            [
                attend_and_activate(
                    backend, fused[slice(*span)], cache, step([span], tables, [window], [0], 4)
                ).clone()
                for span in pairwise([0, *ends])
            ]
        )

    whole = in_steps([200])
    assert torch.equal(in_steps(range(1, 201)), whole)
    assert torch.equal(in_steps([3, 8, 63, 65, 130, 147, 200]), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int16])
@pytest.mark.parametrize("branches", [2, 4, 19])
def test_branches_that_read_their_prefix_together_get_the_bits_of_one_alone(
    library, dtype, branches
):
    backend, _ = both(library, CONFIG, dtype)
    shared = np.broadcast_to(1 + np.arange(9), (branches, 9))
    tables = np.concatenate([shared, 10 + np.arange(branches)[:, None]], axis=1)
    cache = poisoned_cache(backend, 10 + branches)
    prompt = step([(0, 144)], tables[:1], [0], [0], 0)
    attend_and_activate(backend, torch.randn(144, 144), cache, prompt)
    spans = [(144, 145 + branch % 2) for branch in range(branches)]
    rows = [torch.randn(end - start, 144) for start, end in spans]
    alone = [
        attend_and_activate(backend, own, cache, step([span], table[None], [0], [0], 0)).clone()
        for own, span, table in zip(rows, spans, tables, strict=True)
    ]
    host = step(spans, tables, [0] * branches, [0] * branches, 0)
    assert torch.equal(attend_and_activate(backend, torch.cat(rows), cache, host), torch.cat(alone))
