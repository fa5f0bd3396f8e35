"""int8 and int4 matrices on a GPU: their layout, and the kernel launches that multiply by them.

Importing it needs Triton.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from serve_app.model.config import INT4_GROUP
from serve_app.model.gpu.kernels import products
from serve_app.model.gpu.tuning import MAX_SPLITS, ProductTile
from serve_app.model.weights import Matrix

_PACKED_AT_ONCE = 2**24
"""The weights to pack at a time. Packing a whole matrix at once would fragment the GPU's memory."""
_FEWEST_STEPS = 2
"""The fewest loop iterations that each split of a matmul's input dimension (split-K) must have."""


@dataclass(frozen=True)
class PackedMatrix:
    """A quantised matrix in the layout that `kernels/products.py` describes."""

    weight: Tensor
    """[outputs, 2 * words] bytes. `words` is padded to a multiple of int4's group size."""
    scale: Tensor
    """For int8, one scale for each output. For int4, [words / group, outputs, 4 parts]."""
    offset: Tensor | None
    bias: Tensor
    inputs: int

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def words(self) -> int:
        return self.weight.shape[1] // 2

    @property
    def parts(self) -> int:
        return _parts(self.weight)


def _parts(weight: Tensor) -> int:
    """Return the number of weights in a 16-bit word."""
    return 4 if weight.dtype == torch.uint8 else 2


def pack(matrix: Matrix, device: torch.device) -> PackedMatrix:
    assert matrix.scale is not None
    (outputs, inputs), parts = matrix.shape, _parts(matrix.weight)
    words = cdiv(inputs, parts * INT4_GROUP) * INT4_GROUP
    weight = torch.empty(outputs, 2 * words, dtype=matrix.weight.dtype, device=device)
    rows = max(_PACKED_AT_ONCE // inputs, 1)
    for source, target in zip(matrix.weight.split(rows), weight.split(rows), strict=True):
        padded = functional.pad(source.to(device), (0, 2 * words - source.shape[1]))
        halves = (_int4_halves(padded) if parts == 4 else padded).view(-1, 2, words)
        target.view(-1, words, 2).copy_(halves.transpose(1, 2))

    def by_group(table: Tensor) -> Tensor:
        padded = functional.pad(table.to(device), (0, parts * words // INT4_GROUP - table.shape[1]))
        return padded.view(outputs, parts, -1).permute(2, 0, 1).contiguous()

    scale = by_group(matrix.scale) if parts == 4 else matrix.scale.to(device).contiguous()
    offset = None if matrix.offset is None else by_group(matrix.offset)
    return PackedMatrix(weight, scale, offset, matrix.bias.to(device).contiguous(), inputs)


def _int4_halves(stored: Tensor) -> Tensor:
    """Reorder int4 weights from ggml's order for the kernel, which reads them as 16-bit words.

    Returns [rows, 2, words] bytes: the low byte of every word, and then the high byte.
    """
    groups = stored.view(len(stored), -1, INT4_GROUP // 2)
    levels = torch.cat([groups & 15, groups >> 4], dim=2).view(len(stored), 2, 2, -1)
    return levels[:, :, 0] | levels[:, :, 1] << 4


def multiply(
    matrix: PackedMatrix, x: Tensor, tile: ProductTile, processors: int, arrivals: Tensor
) -> Tensor:
    """Multiply `x` by a quantised matrix in one launch.

    `arrivals` holds the split-K counters: an int32 zero for each of `tile.programs * processors`
    programs. The kernel leaves them zero again.
    """
    words = tile.depth // matrix.parts
    grid = (cdiv(len(x), tile.rows), cdiv(matrix.outputs, tile.span))
    tiles, steps = grid[0] * grid[1], cdiv(matrix.words, words)
    splits = max(min(tile.programs * processors // tiles, steps // _FEWEST_STEPS, MAX_SPLITS), 1)
    splits = cdiv(steps, cdiv(steps, splits))  # Leave no split empty.
    sums = tiles * splits * tile.rows * tile.span if splits > 1 else 1
    out = matrix.bias.new_empty(len(x), matrix.outputs)
    products.product[*grid, splits](
        x,
        matrix.weight,
        matrix.scale,
        matrix.offset,
        matrix.bias,
        out,
        x.new_empty(sums, dtype=torch.float32),
        arrivals,
        len(x),
        matrix.outputs,
        matrix.inputs,
        matrix.words,
        PARTS=matrix.parts,
        ROWS=tile.rows,
        SPAN=tile.span,
        WORDS=words,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return out


def restore(matrix: PackedMatrix, outputs: slice, dtype: torch.dtype) -> Tensor:
    """Dequantise the weights of a slice of outputs to `dtype`."""
    first, end, _ = outputs.indices(matrix.outputs)
    out = matrix.weight.new_empty(end - first, matrix.inputs, dtype=dtype)
    span, words = 16, 128
    products.restore[cdiv(matrix.words, words), cdiv(end - first, span)](
        matrix.weight,
        matrix.scale,
        matrix.offset,
        out,
        first,
        end,
        matrix.outputs,
        matrix.inputs,
        matrix.words,
        PARTS=matrix.parts,
        SPAN=span,
        WORDS=words,
    )
    return out
