"""Checks at start: the kernels against plain torch, then the graphs against the kernels.

They use the model's real shapes, so they also compile every kernel that serving will need.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.slots import StackedSlots
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.model.batch import HostBatch, to_device
from serve_app.model.config import BLOCK_SIZE, MAX_POSITIONS, PADDING_BLOCK
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.kv import allocate_kv
from serve_app.model.plain.backend import Backend
from serve_app.model.samples import Span, fresh_spans, sample_batch
from serve_app.model.weights import Matrix, Norm

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The error allowed in any row, as a share of its length: several roundings' worth."""


SHORT_PROMPT = 100
LONG_PREFILL = 333
"""Some miscompilations show only in tiles that are full, and that follow many others."""


class Disagreement(Exception):
    """A fast path gave other numbers than the path it stands in for."""


def compare(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype, slack: int = 1) -> None:
    errors = (found.float() - expected.float()).norm(dim=-1)
    worst = float((errors / expected.float().norm(dim=-1).clamp(min=1e-6)).max())
    if not worst <= slack * TOLERANCES[dtype]:
        raise Disagreement(f"{what} is off by {worst:.2g} of its size")


@torch.inference_mode()
def check_kernels(fused: "FusedBackend", plain: Backend, *, int8: bool) -> None:
    config, noise = plain.config, _Noise(plain.device)
    hidden, norm = noise(3, config.width) + 1, Norm(noise(config.width), noise(config.width))
    compare("LayerNorm", fused.norm(hidden, norm), plain.norm(hidden, norm), plain.dtype)

    far = min(config.context + 40, MAX_POSITIONS - 20)
    decodes = [Span(70, 1), Span(far, 2, window=40)]
    prompts = [Span(far, 18, window=16), Span(0, 19, bidirectional=19), Span(45, 18)]
    # With no processors to fill, histories stay whole; with many, they are split.
    check_attention(replace(fused, processors=0), plain, decodes + prompts)
    check_attention(replace(fused, processors=2 * plain.heads), plain, decodes)
    check_attention(fused, plain, [Span(5, LONG_PREFILL)])

    if int8:
        attended = plain.heads * config.head_size
        check_int8(fused, plain, 3 * attended + plain.inner, config.width)
        check_int8(fused, plain, config.width, attended + plain.inner)
        check_int8(fused, plain, config.vocab_size, config.width, exact_output=True)


def check_attention(fused: Backend, plain: Backend, spans: Sequence[Span]) -> None:
    host, noise = sample_batch(spans, plain.sinks), _Noise(plain.device)
    batch = to_device(host, plain.device)
    attended = plain.heads * plain.config.head_size
    projected = noise(len(host.tokens), 3 * attended + plain.inner).to(plain.dtype)
    expected_cache = _filled_cache(plain, host, noise)
    found_cache = expected_cache.clone()
    expected = plain.mix(projected, expected_cache, batch, plain.plan(host, batch))
    found = fused.mix(projected, found_cache, batch, fused.plan(host, batch))
    compare("the KV write", found_cache.nan_to_num(1), expected_cache.nan_to_num(1), plain.dtype)
    compare("attention", found[:, :attended], expected[:, :attended], plain.dtype)
    compare("GELU", found[:, attended:], expected[:, attended:], plain.dtype)


def check_int8(
    fused: Backend, plain: Backend, outputs: int, inputs: int, *, exact_output: bool = False
) -> None:
    noise = _Noise(plain.device)
    weight = torch.empty(outputs, inputs, dtype=torch.int8, device=plain.device)
    weight.random_(-127, 128, generator=noise.generator)
    matrix = Matrix(weight, noise(outputs), (noise(outputs).abs() + 0.5) / (64 * inputs**0.5))
    found, expected = (side.linear(matrix, exact_output=exact_output) for side in (fused, plain))
    for rows in (2, 7):
        x = noise(rows, inputs)
        compare(f"an int8 product of {rows} rows", found(x), expected(x), plain.dtype)


def check_graphs(graphs: DecodeGraphs, model: GPTJ, kv: Tensor) -> None:
    """Uses the first blocks of `kv`, so it must run before any request."""
    backend, noise = model.backend, _Noise(kv.device)
    slots = model.adapters if isinstance(model.adapters, StackedSlots) else None
    # Any slot is overwritten when an adapter is loaded into it.
    for down, _, up in slots.stacks.values() if slots else ():
        down[0], up[0] = noise(down.shape[1]) * down.shape[1] ** -0.5, noise(up.shape[1])
    for bucket, adapted in product(graphs.buckets, dict.fromkeys([None, slots])):
        tokens = min(bucket, (kv.shape[2] - 1) * BLOCK_SIZE)
        host = sample_batch(fresh_spans(tokens, SHORT_PROMPT), backend.sinks)
        if adapted:
            host = replace(host, adapters=np.resize([0, NO_ADAPTER], tokens))
        hidden = noise(tokens, backend.config.width)
        # The graph goes first, or it could pass on the keys that the other run wrote.
        graphs.load(host)
        found = graphs.transform(hidden)
        batch = to_device(host, kv.device)
        adapt = adapted.select(host.adapters, batch.adapters) if adapted else None
        expected = model.transform(hidden.clone(), kv, batch, backend.plan(host, batch), adapt)
        # cuBLAS may sum in another order inside a graph, and every layer adds to the difference.
        what = f"the graph of {bucket} rows" + " with adapters" * bool(adapted)
        compare(what, found - hidden, expected - hidden, backend.dtype, slack=4)


class _Noise:
    """Repeatable random tensors that leave torch's global generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)


def _filled_cache(backend: Backend, batch: HostBatch, noise: _Noise) -> Tensor:
    """A history for every sequence, and NaN wherever a kernel has no business reading."""
    cache = allocate_kv(backend, 1, int(batch.block_tables.max()) + 1)[0]
    cache.copy_(noise(*cache.shape))
    cache[:, PADDING_BLOCK] = torch.nan
    for table, length in zip(batch.block_tables, batch.lengths, strict=True):
        last, used = divmod(int(length) - 1, BLOCK_SIZE)
        cache[:, int(table[last]), :, used + 1 :] = torch.nan
    return cache
