"""Reads finetuneanon's GPT-J, stored as a variant of GPT-Neo in one file or a file per tensor."""

import re
from pathlib import Path, PureWindowsPath

from serve_app.checkpoints.formats.stored import CheckedTensors, Tensors
from serve_app.checkpoints.formats.tensor_files import TensorFiles
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.layouts.configs import FINETUNEANON, SPLIT_INDEX, Declaration
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B

_RENAMED = {
    ".attn.attention.": ".attn.",
    ".mlp.c_fc.": ".mlp.fc_in.",
    ".mlp.c_proj.": ".mlp.fc_out.",
}
_BUFFER = re.compile(r"\.attn\.attention\.(sin|cos)$")


def rename(name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    return gptj.as_weights(FINETUNEANON, declared.config, _renamed(tensors), where)


def read_unconfigured(folder: Folder, index: Path) -> CheckedTensors:
    """Read a checkpoint with a file per tensor and no config.json, if it has GPT-J-6B's shape.

    The usual scripts keep that config in their code, and write only the tensors.
    """
    tensors = _renamed(list_split(folder, index))
    embedding = tensors.get(gptj.EMBEDDING)
    if embedding is None or embedding.shape != gptj.shapes(GPTJ_6B)[gptj.EMBEDDING]:
        raise CheckpointError(
            f"{folder} has no config.json, and is not of GPT-J-6B's shape. Save its config there"
        )
    return gptj.as_weights(FINETUNEANON, GPTJ_6B, tensors, index)


def _renamed(tensors: Tensors) -> Tensors:
    return {rename(name): stored for name, stored in tensors.items() if not _BUFFER.search(name)}


def list_split(folder: Folder, index: Path) -> Tensors:
    """List the tensors of a checkpoint with a file per tensor. `index` maps names to files."""
    files = TensorFiles()
    paths = files.unpickle(index)
    if not isinstance(paths, dict) or not all(isinstance(path, str) for path in paths.values()):
        raise CheckpointError(f"{index} must map each tensor's name to a file name")
    tensors = {}
    for name, written in paths.items():
        # The paths are those of the machine that wrote them, which may have run Windows.
        base_name = PureWindowsPath(written).name
        if (path := folder.find(base_name)) is None:
            raise CheckpointError(
                f"{folder} lacks {base_name}, which holds {name}. Copy it next to {SPLIT_INDEX}"
            )
        tensors[str(name)] = files.entry(path, name)
    return tensors
