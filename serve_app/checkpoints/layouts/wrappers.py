"""Removes the prefixes that training wrappers add to the names of a model's tensors."""

import re

from serve_app.checkpoints.formats.stored import Tensors
from serve_app.errors import CheckpointError

_ANYWHERE = re.compile(
    r"\b(_orig_mod|module|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_TRUNKS = {"wte.weight": "transformer.", "embed_in.weight": "gpt_neox."}
"""The prefix to add to every name of a model that was saved with no LM head. The key is the
embedding's name in such a model, by which it is recognised."""
_EMBEDDING = re.compile(r"(.*\.)?(transformer\.wte|gpt_neox\.embed_in)\.weight")


def without_wrappers(tensors: Tensors, where: object) -> Tensors:
    """Remove the name parts that torch.compile, DDP, FSDP and activation checkpointing add."""
    bare = {_ANYWHERE.sub("", name): stored for name, stored in tensors.items()}
    return _each_once(bare, tensors, where)


def with_usual_names(tensors: Tensors, where: object) -> Tensors:
    """Add or remove a prefix, so that the model's names start with `transformer.` or `gpt_neox.`.

    Those are the names that transformers gives a causal language model's tensors.
    """
    for embedding, trunk in _TRUNKS.items():
        if embedding in tensors:
            return {trunk + name: stored for name, stored in tensors.items()}
    prefix = next((found[1] or "" for found in map(_EMBEDDING.fullmatch, tensors) if found), "")
    return _each_once(
        {name.removeprefix(prefix): tensors[name] for name in tensors}, tensors, where
    )


def _each_once(renamed: Tensors, tensors: Tensors, where: object) -> Tensors:
    """Return `renamed`, or raise if renaming gave two tensors the same name."""
    if len(renamed) < len(tensors):
        raise CheckpointError(
            f"{where} has the same tensors with and without a prefix, so it holds two models. "
            "Save just one"
        )
    return renamed
