"""Reads the stored vectors that interventions may name: the setting `vectors`."""

import re
from pathlib import Path

import safetensors.torch
from torch import Tensor

from serve_app.checkpoints.formats.arrays import read_array
from serve_app.checkpoints.formats.files import read_magic, reading
from serve_app.checkpoints.vector_files import FORMS, vector_files
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.protocol.model_info import StoredVector

_NAME_AND_LAYER = re.compile(r"([\w-][\w.-]{0,99})\.([0-9]{1,4})")


def load_vectors(source: str | None, config: ModelConfig) -> dict[str, StoredVector]:
    """Map each stored vector's name to its layer and its numbers."""
    vectors: dict[str, StoredVector] = {}
    for path in vector_files(source):
        for key, tensor in sorted(_read(path).items()):
            where = f"vectors: {key!a:.120} in {path}"
            if not (named := _NAME_AND_LAYER.fullmatch(key)):
                raise CheckpointError(f"{where} must be called NAME.LAYER, such as joy.9")
            if named[1] in vectors:
                raise CheckpointError(f"{where} is the second vector called {named[1]}. Rename one")
            vectors[named[1]] = _checked(tensor, int(named[2]), config, where)
    return vectors


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix not in (".npy", ".safetensors"):
        raise CheckpointError(f"vectors: {path} must be {FORMS}")
    read_magic(path)
    with reading(path):
        if path.suffix == ".npy":
            with path.open("rb") as file:
                return {path.stem: read_array(file, path)}
        tensors = safetensors.torch.load_file(path)
    if not tensors:
        raise CheckpointError(f"vectors: {path} holds no tensor")
    return tensors


def _checked(tensor: Tensor, layer: int, config: ModelConfig, where: str) -> StoredVector:
    if layer > config.layers:
        raise CheckpointError(f"{where} is for layer {layer}, but the last is {config.layers}")
    if not tensor.is_floating_point():
        raise CheckpointError(f"{where} holds {tensor.dtype}. Save it as floats")
    if tensor.shape not in ((config.width,), (1, config.width)):
        raise CheckpointError(
            f"{where} has shape {list(tensor.shape)}, but this model needs [{config.width}]"
        )
    vector = tensor.float().flatten().clone()
    if not vector.isfinite().all():
        raise CheckpointError(f"{where} has a number that is not finite in float32")
    return StoredVector(layer, vector.numpy())
