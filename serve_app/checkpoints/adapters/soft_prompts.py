"""Reads soft prompts: TensorRT-LLM prompt tables, KoboldAI zips and PEFT prompt-tuning folders."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.checkpoints.adapters.peft import read_adapter
from serve_app.checkpoints.formats.arrays import read_array
from serve_app.checkpoints.formats.files import read_magic, reading
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_FORMS = "an .npy prompt table, a KoboldAI .zip or a PEFT prompt-tuning folder"
_MAX_ZIPPED_BYTES = 1 << 30


def load_soft_prompts(paths: Iterable[str], width: int) -> dict[str, NDArray[np.float32]]:
    """Map each soft prompt's name to its [tokens, width] array, in the order given.

    The name is the file's stem. A table with several tasks gives STEM-0, STEM-1 and so on.
    """
    prompts: dict[str, NDArray[np.float32]] = {}
    for given in paths:
        path = Path(given).expanduser()
        tasks = _checked(_read(path), width, path)
        stem = path.absolute().name if path.is_dir() else path.stem
        for number, task in enumerate(tasks):
            name = stem if len(tasks) == 1 else f"{stem}-{number}"
            if name in prompts:
                raise CheckpointError(f"Two soft prompts are named '{name}'. Rename {path}")
            prompts[name] = task.to(torch.float32, copy=True).contiguous().numpy()
    return prompts


def _read(path: Path) -> Tensor:
    if not path.exists():
        raise CheckpointError(f"The soft prompt {path} does not exist. Give {_FORMS}")
    if path.is_dir():
        return _read_peft(path)
    magic = read_magic(path)
    with reading(path):
        if magic.startswith(np.lib.format.MAGIC_PREFIX):
            with path.open("rb") as file:
                return read_array(file, path)
        if magic.startswith(b"PK"):
            return _read_kobold(path)
    raise CheckpointError(f"{path} is not a soft prompt. Give {_FORMS}")


def _read_kobold(path: Path) -> Tensor:
    with zipfile.ZipFile(path) as archive:
        # Zipping the unpacked folder again puts the members one level down.
        found = [m for m in archive.infolist() if m.filename.split("/")[-1] == "tensor.npy"]
        if len(found) != 1:
            raise CheckpointError(f"{path} must hold exactly one tensor.npy. Give {_FORMS}")
        if found[0].file_size > _MAX_ZIPPED_BYTES:
            raise CheckpointError(f"tensor.npy in {path} is beyond the limit of 1 GiB")
        return read_array(io.BytesIO(archive.read(found[0])), path)


def _read_peft(path: Path) -> Tensor:
    _, tensors = read_adapter(Folder(path), "PROMPT_TUNING")
    if list(tensors) != ["prompt_embeddings"]:
        raise CheckpointError(f"{path} must hold one tensor, prompt_embeddings. Save it with PEFT")
    return tensors["prompt_embeddings"].read()


def _checked(tensor: Tensor, width: int, path: Path) -> Tensor:
    if tensor.ndim not in (2, 3) or tensor.shape[-1] != width or not tensor.numel():
        raise CheckpointError(
            f"The soft prompt {path} has shape {list(tensor.shape)}, but this model needs "
            f"[tokens, {width}] or [tasks, tokens, {width}]. Use one that was trained for it"
        )
    if not tensor.float().isfinite().all():
        raise CheckpointError(f"The soft prompt {path} holds NaN or infinity. Use another copy")
    return tensor.reshape(-1, *tensor.shape[-2:])
