"""The GPU back end that launches the Triton kernels. Importing it needs Triton."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.gpu.kernels import attention, pointwise, products, sampling
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.tiles import Plan, cut_tiles
from serve_app.model.gpu.tuning import (
    DECODE_KEYS,
    DRAW_LANES,
    MAX_SPLITS,
    SINGLE_TOKENS,
    Tuning,
    key_splits,
)
from serve_app.model.quantize import fp8
from serve_app.model.transfer import upload
from serve_app.model.weights import Matrix, Norm

_FP8_MULTIPLE = 16


@dataclass(kw_only=True)
class FusedBackend(PlainBackend):
    processors: int
    tuning: Tuning

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.config
        self._lanes = max(16, next_power_of_2(config.head_size))
        self._shape = {
            "HEADS": self.heads,
            "HEAD": config.head_size,
            "INNER": self.inner,
            "LANES": self._lanes,
        }
        self._paging = {"BLOCK": BLOCK_SIZE, "SINKS": self.sinks, "SCALE": config.head_size**-0.5}
        self._activation = {
            "UNITS": next_power_of_2(cdiv(self.inner, self.heads)),
            "TANH": config.activation == "gelu_tanh",
        }
        self._norm = {"WIDTH": config.width, "LANES": next_power_of_2(config.width)}

    def describe(self) -> str:
        return "Triton kernels" + ("" if self.tuning.prefill_queries else " for decode only")

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        out = hidden.new_empty(hidden.shape, dtype=self.dtype)
        pointwise.layer_norm[(len(hidden),)](
            hidden.contiguous(), norm.weight, norm.bias, out, self.config.norm_eps, **self._norm
        )
        return out

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        rows, tuning, (outputs, inputs) = len(x), self.tuning, matrix.shape
        x = x.to(self.dtype).contiguous()
        if matrix.weight.dtype == fp8.DTYPE:
            scaled = tuning.fp8 and not (outputs | inputs) % _FP8_MULTIPLE
            return _scaled_product(matrix, x) if scaled else super().multiply(matrix, x)
        if matrix.scale is None or rows > max(tuning.by_row, tuning.by_tile):
            return super().multiply(matrix, x)
        out, stored = matrix.bias.new_empty(rows, outputs), matrix.weight.shape[1]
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

    def draw(self, logits: Tensor, shaping: Tensor, keys: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        width = logits.shape[1]
        lanes = min(next_power_of_2(width), DRAW_LANES)
        sampling.draw[(len(logits),)](logits, shaping, keys, tokens, width, lanes, num_warps=8)
        return tokens

    def plan(self, host: HostBatch, batch: DeviceBatch) -> Plan:
        size = self.tuning.prefill_queries
        grouped = (np.diff(host.starts) > SINGLE_TOKENS) & (size > 0)
        singles = cut_tiles(host, 1, ~grouped)
        # Late tiles see the most keys, so they start first.
        groups = cut_tiles(host, max(size, 1), grouped)[::-1].copy()
        return Plan(
            upload(torch.from_numpy(singles), self.device),
            upload(torch.from_numpy(groups), self.device),
            batch.block_tables,
        )

    def mix(self, fused: Tensor, cache: Tensor, batch: DeviceBatch, plan: Plan) -> Tensor:
        tokens, config = len(fused), self.config
        out = fused.new_empty(tokens, self.heads * config.head_size + self.inner)
        stores = (fused.new_empty(tokens, self.heads, 2, config.head_size), *cache.unbind())
        pointwise.rotate_store_activate[(tokens, self.heads)](
            *(fused, self.rotary, batch.positions, batch.slots, *stores, out),
            **self._shape,
            **self._activation,
            BLOCK=BLOCK_SIZE,
            ROTARY=config.rotary_dim,
            CONTEXT=config.context,
        )
        if len(plan.singles):
            self._decode(stores, plan, out)
        if len(plan.groups):
            attention.prefill[(len(plan.groups), self.heads)](
                *(*stores, plan.groups, plan.tables, out),
                **self._shape,
                **self._paging,
                KEYS=self.tuning.prefill_keys,
                QUERIES=self.tuning.prefill_queries,
                num_stages=self.tuning.prefill_stages,
                num_warps=self.tuning.prefill_warps,
            )
        return out

    def _decode(self, stores: tuple[Tensor, ...], plan: Plan, out: Tensor) -> None:
        grid = (len(plan.singles), self.heads)
        splits = key_splits(grid[0] * grid[1], self.processors)
        partials = None
        if splits > 1:
            partials = out.new_empty(*grid, splits, self._lanes + 2, dtype=torch.float32)
        attention.decode[(*grid, splits)](
            *(*stores, plan.singles, plan.tables, out, partials),
            **self._shape,
            **self._paging,
            KEYS=DECODE_KEYS,
        )
        if partials is not None:
            attention.merge[grid](
                partials, plan.singles, out, splits, **self._shape, MAX_SPLITS=MAX_SPLITS
            )


def _scaled_product(matrix: Matrix, x: Tensor) -> Tensor:
    """Each row has its own scale, so that no request's rounding depends on another."""
    assert matrix.scale is not None
    rounded, scales = torch.empty_like(x, dtype=fp8.DTYPE), matrix.scale.new_empty(len(x), 1)
    products.round_to_fp8[(len(x),)](x, rounded, scales, x.shape[1], DEPTH=2048)
    by_row = functional.ScalingType.RowWise
    # bfloat16 is the one result that every card and release allows for such scales.
    product = functional.scaled_mm(
        rounded, matrix.weight.T, scales, by_row, matrix.scale[None], by_row
    )
    return torch.add(product, matrix.bias, out=matrix.bias.new_empty(product.shape))
