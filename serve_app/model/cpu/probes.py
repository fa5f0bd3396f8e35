"""Start-up checks of the CPU kernels against plain torch. Each returns what is wrong, or None."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from serve_app.errors import first_line
from serve_app.model.adapters.slots import Slots
from serve_app.model.adapters.weights import CONTRACTING, NO_ADAPTER, AdapterWeights, Factors
from serve_app.model.batch import to_device
from serve_app.model.dummy_batches import Span, dummy_batch, tapped_batch, try_tap
from serve_app.model.kv import allocate_kv
from serve_app.model.plain.backend import Activations, Backend, Linear
from serve_app.model.quantize import int4, widened
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.weights import Matrix, Norm

# The error allowed, relative to the largest value: well above rounding, far below a real bug.
_TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 2e-2,
    torch.int8: 4e-2,
    torch.uint8: 2e-2,
}
# Each tile height from 1 to 6 is compiled separately, and more rows take other kernels.
_ROWS = (1, 2, 3, 4, 5, 6, 13, 66)
# Enough outputs for one thread to take the kernels of matmul_skinny.c.
_OUTPUTS = 272


def product_fault(place: Callable[[Matrix], Linear], dtype: torch.dtype) -> str | None:
    """Check a matmul implementation against plain torch. Return what is wrong, or None.

    `place` builds the implementation's linear layer, here from random weights of `dtype`.
    """
    random = torch.Generator().manual_seed(0)
    x = torch.randn(max(_ROWS), 1152, generator=random)
    weight = torch.randn(_OUTPUTS, 1152, generator=random)
    bias = torch.randn(_OUTPUTS, generator=random)
    matrix = Matrix(weight.to(dtype), bias * 10)
    if dtype == torch.int8:
        levels = (weight * 40).clamp(-127, 127).to(dtype)
        matrix = replace(matrix, weight=levels, scale=torch.full_like(bias, 1 / 40), rotation=128)
    if dtype == torch.uint8:
        matrix = int4.rounded(replace(matrix, weight=weight))
    expected = hadamard(x, matrix.rotation) @ widened(matrix).T + matrix.bias
    try:
        linear = place(matrix)
        faults = (_mismatch(linear(x[:rows]), expected[:rows], dtype) for rows in _ROWS)
        return next(filter(None, faults), None)
    except (RuntimeError, AttributeError) as error:
        return first_line(error)


def between_products_fault(fast: Backend) -> str | None:
    """Check a back end's taps, LayerNorm, rotary, KV write, attention and GELU against plain torch.

    Returns what is wrong, or None.
    """
    plain = Backend(
        fast.config, fast.device, fast.dtype, fast.sinks, fast.shards, int8_cache=fast.int8_cache
    )
    config = fast.config
    random = torch.Generator().manual_seed(0)
    host = dummy_batch([Span(0, 80, window=20), Span(0, 80, bidirectional=7)], fast.sinks)
    batch = to_device(host, fast.device)
    hidden = torch.randn(3, config.width, generator=random)
    norm = Norm(hidden[1], hidden[2])
    columns = 3 * fast.heads * config.head_size + fast.inner
    fused = torch.randn(len(host.tokens), columns, generator=random)

    def mixed(backend: Backend) -> Activations:
        cache = allocate_kv(backend, 1, host.block_tables.size + 1)[0]
        return backend.attend_and_activate(fused, cache, batch, backend.plan(host, batch))

    def tapped(backend: Backend) -> Tensor:
        step = tapped_batch(config.width)
        return try_tap(backend.tap(step), step, hidden[:2], hidden[1:])

    fault = _mismatch(fast.norm(hidden, norm), plain.norm(hidden, norm), torch.float32)
    fault = fault or _mismatch(tapped(fast), tapped(plain), torch.float32)
    return fault or _mismatch(mixed(fast), mixed(plain), plain.kv_dtype)


def adapters_fault(fast: Slots, plain: Slots) -> str | None:
    """Check that `fast` applies a random LoRA adapter as `plain` does.

    Returns what is wrong, or None.
    """
    random = np.random.default_rng(0)
    host = np.array([0, NO_ADAPTER, *[0] * 7])
    inputs, outputs = plain.columns["fc_out"]
    shapes = [(5, inputs.stop - inputs.start), (5,), (5, outputs.stop)]
    weights: AdapterWeights = {(0, "fc_out"): Factors(*map(random.standard_normal, shapes))}
    x = torch.from_numpy(random.standard_normal((len(host), inputs.stop)))

    def adapted(slots: Slots) -> Tensor:
        out = torch.ones(len(host), outputs.stop)
        slots.load(0, weights)
        slots.select(host, torch.from_numpy(host))(0, CONTRACTING, x, out)
        return out

    return _mismatch(adapted(fast), adapted(plain), torch.float32)


def _mismatch(got: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    error = float((got.float() - expected).abs().max() / expected.abs().max())
    return None if error <= _TOLERANCE[dtype] else f"it differs from plain torch by {error:.2g}"
