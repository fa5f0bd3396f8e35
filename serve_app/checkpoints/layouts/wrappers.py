"""What training wrappers add to a model's tensors: prefixes, and heads of their own."""

import logging
import re

from serve_app.checkpoints.formats.files import some
from serve_app.checkpoints.formats.stored import Tensors
from serve_app.errors import CheckpointError

logger = logging.getLogger(__name__)

_ANYWHERE = re.compile(
    r"\b(_orig_mod|module|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_HEAD = re.compile(r"\b(v_head|value_head|frozen_head|ilql_heads|score|qa_outputs|ref_model)\.")
_EMBEDDING = re.compile(r"(.*\.)?(transformer\.wte|gpt_neox\.embed_in)\.weight")


def without_wrappers(tensors: Tensors, where: object) -> Tensors:
    """Less the marks of torch.compile, DDP, FSDP and activation checkpointing."""
    bare = {_ANYWHERE.sub("", name): stored for name, stored in tensors.items()}
    return _each_once(bare, tensors, where)


def language_model(tensors: Tensors, where: object) -> Tensors:
    """The tensors under transformers' own names, with no head but the one that generates."""
    tensors = without_wrappers(tensors, where)
    if heads := [name for name in tensors if _HEAD.search(name)]:
        logger.warning("Leaving out %s in %s: generating needs no other head", some(heads), where)
        tensors = {name: stored for name, stored in tensors.items() if not _HEAD.search(name)}
    prefix = next((found[1] or "" for found in map(_EMBEDDING.fullmatch, tensors) if found), "")
    return _each_once(
        {name.removeprefix(prefix): tensors[name] for name in tensors}, tensors, where
    )


def _each_once(renamed: Tensors, tensors: Tensors, where: object) -> Tensors:
    if len(renamed) < len(tensors):
        raise CheckpointError(
            f"{where} has the same tensors with and without a prefix, so it holds two models. "
            "Save just one"
        )
    return renamed
