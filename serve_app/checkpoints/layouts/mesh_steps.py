"""Chooses a step_N checkpoint folder from a mesh-transformer-jax training run. No torch is used."""

import re
from pathlib import Path

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.files import some
from serve_app.errors import CheckpointError


def find_step(folder: Path) -> Path | None:
    """Return the folder that holds a mesh-transformer-jax checkpoint's shards, or None.

    That is `folder` itself if it has shards. If it has step_N subfolders, it is the last that
    meta.json lists. Without meta.json, raise CheckpointError unless there is only one.
    """
    if numbered(folder, "shard") or (folder / "params/shard_0.npz").exists():
        return folder
    steps = numbered(folder, "step")
    if not steps or (folder / "config.json").exists():
        return None
    if (folder / "meta.json").exists():
        # Go by meta.json, since a step_N folder that it does not list yet may be half written.
        meta = Fields.read(folder / "meta.json")
        listed = meta.get("checkpoints")
        if not isinstance(listed, list) or not listed or not str(listed[-1]).isdecimal():
            meta.refuse("checkpoints", "it must list the saved steps. Name a step's folder instead")
        if (step := steps.get(int(listed[-1]))) is None:
            raise CheckpointError(
                f"{folder} lacks step_{listed[-1]}, the newest in its meta.json. Copy it there, or "
                "name another step's folder"
            )
        return step
    if len(steps) > 1:
        names = some(step.name for step in steps.values())
        raise CheckpointError(f"{folder} has no meta.json to choose among {names}. Name one")
    return next(iter(steps.values()))


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """Map N to the path of each subfolder named PREFIX_N, in order."""
    matches = (re.fullmatch(rf"{prefix}_(\d+)", path.name) for path in folder.glob(f"{prefix}_*/"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))
