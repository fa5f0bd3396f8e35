"""GPT-J's forward pass, which is the same on every device."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.nn import functional

from serve_app.model.adapters.slots import Adapt, Slots
from serve_app.model.adapters.weights import CONTRACTING, EXPANDING
from serve_app.model.batch import DeviceBatch
from serve_app.model.plain.backend import Backend, Block
from serve_app.model.quantize import widened
from serve_app.model.taps import Tap
from serve_app.model.weights import Embedding, Layer, Norm, Part


class GPTJ:
    """A whole GPT-J model, or the layers and shards that one rank of a parallel model holds.

    `reduce` sums a layer's output over the tensor-parallel ranks.
    """

    def __init__(
        self,
        backend: Backend,
        parts: Iterable[Part],
        reduce: Callable[[Tensor], Tensor] = lambda update: update,
    ) -> None:
        self.backend = backend
        self.reduce = reduce
        self.adapters: Slots | None = None
        self.layers_run = 0
        self.blocks: list[Block] = []
        for part in parts:
            if isinstance(part, Embedding):
                self.embedding = [
                    t.to(backend.device) for t in vars(part).values() if t is not None
                ]
            elif isinstance(part, Layer):
                expand = backend.linear(part.expand)
                contract = backend.linear(part.contract)
                self.blocks.append(Block(self._place(part.norm), expand, contract))
            else:
                self.final_norm = self._place(part.norm)
                if part.output:
                    self.output = backend.linear(part.output, exact_output=True)
        self.joined = backend.joined(tuple(self.blocks))

    def _place(self, norm: Norm) -> Norm:
        device = self.backend.device
        return Norm(norm.weight.to(device, copy=True), norm.bias.to(device, copy=True))

    def embed(self, batch: DeviceBatch) -> Tensor:
        hidden = widened(Embedding(*(t.index_select(0, batch.tokens) for t in self.embedding)))
        if len(batch.override_rows):
            hidden[batch.override_rows] = batch.overrides
        return hidden

    def transform(
        self,
        hidden: Tensor,
        kv: Tensor,
        batch: DeviceBatch,
        plan: Any,
        adapt: Adapt | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """Run the layers over the float32 residual stream, in place.

        Rows that are not among the batch's `output_rows` may be left unfinished.
        """
        step = (hidden, kv, batch, plan, adapt)
        if tap is None:
            update = self._run_blocks(*step, range(len(self.blocks)), batch.output_rows)
            return hidden if update is None else hidden.add_(update)
        for first, stop in pairwise([0, *tap.stops]):
            wanted = tap.last_rows if stop == tap.stops[-1] else None
            tap(stop, hidden, self._run_blocks(*step, range(first, stop), wanted))
        return hidden

    def _run_blocks(
        self,
        hidden: Tensor,
        kv: Tensor,
        batch: DeviceBatch,
        plan: Any,
        adapt: Adapt | None,
        layers: range,
        wanted: Tensor | None,
    ) -> Tensor | None:
        """Run some adjacent blocks, and return any update that is still to be added to `hidden`.

        If `wanted` is given, the last of the blocks need finish only those rows.
        """
        if self.joined and layers and not adapt:
            for finished in self.joined(hidden, kv, batch, plan, layers, wanted):
                self.layers_run += finished
            return None
        backend = self.backend
        update = None
        for layer in layers:
            block = self.blocks[layer]
            normed = backend.add_and_norm(hidden, update, block.norm)
            fused = block.expand(normed)
            if adapt:
                adapt(layer, EXPANDING, backend.unrounded(normed), fused)
            attended = backend.attend_and_activate(fused, kv[layer], batch, plan)
            update = block.contract(attended)
            if adapt:
                adapt(layer, CONTRACTING, backend.unrounded(attended), update)
            update = self.reduce(update)
            self.layers_run += 1
        return update

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.backend.norm(hidden, self.final_norm)).float()

    def final_states(self, hidden: Tensor) -> Tensor:
        """Apply the final LayerNorm in float32, with plain torch.

        The back end's LayerNorm is not used, since it might round the result to 16 bits.
        """
        config = self.backend.config
        norm = self.final_norm
        return functional.layer_norm(
            hidden, (config.width,), norm.weight, norm.bias, config.norm_eps
        )
