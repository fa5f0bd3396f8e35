"""Opens a draft model, and checks that it suits the model that it drafts for."""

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
    """The one that the model's settings name, if any."""
    if not (source := info.settings.draft_model):
        return None
    name = public_name(source)
    checkpoint = open_checkpoint(source, as_draft=True)
    for model, config in ((info.name, info.config), (name, checkpoint.config)):
        if not config.has_lm_head:
            raise SettingsError(f"draft_model: {model} has no LM head, so it generates nothing")
    if _vocabulary(checkpoint.tokenizer_json) != _vocabulary(info.tokenizer_json):
        raise SettingsError(
            f"draft_model: {name} has another tokenizer than {info.name}. GPT-J's is that of "
            "EleutherAI/gpt-neo-125m, and Pythia's that of EleutherAI/pythia-14m"
        )
    config = replace(checkpoint.config, context=min(checkpoint.config.context, DRAFT_CONTEXT))
    # Its mistakes only cost time, and on a CPU its bytes are what it costs.
    scheme: Quantization = "int8" if info.device == "cpu" else "none"

    def prepared(part: Part) -> Part:
        if isinstance(part, Head) and part.output:
            part = replace(part, output=_head(part.output, info.config.vocab_size))
        return prepare_part(part, name, config, info.device, torch.float16, scheme)

    parts = tuple(map(prepared, checkpoint.parts()))
    return DraftWeights(name, config, info.device, parts, checkpoint.layout == GPT_NEO)


def _head(output: Matrix, rows: int) -> Matrix:
    """With no row that the model lacks, and less what all rows share.

    That changes no pick, but a small model's rows share so much that int8 would blur the rest.
    """
    output = next(output.slices(rows))
    if output.scale is not None:
        return output
    weight = output.weight.float()
    return replace(output, weight=weight - weight.mean(0))


def _vocabulary(tokenizer_json: str) -> object:
    """Without added tokens, in which a fine-tune may differ."""
    return json.loads(tokenizer_json)["model"].get("vocab")
