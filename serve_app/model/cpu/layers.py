"""All of a model's layers as one compiled call, for steps of a few tokens."""

import ctypes
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from serve_app.model.config import ModelConfig
from serve_app.model.cpu.native import BlockFields, Scratch, StepFields
from serve_app.model.cpu.products import CompiledLinear
from serve_app.model.plain.backend import Block

MOST_TOKENS = 32
"""Larger steps gain nothing, and report their progress a layer at a time."""


class CompiledLayers:
    """A model's layers, described to the compiled kernel that runs them all."""

    def __init__(self, library: ctypes.CDLL, config: ModelConfig, blocks: Sequence[Block]) -> None:
        self._run = library.run_layers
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
        self._row_floats = max(product.row_floats for product in products)
        self._thread_floats = products[0].thread_floats
        self._operands = products[0].operands
        self._spare = Scratch()

    def __call__(self, hidden: Tensor, kv: Tensor, plan: StepFields) -> bool:
        config = self._config
        rows = len(hidden)
        threads = torch.get_num_threads()
        if rows > MOST_TOKENS or not (hidden.is_contiguous() and kv.is_contiguous()):
            return False
        if (hidden.dtype, rows, len(kv)) != (torch.float32, plan.tokens, len(self._blocks)):
            raise ValueError("the hidden states or the KV cache do not belong to this step")
        self._run(
            plan,
            self._fields,
            len(kv),
            hidden.data_ptr(),
            config.norm_eps,
            kv.data_ptr(),
            kv.nbytes // len(kv),
            self._spare.address(rows * (6 * config.width + 2 * config.inner)),
            self._operands.address(threads * self._thread_floats + rows * self._row_floats),
            threads,
        )
        return True
