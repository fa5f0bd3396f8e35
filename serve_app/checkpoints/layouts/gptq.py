"""Reads GPTQ: packed integers, with a scale and a zero point for each group of inputs."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from serve_app.checkpoints.formats.files import UNQUANTISED_ADVICE
from serve_app.checkpoints.formats.stored import Shape, Stored, Tensors, check_shapes
from serve_app.checkpoints.layouts.configs import Declaration
from serve_app.errors import CheckpointError
from serve_app.model.config import INT4_GROUP
from serve_app.model.quantize import int4
from serve_app.model.weights import Matrix

_PIECES = ("qweight", "qzeros", "scales", "g_idx")
_MLP_OUTPUTS = ("fc_out", "dense_4h_to_h")
_WORD = 32


def unpacked(declared: Declaration, tensors: Tensors, where: object) -> Tensors:
    """Replace each GPTQ layer's qweight, qzeros, scales and g_idx with one lazy `weight`."""
    tensors = dict(tensors)
    config = declared.config
    second_version = declared.gptq is not None and declared.gptq.format == "gptq_v2"
    symmetric = declared.gptq is not None and declared.gptq.symmetric
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        if f"{module}.zeros" in tensors:
            raise CheckpointError(
                f"{where} is in GPTQ-for-LLaMa's first format (float zeros), which is not "
                f"supported. {UNQUANTISED_ADVICE}"
            )
        pieces = {n: tensors.pop(f"{module}.{n}") for n in _PIECES if f"{module}.{n}" in tensors}
        inputs = config.inner if module.endswith(_MLP_OUTPUTS) else config.width
        tensors[f"{module}.weight"] = _Packed(
            pieces, inputs, not second_version, symmetric
        ).stored()
        # Early files give attention the biases that GPT-J lacks, filled with zeros.
        bias = tensors.get(f"{module}.bias")
        if module.endswith("_proj") and bias and not bias.read().any():
            del tensors[f"{module}.bias"]
    return tensors


@dataclass
class _Packed:
    """The GPTQ tensors of one linear layer, which `pieces` holds by their names, such as qweight.

    GPTQ's version 1 stores each zero point minus one. If `zeros_lack_one`, reading adds the one
    back.
    """

    pieces: Tensors
    inputs: int
    zeros_lack_one: bool
    symmetric: bool

    def stored(self) -> Stored:
        weight = self.pieces["qweight"]
        if len(weight.shape) != 2 or weight.dtype != torch.int32 or self.bits not in (2, 4, 8):
            raise CheckpointError(
                f"{weight.origin} is not GPTQ of 2, 4 or 8 bits (it may be of 3 bits, AWQ or "
                f"Marlin), which is not supported. {UNQUANTISED_ADVICE}"
            )
        outputs = weight.shape[1]
        scales = self.pieces.get("scales")
        groups = max(scales.shape[0], 1) if scales and scales.shape else 1
        expected: dict[str, Shape] = {
            "qweight": (self.inputs * self.bits // _WORD, outputs),
            "qzeros": (groups, outputs * self.bits // _WORD),
            "scales": (groups, outputs),
            **({"g_idx": (self.inputs,)} if "g_idx" in self.pieces else {}),
        }
        check_shapes(self.pieces, expected, weight.origin)
        if self.pieces["qzeros"].dtype != torch.int32 or not self._groups_exist(groups):
            raise CheckpointError(f"{weight.origin} has damaged zeros or groups. Copy it again")
        runs = self._groups.unfold(0, min(INT4_GROUP, self.inputs), INT4_GROUP)
        in_order = not self.inputs % INT4_GROUP and bool((runs == runs[:, :1]).all())
        form = f"GPTQ, {self.bits} bits"
        if (self._groups.diff() < 0).any():
            form += ", act-order"
        as_int4 = self._as_int4 if self.bits == 4 and in_order else None
        shape = (outputs, self.inputs)
        return Stored(weight.origin, shape, torch.float16, self._values, form, as_int4)

    @property
    def bits(self) -> int:
        return self.pieces["qweight"].shape[0] * _WORD // self.inputs

    @cached_property
    def _groups(self) -> Tensor:
        """The index of the group that each input belongs to."""
        if stored := self.pieces.get("g_idx"):
            return stored.read().long().clone()
        return torch.arange(self.inputs) // -(-self.inputs // self.pieces["scales"].shape[0])

    def _groups_exist(self, count: int) -> bool:
        return bool(((self._groups >= 0) & (self._groups < count)).all())

    def _split(self, words: Tensor) -> Tensor:
        """Unpack 32-bit words into their integers along each row, lowest bits first."""
        stored = words.contiguous().view(torch.uint8)
        fields = [stored >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        return torch.stack(fields, 2).flatten(1)

    def _read(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the unpacked integers, and the scales and zero points of the groups in `groups`.

        Each result has a row for each output feature.
        """
        zeros = self._split(self.pieces["qzeros"].read()).float()
        # A symmetric zero point is always the middle level, whatever version the file claims.
        middle = 2 ** (self.bits - 1)
        if self.symmetric and any((zeros == stored).all() for stored in (middle - 1, middle)):
            zeros.fill_(middle)
        else:
            zeros += self.zeros_lack_one
        scales = self.pieces["scales"].read().float()
        return self._split(self.pieces["qweight"].read().T), scales.T[:, groups], zeros.T[:, groups]

    def _values(self) -> Tensor:
        levels, scales, zeros = self._read(self._groups)
        return (levels - zeros).mul_(scales)

    def _as_int4(self) -> Matrix:
        levels, scales, zeros = self._read(self._groups[::INT4_GROUP])
        offset = (scales * (int4.ZERO - zeros)).half()
        kept = offset if offset.any() else None
        return Matrix(int4.pack(levels), torch.zeros(len(levels)), scales.half(), offset=kept)
