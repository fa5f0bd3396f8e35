"""Start-up checks: the Triton kernels against plain torch, then CUDA graphs against those kernels.

The checks use the model's real shapes and dtypes, so they compile and run every kernel variant that
serving will use.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.slots import StackedSlots
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.model.batch import HostBatch, to_device
from serve_app.model.config import BLOCK_SIZE, MAX_POSITIONS, PADDING_BLOCK
from serve_app.model.dummy_batches import Span, dummy_batch, fresh_spans, tapped_batch, try_tap
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.random_inputs import MatrixShape, Noise, matrix_shapes, random_matrices
from serve_app.model.gpu.taps import GraphTap
from serve_app.model.gpu.tuning import ROW_COUNTS
from serve_app.model.kv import BeamOrigins, allocate_kv, copy_blocks
from serve_app.model.plain.backend import Activations, Backend
from serve_app.model.plain.cache import read, write
from serve_app.model.quantize import fp8
from serve_app.model.weights import Norm
from serve_app.settings.engine import Quantization

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2, fp8.DTYPE: 7e-2}
"""The error allowed in any row, relative to the row's norm. It covers several roundings."""

SHORT_PROMPT = 6 * BLOCK_SIZE
"""The prompt length in the graphs' check. It is whole blocks, so the prompts can fill the cache."""
LONG_PREFILL = 333
"""The length of the long prompt.

Some miscompilations show only in full tiles, after many others.
"""


class Disagreement(Exception):
    """A fast path's result differs from its reference's by more than the tolerance."""


def compare(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype, slack: int = 1) -> None:
    """Raise `Disagreement` if a row's relative error exceeds `slack` times its tolerance."""
    errors = (found.float() - expected.float()).norm(dim=-1)
    worst = float((errors / expected.float().norm(dim=-1).clamp(min=1e-6)).max())
    if not worst <= slack * TOLERANCES[dtype]:
        raise Disagreement(f"{what} has a relative error of {worst:.2g}")


@torch.inference_mode()
def check_kernels(fused: "FusedBackend", plain: Backend, scheme: Quantization) -> None:
    check_norm(fused, plain)
    check_taps(fused)
    check_decode(fused, plain, shared=False)
    check_decode(fused, plain, shared=True)
    check_prefill(fused, plain)
    if scheme == "none":
        return
    # Check each tile with one row fewer than its maximum, and cuBLAS with its fewest rows.
    most_rows = dict(zip(fused.tuning.products, ROW_COUNTS, strict=True))
    counts = {max(rows - 1, 1) for tile, rows in most_rows.items() if tile}
    restored = next(rows for rows in count(1) if not fused.tuning.product_tile(rows))
    check_products(fused, plain, scheme, sorted({*counts, restored}))


def check_norm(fused: "FusedBackend", plain: Backend) -> None:
    width = plain.config.width
    noise = Noise(plain.device)
    hidden = noise(3, width) + 1
    norm = Norm(noise(width), noise(width))
    compare("LayerNorm", fused.norm(hidden, norm), plain.norm(hidden, norm), plain.dtype)
    stream = hidden.clone()
    for update in (None, noise(3, width).to(fused.product_dtype)):  # The first layer has none.
        found = fused.add_and_norm(stream, update, norm)
        _compare_input("LayerNorm", found, plain.add_and_norm(hidden, update, norm), plain.dtype)
    compare("the residual stream", stream, hidden, torch.float32)


def check_taps(fused: "FusedBackend") -> None:
    width = fused.config.width
    noise = Noise(fused.device)
    host = tapped_batch(width)
    assert host.taps
    in_kernel = GraphTap(width, 1, 2, fused.device, most_vectors=10)
    in_kernel.load(host.taps, 2)
    hidden, update = noise(2, width), noise(2, width).to(fused.product_dtype)
    found, expected = (try_tap(tap, host, hidden, update) for tap in (in_kernel, fused.tap(host)))
    compare("the taps", found, expected, torch.float32)


def check_decode(fused: "FusedBackend", plain: Backend, *, shared: bool) -> None:
    """Check decode attention for a lone sequence, a group of beams and a sliding window.

    With `shared`, the beams' prompt is long enough to be read once for all of them. With or without
    it, beams find their KV through the `BeamOrigins` indirection.

    Raises `Disagreement` if `fused` differs from `plain`.
    """
    beams = Span(40, 1, branches=3, prefix=35 if shared else 3, beams=True)
    spans = [Span(70, 1), beams, Span(_past_the_context(plain), 2, window=40)]
    # With `processors=0` no sequence's keys are split (split-KV). With many processors, they are
    # split.
    check_attention(replace(fused, processors=plain.heads if shared else 0), plain, spans)


def check_prefill(fused: "FusedBackend", plain: Backend) -> None:
    windowed = Span(_past_the_context(plain), 18, window=16)
    masked = [windowed, Span(0, 19, bidirectional=19), Span(45, 18)]
    check_attention(fused, plain, [*masked, Span(70, 1), Span(0, 18), Span(5, LONG_PREFILL)])


def _past_the_context(backend: Backend) -> int:
    """Return a position beyond the model's context length.

    Only at such a position does the query for the attention sinks differ from the usual query.
    """
    return min(backend.config.context + 40, MAX_POSITIONS - 20)


def check_attention(fused: "FusedBackend", plain: Backend, spans: Sequence[Span]) -> None:
    """Check the KV write, attention and GELU on a synthetic batch of `spans`."""
    host = dummy_batch(spans, plain.sinks)
    noise = Noise(plain.device)
    batch = to_device(host, plain.device)
    attended = plain.heads * plain.config.head_size
    projected = noise(len(host.tokens), 3 * attended + plain.inner).to(fused.product_dtype)
    expected_cache = _filled_cache(plain, host, noise)
    copy_blocks(expected_cache[None], batch.copies)
    found_cache = expected_cache.clone()
    origins = BeamOrigins(expected_cache.shape[1], plain.device)
    if len(host.beams):
        origins.reorder(host, None)
    expected = plain.attend_and_activate(
        projected.float(), expected_cache, batch, plain.plan(host, batch, origins.slots)
    )
    found = fused.attend_and_activate(
        projected, found_cache, batch, fused.plan(host, batch, origins.slots)
    )
    # A value that lies between two levels of int8 may be rounded to either.
    rounding = torch.float16 if plain.int8_cache and plain.dtype == torch.float32 else plain.dtype
    compare("the KV write", _contents(found_cache), _contents(expected_cache), rounding)
    _compare_input("attention", found, expected, rounding, slice(0, attended))
    _compare_input("GELU", found, expected, plain.dtype, slice(attended, None))


def check_products(
    fused: "FusedBackend", plain: Backend, scheme: Quantization, counts: Sequence[int]
) -> None:
    """Check the quantised matmul at each of the model's shapes and each row count in `counts`."""
    for shape in matrix_shapes(plain, scheme):
        check_product(fused, plain, shape, counts)


def check_product(
    fused: "FusedBackend", plain: Backend, shape: MatrixShape, counts: Sequence[int]
) -> None:
    noise = Noise(plain.device)
    rounding = torch.bfloat16 if shape.scheme == "fp8" else plain.dtype  # FP8 matmuls return this.
    for matrix in random_matrices(shape, noise):
        found, expected = (one.linear(matrix, exact_output=shape.is_head) for one in (fused, plain))
        for rows in counts:
            x = noise(rows, shape.inputs).to(plain.dtype)
            given = fused.as_input(x) if shape.scheme == "fp8" else x
            compare(
                f"an {shape.scheme} product of {rows} rows", found(given), expected(x), rounding
            )


def check_graphs(graphs: DecodeGraphs, model: GPTJ, blocks: int) -> None:
    """Check each CUDA graph's replay against the same kernels launched directly.

    Plain torch is no reference here: it rounds differently, and 28 layers in FP8 amplify that past
    any useful tolerance. The check writes to the cache's first blocks, so it must run before any
    request.
    """
    backend = model.backend
    noise = Noise(model.backend.device)
    if isinstance(model.adapters, StackedSlots):
        # Fill slot 0 with random weights. Loading a real adapter overwrites them.
        for down, _, up in model.adapters.stacks.values():
            down[0] = noise(down.shape[1]) * down.shape[1] ** -0.5
            up[0] = noise(up.shape[1])
    for variant in graphs.variants:
        # Two choices of one prompt take three blocks.
        group = [Span(BLOCK_SIZE, 1, branches=2, prefix=BLOCK_SIZE)] if variant.prefixes else []
        room = (blocks - 1 - 3 * len(group)) * BLOCK_SIZE
        if room < 0:
            continue  # No such request fits in this cache.
        prompts = fresh_spans(min(variant.rows - 2 * len(group), room), SHORT_PROMPT)
        batch = dummy_batch(group + prompts, backend.sinks)
        if variant.adapters:
            batch = replace(batch, adapters=np.resize([0, NO_ADAPTER], len(batch.tokens)))
        hidden = noise(len(batch.tokens), backend.config.width)
        graphs.load(batch)
        check_replay(graphs, hidden, backend.dtype)


def check_replay(graphs: DecodeGraphs, hidden: Tensor, dtype: torch.dtype) -> None:
    """Check the loaded batch's graph, given the batch's embeddings."""
    # Replay first, or a broken graph could pass by reading the KV that the direct run wrote.
    found = graphs.replay(hidden) - hidden
    expected = graphs.run_directly(hidden) - hidden
    # cuBLAS may sum in another order inside a graph.
    compare(f"the graph {graphs.loaded}", found, expected, dtype, slack=4)


def _compare_input(
    what: str,
    found: Activations,
    expected: Tensor,
    dtype: torch.dtype,
    columns: slice = slice(None),
) -> None:
    """Compare the activations that a kernel wrote for the next matmul with `expected`.

    A kernel may write them as floats, in FP8, or both. Each form that it wrote is compared.
    """
    if isinstance(found, Tensor):
        compare(what, found[:, columns], expected[:, columns], dtype)
        return
    if found.writes_out:
        compare(what, found.out[:, columns], expected[:, columns], dtype)
    # Compare with the unrounded values, since one between two levels may be rounded to either.
    restored = found.rounded.float() * found.scales
    compare(f"{what} in FP8", restored[:, columns], expected[:, columns], fp8.DTYPE)


def _every_slot(cache: Tensor) -> tuple[Tensor, Tensor]:
    slots = torch.arange(cache.shape[1] * BLOCK_SIZE, device=cache.device)
    return slots // BLOCK_SIZE, slots % BLOCK_SIZE


def _contents(cache: Tensor) -> Tensor:
    return torch.stack([read(half, *_every_slot(cache)) for half in cache]).nan_to_num(1)


def _filled_cache(backend: Backend, batch: HostBatch, noise: Noise) -> Tensor:
    """Return a KV cache of random histories, with NaN in the slots that no kernel may read."""
    blocks = int(batch.block_tables.max()) + 1
    heads = noise(2, blocks, BLOCK_SIZE, backend.heads, backend.config.head_size)
    heads[:, PADDING_BLOCK] = torch.nan
    for table, length in zip(batch.block_tables, batch.lengths, strict=True):
        last, used = divmod(int(length) - 1, BLOCK_SIZE)
        heads[:, int(table[last]), used + 1 :] = torch.nan
    cache = allocate_kv(backend, 1, blocks)[0]
    for half, own in zip(cache, heads, strict=True):
        write(half, *_every_slot(cache), own.flatten(0, 1))
    return cache
