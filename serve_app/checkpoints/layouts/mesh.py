"""Reads mesh-transformer-jax checkpoints.

Their arrays (JAX's leaves) have no names. Each is identified by its position, and its shards are
merged according to how it was split.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from serve_app.checkpoints.formats.fields import UNKNOWN_TOKEN, Fields
from serve_app.checkpoints.formats.stored import CheckedTensors, Shape, Stored
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.layouts.mesh_files import Leaf, list_shards
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B, ModelConfig

LAYOUT = "mesh-transformer-jax"

Role = Literal["first", "sum", "vocabulary", "outputs", "inputs"]
"""How a tensor's shards are merged: take the first, add them up, or concatenate them along the
vocabulary, the output features or the input features. Linear layers are stored as [inputs,
outputs]."""

_LAYER: dict[str, Role] = {
    "attn.q_proj.weight": "outputs",
    "attn.v_proj.weight": "outputs",
    "attn.k_proj.weight": "outputs",
    "attn.out_proj.weight": "inputs",
    "mlp.fc_in.bias": "outputs",
    "mlp.fc_in.weight": "outputs",
    "mlp.fc_out.bias": "sum",
    "mlp.fc_out.weight": "inputs",
    "ln_1.bias": "first",
    "ln_1.weight": "first",
}
_BEFORE: dict[str, Role] = {gptj.EMBEDDING_BIAS: "sum", gptj.EMBEDDING: "vocabulary"}
_AFTER: dict[str, Role] = {
    "lm_head.bias": "outputs",
    "lm_head.weight": "outputs",
    "transformer.ln_f.bias": "first",
    "transformer.ln_f.weight": "first",
}


def read_weights(step: Path, training_config: Path | None) -> CheckedTensors:
    training = Fields.read(training_config) if training_config else None
    if training:
        training.require("pe", "rotary")
        training.require("norm", "layernorm")
        training.require("compat", "j")
    shards = list_shards(step)
    layers = _count_layers(len(shards[0]), step)
    roles = _roles(layers)
    parameters = zip(*(leaves[-len(roles) - 1 : -1] for leaves in shards), strict=True)
    leaves = dict(zip(roles, parameters, strict=True))
    config = _config(_measure(leaves, layers, step), len(shards), training, step)
    shapes = gptj.shapes(config) | {gptj.EMBEDDING_BIAS: (config.width,)}
    tensors = {name: _stored(name, roles[name], leaves[name], shapes[name]) for name in roles}
    return gptj.as_weights(LAYOUT, config, tensors, step)


def _count_layers(leaves: int, step: Path) -> int:
    """Return the number of layers, given the number of arrays in a shard of the folder `step`.

    A model has P = 10 * layers + 6 parameter arrays. A shard has P + 1 arrays without the
    optimiser's state, and 3P + 3 with it. Raise CheckpointError if the number fits neither.
    """
    for copies in (1, 3):
        layers, rest = divmod(leaves - 7 * copies, 10 * copies)
        if layers > 0 and not rest:
            return layers
    raise CheckpointError(
        f"{step} has {leaves} arrays a shard, which fits no GPT-J: it is incomplete, or was "
        "trained with another position encoding, norm or optimiser. Check the copy, or remove the "
        "optimiser's state with mesh-transformer-jax's slim_model.py"
    )


def _roles(layers: int) -> dict[str, Role]:
    """Return each tensor's name and Role, in the order in which the arrays are stored."""
    # JAX sorts the layers by name, so layer 10 comes before layer 2.
    order = sorted(map(str, range(layers)))
    blocks = {f"transformer.h.{n}.{name}": role for n in order for name, role in _LAYER.items()}
    return _BEFORE | blocks | _AFTER


def _measure(leaves: dict[str, tuple[Leaf, ...]], layers: int, step: Path) -> ModelConfig:
    """Return a config with the vocabulary size and width of the arrays, and with `layers` layers.

    What arrays cannot tell, such as the number of attention heads, is taken from GPT-J-6B.
    """
    embedding = leaves[gptj.EMBEDDING]
    q = leaves["transformer.h.0.attn.q_proj.weight"][0]
    for leaf in (embedding[0], q):
        if len(leaf.shape) != 2 or 0 in leaf.shape:
            raise CheckpointError(f"{leaf} should be a matrix. Check that the model is a GPT-J")
    rows, width = embedding[0].shape
    if q.shape[1] * len(embedding) < width:
        raise CheckpointError(
            f"{step} has {len(embedding)} of its {width // q.shape[1]} shards. Download or copy "
            f"shard_{len(embedding)} and any after it"
        )
    vocabulary = rows * len(embedding)
    return replace(GPTJ_6B, vocab_size=vocabulary, width=width, inner=4 * width, layers=layers)


def _config(measured: ModelConfig, shards: int, training: Fields | None, step: Path) -> ModelConfig:
    if training is None:
        if measured == GPTJ_6B:
            return measured
        raise CheckpointError(
            f"{step} is not of GPT-J-6B's shape, and its arrays do not tell the heads, rotary size "
            "or context. Give its training JSON (training_config=FILE, or --config)"
        )
    found = {
        "layers": measured.layers,
        "d_model": measured.width,
        "n_vocab": measured.vocab_size,
        "cores_per_replica": shards,
    }
    for key, value in found.items():
        if training.count(key, value) != value:
            training.refuse(key, f"{step} has {value}. Give the JSON that it was trained with")
    heads = training.count("n_heads")
    config = replace(
        measured,
        heads=heads,
        rotary_dim=training.count("pe_rotary_dims", measured.width // heads),
        context=training.count("seq"),
        eos_token_id=UNKNOWN_TOKEN,
    )
    return training.checked(config)


def _stored(name: str, role: Role, leaves: Sequence[Leaf], shape: Shape) -> Stored:
    needed = list(shape)
    if role not in ("first", "sum"):
        needed[1 if role == "inputs" else 0] //= len(leaves)
    if role != "vocabulary":
        needed.reverse()
    for leaf in leaves:
        if list(leaf.shape) != needed or leaf.dtype is None:
            raise CheckpointError(
                f"{leaf} has shape {list(leaf.shape)}, but {name} needs floats of shape {needed} "
                "from each shard. Copy all the shards from the same step of a GPT-J"
            )
    first = leaves[0]
    origin = f"{name} ({first.member} in {first.file.parents[1]}/shard_*/{first.file.name})"
    return Stored(origin, shape, first.dtype or torch.float32, partial(_merge, role, leaves))


def _merge(role: Role, leaves: Sequence[Leaf]) -> Tensor:
    if role == "first":
        return leaves[0].read()
    if role == "sum":
        return torch.stack([leaf.read().float() for leaf in leaves]).sum(0)
    if role == "vocabulary":
        return torch.cat([leaf.read() for leaf in leaves])
    pieces = [leaf.read().t().contiguous() for leaf in leaves]
    return torch.cat(pieces, dim=1 if role == "inputs" else 0)
