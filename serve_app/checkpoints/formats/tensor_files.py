"""Reads safetensors files and torch pickles."""

import pickle
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from serve_app.checkpoints.formats.files import read_magic, reading
from serve_app.checkpoints.formats.stored import Stored, Tensors
from serve_app.errors import CheckpointError

_REMAP_BYTES = 256 << 20
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorFiles:
    """Lists the tensors in files and reads them later, with at most one pickle open at a time."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._content: Any = None
        self._mapped = False
        self._touched = 0

    def list(self, path: Path) -> Tensors:
        if read_magic(path)[8:9] == b"{" or path.suffix.lower() == ".safetensors":
            return _list_safetensors(path)
        content = self.unpickle(path)
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold named tensors. Save a state_dict")
        return {str(name): self.entry(path, str(name), key=name) for name in content}

    def entry(self, path: Path, name: str, key: object = None) -> Stored:
        """Describe the tensor under `key` in a pickle, or with no key, the pickle's one tensor."""
        tensor = self._find(path, key)
        if not isinstance(tensor, Tensor):
            raise CheckpointError(
                f"{name} in {path} is a {type(tensor).__name__}, not a tensor. "
                "Save the model with save_pretrained"
            )
        load = partial(self._load, path, key)
        return Stored(f"{name} in {path}", tuple(tensor.shape), tensor.dtype, load)

    def unpickle(self, path: Path) -> Any:
        # Mapping the file again releases the pages that this process has read so far.
        if path != self._path or (self._mapped and self._touched > _REMAP_BYTES):
            self._path = self._content = None
            self._mapped = read_magic(path).startswith(b"PK")
            self._content = _unpickle(path, self._mapped)
            self._path = path
            self._touched = 0
        return self._content

    def _find(self, path: Path, key: object) -> Any:
        content = self.unpickle(path)
        return content if key is None else content[key]

    def _load(self, path: Path, key: object) -> Tensor:
        tensor: Tensor = self._find(path, key).detach()
        self._touched += tensor.nbytes
        return tensor


def _unpickle(path: Path, mapped: bool) -> Any:
    with reading(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
            if not wanted or _ends_in_name(path, wanted[1]):
                raise ValueError("not a torch file") from None
            raise CheckpointError(
                f"{path} would run code when loaded ({wanted[1]}), so it is refused. "
                "Use a file of plain tensors, as save_pretrained writes"
            ) from None


def _ends_in_name(path: Path, name: str) -> bool:
    """Return whether a pickle ends in `name`, which means that it is truncated, not unsafe.

    A pickle that is cut off inside an allowed function's name seems to call an unknown function.
    """
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        return (
            file.read().replace(b"\n", b".").rstrip(b".")[:-1].endswith(name.rstrip(".").encode())
        )


def _list_safetensors(path: Path) -> Tensors:
    tensors = {}
    with reading(path), safetensors.safe_open(path, "pt") as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            if (dtype := _SAFETENSORS_DTYPES.get(header.get_dtype())) is None:
                raise CheckpointError(
                    f"{name} in {path} is {header.get_dtype()}. Use 16- or 32-bit float weights"
                )
            load = partial(_load_safetensor, path, name)
            tensors[name] = Stored(f"{name} in {path}", tuple(header.get_shape()), dtype, load)
    return tensors


def _load_safetensor(path: Path, name: str) -> Tensor:
    with reading(path), safetensors.safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
