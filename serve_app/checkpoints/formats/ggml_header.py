"""Reads a ggml file's header, which is the only config that it has. This imports no torch."""

import struct
from pathlib import Path
from typing import NamedTuple

from serve_app.checkpoints.formats.fields import UNKNOWN_TOKEN, Fields
from serve_app.checkpoints.formats.files import read_magic, reading
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig

HEADER = struct.Struct("<4s8i")
_NAMES = ("vocab_size", "context", "width", "heads", "layers", "rotary_dim")
_NEWEST_VERSION = 2
_FOUR_BIT_KINDS = (2, 3)


class GgmlHeader(NamedTuple):
    config: ModelConfig
    version: int
    """The format version of the file's quantised blocks."""
    four_bits: bool


def is_ggml(path: Path) -> bool:
    return read_magic(path).startswith(b"lmgg")


def read_ggml_header(path: Path) -> GgmlHeader:
    with reading(path), path.open("rb") as file:
        _, *sizes, kind, tokens = HEADER.unpack(file.read(HEADER.size))
    # Other architectures have the same magic, and a header of another length.
    if tokens != sizes[0] or tokens <= 0:
        raise CheckpointError(f"{path} is a ggml file of another architecture than GPT-J")
    version, kind = divmod(kind, 1000)
    if not 0 <= version <= _NEWEST_VERSION:
        raise CheckpointError(
            f"{path} has ggml's quantisation version {version}; only 0, 1 and 2 are known"
        )
    fields = Fields(dict(zip(_NAMES, sizes, strict=True)), path)
    vocab_size, context, width, heads, layers, rotary_dim = map(fields.count, _NAMES)
    config = ModelConfig(
        vocab_size=vocab_size,
        width=width,
        layers=layers,
        heads=heads,
        inner=4 * width,
        rotary_dim=rotary_dim,
        context=context,
        eos_token_id=UNKNOWN_TOKEN,
    )
    return GgmlHeader(fields.checked(config), version, kind in _FOUR_BIT_KINDS)
