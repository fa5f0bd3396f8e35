"""Opens a draft model for speculative decoding, and checks that it suits the main model."""

import json
from dataclasses import replace

import torch

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.layouts.configs import GPT_NEO
from serve_app.errors import SettingsError
from serve_app.model.draft import DRAFT_CONTEXT, DraftWeights
from serve_app.model.precision import prepare_part
from serve_app.model.weights import Head, Matrix, Part
from serve_app.protocol.model_info import ModelInfo
from serve_app.settings.engine import Quantization
from serve_app.settings.resolve import public_name


def read_draft(info: ModelInfo) -> DraftWeights | None:
    """Read the draft model that the settings name, or return None if they name none."""
    if not (source := info.settings.draft_model):
        return None
    name = public_name(source)
    checkpoint = open_checkpoint(source, as_draft=True)
    for model, config in ((info.name, info.config), (name, checkpoint.config)):
        if not config.has_lm_head:
            raise SettingsError(f"draft_model: {model} has no LM head, so it generates nothing")
    if _vocabulary(checkpoint.tokenizer_json) != _vocabulary(info.tokenizer_json):
        raise SettingsError(
            f"draft_model: {name} has another tokenizer than {info.name}. Use "
            "EleutherAI/gpt-neo-125m for GPT-J, or EleutherAI/pythia-14m for Pythia"
        )
    config = replace(checkpoint.config, context=min(checkpoint.config.context, DRAFT_CONTEXT))
    # A draft's mistakes cost only time, and on a CPU its speed depends on its size in bytes.
    scheme: Quantization = "int8" if info.device == "cpu" else "none"

    def prepared(part: Part) -> Part:
        if isinstance(part, Head) and part.output:
            part = replace(part, output=_head(part.output, info.config.vocab_size))
        return prepare_part(part, name, config, info.device, torch.float16, scheme)

    parts = tuple(map(prepared, checkpoint.parts()))
    return DraftWeights(name, config, info.device, parts, checkpoint.layout == GPT_NEO)


def _head(output: Matrix, rows: int) -> Matrix:
    """Cut a draft's LM head to the main model's vocabulary, and subtract its mean row.

    Subtracting changes no chosen token. A small model's rows have so much in common that int8 would
    otherwise blur their differences.
    """
    output = next(output.slices(rows))
    if output.scale is not None:
        return output
    weight = output.weight.float()
    return replace(output, weight=weight - weight.mean(0))


def _vocabulary(tokenizer_json: str) -> object:
    """Return a tokenizer's vocabulary without its added tokens, in which fine-tunes may differ."""
    return json.loads(tokenizer_json)["model"].get("vocab")
