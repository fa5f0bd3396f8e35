"""Lists the files of the setting `vectors`. Unlike reading them, this needs no torch."""

from pathlib import Path

from serve_app.checkpoints.formats.files import reading
from serve_app.checkpoints.sources.folders import on_disk
from serve_app.errors import CheckpointError

FORMS = "NAME.LAYER.npy, or a .safetensors file whose tensors are called NAME.LAYER"


def vector_files(source: str | None) -> list[Path]:
    """Return the one file that `source` names, or all of its folder's that are not hidden."""
    if source is None:
        return []
    if (path := on_disk(source)) is None:
        raise CheckpointError(f"vectors: {source} does not exist. Give a folder, or {FORMS}")
    if not path.is_dir():
        return [path]
    with reading(path):
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if not files:
        raise CheckpointError(f"vectors: {path} is empty. Each file in it must be {FORMS}")
    return files
