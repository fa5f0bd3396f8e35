"""Refuses to serve an adapter unmerged if it changes more than the layers' linear maps."""

from serve_app.checkpoints.adapters.lora import Adapter
from serve_app.checkpoints.adapters.sketches import AT_EITHER_END, same_rows, sketch
from serve_app.checkpoints.chat import TokenizerNotes
from serve_app.checkpoints.formats.files import read_json, reading, some
from serve_app.checkpoints.formats.stored import FLOATS, Stored
from serve_app.checkpoints.layouts import gptj, pythia
from serve_app.errors import CheckpointError
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.tokenizer import SPARE_ROW_NAME, Tokenizer

_OUTER_MODULES = ("wte", "embed_in", "lm_head", "embed_out")


def refuse_if_only_mergeable(adapter: Adapter, model: ModelInfo, notes: TokenizerNotes) -> None:
    if reason := _reason_to_merge(adapter, model, notes):
        raise CheckpointError(
            f"{adapter.folder} {reason}, so it can only be merged: serve it with lora= instead"
        )


def _reason_to_merge(adapter: Adapter, model: ModelInfo, notes: TokenizerNotes) -> str | None:
    # PEFT's save_embedding_layers saves copies of the embedding and LM head, even if untrained.
    copies = {
        _as_in_model(name, model): stored
        for name, stored in adapter.replacements.items()
        if AT_EITHER_END.fullmatch(name) and not adapter.fields.get("modules_to_save")
    }
    changed = [name for name in adapter.replacements if _as_in_model(name, model) not in copies]
    changed += [*adapter.token_rows, *adapter.classifier]
    changed += [module for module in adapter.factors if module.endswith(_OUTER_MODULES)]
    if changed:
        return f"changes {some(changed)}"
    if adapter.fields.get("use_dora"):
        return "is a DoRA"
    if unknown := [name for name in copies if name not in model.sketches]:
        return f"has its own {some(unknown)}, which cannot be compared with this model's"
    if changed := [name for name in copies if not _is_the_models(name, copies[name], model)]:
        return f"changes {some(changed)}"
    if tokens := _own_tokens(adapter, model, notes):
        return f"adds {some(tokens)} to the tokenizer"
    return None


def _as_in_model(name: str, model: ModelInfo) -> str:
    """Return `name`, or GPT-J's name for the embedding if the model is a converted Pythia."""
    return gptj.EMBEDDING if name == pythia.EMBEDDING and gptj.EMBEDDING in model.sketches else name


def _is_the_models(name: str, stored: Stored, model: ModelInfo) -> bool:
    """Return whether an adapter's copy of the embedding or the LM head equals the model's."""
    ours = model.sketches[name]
    size = model.config.vocab_size
    row_shape = () if name.endswith(".bias") else (model.config.width,)
    rows = stored.shape[0] if stored.shape else 0
    if not 0 < rows <= len(ours) or stored.shape[1:] != row_shape or stored.dtype not in FLOATS:
        return False
    # Resizing a model to its tokenizer's length cuts off rows that are never generated anyway.
    if rows < size:
        padding = Tokenizer(model.tokenizer_json, size).padding_rows
        if not set(range(rows, size)) <= set(padding):
            return False
    return same_rows(sketch(stored), ours[:rows])


def _own_tokens(adapter: Adapter, model: ModelInfo, notes: TokenizerNotes) -> list[str]:
    """Return the adapter's added tokens that the model's tokenizer does not encode to the same id.

    Padding and unknown tokens are left out, as are the placeholder names of spare embedding rows.
    """
    if (path := adapter.folder.find_optional("tokenizer.json")) is None:
        return []
    with reading(path):
        added = {token["content"]: token["id"] for token in read_json(path).get("added_tokens", [])}
    unused = [notes.tokens().get(role) for role in ("pad_token", "unk_token")]
    tokenizer = Tokenizer(model.tokenizer_json, model.config.vocab_size)
    return [
        text
        for text, token in added.items()
        if tokenizer.encode(text) != [token]
        and text not in unused
        and not SPARE_ROW_NAME.fullmatch(text)
    ]
