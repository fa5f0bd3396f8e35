"""The GPU back end that launches the Triton kernels. Importing it needs Triton.

A layer of a decode step is six launches: add and norm, the first product, rotary with the KV
write, attention, merging with GELU, and the second product.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.gpu.kernels import attention, pointwise, products, sampling
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.tiles import Plan, cut_tiles
from serve_app.model.gpu.tuning import (
    DECODE_KEYS,
    DRAW_LANES,
    PREFIX_QUERIES,
    Tuning,
    key_splits,
)
from serve_app.model.plain.backend import Activations
from serve_app.model.quantize import fp8
from serve_app.model.transfer import upload_together
from serve_app.model.weights import Matrix, Norm


class ProductInput(NamedTuple):
    """Where a kernel writes a product's input: in the model's type, in FP8, or both."""

    out: Tensor
    writes_out: bool = True
    rounded: Tensor | None = None
    scales: Tensor | None = None


@dataclass(kw_only=True)
class FusedBackend(PlainBackend):
    """The operations of the forward pass as Triton kernels."""

    processors: int
    tuning: Tuning

    def __post_init__(self) -> None:
        super().__post_init__()
        head_size = self.config.head_size
        self._lanes = max(16, next_power_of_2(head_size))
        self._heads = {"HEADS": self.heads, "HEAD": head_size, "LANES": self._lanes}
        self._scoring = {"SINKS": self.sinks, "SCALE": head_size**-0.5}
        self.shares_prefixes = self.tuning.prefill_queries > 0

    def describe(self) -> str:
        return "Triton kernels" + ("" if self.tuning.prefill_queries else " for decode only")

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

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        rows = len(x)
        tuning = self.tuning
        (outputs, inputs) = matrix.shape
        x = x.to(self.dtype).contiguous()
        if matrix.weight.dtype == fp8.DTYPE:
            return super().multiply(matrix, x)
        if matrix.scale is None or rows > max(tuning.by_row, tuning.by_tile):
            return super().multiply(matrix, x)
        out = matrix.bias.new_empty(rows, outputs)
        stored = matrix.weight.shape[1]
        tensors = (x, matrix.weight, matrix.scale, matrix.offset, matrix.bias, out)
        shape = (outputs, stored, parts := inputs // stored)
        if rows <= tuning.by_row:
            products.row_product[rows, cdiv(outputs, 8)](*tensors, *shape, SPAN=8, DEPTH=512)
        else:
            tile = {"SPAN": 32, "DEPTH": tuning.tile_bytes // parts, "ROWS": tuning.tile_rows}
            grid = (cdiv(rows, tuning.tile_rows), cdiv(outputs, 32))
            products.tile_product[grid](*tensors, rows, *shape, **tile)
        return out

    def restore(self, matrix: Matrix) -> Tensor:
        if matrix.weight.dtype != torch.uint8:
            return super().restore(matrix)
        outputs, stored = matrix.weight.shape
        out = matrix.weight.new_empty(matrix.shape, dtype=self.dtype)
        products.restore_int4[cdiv(outputs, 8), cdiv(stored, 256)](
            matrix.weight, matrix.scale, matrix.offset, out, outputs, stored, SPAN=8, DEPTH=256
        )
        return out

    def sample_tokens(self, logits: Tensor, shaping: Tensor, keys: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        width = logits.shape[1]
        lanes = min(next_power_of_2(width), DRAW_LANES)
        sampling.sample_tokens[(len(logits),)](
            logits, shaping, keys, tokens, width, lanes, num_warps=8
        )
        return tokens

    def plan(self, host: HostBatch, batch: DeviceBatch, origins: Tensor | None = None) -> Plan:
        tiles = cut_tiles(host, self.tuning.prefill_queries, share_prefixes=self.shares_prefixes)
        arrays = [tiles.prefill, np.concatenate([tiles.prefix, tiles.single]), tiles.merges]
        prefill, decode, merges = upload_together(arrays, self.device)
        return Plan(prefill, decode, len(tiles.prefix), merges, batch.block_tables, origins)

    def attend_and_activate(
        self, fused: Tensor, cache: Tensor, batch: DeviceBatch, plan: Plan
    ) -> Activations:
        tokens = len(fused)
        config = self.config
        target = self.new_input(tokens, self.heads * config.head_size + self.inner)
        queries = target.out.new_empty(tokens, self.heads, 2, config.head_size)
        qkv = (queries, *cache.unbind())
        pointwise.rotate_and_store[tokens, self.heads](
            fused,
            self.rotary,
            batch.positions,
            batch.slots,
            *qkv,
            **self._heads,
            INNER=self.inner,
            ROTARY=config.rotary_dim,
            CONTEXT=config.context,
        )
        if len(plan.prefill):
            self._prefill(qkv, plan, target.out)
        self._merge_and_activate(fused, self._decode(qkv, plan), plan, target)
        return target if target.rounded is not None else target.out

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

    def _prefill(self, qkv: tuple[Tensor, ...], plan: Plan, out: Tensor) -> None:
        attention.prefill[len(plan.prefill), self.heads](
            *qkv,
            plan.prefill,
            plan.tables,
            out,
            **self._heads,
            **self._scoring,
            INNER=self.inner,
            KEYS=self.tuning.prefill_keys,
            QUERIES=self.tuning.prefill_queries,
            num_stages=self.tuning.prefill_stages,
            num_warps=self.tuning.prefill_warps,
        )

    def _decode(self, qkv: tuple[Tensor, ...], plan: Plan) -> Tensor:
        """Returns the partial results of the single and prefix tiles."""
        singles = len(plan.decode) - plan.prefix_tiles
        splits = key_splits(singles * self.heads, self.processors) if singles else 1
        state = self._lanes + attention.STATE_EXTRA.value
        partials = torch.empty(max(singles, 1), self.heads, 2, splits, state, device=self.device)
        if singles:
            attention.decode[len(plan.decode) * self.heads, splits](
                *qkv,
                plan.decode,
                plan.tables,
                plan.origins,
                plan.merges,
                partials,
                plan.prefix_tiles,
                **self._heads,
                **self._scoring,
                KEYS=DECODE_KEYS,
                PREFIX_KEYS=self.tuning.prefill_keys,
                # The code for prefixes takes registers, so a step with none runs without it.
                PREFIX_QUERIES=PREFIX_QUERIES if plan.prefix_tiles else 0,
                # More stages take shared memory, and single tiles need many programs at once.
                num_stages=1,
            )
        return partials

    def _merge_and_activate(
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
            splits=partials.shape[3],
            **self._heads,
            INNER=self.inner,
            TOGETHER=next_power_of_2(self.heads // shares),
            UNITS=next_power_of_2(cdiv(self.inner, shares)),
            STEP=2 if whole_rows else 8,
            TANH=self.config.activation == "gelu_tanh",
            WRITES_OUT=target.writes_out,
            num_warps=16 if whole_rows else 4,
        )
