"""Folders with a config.json: which layout they hold, and in which files."""

from pathlib import Path

from serve_app.checkpoints.formats.files import escapes, read_json, read_magic, some
from serve_app.checkpoints.formats.stored import CheckedTensors, Tensors
from serve_app.checkpoints.formats.tensor_files import TensorFiles
from serve_app.checkpoints.layouts import finetuneanon, gptj, pythia
from serve_app.checkpoints.layouts.configs import (
    FINETUNEANON,
    GPTJ,
    PYTHIA,
    SPLIT_INDEX,
    WEIGHT_FILES,
    read_config,
    refuse_folder,
)
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_READERS = {
    GPTJ: gptj.read_weights,
    PYTHIA: pythia.read_weights,
    FINETUNEANON: finetuneanon.read_weights,
}


def read_pretrained(folder: Folder, file: Path | None) -> CheckedTensors:
    """`file` stands in for the folder's usual weights file."""
    if file:
        read_magic(file)
    if (index := folder.local(SPLIT_INDEX)) and not folder.find("config.json"):
        return finetuneanon.read_unconfigured(folder, index)
    declared = read_config(folder)
    file = file or folder.find(*WEIGHT_FILES) or refuse_folder(folder, "weights")
    return _READERS[declared.layout](declared, _list_tensors(folder, file), file)


def weights_at_hand(folder: Folder) -> bool:
    """Whether the weights can be listed without downloading any."""
    file = next(filter(None, map(folder.local, WEIGHT_FILES)), None)
    if file is None or not file.name.endswith(".index.json"):
        return file is not None
    return all(map(folder.local, _shard_names(file)))


def _list_tensors(folder: Folder, file: Path) -> Tensors:
    if file.name == SPLIT_INDEX:
        return finetuneanon.list_split(folder, file)
    files = TensorFiles()
    if not file.name.endswith(".index.json"):
        return files.list(file)
    tensors: Tensors = {}
    for name in _shard_names(file):
        if (shard := folder.find(name)) is None:
            raise CheckpointError(f"{folder} lacks {name}, which {file.name} lists. Copy it there")
        found = files.list(shard)
        if repeated := [tensor for tensor in found if tensor in tensors]:
            raise CheckpointError(
                f"{shard} repeats {some(repeated)} from another shard. "
                "The folder may mix two checkpoints: download or copy it again"
            )
        tensors |= found
    return tensors


def _shard_names(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names")
    shards = sorted(set(names.values()))
    for name in shards:
        if escapes(name):
            raise CheckpointError(f"{index} points outside its folder, to {name}, so it is refused")
    return shards
