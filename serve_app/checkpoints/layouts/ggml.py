"""Reads a ggml file, as GPT4All-J and KoboldCpp use: a header, the tokens, then the tensors."""

import math
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from serve_app.checkpoints.formats.files import UNQUANTISED_ADVICE, reading
from serve_app.checkpoints.formats.ggml_blocks import BLOCK, TYPES, UNSUPPORTED, Blocks, BlockType
from serve_app.checkpoints.formats.ggml_header import HEADER, read_ggml_header
from serve_app.checkpoints.formats.stored import CheckedTensors, Shape, Stored, Tensors
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.layouts.configs import GGML
from serve_app.errors import CheckpointError

_FLOATS = {"f32": ("<f4", torch.float32), "f16": ("<f2", torch.float16)}
_LONGEST_TEXT = 4096
_ONCE_TRANSPOSED = re.compile(r"(_proj|fc_in)\.weight$")
"""The tensors that ggml's first converter stored as [inputs, outputs] (KoboldCpp's GPTJ_1)."""


def read_weights(path: Path) -> CheckedTensors:
    config, version, _ = read_ggml_header(path)
    tensors: Tensors = {}
    with reading(path), path.open("rb") as file:
        file.seek(HEADER.size)
        spellings = tuple(_text(file, *_integers(file, 1)) for _ in range(config.vocab_size))
        while file.tell() < (size := path.stat().st_size):
            name, stored = _next_tensor(file, path, version)
            if tensors.setdefault(name, stored) is not stored or file.tell() > size:
                raise ValueError(f"{name} is repeated or cut short")
    if bias := tensors.get("transformer.h.0.mlp.fc_in.bias"):
        config = replace(config, inner=math.prod(bias.shape))
    up = tensors.get("transformer.h.0.mlp.fc_in.weight")
    if up and up.shape == (config.width, config.inner) and config.width != config.inner:
        tensors |= {
            name: _transposed(stored)
            for name, stored in tensors.items()
            if _ONCE_TRANSPOSED.search(name)
        }
    return replace(gptj.as_weights(GGML, config, tensors, path), spellings=spellings)


def _transposed(stored: Stored) -> Stored:
    """Transpose a tensor. It then loads only as floats, as our int4 needs blocks along rows."""
    return replace(stored, shape=stored.shape[::-1], load=lambda: stored.load().t(), load_int4=None)


def _next_tensor(file: BinaryIO, path: Path, version: int) -> tuple[str, Stored]:
    rank, length, number = _integers(file, 3)
    if rank not in (1, 2) or min(shape := _integers(file, rank)[::-1]) <= 0:
        raise ValueError("a tensor has an impossible shape")
    name = _text(file, length).decode("ascii")
    origin = f"{name!r:.200}"[1:-1] + f" in {path}"
    start = file.tell()
    if (kind := TYPES.get(number)) is None:
        shown = UNSUPPORTED.get(number, f"type {number}")
        raise CheckpointError(
            f"{origin} is ggml's {shown}, which is not supported. {UNQUANTISED_ADVICE}"
        )

    def reader(layout: np.dtype[Any], items: Shape) -> Any:
        file.seek(start + layout.itemsize * math.prod(items))

        def read() -> Blocks:
            with reading(path):
                return np.fromfile(path, layout, math.prod(items), offset=start).reshape(items)

        return read

    if kind in _FLOATS:
        layout, dtype = _FLOATS[kind]
        floats = reader(np.dtype(layout), shape)
        return name, Stored(origin, shape, dtype, lambda: torch.from_numpy(floats()))
    if rank != 2 or shape[1] % BLOCK:
        raise ValueError(f"{name} is not of whole blocks")
    form = BlockType(kind, version)
    as_stored = reader(form.layout, (shape[0], shape[1] // BLOCK))

    def blocks() -> Blocks:
        return form.interleaved(as_stored())

    as_int4 = (lambda: form.as_int4(blocks())) if form.bits == 4 else None
    return name, Stored(origin, shape, torch.float16, lambda: form.values(blocks()), kind, as_int4)


def _integers(file: BinaryIO, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}i", file.read(4 * count))


def _text(file: BinaryIO, length: int) -> bytes:
    if not 0 <= length <= _LONGEST_TEXT:
        raise ValueError(f"a name of {length} bytes")
    return file.read(length)
