"""Chooses a checkpoint-N folder from a training run: the output folder of transformers' Trainer."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from serve_app.checkpoints.formats.files import read_json
from serve_app.checkpoints.sources.folders import TRAINERS_CHECKPOINT, WEIGHTS
from serve_app.errors import CheckpointError

_STATE = "trainer_state.json"
"""The Trainer writes this file after the weights, so it marks a complete checkpoint."""
_WEIGHTS_BY_CONFIG = {
    "config.json": ("model.safetensors", "pytorch_model.bin"),
    "adapter_config.json": ("adapter_model.safetensors", "adapter_model.bin"),
}
_MESH_FOLDER = re.compile(r"(step|shard)_\d+|params")


class RunChoice(NamedTuple):
    checkpoint: Path
    reason: str

    def __str__(self) -> str:
        return f"Using {self.checkpoint}, {self.reason}"


def choose_checkpoint(run: Path) -> RunChoice | None:
    """Choose a training run's best checkpoint, or else its latest complete one.

    Return None unless `run` has checkpoint-N folders and no model or adapter of its own.
    """
    numbered = _numbered(run)
    if not numbered or _is_a_model(run):
        return None
    whole = list(filter(_has_weights, numbered))
    states = {folder: _state(folder) for folder in whole}
    # Require trainer_state.json only if some folder has it: those saved by hand have none.
    if any(os.path.isfile(folder / _STATE) for folder in numbered):  # noqa: PTH113
        whole = [folder for folder in whole if states[folder]]
    if not whole:
        raise CheckpointError(
            f"{run} is a training run with no complete checkpoint: {numbered[-1].name} lacks its "
            f"config, some of its weights or {_STATE}"
        )
    _refuse_two_runs(run, whole, states)
    named = states[whole[-1]].get("best_model_checkpoint")
    if not isinstance(named, str):
        return RunChoice(whole[-1], "the run's latest complete checkpoint")
    # Match by folder name, since the run may have been moved, even from Windows.
    if (best := run / PureWindowsPath(named).name) in whole:
        return RunChoice(best, "which the Trainer names as the run's best")
    return RunChoice(whole[-1], f"the latest complete one, as the best ({best.name!a:.40}) is gone")


def within_run(path: Path) -> Path:
    """Return the chosen checkpoint if `path` is a training run, or else `path` itself."""
    choice = choose_checkpoint(path)
    return choice.checkpoint if choice else path


def _refuse_two_runs(run: Path, whole: list[Path], states: dict[Path, dict[str, object]]) -> None:
    """Raise CheckpointError if the folder mixes the checkpoints of two training runs.

    That happens when a shorter run reuses the folder. `whole` lists the complete checkpoints by
    step. Two signs are needed: the one written last is not the one with the highest step, and the
    two differ in `max_steps`. Copying alone may shuffle the files' times, and resuming alone may
    change `max_steps`.
    """
    with suppress(OSError):
        newest = max(whole, key=lambda folder: (folder / _STATE).stat().st_mtime_ns)
        if states[newest].get("max_steps") != states[whole[-1]].get("max_steps"):
            raise CheckpointError(
                f"{run} seems to hold two training runs: {newest.name} is newer than "
                f"{whole[-1].name}. Name the checkpoint's own folder, or delete the earlier run's"
            )


def _numbered(run: Path) -> list[Path]:
    """Return a run's checkpoint-N folders in the order of their steps."""
    with suppress(OSError):
        found = [one for one in run.iterdir() if TRAINERS_CHECKPOINT.fullmatch(one.name)]
        return sorted(found, key=lambda one: int(one.name.partition("-")[2]))
    return []


def _is_a_model(run: Path) -> bool:
    """Return whether a folder holds weights. A config alone may date from before training."""
    names = {entry.name for entry in run.iterdir()} - {"training_args.bin"}
    return any(WEIGHTS.search(name) or _MESH_FOLDER.fullmatch(name) for name in names)


def _state(folder: Path) -> dict[str, object]:
    """Return a checkpoint's trainer_state.json, or an empty dict if it cannot be read."""
    with suppress(CheckpointError):
        return read_json(folder / _STATE)
    return {}


def _has_weights(folder: Path) -> bool:
    """Return whether a checkpoint has a config and all of its weight files."""
    with suppress(OSError, CheckpointError):
        names = {entry.name for entry in folder.iterdir()}
        for weights in (
            name
            for config in names & _WEIGHTS_BY_CONFIG.keys()
            for name in _WEIGHTS_BY_CONFIG[config]
        ):
            if weights in names:
                return True
            if f"{weights}.index.json" in names:
                shards = read_json(folder / f"{weights}.index.json").get("weight_map")
                return isinstance(shards, dict) and set(map(str, shards.values())) <= names
    return False
