"""Tells what kind of source a name stands for, and hands it to that layout's reader."""

from pathlib import Path

from serve_app.checkpoints.formats.stored import CheckedTensors
from serve_app.checkpoints.layouts import mesh
from serve_app.checkpoints.layouts.mesh_files import find_step
from serve_app.checkpoints.layouts.pretrained import read_pretrained
from serve_app.checkpoints.sources.folders import ARCHIVE, URL, Folder, locate
from serve_app.errors import CheckpointError


def find_source(source: str, revision: str | None) -> Path | Folder:
    """A file, a folder or a repository. An archive is downloaded and unpacked first."""
    if URL.match(source):
        if revision:
            raise CheckpointError("A URL has no revisions: only a hub model does")
        return _unpack(source)
    place = locate(source, revision)
    if isinstance(place, Path) and place.is_file() and ARCHIVE.search(place.name):
        return _unpack(place)
    return place


def read_source(place: Path | Folder, training_config: str | None) -> tuple[CheckedTensors, Folder]:
    """The weights, and the folder in which to look for their tokenizer."""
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
    return read_pretrained(place, file), place


def _unpack(archive: str | Path) -> Path:
    from serve_app.checkpoints.sources.archives import unpacked

    return unpacked(archive)
