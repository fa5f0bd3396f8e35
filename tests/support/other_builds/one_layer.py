"""Compares one decoder layer, as a build of run_layer.c computes it, with plain torch."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from serve_app.engine.sampling.choosing import choose_plainly
from serve_app.engine.sampling.params import params_of
from serve_app.model.batch import to_device
from serve_app.model.config import ModelConfig
from serve_app.model.cpu import native
from serve_app.model.cpu.backend import CompiledBackend
from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv
from serve_app.model.noise import noise_keys
from serve_app.model.plain.backend import Backend
from serve_app.protocol.options import Options
from tests.support.gpu import random_parts
from tests.support.steps import step

CPU = torch.device("cpu")
RAGGED = ModelConfig(
    vocab_size=8, width=160, layers=1, heads=2, inner=928, rotary_dim=20, context=99, eos_token_id=0
)
GPTJ_HEAD = replace(RAGGED, width=256, heads=1, inner=32, rotary_dim=64, context=70)
TOKENS = 90
BLOCKS = 24
SINKS = 4


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    scheme: str
    limit: float
    offsets: bool = False
    int8_cache: bool = False
    int16_cache: bool = False


PRECISIONS = {
    "float32": Precision(torch.float32, "none", 2e-5),
    "bfloat16": Precision(torch.bfloat16, "none", 2e-2),
    "float16": Precision(torch.float16, "none", 4e-3),
    "int8": Precision(torch.bfloat16, "int8", 3e-2),
    "int4": Precision(torch.bfloat16, "int4", 3e-2),
    "int8 with two terms": Precision(torch.float32, "int8", 2e-4),
    "int4 with two terms": Precision(torch.float32, "int4", 2e-4),
    "int4 with offsets": Precision(torch.bfloat16, "int4", 3e-2, offsets=True),
}
CACHES = {
    **{name: PRECISIONS[name] for name in ("float32", "bfloat16", "float16")},
    "int8": replace(PRECISIONS["bfloat16"], int8_cache=True),
}
INT16_CACHE = Precision(torch.float32, "none", 1e-3, int16_cache=True)


def check_products(run, precision, step_ends=(1, 3, 6, 10, 15, 21, 89)):
    """Check a prompt, whole and in steps of many sizes. Return the name of the instruction used."""
    layer = OneLayer(RAGGED, precision)
    table = 1 + np.random.default_rng(0).permutation(6)[None]

    def steps(*ends):
        return [step([span], table, [0], [0], SINKS) for span in pairwise([0, *ends])]

    hidden = torch.randn(TOKENS, RAGGED.width)
    found, instruction = layer.check(run, steps(TOKENS), hidden)
    in_pieces, _ = layer.compiled(run, steps(*step_ends, TOKENS), hidden)
    assert torch.equal(in_pieces, found)
    return instruction


def check_attention(run, precision):
    """Check a bidirectional prompt, a window past the context, and three beams of the prompt."""
    layer = OneLayer(GPTJ_HEAD, precision)
    tables = 1 + np.random.default_rng(0).permutation(20).reshape(4, 5)
    tables[2:, :4] = tables[0, :4]
    windows, both_ways = [0, 20, 0, 0], [7, 0, 0, 0]
    prompts = step([(0, 64), (0, 75)], tables[:2], windows[:2], both_ways[:2], SINKS)
    spans = [(64, 66), (75, 76), (64, 65), (64, 67)]
    together = step(spans, tables, windows, both_ways, SINKS)
    # The same tokens again, a sequence at a time. The beams write theirs to blocks not yet used.
    tables[[0, 2, 3], 4] = 21, 22, 23
    alone = [step([spans[i]], tables[[i]], [windows[i]], [both_ways[i]], SINKS) for i in range(4)]
    count = len(together.tokens)
    hidden = torch.randn(len(prompts.tokens) + count, GPTJ_HEAD.width)
    found, _ = layer.check(run, [prompts, together, *alone], torch.cat([hidden, hidden[-count:]]))
    assert torch.equal(found[-count:], found[-2 * count : -count])


class OneLayer:
    def __init__(self, config, precision):
        self.precision = precision
        _, layer, _ = random_parts(config, precision.dtype, precision.scheme, "cpu")
        if precision.offsets:
            layer = replace(layer, expand=shifted(layer.expand), contract=shifted(layer.contract))
        self.layer = layer
        common = (config, CPU, precision.dtype, SINKS)
        self.plain = Backend(*common, int8_cache=precision.int8_cache)
        self.backend = CompiledBackend(
            *common,
            library=native.kernels(),
            int8_cache=precision.int8_cache,
            int16_cache=precision.int16_cache,
        )

    def check(self, run, steps, hidden):
        model, cache = GPTJ(self.plain, [self.layer]), allocate_kv(self.plain, 1, BLOCKS)
        found, instruction = self.compiled(run, steps, hidden)
        for host, rows, own in zip(steps, split(hidden, steps), split(found, steps), strict=True):
            batch = to_device(host, CPU)
            expected = model.transform(rows.clone(), cache, batch, self.plain.plan(host, batch))
            error = float((own - expected).abs().max() / (expected - rows).abs().max())
            assert error < self.precision.limit, error
        return found, instruction

    def compiled(self, run, steps, hidden):
        """Return the layer's result and its instruction's name, and check the sampled tokens."""
        backend, layer = self.backend, self.layer
        arrays = [layer.norm.weight, layer.norm.bias]
        for matrix in (layer.expand, layer.contract):
            linear = CompiledProducts(backend.library, backend.dtype, False).place(matrix)
            scales = [getattr(linear, "scale", None), matrix.scale, matrix.offset]
            arrays += [linear.fields, matrix.weight, linear.bias, *scales]
        logits, keys = 2 * torch.randn(8, 1001), noise_keys((0, row, 0) for row in range(8))
        params = params_of([Options(top_p=0.8), Options(temperature=0)] * 4)
        sizes = [len(steps), allocate_kv(backend, 1, BLOCKS).nbytes, *logits.shape]
        arrays += [backend.rotary[:TOKENS], np.array(sizes)]
        for host, rows in zip(steps, split(hidden, steps), strict=True):
            arrays += [backend.plan(host, to_device(host, CPU)), host.positions, host.slots]
            arrays += [host.starts, host.lengths, host.bidirectional, host.windows]
            arrays += [host.block_tables, rows]
        arrays += [logits, params["shaping"].copy(), keys]
        given = b"".join(len(own).to_bytes(8, "little") + own for own in map(as_bytes, arrays))
        written = bytearray(run(given))
        result = torch.frombuffer(written, dtype=torch.float32, count=hidden.numel())
        tokens = torch.frombuffer(written, dtype=torch.int64, offset=hidden.nbytes, count=8)
        assert torch.equal(tokens, choose_plainly(logits, params, keys)[:, 0])
        return result.view_as(hidden), written[hidden.nbytes + tokens.nbytes :].decode()


def shifted(matrix):
    return replace(matrix, offset=matrix.scale.flip(0))


def split(hidden, steps):
    return hidden.split([len(host.tokens) for host in steps])


def as_bytes(value):
    if isinstance(value, torch.Tensor):
        value = value.contiguous().view(torch.uint8).numpy()
    return b"" if value is None else bytes(value)
