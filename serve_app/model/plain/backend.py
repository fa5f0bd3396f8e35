"""The operations of the forward pass in plain torch. Faster back ends override them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.config import BLOCK_SIZE, KV_SCALE_BYTES, ModelConfig
from serve_app.model.plain.attention import attend, plan_attention
from serve_app.model.plain.cache import write
from serve_app.model.plain.rotary import rotary_table, rotate
from serve_app.model.quantize import fp8, rows_at_once, widened
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.taps import PlainTap, Tap
from serve_app.model.weights import Matrix, Norm

Activations = Any
"""A matmul's input: a tensor, or a back end's own quantised form of a tensor."""
Linear = Callable[[Activations], Tensor]
Layers = Callable[[Tensor, Tensor, DeviceBatch, Any, range, Tensor | None], Iterator[int]]
"""A function that runs adjacent layers over the residual stream, in place.

It takes the first four arguments of `GPTJ.transform`, the layers, and the rows that the last layer
has to finish, or None for all. As it goes, it yields the number of layers that it has finished."""


@dataclass(frozen=True)
class Block:
    """One decoder layer's weights, in the form that its back end computes with."""

    norm: Norm
    expand: Linear
    contract: Linear


@dataclass
class Backend:
    """The reference back end, which runs on any device. Its activations may have any float dtype.

    Weights may be shared with other processes through the object store: never change them in place.
    """

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    sinks: int = 0
    shards: int = 1
    """With tensor parallelism, this back end holds 1/shards of the attention heads and MLP."""
    int8_cache: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.heads = self.config.heads // self.shards
        self.inner = self.config.inner // self.shards
        self.kv_dtype = torch.int8 if self.int8_cache else self.dtype
        slot = self.config.head_size + (KV_SCALE_BYTES if self.int8_cache else 0)
        self.block_shape = (self.heads, BLOCK_SIZE, slot)
        self.rotary = rotary_table(self.config.rotary_dim).to(self.device)

    def describe(self) -> str:
        """Name the kernels in use, for the start-up log."""
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        """Put a matrix on the device, and return the function that multiplies by it.

        With `exact_output`, results are not rounded to 16 bits, and the caller may keep them.
        Without it, the next matmul may overwrite a result.
        """
        matrix = matrix.map(lambda tensor: tensor.to(self.device))
        weight = matrix.weight
        if matrix.scale is None and (weight.dtype == torch.float32 or not exact_output):
            return partial(_linear, weight=weight, bias=matrix.bias.to(weight.dtype))
        return partial(_widening_linear, matrix=matrix)

    def joined(self, blocks: Sequence[Block]) -> Layers | None:
        """Return a function that runs all these layers in one call, or None if there is none."""
        return None

    def tap(self, host: HostBatch) -> Tap:
        """Prepare the edits and reads of a batch that has `taps`."""
        return PlainTap(host, self.config.width, self.device)

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        """Apply LayerNorm to the float32 residual stream."""
        shape = (self.config.width,)
        return functional.layer_norm(hidden, shape, norm.weight, norm.bias, self.config.norm_eps)

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Activations:
        """Add the previous layer's `update` to `hidden` in place, and return its LayerNorm."""
        if update is not None:
            hidden += update
        return self.norm(hidden, norm)

    def unrounded(self, activations: Activations) -> Tensor:
        """Return the activations as a float tensor for LoRA, even if the matmul takes FP8."""
        return cast(Tensor, activations)

    def plan(self, host: HostBatch, batch: DeviceBatch, origins: Tensor | None = None) -> Any:
        """Prepare the attention metadata that `attend_and_activate` uses in every layer of a step.

        `origins`, if given, is `BeamOrigins.slots`: the indirection through which beams find the KV
        of their generated tokens.
        """
        return plan_attention(host, self.sinks, self.device, origins)

    def attend_and_activate(
        self, fused: Tensor, cache: Tensor, batch: DeviceBatch, plan: Any
    ) -> Activations:
        """Apply rotary, the KV write, attention and GELU to the output of the QKV and fc_in matmul.

        `fused` is [tokens, q | k | v | mlp] and the result is [tokens, attention | mlp]. `cache` is
        [2, blocks, *block_shape], and each back end chooses the layout within a block. Slots that a
        query does not attend to may hold anything, even NaN.
        """
        tokens = len(fused)
        head_size = self.config.head_size
        qkv, mlp = fused.split([3 * self.heads * head_size, self.inner], dim=1)
        query, key, value = qkv.float().view(tokens, 3, self.heads, head_size).unbind(1)
        angles = self.rotary[batch.positions]
        blocks = batch.slots // BLOCK_SIZE
        offsets = batch.slots % BLOCK_SIZE
        write(cache[0], blocks, offsets, rotate(key, angles))
        write(cache[1], blocks, offsets, value)
        # The model was never trained on a key further away than its context. Capping the query's
        # position keeps the attention sinks within that distance.
        sink_angles = self.rotary[batch.positions.clamp(max=self.config.context - 1)]
        attended = attend(rotate(query, angles), lambda: rotate(query, sink_angles), cache, plan)
        tanh = self.config.activation == "gelu_tanh"
        activated = functional.gelu(mlp, approximate="tanh" if tanh else "none")
        return torch.cat([attended.flatten(1).to(activated.dtype), activated], dim=1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight, bias)


def _widening_linear(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiply in float32 by 16-bit or quantised weights, converting a slice of them at a time."""
    x = hadamard(x.float(), matrix.rotation)
    if matrix.weight.dtype == fp8.DTYPE:
        x = fp8.as_multiplied(x)
    slices = matrix.slices(2 * rows_at_once(matrix))
    return torch.cat([functional.linear(x, widened(rows), rows.bias) for rows in slices], dim=1)
