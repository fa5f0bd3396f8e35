"""Lists the unnamed arrays in mesh-transformer-jax's files, step_N/shard_S/{0..15}.npz."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from serve_app.checkpoints.formats.arrays import read_array, read_header
from serve_app.checkpoints.formats.files import read_magic, reading
from serve_app.checkpoints.formats.stored import Shape
from serve_app.checkpoints.layouts.mesh_steps import numbered
from serve_app.errors import CheckpointError

_PIECES = 16


@dataclass(frozen=True)
class Leaf:
    """One array in an .npz file."""

    file: Path
    member: str
    shape: Shape
    dtype: torch.dtype | None

    def __str__(self) -> str:
        return f"{self.member} in {self.file}"

    def read(self) -> Tensor:
        with reading(self.file), zipfile.ZipFile(self.file) as zipped:
            return read_array(zipped.open(self.member), self)


def list_shards(step: Path) -> list[list[Leaf]]:
    """Return the arrays of each shard in a step_N folder, in their stored order."""
    if (step / "params/shard_0.npz").exists():
        raise CheckpointError(
            f"{step} is in mesh-transformer-jax's v2 layout (params/shard_i.npz), which is not "
            "supported. Use a checkpoint of the original layout, with shard_0/0.npz"
        )
    folders = numbered(step, "shard")
    count = max(folders, default=0) + 1
    if len(folders) < count:
        gap = next(number for number in range(count) if number not in folders)
        raise CheckpointError(f"{step} lacks shard_{gap}. Download or copy it again")
    shards = [
        [leaf for piece in range(_PIECES) for leaf in _leaves(folder / f"{piece}.npz")]
        for folder in folders.values()
    ]
    for folder, leaves in zip(folders.values(), shards, strict=True):
        if len(leaves) != len(shards[0]):
            raise CheckpointError(
                f"{folder} has {len(leaves)} arrays, but shard_0 has {len(shards[0])}. "
                "Copy all the shards from the same step"
            )
    return shards


def _leaves(file: Path) -> list[Leaf]:
    read_magic(file)
    leaves = []
    with reading(file), zipfile.ZipFile(file) as zipped:
        for number in range(len(zipped.namelist())):
            with zipped.open(f"arr_{number}.npy") as member:
                leaves.append(Leaf(file, member.name, *read_header(member)))
    return leaves
