"""Detects a source's layout and weight files, and calls that layout's reader."""

from dataclasses import replace
from pathlib import Path

from serve_app.checkpoints.formats.files import some
from serve_app.checkpoints.formats.ggml_header import is_ggml
from serve_app.checkpoints.formats.stored import CheckedTensors, Tensors
from serve_app.checkpoints.formats.tensor_files import TensorFiles
from serve_app.checkpoints.layouts import (
    codegen,
    configs,
    finetuneanon,
    ggml,
    gpt_neo,
    gptj,
    gptq,
    hivemind,
    mesh,
    pythia,
    quantised,
)
from serve_app.checkpoints.layouts.heads import split_heads, with_stored_heads
from serve_app.checkpoints.layouts.mesh_steps import find_step
from serve_app.checkpoints.layouts.wrappers import with_usual_names, without_wrappers
from serve_app.checkpoints.sources.archives import unpacked
from serve_app.checkpoints.sources.folders import ARCHIVE, URL, Folder
from serve_app.checkpoints.sources.locating import locate, peek
from serve_app.errors import CheckpointError

_READERS = {
    configs.GPTJ: gptj.read_weights,
    configs.CODEGEN: codegen.read_weights,
    configs.PYTHIA: pythia.read_weights,
    configs.GPT_NEO: gpt_neo.read_weights,
    configs.FINETUNEANON: finetuneanon.read_weights,
    configs.QUANTISED: quantised.read_weights,
}


def find_source(source: str, revision: str | None) -> Path | Folder:
    """Return a source's file, folder or repository. An archive is first downloaded and unpacked."""
    if URL.match(source):
        folder, _ = peek(source, revision)
        return folder if folder.chosen else unpacked(source)
    place = locate(source, revision)
    if isinstance(place, Path) and place.is_file() and ARCHIVE.search(place.name):
        return unpacked(place)
    return place


def read_source(
    place: Path | Folder, training_config: str | None, *, as_draft: bool = False
) -> tuple[CheckedTensors, Folder]:
    """Return a source's checked tensors, and the folder in which to look for its tokenizer."""
    file = None
    if isinstance(place, Path):
        if place.is_file():
            place, file = place.parent, (None if place.name == "config.json" else place)
        elif step := find_step(place):
            training = Path(training_config).expanduser() if training_config else None
            return mesh.read_weights(step, training), Folder(place)
        place = Folder(place)
    if training_config:
        raise CheckpointError(
            f"A training JSON is only for mesh-transformer-jax checkpoints, and {place} has no "
            "shard_0 or step_N folder"
        )
    return _read_pretrained(place, file, as_draft=as_draft), place


def _read_pretrained(folder: Folder, file: Path | None, *, as_draft: bool) -> CheckedTensors:
    """Read any layout but mesh-transformer-jax's. `file` replaces the default weights file."""
    if ggml_file := configs.find_ggml(folder, file):
        return ggml.read_weights(ggml_file)
    if not folder.find("config.json") and (index := folder.find(configs.SPLIT_INDEX)):
        return finetuneanon.read_unconfigured(folder, index)
    declared = configs.read_config(folder, as_draft=as_draft)
    file = file or configs.find_weights(folder)
    if is_ggml(file):
        return ggml.read_weights(file)
    return read_tensors(declared, _list_tensors(folder, file), folder, file)


def read_tensors(
    declared: configs.Declaration, tensors: Tensors, folder: Folder, where: object
) -> CheckedTensors:
    """Check a model's tensors against its config, with the reader of the declared layout."""
    tensors, classifier = split_heads(without_wrappers(tensors, where), where)
    tensors = with_usual_names(tensors, where)
    if declared.layout not in (configs.GPT_NEO, configs.FINETUNEANON):
        declared = with_stored_heads(declared, tensors, classifier, where)
    if any(name.endswith(".qweight") for name in tensors):
        tensors = gptq.unpacked(configs.with_gptq_file(declared, folder), tensors, where)
    weights = _READERS[declared.layout](declared, hivemind.unpacked(tensors), where)
    return replace(weights, classifier=classifier)


def weights_at_hand(folder: Folder) -> bool:
    """Return whether all the weight files are already on this machine."""
    names = [folder.chosen] if folder.chosen else configs.WEIGHT_FILES
    file = next(filter(None, map(folder.local, names)), None)
    if file is None or not file.name.endswith(".index.json"):
        return file is not None
    return all(map(folder.local, configs.shard_names(file)))


def _list_tensors(folder: Folder, file: Path) -> Tensors:
    if file.name == configs.SPLIT_INDEX:
        return finetuneanon.list_split(folder, file)
    files = TensorFiles()
    if not file.name.endswith(".index.json"):
        return files.list(file)
    tensors: Tensors = {}
    for name in configs.shard_names(file):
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
