"""Prepares a LoRA adapter to be served unmerged, beside the model's own weights."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from serve_app.checkpoints.adapters.layers import layer_factors
from serve_app.checkpoints.adapters.lora import Adapter, LowRank
from serve_app.checkpoints.adapters.mergeable import refuse_if_only_mergeable
from serve_app.checkpoints.chat import TokenizerNotes, chat_format, end_tokens, read_notes
from serve_app.checkpoints.embedder import embedder_files, read_embedder
from serve_app.checkpoints.fine_tunes import recognise
from serve_app.checkpoints.generation import read_generation
from serve_app.checkpoints.sources.locating import open_folder, settled
from serve_app.checkpoints.tokenizer import added_tokens
from serve_app.errors import CheckpointError
from serve_app.model.adapters.weights import AdapterWeights, Factors
from serve_app.model.precision import cast
from serve_app.protocol.model_info import AdapterInfo, ModelInfo


def read_unmerged(
    model: ModelInfo, name: str, source: str, commit: str | None = None
) -> tuple[AdapterInfo, AdapterWeights]:
    source = settled(source)
    adapter = Adapter(open_folder(source, commit))
    notes = read_notes(adapter.folder)
    refuse_if_only_mergeable(adapter, model, notes)
    info, weights = unmerged_weights(model, name, adapter, source)
    info = replace(info, source=source, commit=adapter.folder.commit)
    info = _with_generation(info, adapter, notes, model)
    if (files := embedder_files(adapter.folder)).paths:
        info = replace(info, embedder=read_embedder(files, notes.settings, model.embedder.brackets))
    adapter.folder.mark_complete()
    return info, weights


def unmerged_weights(
    model: ModelInfo, name: str, adapter: LowRank, where: str
) -> tuple[AdapterInfo, AdapterWeights]:
    """Convert an adapter's factors to fit the model's fused layers, and hash them."""
    kept_as = torch.float16 if model.dtype == "float16" else torch.float32
    weights = AdapterWeights()
    digest = hashlib.sha256()
    for module in sorted(adapter.factors):
        for place, factors in layer_factors(
            adapter, module, model.config, model.folded_norms, gptj_names=model.has_gptj_names
        ):
            if place in weights:
                raise CheckpointError(f"{where} changes {module} under two names. Keep one")
            arrays = [cast(tensor, kept_as, f"{module} in {where}").numpy() for tensor in factors]
            weights[place] = Factors(*arrays)
            digest.update(repr(place).encode())
            for array in arrays:
                digest.update(array.data)
    rank = max(len(factors.shift) for factors in weights.values())
    most = model.settings.max_adapter_rank
    if most and rank > most:
        raise CheckpointError(f"{where} has rank {rank}, but max_adapter_rank is {most}")
    return AdapterInfo(name=name, version=digest.hexdigest(), rank=rank), weights


def read_from_folder(
    model: ModelInfo, name: str, source: str
) -> tuple[AdapterInfo, AdapterWeights]:
    """Read an adapter of `adapters_dir`.

    A broken adapter is returned with a `fault`. Clients see that text, so it omits server paths.
    """
    try:
        return read_unmerged(model, name, source)
    except CheckpointError as error:
        fault = str(error).replace(f"{Path(source).parent}/", "")
        return AdapterInfo(name=name, fault=fault), {}


def _with_generation(
    info: AdapterInfo, adapter: Adapter, notes: TokenizerNotes, model: ModelInfo
) -> AdapterInfo:
    """Add the adapter's own chat format, end tokens and sampling defaults, where it has them."""
    added = added_tokens(model.tokenizer_json)
    fine_tune = recognise([info.source])
    generation = read_generation([adapter.folder], added.values(), model.config.vocab_size)
    chat = None
    if (notes.template or fine_tune) and not model.settings.chat_template:
        end = model.chat.special_tokens.get("eos_token", "")
        chat = chat_format(None, notes, fine_tune, end, added)
    ends = {*generation.end_tokens, *end_tokens(notes, chat or model.chat, added)}
    has_defaults = generation.values and model.settings.generation_defaults
    return replace(
        info,
        chat=chat,
        end_tokens=tuple(sorted(ends - set(model.end_tokens))),
        defaults=generation.defaults() if has_defaults else None,
    )
