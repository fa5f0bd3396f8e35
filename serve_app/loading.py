"""From settings to a running engine, in two halves that may run on different machines."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from serve_app.checkpoints.adapters.soft_prompts import load_soft_prompts
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.sources.folders import on_disk
from serve_app.engine.engine import Engine
from serve_app.errors import SettingsError
from serve_app.model.build import build_executor
from serve_app.model.config import check_fit
from serve_app.model.cpu.packing import pack_part, packer
from serve_app.model.executor import Executor
from serve_app.model.precision import prepare_part, torch_dtype
from serve_app.model.weights import Part
from serve_app.protocol.card import ModelCard
from serve_app.settings.engine import Device, EngineSettings
from serve_app.settings.resolve import choose_precision, public_name, resolve


def prepare(settings: EngineSettings) -> tuple[ModelCard, Iterator[Part]]:
    """Open the checkpoint. Its tensors are read and converted as the parts are taken.

    The device may be another machine's, so `auto` must have been settled: here it is the CPU.
    """
    settings = resolve(settings, gpu=settings.device == "cuda")
    source = str(settings.model)
    checkpoint = open_checkpoint(
        source,
        revision=settings.revision,
        tokenizer=settings.tokenizer,
        lora=settings.lora,
        training_config=settings.training_config,
        chat_template=settings.chat_template,
    )
    config = checkpoint.config
    check_fit(config, settings)
    device: Device = "cuda" if settings.device == "cuda" else "cpu"
    card = ModelCard(
        name=public_name(source),
        config=config,
        device=device,
        dtype=choose_precision(settings, config.width),
        settings=settings,
        tokenizer_json=checkpoint.tokenizer_json,
        soft_prompts=load_soft_prompts(settings.soft_prompts, config.width),
        chat=checkpoint.chat,
        source_paths=_paths(source),
        working_folder=str(Path.cwd()),
    )
    for name, embeddings in card.soft_prompts.items():
        if len(embeddings) >= config.context - 1:
            raise SettingsError(
                f"soft prompt {name} has {len(embeddings)} tokens, "
                f"which leaves no room in a context of {config.context}"
            )
    return card, _prepared(card, checkpoint.parts())


def pack_for_sharing(card: ModelCard, parts: Iterator[Part]) -> tuple[ModelCard, Iterator[Part]]:
    """Parts in the CPU kernels' order, and a card that has replicas use them where they lie."""
    products = packer(card.config, torch_dtype(card.dtype), card.settings.quantize == "int8")
    if products is None:
        return card, parts
    shared = replace(card, settings=card.settings.but(pack_weights=False))
    return shared, (pack_part(part, products) for part in parts)


def build_engine(
    card: ModelCard,
    parts: Iterable[Part],
    executor: Executor | None = None,
    *,
    replicas_here: int = 1,
) -> Engine:
    """An engine that has generated once. The parts are not needed if an executor holds them.

    On a GPU, call it on the thread that will step the engine: CUDA graphs are recorded here.
    """
    executor = executor or build_executor(
        card.config, parts, torch_dtype(card.dtype), card.settings, replicas_here=replicas_here
    )
    engine = Engine(card, executor)
    engine.warm_up()
    return engine


def _paths(source: str) -> tuple[str, ...]:
    place = on_disk(source)
    return (os.path.normpath(place.absolute()), str(place.resolve())) if place else ()


def _prepared(card: ModelCard, parts: Iterator[Part]) -> Iterator[Part]:
    config, int8 = card.config, card.settings.quantize == "int8"
    for name in ["the embedding", *(f"layer {n}" for n in range(config.layers)), "the head"]:
        yield prepare_part(next(parts), name, config, card.device, torch_dtype(card.dtype), int8)
