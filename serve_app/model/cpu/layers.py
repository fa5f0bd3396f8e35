"""A model's layers in the compiled kernel that runs them whole."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from serve_app.model.config import ModelConfig
from serve_app.model.cpu.native import BlockFields, StepFields
from serve_app.model.cpu.products import CompiledLinear
from serve_app.model.plain.backend import Block

MOST_TOKENS = 32
"""Up to this many, all layers are one call. Larger steps report their progress after each."""


class CompiledLayers:
    """Describes the layers to the kernel. They all have the same shapes and types."""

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

    def __call__(self, hidden: Tensor, kv: Tensor, plan: StepFields) -> Iterator[int]:
        layers = len(self._blocks)
        found = (hidden.dtype, hidden.shape, hidden.is_contiguous(), len(kv), kv.is_contiguous())
        if found != (torch.float32, (plan.tokens, self._config.width), True, layers, True):
            raise ValueError("the hidden states or the KV cache do not belong to this step")
        threads = torch.get_num_threads()
        size = threads * self._thread_bytes + self._library.layer_scratch_bytes(plan, self._fields)
        scratch = self._scratch.address(size)
        layer_bytes = kv.nbytes // layers
        together = layers if plan.tokens <= MOST_TOKENS else 1
        for first in range(0, layers, together):
            self._library.run_layers(
                plan,
                ctypes.addressof(self._fields[first]),
                together,
                hidden.data_ptr(),
                self._config.norm_eps,
                kv.data_ptr() + first * layer_bytes,
                layer_bytes,
                scratch,
                threads,
            )
            yield together
