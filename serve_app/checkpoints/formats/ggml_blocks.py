"""Decodes ggml's quantised tensor types, whose values come in blocks of 32 along a row.

A block holds a scale and 32 levels, which are the quantised integers.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.quantize import int4
from serve_app.model.weights import Matrix

BLOCK = 32
TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0"}
UNSUPPORTED = {4: "q4_2", 5: "q4_3", 9: "q8_1", **{10 + n: f"q{2 + n}_K" for n in range(5)}}
Blocks = NDArray[Any]
_LEAST_SCALE = 1e-12
_GREATEST_SCALE = 1e4


class BlockType(NamedTuple):
    """A ggml block type, such as q4_0, in one version of the file format.

    Before version 2, most scales were float32. In version 0, a byte held two adjacent values.
    """

    name: str
    version: int

    @property
    def bits(self) -> int:
        return int(self.name[1])

    @property
    def layout(self) -> np.dtype[Any]:
        real = "<f2" if self.version == 2 or self.bits == 5 else "<f4"
        fields: list[Any] = [("scale", real)]
        if self.name.endswith("_1"):
            fields.append(("least", real))
        if self.bits == 5:
            fields.append(("fifths", "u1", 4))
        return np.dtype([*fields, ("levels", "i1", 32) if self.bits == 8 else ("levels", "u1", 16)])

    def interleaved(self, blocks: Blocks) -> Blocks:
        """Return the blocks with each block's scale beside its levels, reordering if need be.

        The oldest 4-bit files store all of a row's scales together, and no header says so. Both
        orders are tried, and the one with more scales of a plausible size is taken: levels that are
        misread as float32 are mostly huge or tiny.
        """
        if self.version or self.bits != 4:
            return blocks
        fields = ["least", "scale", "levels"] if self.name == "q4_1" else ["scale", "levels"]
        row = np.dtype([(name, self.layout[name], blocks.shape[1:]) for name in fields])
        planar = blocks.reshape(-1).view(np.uint8).view(row)
        if self._sound_scales(planar["scale"]) <= self._sound_scales(blocks["scale"]):
            return blocks
        reordered = np.empty_like(blocks)
        for name in fields:
            reordered[name] = planar[name]
        return reordered

    def values(self, blocks: Blocks) -> Tensor:
        """Dequantise [rows, blocks] to a float32 matrix."""
        values = self._levels(blocks).float()
        if self.name in ("q4_0", "q5_0"):
            values -= 2 ** (self.bits - 1)
        values *= _field(blocks, "scale")[..., None]
        if self.name.endswith("_1"):
            values += _field(blocks, "least")[..., None]
        return values.flatten(1)

    def as_int4(self, blocks: Blocks) -> Matrix:
        """Repack 4-bit blocks as our int4 matrix, without quantising the values again."""
        scale = _field(blocks, "scale").float()
        offset = None
        if self.name == "q4_1":
            offset = (_field(blocks, "least") + int4.ZERO * scale).half()
        levels = int4.pack(self._levels(blocks).flatten(1))
        return Matrix(levels, torch.zeros(len(blocks)), scale.half(), offset=offset)

    def _sound_scales(self, scales: NDArray[np.float32]) -> int:
        """Count the scales whose size is plausible."""
        sizes = scales if self.name == "q4_1" else np.abs(scales)  # Only q4_0's may be negative.
        sound = (sizes == 0) | ((sizes > _LEAST_SCALE) & (sizes < _GREATEST_SCALE))
        return int(np.count_nonzero(sound))

    def _levels(self, blocks: Blocks) -> Tensor:
        stored = _field(blocks, "levels")
        if self.bits == 8:
            return stored
        levels = torch.stack([stored & 15, stored >> 4], 2 if self.version else 3).flatten(2)
        if self.bits == 5:
            levels |= torch.from_numpy(np.unpackbits(blocks["fifths"], 2, bitorder="little")) << 4
        return levels


def _field(blocks: Blocks, name: str) -> Tensor:
    return torch.from_numpy(blocks[name].copy())
