"""Reads the folder that `gptj convert --quantize` writes, whose layers are already fused."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from serve_app.checkpoints.formats.stored import (
    FLOATS,
    CheckedTensors,
    Shape,
    Tensors,
    check_shapes,
    dtype_name,
)
from serve_app.checkpoints.layouts.configs import QUANTISED, Declaration
from serve_app.checkpoints.layouts.gptj import read_norm
from serve_app.errors import CheckpointError
from serve_app.model.config import INT4_GROUP, ModelConfig
from serve_app.model.quantize import STORED_AS, int8
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Part
from serve_app.settings.engine import Quantization


def named_tensors(config: ModelConfig, parts: Iterable[Part]) -> Iterator[tuple[str, Tensor]]:
    """Yield the embedding's, layers' and LM head's tensors, with the names to save them under."""

    def walk(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield name, value.contiguous()
        elif hasattr(value, "__dataclass_fields__"):
            for field, inner in vars(value).items():
                yield from walk(f"{name}.{field}", inner)

    names = ["embedding", *(f"layers.{n}" for n in range(config.layers)), "head"]
    for name, part in zip(names, parts, strict=True):
        yield from walk(name, part)


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    config = declared.config
    scheme = declared.quantized
    width = config.width
    inner = config.inner
    matrices = {"embedding": (config.vocab_size, width)}
    if config.has_lm_head:
        matrices["head.output"] = (config.vocab_size, width)
    norms = ["head"]
    for layer in (f"layers.{n}" for n in range(config.layers)):
        matrices[f"{layer}.expand"] = (3 * width + inner, width)
        matrices[f"{layer}.contract"] = (width, width + inner)
        norms.append(layer)
    expected: dict[str, tuple[Shape, tuple[torch.dtype, ...]]] = {
        f"{norm}.norm.{kind}": ((width,), FLOATS) for norm in norms for kind in ("weight", "bias")
    }
    for name, shape in matrices.items():
        rounded = f"{name}.scale" in tensors or name != "embedding"
        own = _matrix_tensors(shape, scheme if rounded else "none", f"{name}.offset" in tensors)
        expected |= {f"{name}.{kind}": own[kind] for kind in own}
    del expected["embedding.bias"]
    check_shapes(tensors, {name: shape for name, (shape, _) in expected.items()}, where)
    for name, stored in tensors.items():
        if stored.dtype not in expected[name][1] or (
            name == "embedding.scale" and scheme != "int4"
        ):
            raise CheckpointError(
                f"{stored.origin} is {dtype_name(stored.dtype)}, which does not fit a model in "
                f"{scheme}. Convert it again"
            )
    marks = declared.fields.section("quantization_config")
    marks.require("prefix_lm", False, True)
    fuse = partial(_fuse, scheme)
    return CheckedTensors(
        QUANTISED, config, tensors, fuse, scheme, prefix_lm=marks.get("prefix_lm", False)
    )


def _matrix_tensors(
    shape: Shape, scheme: Quantization, with_offsets: bool
) -> dict[str, tuple[Shape, tuple[torch.dtype, ...]]]:
    """Return the shape and the allowed dtypes of each tensor of one matrix."""
    outputs, inputs = shape
    found = {"weight": (shape, FLOATS), "bias": ((outputs,), (torch.float32,))}
    if scheme == "int8":
        found |= {"weight": (shape, (STORED_AS[scheme],)), "scale": found["bias"]}
    if scheme == "int4":
        groups = ((outputs, inputs // INT4_GROUP), (torch.float16,))
        found |= {"weight": ((outputs, inputs // 2), (STORED_AS[scheme],)), "scale": groups}
        found |= {"offset": groups} if with_offsets else {}
    return dict(found)


def _fuse(scheme: Quantization, config: ModelConfig, tensors: Tensors) -> Iterator[Part]:
    def optional(name: str) -> Tensor | None:
        return tensors[name].read().clone() if name in tensors else None

    def matrix(name: str) -> Matrix:
        weight, bias = (tensors[f"{name}.{kind}"].read().clone() for kind in ("weight", "bias"))
        rotation = int8.rotation(weight.shape[1], config) if scheme == "int8" else 0
        scale = optional(f"{name}.scale")
        offset = optional(f"{name}.offset")
        return Matrix(weight, bias, scale, rotation, offset=offset)

    table = tensors["embedding.weight"].read().clone()
    yield Embedding(table, optional("embedding.scale"), optional("embedding.offset"))
    for layer in (f"layers.{n}" for n in range(config.layers)):
        norm = read_norm(tensors, f"{layer}.norm")
        yield Layer(norm, matrix(f"{layer}.expand"), matrix(f"{layer}.contract"))
    yield Head(
        read_norm(tensors, "head.norm"), matrix("head.output") if config.has_lm_head else None
    )
