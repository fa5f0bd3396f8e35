"""Runs whole decoder layers in the compiled kernel, with no Python between the operations."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from serve_app.model.batch import DeviceBatch
from serve_app.model.config import ModelConfig
from serve_app.model.cpu.native import ALL_BUT_KV, ONLY_KV, WHOLE_LAYER, BlockFields, StepFields
from serve_app.model.cpu.products import CompiledLinear
from serve_app.model.plain.backend import Block

MOST_TOKENS = 32
"""A step of up to this many tokens runs all its layers in one call.

A larger step makes one call per layer, so that it can report progress.
"""
TOKENS_PER_OUTPUT = 4
"""The ratio of a step's tokens to its wanted rows from which the last layer is trimmed.

A trimmed layer writes every token's KV, but computes the rest only for the wanted rows.
"""


class CompiledLayers:
    """Runs a model's decoder layers through the C function `run_layers`.

    All layers must have the same shapes and dtypes.
    """

    def __init__(self, library: ctypes.CDLL, config: ModelConfig, blocks: Sequence[Block]) -> None:
        self._library = library
        self._config = config
        self._blocks = blocks
        products = [cast(CompiledLinear, one) for b in blocks for one in (b.expand, b.contract)]
        fields = [ctypes.addressof(product.fields) for product in products]
        self._fields = (BlockFields * len(blocks))(
            *(
                BlockFields(b.norm.weight.data_ptr(), b.norm.bias.data_ptr(), expand, contract)
                for b, expand, contract in zip(blocks, fields[::2], fields[1::2], strict=True)
            )
        )
        self._thread_bytes = products[0].thread_bytes
        self._scratch = products[0].operands

    def __call__(
        self,
        hidden: Tensor,
        kv: Tensor,
        batch: DeviceBatch,
        plan: StepFields,
        layers: range,
        wanted: Tensor | None,
    ) -> Iterator[int]:
        held = len(self._blocks)
        found = (hidden.dtype, hidden.shape, hidden.is_contiguous(), len(kv), kv.is_contiguous())
        if found != (torch.float32, (plan.tokens, self._config.width), True, held, True):
            raise ValueError("the hidden states or the KV cache do not belong to this step")
        if wanted is not None and TOKENS_PER_OUTPUT * len(wanted) > plan.tokens:
            wanted = None
        whole = layers if wanted is None else layers[:-1]
        together = max(len(whole), 1) if plan.tokens <= MOST_TOKENS else 1
        for first in whole[::together]:
            self._run(hidden, kv, plan, first, together, WHOLE_LAYER)
            yield together
        if wanted is not None:
            self._run(hidden, kv, plan, layers[-1], 1, ONLY_KV)
            if len(wanted):
                self._finish_rows(hidden, kv, plan, batch, layers[-1], wanted)
            yield 1

    def _finish_rows(
        self,
        hidden: Tensor,
        kv: Tensor,
        plan: StepFields,
        batch: DeviceBatch,
        layer: int,
        rows: Tensor,
    ) -> None:
        """Run one decoder layer for some rows only, updating `hidden` in place.

        The layer's KV must be written already. Each row is passed to the kernel as its own
        sequence.
        """
        owners = torch.searchsorted(batch.starts, rows, right=True) - 1
        arrays = {
            "positions": batch.positions[rows],
            "starts": torch.arange(len(rows) + 1),
            "lengths": batch.lengths[owners],
            "bidirectional": batch.bidirectional[owners],
            "windows": batch.windows[owners],
            "block_tables": batch.block_tables[owners].contiguous(),
        }
        narrowed = StepFields.from_buffer_copy(plan)
        narrowed.tokens = narrowed.sequences = len(rows)
        for name, array in arrays.items():
            setattr(narrowed, name, array.data_ptr())
        outputs = hidden[rows]
        self._run(outputs, kv, narrowed, layer, 1, ALL_BUT_KV)
        hidden[rows] = outputs

    def _run(
        self, hidden: Tensor, kv: Tensor, plan: StepFields, first: int, count: int, part: int
    ) -> None:
        threads = torch.get_num_threads()
        size = threads * self._thread_bytes + self._library.layer_scratch_bytes(plan, self._fields)
        layer_bytes = kv.nbytes // len(self._blocks)
        self._library.run_layers(
            plan,
            ctypes.addressof(self._fields[first]),
            count,
            part,
            hidden.data_ptr(),
            self._config.norm_eps,
            kv.data_ptr() + first * layer_bytes,
            layer_bytes,
            self._scratch.address(size),
            threads,
        )
