"""Profiles the GPU memory that the largest step needs, and gives the rest to the KV cache."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from serve_app.errors import SettingsError
from serve_app.model.batch import to_device
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, ModelConfig, blocks_for
from serve_app.model.dummy_batches import Span, dummy_batch, fresh_spans
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.taps import MOST_VECTORS
from serve_app.model.kv import BeamOrigins, allocate_kv, block_bytes
from serve_app.model.runner import LOGIT_ROWS
from serve_app.settings.engine import LARGEST_BATCH_SIZE, USUAL_BATCH_SIZE, EngineSettings

MIB = 2**20
SAMPLING_COPIES = 10
"""The most temporaries of the logits' size that sampling holds at once."""
COPY_BYTES = 128 * MIB
"""The most temporary memory that copying KV blocks may use."""
UNTRACKED_BYTES = 256 * MIB
"""A reserve for what CUDA allocates later, outside torch: kernels, graphs and cuBLAS handles."""
NCCL_BYTES = 768 * MIB
"""A reserve for NCCL, which allocates only after profiling, when the ranks connect."""
TOKENS_A_SEQUENCE = 256
"""The default batch size is the number of sequences of this length that fill the KV cache."""
FEWEST_GRAPH_ROWS = 256
"""Graphs reach this many rows even for a small batch size, since drafts and prompts add rows."""


class MemoryBudget(NamedTuple):
    blocks: int
    """The number of blocks in the KV cache, including the padding block."""
    batch_size: int
    graph_rows: int


def too_little_memory(gpu: Gpu, settings: EngineSettings, problem: str) -> SettingsError:
    remedies = [
        *(["dtype=float16"] if settings.dtype == "float32" else []),
        *(["quantize=int8"] if settings.quantize == "none" else []),
        *(["quantize=int4"] if settings.quantize != "int4" else []),
        *(["kv_dtype=int8"] if settings.kv_dtype == "auto" else []),
        f"tensor_parallel={2 * settings.tensor_parallel}",
    ]
    return SettingsError(
        f"Too little memory on the {gpu.name}: {problem}. "
        f"Stop whatever else is using it, or try {' or '.join(remedies)}."
    )


def check_weights_fit(
    gpu: Gpu, config: ModelConfig, dtype: torch.dtype, settings: EngineSettings
) -> None:
    """Raise `SettingsError` if the weights alone would exceed the GPU's free memory."""
    needed = config.weight_bytes(dtype.itemsize, settings.quantize) // settings.ranks
    if needed > (free := gpu.free_bytes()):
        problem = f"the weights need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free"
        raise too_little_memory(gpu, settings, problem)


def divide_memory(
    gpu: Gpu, model: GPTJ, settings: EngineSettings, *, with_graphs: bool
) -> MemoryBudget:
    """Choose the batch size, the largest CUDA graph and the KV cache's size from the free memory.

    The weights must already be on the GPU.
    """
    block = block_bytes(model.backend, len(model.blocks))
    reserved = _working_bytes(gpu, model, settings)
    tokens = settings.kv_cache_tokens or (gpu.free_bytes() - reserved) // block * BLOCK_SIZE
    batch_size = settings.max_batch_size or _batch_size_for(tokens)
    graph_rows = min(settings.step_tokens("cuda"), max(batch_size, FEWEST_GRAPH_ROWS))
    if with_graphs:
        # Graphs keep their own pool, and it is fragmented by their different sizes.
        reserved += 2 * gpu.peak_bytes(partial(_step, model, fresh_spans(graph_rows, 1)))
        reserved += MOST_VECTORS * model.backend.config.width * 4
    room = (gpu.free_bytes() - reserved) // block - 1
    blocks = _kv_blocks(gpu, settings, room, model.backend.config.context)
    return MemoryBudget(blocks + 1, batch_size, min(graph_rows, blocks * BLOCK_SIZE))


def _batch_size_for(cache_tokens: int) -> int:
    sequences = cache_tokens // TOKENS_A_SEQUENCE // 64 * 64
    return min(max(sequences, USUAL_BATCH_SIZE), LARGEST_BATCH_SIZE)


def _kv_blocks(gpu: Gpu, settings: EngineSettings, room: int, context: int) -> int:
    """Return how many KV blocks to allocate, given that `room` blocks fit in the free memory.

    Raises `SettingsError` if they cannot hold `kv_cache_tokens`, or by default one full context.
    """
    needed = blocks_for(settings.kv_cache_tokens or context)
    if room < needed:
        fits = f"the KV cache has room for {max(room, 0) * BLOCK_SIZE} tokens"
        if settings.kv_cache_tokens:
            problem = f"{fits}, and kv_cache_tokens asks for {settings.kv_cache_tokens}"
        else:
            problem = f"{fits}, and one full sequence has {context}"
            problem += " (kv_cache_tokens can accept fewer)" if room > 0 else ""
        raise too_little_memory(gpu, settings, problem)
    if settings.kv_cache_tokens:
        return needed
    # A small model could get millions of blocks. Allow a full batch, and as much for the prefix
    # cache.
    return min(room, 2 * max(settings.max_batch_size or USUAL_BATCH_SIZE, 16) * needed)


def _working_bytes(gpu: Gpu, model: GPTJ, settings: EngineSettings) -> int:
    """Return the memory to reserve for the largest step's activations, logits and sampling."""
    config = model.backend.config
    # Any request may ask for prefix_lm, which makes its whole prompt one step.
    tokens = max(settings.step_tokens("cuda"), config.context)
    window = settings.attention_window or 0
    prompts = [Span(window, span.new, window) for span in fresh_spans(tokens, config.context)]
    total = gpu.peak_bytes(partial(_step, model, prompts)) + COPY_BYTES + UNTRACKED_BYTES
    if hasattr(model, "output"):
        hidden = torch.zeros(LOGIT_ROWS, config.width, device=gpu.device)
        making = gpu.peak_bytes(partial(model.logits, hidden))
        total += max(making, (1 + SAMPLING_COPIES) * LOGIT_ROWS * config.vocab_size * 4)
    several_ranks = settings.ranks > 1
    return total + (NCCL_BYTES if several_ranks else 0)


def _step(model: GPTJ, spans: list[Span]) -> None:
    """Run a step to profile its memory.

    All KV goes to the padding block, so results are garbage.
    """
    backend = model.backend
    host = dummy_batch(spans, backend.sinks)
    host = replace(
        host,
        slots=np.full_like(host.slots, PADDING_BLOCK * BLOCK_SIZE),
        block_tables=np.full_like(host.block_tables, PADDING_BLOCK),
    )
    batch = to_device(host, backend.device)
    kv = allocate_kv(backend, len(model.blocks), 1)
    hidden = torch.zeros(len(host.tokens), backend.config.width, device=backend.device)
    plan = backend.plan(host, batch, BeamOrigins(1, backend.device).slots)
    model.transform(hidden, kv, batch, plan)[batch.output_rows]
