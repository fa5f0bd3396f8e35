"""Keeps the two LayerNorms of each Pythia layer, which are needed to apply a Pythia's LoRA.

An adapter of q, k, v or fc_in was trained on a LayerNorm's output. We fold those norms into the
weights, so the adapter must have them folded in too. `gptj convert` saves them in a separate file.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from serve_app.checkpoints.formats.files import reading
from serve_app.checkpoints.formats.stored import CheckedTensors
from serve_app.checkpoints.generation import read_first
from serve_app.checkpoints.layouts import gptj, pythia
from serve_app.checkpoints.layouts.configs import PYTHIA, QUANTISED
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

NORMS_FILE = "pythia_norms.npz"
NORMS_KEY = "has_pythia_norms"
"""The config.json field that says NORMS_FILE exists. It saves a request to a URL or the hub."""
_VERSION = 1

Norms = NDArray[np.float32]
"""The LayerNorms' parameters, of shape [layers, 2 (attention, MLP), 2 (scale, shift), width]."""


class PythiaOrigin(NamedTuple):
    """The original norms of a Pythia, or of the Pythia that a checkpoint was converted from."""

    norms: Norms
    was_stock: bool
    """True if the Pythia has been converted to transformers' GPT-J layout at some point. An adapter
    may then have been trained on it under GPT-J's module names."""


def read_origin(weights: CheckedTensors, folder: Folder) -> PythiaOrigin | None:
    """Return the norms of a Pythia or a converted Pythia, or None for any other checkpoint."""
    if weights.layout == PYTHIA:
        return PythiaOrigin(pythia.folded_norms(weights).numpy(), was_stock=False)
    is_marked = read_first([folder], "config.json").get(NORMS_KEY)
    if not is_marked or (path := folder.find(NORMS_FILE)) is None:
        return None
    with reading(path), np.load(path) as saved:
        if saved["version"] != _VERSION:
            raise CheckpointError(f"{path} has version {saved['version']}. Update gptj-serve")
        origin = PythiaOrigin(saved["norms"].astype(np.float32), bool(saved["was_stock"]))
    if origin.norms.shape != (weights.config.layers, 2, 2, weights.config.width):
        raise CheckpointError(f"{path} is another model's. Delete it, or convert the model again")
    return origin


def write_origin(folder: Path, origin: PythiaOrigin) -> None:
    np.savez(folder / NORMS_FILE, allow_pickle=False, version=_VERSION, **origin._asdict())


def norms_after_ours(origin: PythiaOrigin, weights: CheckedTensors) -> Norms:
    """Return the scales and shifts that map our LayerNorm's output to those of Pythia's two norms.

    In a Pythia's own layout ours is a plain norm, so these are the original norms. In a converted
    checkpoint ours may have a shift, which carries attention's biases, and the result undoes it.
    """
    if weights.layout == PYTHIA:
        return origin.norms
    name = "layers.{}.norm" if weights.layout == QUANTISED else "transformer.h.{}.ln_1"
    norms = torch.tensor(origin.norms)
    for layer, pair in enumerate(norms):
        own = gptj.read_norm(weights.tensors, name.format(layer))
        pair[:, 0] /= own.weight.float()
        pair[:, 1] -= pair[:, 0] * own.bias.float()
    return norms.numpy()
