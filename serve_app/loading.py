"""Turns settings into a running engine, in two steps that may run on different machines.

`prepare` reads and converts the weights, and `build_engine` runs them.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from serve_app.checkpoints.adapters.folded_norms import norms_after_ours, read_origin
from serve_app.checkpoints.adapters.places import AdapterFolder, listed_adapters
from serve_app.checkpoints.adapters.soft_prompts import load_soft_prompts
from serve_app.checkpoints.adapters.unmerged import read_unmerged
from serve_app.checkpoints.checkpoint import Checkpoint, open_checkpoint
from serve_app.checkpoints.drafts import read_draft
from serve_app.checkpoints.formats.stored import main_form
from serve_app.checkpoints.layouts import configs
from serve_app.checkpoints.rounded import RoundedCache
from serve_app.checkpoints.sources.folders import on_disk
from serve_app.checkpoints.undecided import decided
from serve_app.checkpoints.vectors import load_vectors
from serve_app.engine.draft_model import DraftModel
from serve_app.engine.engine import Engine
from serve_app.engine.scheduling.adapter_slots import Fetch
from serve_app.errors import CheckpointError, SettingsError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.build import build_runner
from serve_app.model.config import check_fit
from serve_app.model.cpu.packing import pack_part, packer
from serve_app.model.precision import prepare_part, torch_dtype
from serve_app.model.quantize import fitting
from serve_app.model.quantize.calibration import PROBE_TEXT, calibrated
from serve_app.model.runner import ModelRunner
from serve_app.model.weights import Part
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.protocol.tokenizer import Tokenizer
from serve_app.settings.engine import Device, EngineSettings, Quantization
from serve_app.settings.resolve import choose_precision, public_name, resolve

logger = logging.getLogger(__name__)

_USUAL_RANK = 16


def prepare(settings: EngineSettings) -> tuple[ModelInfo, Iterator[Part]]:
    """Open the checkpoint, and return its info and an iterator that converts each part lazily.

    The device may be on another machine, so resolve `device=auto` first: here it means the CPU.
    """
    settings = resolve(settings, gpu=settings.device == "cuda")
    rounded = RoundedCache.of(settings)
    checkpoint = open_checkpoint(
        str(settings.model),
        revision=settings.revision,
        tokenizer=settings.tokenizer,
        lora=settings.lora,
        training_config=settings.training_config,
        chat_template=settings.chat_template,
    )
    info, parts = prepare_checkpoint(checkpoint, settings)
    if rounded and checkpoint.weights.quantized != settings.quantize:
        parts = rounded.parts(info.config, parts)
    return info, parts


def prepare_checkpoint(
    checkpoint: Checkpoint, settings: EngineSettings, texts: Sequence[Sequence[int]] = ()
) -> tuple[ModelInfo, Iterator[Part]]:
    """Do as `prepare` does, for an opened checkpoint and resolved settings.

    `quantize` and `prefix_lm` come from the checkpoint unless they are set. With `texts`, int4
    compensates its rounding errors on those texts, which is slower.
    """
    config = checkpoint.config
    source = str(settings.model)
    asked = settings.quantize
    if asked == "none":
        settings = settings.but(quantize=checkpoint.weights.quantized)
        _mention_restoring(checkpoint)
    checkpoint = decided(checkpoint, settings)
    settings = settings.but(prefix_lm=checkpoint.weights.prefix_lm)
    check_fit(config, settings)
    device: Device = "cuda" if settings.device == "cuda" else "cpu"
    info = ModelInfo(
        name=public_name(source),
        config=config,
        device=device,
        dtype=choose_precision(settings, config.width),
        settings=settings,
        tokenizer_json=checkpoint.tokenizer_json,
        soft_prompts=load_soft_prompts(settings.soft_prompts, config.width),
        vectors=load_vectors(settings.vectors, config),
        chat=checkpoint.chat,
        embedder=checkpoint.embedder,
        classifier=checkpoint.classifier,
        other_end_tokens=checkpoint.other_end_tokens,
        defaults=checkpoint.generation.defaults() if settings.generation_defaults else {},
        source_paths=_paths(source),
        working_folder=str(Path.cwd()),
    )
    for name, embeddings in info.soft_prompts.items():
        if len(embeddings) >= config.context - 1:
            raise SettingsError(
                f"soft prompt {name} has {len(embeddings)} tokens, "
                f"which leaves no room in a context of {config.context}"
            )
    if settings.adapter_slots:
        info = _with_adapters(info, checkpoint)
    parts = checkpoint.parts()
    finished = (checkpoint.layout, checkpoint.weights.quantized) == (configs.QUANTISED, "int4")
    if asked == "int4" and texts:
        parts = calibrated(config, parts, texts, fitting.compensated)
    elif asked == "int4" and not finished:
        probe = Tokenizer(info.tokenizer_json, config.vocab_size).encode(PROBE_TEXT)
        parts = calibrated(config, parts, [probe[: config.context]], fitting.weighted)
    return info, _prepared(info, parts, asked)


def read_adapter(info: ModelInfo, adapter: AdapterInfo) -> AdapterWeights:
    """Read an adapter's weights again, and raise if they have changed.

    AdapterInfo does not hold the weights, since there may be hundreds of adapters.
    """
    found, weights = read_unmerged(info, adapter.name, adapter.source, adapter.commit)
    if found != adapter:
        raise CheckpointError(f"the files of the adapter {adapter.name} have changed")
    return weights


def pack_for_sharing(info: ModelInfo, parts: Iterator[Part]) -> tuple[ModelInfo, Iterator[Part]]:
    """Pack the parts in the CPU kernels' order, so that replicas can share them without a copy.

    The returned info tells the replicas not to pack them again.
    """
    products = packer(info.config, torch_dtype(info.dtype), info.settings.quantize)
    if products is None:
        return info, parts
    shared = replace(info, settings=info.settings.but(pack_weights=False))
    return shared, (pack_part(part, products) for part in parts)


def build_engine(
    info: ModelInfo,
    parts: Iterable[Part],
    runner: ModelRunner | None = None,
    *,
    replicas_here: int = 1,
    fetch_adapter: Fetch | None = None,
    draft_model: DraftModel | None = None,
) -> Engine:
    """Build and warm up an engine. `parts` is unused if a `runner` is given.

    On a GPU, call this on the thread that will step the engine, since CUDA graphs are recorded
    here. The draft model that the settings name is read, unless `draft_model` is given.
    """
    if draft_model is None and (draft := read_draft(info)):
        draft_model = DraftModel(draft, info)
    runner = runner or build_runner(
        info.config, parts, torch_dtype(info.dtype), info.settings, replicas_here=replicas_here
    )
    engine = Engine(info, runner, fetch_adapter or partial(read_adapter, info), draft_model)
    engine.warm_up()
    return engine


def _with_adapters(info: ModelInfo, checkpoint: Checkpoint) -> ModelInfo:
    """Add the listed adapters to the info, and what is needed to check and convert later ones."""
    settings = info.settings
    if settings.adapters_dir:
        AdapterFolder(settings.adapters_dir).check()
    if origin := read_origin(checkpoint.weights, checkpoint.folder):
        norms = norms_after_ours(origin, checkpoint.weights)
        info = replace(info, folded_norms=norms, has_gptj_names=origin.was_stock)
    sources = listed_adapters(settings)
    if sources or settings.adapters_dir:
        info = replace(info, sketches=checkpoint.sketches())
    adapters = {name: read_unmerged(info, name, sources[name])[0] for name in sources}
    ranks = [one.rank for one in adapters.values()]
    if settings.adapters_dir:
        ranks.append(_USUAL_RANK)
    settings = settings.but(max_adapter_rank=settings.max_adapter_rank or max(ranks))
    return replace(info, adapters=adapters, settings=settings)


def _paths(source: str) -> tuple[str, ...]:
    place = on_disk(source)
    return (os.path.normpath(place.absolute()), str(place.resolve())) if place else ()


def _mention_restoring(checkpoint: Checkpoint) -> None:
    """Warn if another program's quantised weights will be served at full size."""
    tensors = checkpoint.weights.tensors
    if checkpoint.weights.quantized == "none" and any(stored.form for stored in tensors.values()):
        logger.warning(
            "The weights (%s) are restored to full size; quantize=int8 would halve that",
            main_form(tensors),
        )


def _prepared(info: ModelInfo, parts: Iterator[Part], scheme: Quantization) -> Iterator[Part]:
    config = info.config
    for name in ["the embedding", *(f"layer {n}" for n in range(config.layers)), "the head"]:
        yield prepare_part(next(parts), name, config, info.device, torch_dtype(info.dtype), scheme)
