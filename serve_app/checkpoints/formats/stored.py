"""Lazy tensors, whose shapes and types are checked from headers before any value is read."""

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
    """The tensor's name and file, for error messages."""
    shape: Shape
    dtype: torch.dtype
    load: Callable[[], Tensor]
    """Loads the tensor. The result may be a view of a mapped file, so copy it to keep it."""
    form: str | None = None
    """The name of the tensor's quantisation, if any. `load` dequantises, and `dtype` is a float
    type that can hold the result.
    """
    load_int4: Callable[[], Matrix] | None = None
    """Loads the tensor as our int4 matrix. It is set only if that needs no second quantisation."""

    def read(self) -> Tensor:
        """Load the tensor, and raise if it holds NaN or infinity."""
        return self._finite(self.load())

    def read_matrix(self, bias: Tensor) -> Matrix:
        """Load the tensor as a Matrix with this bias, in int4 if `load_int4` is set."""
        if self.load_int4 is None:
            return Matrix(self.read(), bias)
        return replace(self.load_int4(), bias=bias).map(self._finite)

    def _finite(self, tensor: Tensor) -> Tensor:
        # The minimum and maximum show any NaN or infinity, with no temporary of the tensor's size.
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
    """The result of a layout's reader: validated lazy tensors, and the function `fuse`.

    `fuse` reads the tensors and yields the embedding, each fused layer, and the LM head.
    """

    layout: str
    config: ModelConfig
    tensors: Tensors
    fuse: Callable[[ModelConfig, Tensors], Iterator[Part]]
    quantized: Quantization = "none"
    """The quantisation of the layers' matrices as `fuse` yields them."""
    spellings: tuple[bytes, ...] = ()
    """Each token's bytes, if the weights file has them. They are checked against the tokenizer."""
    prefix_lm: bool | None = None
    """Whether the stored attention masks are bidirectional. None if no masks are stored."""
    classifier: Tensors = field(default_factory=dict)
    """The single tensor of a classifier's or a reward model's head. Empty if there is none."""


def main_dtype(tensors: Tensors) -> torch.dtype:
    """Return the dtype that holds the most values."""
    values = Counter[torch.dtype]()
    for stored in tensors.values():
        values[stored.dtype] += math.prod(stored.shape)
    return values.most_common(1)[0][0]


def as_floats(tensors: Tensors) -> Tensors:
    """Return the tensors without `load_int4`, so that quantised ones load as floats.

    A tensor that has two names, as a tied LM head does, stays one object.
    """
    restored = {id(one): replace(one, load_int4=None) for one in tensors.values()}
    return {name: restored[id(stored)] for name, stored in tensors.items()}


def main_form(tensors: Tensors) -> str:
    """Return the name of the most common quantisation, or else of the main dtype."""
    forms = Counter(stored.form for stored in tensors.values() if stored.form)
    return forms.most_common(1)[0][0] if forms else dtype_name(main_dtype(tensors))


def check_tensors(tensors: Tensors, expected: Mapping[str, Shape], where: object) -> None:
    """Raise unless the tensors are floats with exactly the expected names and shapes."""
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
