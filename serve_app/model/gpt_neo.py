"""GPT-Neo's forward pass, for use as a draft model, built from the operations of GPT-J's back ends.

The model's weights come in this order: the token embedding, the position embedding, two `Layer`s
for each GPT-Neo layer (its attention and then its MLP), and the LM head.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.adapters.slots import Adapt
from serve_app.model.batch import DeviceBatch
from serve_app.model.gptj import GPTJ
from serve_app.model.plain.backend import Backend
from serve_app.model.taps import Tap
from serve_app.model.weights import Embedding, Part

IDLE_UNITS = 32
"""The size of a dummy MLP with zero weights. The kernels always compute an MLP beside attention."""


class GPTNeo(GPTJ):
    """A GPT-Neo model.

    The back end's config must have `inner=IDLE_UNITS`, since the attention kernels are given only a
    dummy MLP. The real MLP runs after attention, as two separate matmuls.
    """

    def __init__(self, backend: Backend, parts: Iterable[Part]) -> None:
        tokens, positions, *rest = parts
        assert isinstance(positions, Embedding)
        super().__init__(backend, [tokens, *rest])
        self._positions = positions.weight.to(backend.device)
        self._mlps = self.blocks[1::2]
        self.blocks = self.blocks[::2]
        self.joined = None
        cosines, sines = backend.rotary.unbind(1)
        backend.rotary = torch.stack([torch.ones_like(cosines), torch.zeros_like(sines)], dim=1)

    def embed(self, batch: DeviceBatch) -> Tensor:
        return super().embed(batch).add_(self._positions.index_select(0, batch.positions))

    def transform(
        self,
        hidden: Tensor,
        kv: Tensor,
        batch: DeviceBatch,
        plan: Any,
        adapt: Adapt | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        backend = self.backend
        form = "tanh" if backend.config.activation == "gelu_tanh" else "none"
        update = None
        for attention, mlp, cache in zip(self.blocks, self._mlps, kv, strict=True):
            qkv = attention.expand(backend.add_and_norm(hidden, update, attention.norm))
            update = attention.contract(backend.attend_and_activate(qkv, cache, batch, plan))
            units = mlp.expand(backend.add_and_norm(hidden, update, mlp.norm))
            update = mlp.contract(functional.gelu(units, approximate=form))
        return hidden if update is None else hidden.add_(update)
