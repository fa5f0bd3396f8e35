"""The GPU back end that launches the Triton kernels. Importing it needs Triton.

A layer of a decode step is six launches: the residual add with LayerNorm, the QKV and fc_in matmul,
rotary with the KV write, attention, the merge of attention's partial results with GELU, and the
out_proj and fc_out matmul.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.gpu import products
from serve_app.model.gpu.kernels import attention, pointwise, sampling
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.sdpa import attend_prompt
from serve_app.model.gpu.tiles import Plan, TileCutter
from serve_app.model.gpu.tuning import DRAW_LANES, AttentionTile, Tuning
from serve_app.model.plain.attention import plan_attention
from serve_app.model.plain.backend import Activations, Linear
from serve_app.model.transfer import upload_together
from serve_app.model.weights import Matrix, Norm

_LONGEST_GRID = 2**16 - 1
"""CUDA's limit for a grid's second axis."""


class ProductInput(NamedTuple):
    """The buffers in which a kernel leaves the activations for the next matmul.

    `out` has them in 16 or 32 bits, if `writes_out`. `rounded` and `scales` have them in FP8.
    """

    out: Tensor
    writes_out: bool = True
    rounded: Tensor | None = None
    scales: Tensor | None = None


@dataclass(kw_only=True)
class FusedBackend(PlainBackend):
    """The operations of the forward pass as Triton kernels."""

    processors: int
    tuning: Tuning
    tuned: bool = False
    """Whether `tuning` is the result of `gptj tune`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        head_size = self.config.head_size
        # Pad an attention head so that each half has the 16 dimensions that a tensor core needs.
        self._lanes = max(32, next_power_of_2(head_size))
        self._heads = {"HEADS": self.heads, "HEAD": head_size, "LANES": self._lanes}
        self._scale = head_size**-0.5 * math.log2(math.e)
        self.cutter = TileCutter(self.tuning, self.processors, self.heads, self.sinks)
        programs = max((tile.programs for tile in self.tuning.products if tile), default=0)
        counters = programs * self.processors + 1
        self._arrivals = torch.zeros(counters, dtype=torch.int32, device=self.device)

    @property
    def product_dtype(self) -> torch.dtype:
        """The output dtype of a decoder layer's matmuls, which the next kernels read."""
        return self.dtype

    def describe(self) -> str:
        if self.tuning.shared is None:
            return "Triton kernels for decode only"
        return "Triton kernels" + (" tuned for this GPU" if self.tuned else "")

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        out = hidden.new_empty(hidden.shape, dtype=self.dtype)
        self._add_and_norm(hidden.contiguous(), None, norm, ProductInput(out))
        return out

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Activations:
        target = self.new_input(*hidden.shape)
        self._add_and_norm(hidden, update, norm, target)
        return target if target.rounded is not None else target.out

    def new_input(self, rows: int, width: int) -> ProductInput:
        return ProductInput(torch.empty(rows, width, dtype=self.dtype, device=self.device))

    def as_input(self, x: Tensor) -> Activations:
        """Convert `x` to the form that this back end's matmuls take, such as FP8 with scales."""
        return x

    def _place(self, matrix: Matrix) -> Linear:
        if matrix.weight.is_floating_point():
            return super()._place(matrix)
        return partial(self.multiply_packed, products.pack(matrix, self.device))

    def multiply_packed(self, matrix: products.PackedMatrix, x: Tensor) -> Tensor:
        x = x.to(self.dtype).contiguous()
        if tile := self.tuning.product_tile(len(x)):
            return products.multiply(matrix, x, tile, self.processors, self._arrivals)
        restore = partial(products.restore, matrix, dtype=self.dtype)
        return self._restoring_product(x, restore, matrix.bias)

    def sample_tokens(self, logits: Tensor, shaping: Tensor, keys: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        width = logits.shape[1]
        lanes = min(next_power_of_2(width), DRAW_LANES)
        sampling.sample_tokens[(len(logits),)](
            logits, shaping, keys, tokens, width, lanes, num_warps=8
        )
        return tokens

    def plan(self, host: HostBatch, batch: DeviceBatch, origins: Tensor | None = None) -> Plan:
        tiles = self.cutter.cut(host, prompts_apart=True)
        arrays = [tiles.prefill, tiles.decode, np.array([len(tiles.decode)]), tiles.merges]
        prefill, decode, decode_count, merges = upload_together(arrays, self.device)
        by_torch = [] if self.tuning.prefill else tiles.prompts.tolist()
        return Plan(
            prefill=prefill,
            views=plan_attention(host, self.sinks, self.device, None, by_torch) if by_torch else [],
            decode=decode,
            decode_count=decode_count,
            tile=self.cutter.decode_tile(tiles.shared),
            programs=min(len(tiles.decode), _LONGEST_GRID),
            parts=int(tiles.merges[:, 1].sum()),
            merges=merges,
            tables=batch.block_tables,
            origins=origins,
        )

    def attend_and_activate(
        self, fused: Tensor, cache: Tensor, batch: DeviceBatch, plan: Plan
    ) -> Activations:
        target = self.new_input(len(fused), self.heads * self.config.head_size + self.inner)
        queries = self.rotate_and_store(fused, cache, batch)
        self.prefill(queries, cache, plan, target.out)
        self.merge_and_activate(fused, self.decode(queries, cache, plan), plan, target)
        return target if target.rounded is not None else target.out

    def rotate_and_store(self, fused: Tensor, cache: Tensor, batch: DeviceBatch) -> Tensor:
        """Apply the rotary embedding, write the new KV to the cache, and return the queries."""
        queries = fused.new_empty(len(fused), self.heads, 2, self._lanes, dtype=self.dtype)
        pointwise.rotate_and_store[len(fused), self.heads](
            fused,
            self.rotary,
            batch.positions,
            batch.slots,
            queries,
            *cache.unbind(),
            **self._heads,
            INNER=self.inner,
            ROTARY=self.config.rotary_dim,
            CONTEXT=self.config.context,
        )
        return queries

    def prefill(self, queries: Tensor, cache: Tensor, plan: Plan, out: Tensor) -> None:
        """Write the attention of the step's prompts to their rows of `out`."""
        for view in plan.views:
            attended = attend_prompt(queries, cache, view, self.config.head_size)
            out[view.rows, : attended.shape[1]] = attended
        if self.tuning.prefill and len(plan.prefill):
            attention.prefill[self.heads, len(plan.prefill)](
                queries,
                *cache.unbind(),
                plan.prefill,
                plan.tables,
                out,
                INNER=self.inner,
                SINKS=self.sinks,
                **self._attention_options(self.tuning.prefill),
            )

    def decode(self, queries: Tensor, cache: Tensor, plan: Plan) -> Tensor:
        """Run decode attention for the rows that are not in a prefill tile.

        Returns a partial result for each split of a row's keys, for `merge_and_activate` to merge.
        """
        state = self._lanes + attention.STATE_EXTRA.value
        partials = torch.empty(max(plan.parts, 1), self.heads, state, device=self.device)
        if plan.programs:
            attention.decode[self.heads, plan.programs](
                queries,
                *cache.unbind(),
                plan.decode,
                plan.decode_count,
                plan.tables,
                plan.origins,
                plan.merges,
                partials,
                **self._attention_options(plan.tile),
            )
        return partials

    def _attention_options(self, tile: AttentionTile) -> dict[str, float | None]:
        return {
            **self._heads,
            "SCALE": self._scale,
            "QUERIES": tile.queries,
            "KEYS": tile.keys,
            "PIECES": tile.pieces,
            "STAGES": tile.stages,
            "num_warps": tile.warps,
            "maxnreg": tile.registers,
        }

    def _add_and_norm(
        self, hidden: Tensor, update: Tensor | None, norm: Norm, target: ProductInput
    ) -> None:
        pointwise.add_and_norm[(len(hidden),)](
            hidden,
            update,
            norm.weight,
            norm.bias,
            target.out,
            target.rounded,
            target.scales,
            EPS=self.config.norm_eps,
            WIDTH=self.config.width,
            LANES=next_power_of_2(self.config.width),
            WRITES_OUT=target.writes_out,
            num_warps=8,
        )

    def merge_and_activate(
        self, fused: Tensor, partials: Tensor, plan: Plan, target: ProductInput
    ) -> None:
        whole_rows = target.rounded is not None
        shares = 1 if whole_rows else self.heads
        pointwise.merge_and_activate[len(fused), shares](
            fused,
            partials,
            plan.merges,
            target.out,
            target.rounded,
            target.scales,
            **self._heads,
            INNER=self.inner,
            TOGETHER=next_power_of_2(self.heads // shares),
            UNITS=next_power_of_2(cdiv(self.inner, shares)),
            STEP=2 if whole_rows else 8,
            TANH=self.config.activation == "gelu_tanh",
            WRITES_OUT=target.writes_out,
            num_warps=16 if whole_rows else 4,
        )
