"""Tensors that are known by their headers, and read only when asked for."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from serve_app.checkpoints.formats.files import UNQUANTISED_ADVICE, some
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Matrix, Part
from serve_app.settings.engine import Quantization

Shape = tuple[int, ...]
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Stored:
    """One tensor in a file, whose shape and type are known before it is read."""

    origin: str
    """Where the tensor is, as an error message should say it."""
    shape: Shape
    dtype: torch.dtype
    load: Callable[[], Tensor]
    """May return a view of a mapped file: copy it before keeping it."""
    form: str | None = None
    """The name of its quantisation. `load` restores it, and `dtype` is one that can hold it."""
    load_int4: Callable[[], Matrix] | None = None
    """If our int4 can hold its values as they are."""

    def read(self) -> Tensor:
        return self._finite(self.load())

    def read_matrix(self, bias: Tensor) -> Matrix:
        if self.load_int4 is None:
            return Matrix(self.read(), bias)
        return replace(self.load_int4(), bias=bias).map(self._finite)

    def _finite(self, tensor: Tensor) -> Tensor:
        # The extremes carry any NaN or infinity, and need no mask the size of the tensor.
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and not all(map(torch.isfinite, torch.aminmax(tensor)))
        ):
            raise CheckpointError(
                f"{self.origin} holds NaN or infinity: the file is damaged or training diverged. "
                "Use another copy or an earlier checkpoint"
            )
        return tensor


Tensors = dict[str, Stored]


@dataclass(frozen=True)
class CheckedTensors:
    """What a layout's reader finds: checked tensors, and how to fuse them into parts."""

    layout: str
    config: ModelConfig
    tensors: Tensors
    fuse: Callable[[ModelConfig, Tensors], Iterator[Part]]
    quantized: Quantization = "none"
    """How the layers' matrices come out of `fuse`."""
    spellings: tuple[bytes, ...] = ()
    """Each token's bytes, from a file that has them but not a whole tokenizer."""
    prefix_lm: bool | None = None
    """Whether it was trained to read its prompt in both directions. None if no masks are stored."""
    classifier: Tensors = field(default_factory=dict)
    """The one tensor of a classifier's or a reward model's head, if it has such a head."""


def main_dtype(tensors: Tensors) -> torch.dtype:
    values = Counter[torch.dtype]()
    for stored in tensors.values():
        values[stored.dtype] += math.prod(stored.shape)
    return values.most_common(1)[0][0]


def as_floats(tensors: Tensors) -> Tensors:
    """To be restored as they are read. A tensor that has two names is still one."""
    restored = {id(one): replace(one, load_int4=None) for one in tensors.values()}
    return {name: restored[id(stored)] for name, stored in tensors.items()}


def main_form(tensors: Tensors) -> str:
    forms = Counter(stored.form for stored in tensors.values() if stored.form)
    return forms.most_common(1)[0][0] if forms else dtype_name(main_dtype(tensors))


def check_tensors(tensors: Tensors, expected: Mapping[str, Shape], where: object) -> None:
    """Refuse anything but exactly the expected names, in their shapes, as floats."""
    for stored in tensors.values():
        if stored.dtype in (torch.int8, torch.uint8):
            raise CheckpointError(
                f"{stored.origin} is quantised (bitsandbytes 8-bit or similar). "
                + UNQUANTISED_ADVICE
            )
    check_shapes(tensors, expected, where)
    for stored in tensors.values():
        if stored.dtype not in FLOATS:
            raise CheckpointError(
                f"{stored.origin} is {dtype_name(stored.dtype)}. Use 16- or 32-bit float weights"
            )


def check_shapes(tensors: Tensors, expected: Mapping[str, Shape], where: object) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(
            f"{where} lacks {some(missing)}. Check that the copy is complete, and that the "
            "config belongs to these weights"
        )
    if extra := [name for name in tensors if name not in expected]:
        raise CheckpointError(
            f"{where} has unexpected weights: {some(extra)}. Ignoring them could change the model: "
            "check that the config belongs to these weights, or save the model without them"
        )
    for name, shape in expected.items():
        stored = tensors[name]
        if stored.shape != shape:
            raise CheckpointError(
                f"{stored.origin} has shape {list(stored.shape)}, but {list(shape)} is needed. "
                "Check that the config belongs to these weights"
            )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
