"""Reads a folder's config.json and finds its weight files.

This imports no torch, so a start can check a model quickly before Ray is up.
"""

import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.files import (
    GGUF_ADVICE,
    UNQUANTISED_ADVICE,
    escapes,
    read_json,
    some,
)
from serve_app.checkpoints.formats.ggml_header import is_ggml
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B, ROTARY_BASE, ModelConfig
from serve_app.settings.engine import Quantization

GPTJ = "Hugging Face GPT-J"
CODEGEN = "CodeGen"
PYTHIA = "Pythia"
FINETUNEANON = "finetuneanon"
GPT_NEO = "GPT-Neo"
GGML = "ggml GPT-J"
QUANTISED = "quantised by gptj convert"
OWN_TYPE = "gptj-serve"
"""The model_type of our quantised folders. As "gptj", transformers would load random weights."""
OWN_VERSION = 1
"""The format version of our quantised folders."""
CODEGEN_GROUPS = 4
"""CodeGen packs q, k and v by groups of heads, one for each TPU core that it was trained on."""
SPLIT_INDEX = "m.pt"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    SPLIT_INDEX,
)


_NAMED_WEIGHTS = re.compile(
    r".*(ggml|gptq|\d[-_]?bit|q\d_[01]|f16|f32).*\.(safetensors|pt|bin)", re.IGNORECASE
)


class GptqSettings(NamedTuple):
    format: str
    four_bits_in_order: bool
    symmetric: bool


class Declaration(NamedTuple):
    """What a config.json declares: the layout, the model's shape and any quantisation."""

    layout: str
    config: ModelConfig
    fields: Fields
    quantized: Quantization = "none"
    gptq: GptqSettings | None = None


def read_config(folder: Folder, *, as_draft: bool = False) -> Declaration:
    fields = Fields.read(folder.find("config.json") or refuse_folder(folder, "config.json"))
    if as_draft and fields.get("model_type") == "gpt_neo" and not fields.get("rotary"):
        return Declaration(GPT_NEO, _gpt_neo(fields), fields)
    if fields.get("model_type") == OWN_TYPE:
        own = fields.section("quantization_config")
        if own.get("version") != OWN_VERSION:
            own.refuse("version", f"this release reads only {OWN_VERSION}. Upgrade gptj-serve")
        own.require("weights", "int4", "int8")
        return Declaration(QUANTISED, _gptj(fields), fields, own.get("weights", "int4"))
    gptq = _gptq_settings(fields.section("quantization_config"), folder)
    return _declared(fields, folder)._replace(gptq=gptq)


def with_gptq_file(declared: Declaration, folder: Folder) -> Declaration:
    """Add the GPTQ settings of quantize_config.json, where early quantisers saved them."""
    if declared.gptq or not (path := folder.find_optional("quantize_config.json")):
        return declared
    fields = Fields({"quant_method": "gptq"} | Fields.read(path).values, path)
    return declared._replace(gptq=_gptq_settings(fields, folder))


def _gptq_settings(fields: Fields, folder: Folder) -> GptqSettings | None:
    if not fields.values:
        return None
    method = str(fields.get("quant_method", "bitsandbytes")).lower()
    # GPTQModel writes `format`, where earlier quantisers wrote `checkpoint_format`.
    form = fields.get("checkpoint_format", fields.get("format", "gptq"))
    if fields.get("format", form) != form:
        fields.refuse("format", f"checkpoint_format says {form!s:.40}. Remove the wrong one")
    form = "marlin" if fields.get("is_marlin_format") else form
    if method != "gptq" or form not in ("gptq", "gptq_v2"):
        name = method if method != "gptq" else f"GPTQ in the format {form}"
        raise CheckpointError(
            f"{folder} is quantised with {name!s:.80}, which is not supported. {UNQUANTISED_ADVICE}"
        )
    shuffled = fields.get("desc_act") and fields.get("group_size") != -1
    return GptqSettings(form, fields.get("bits") == 4 and not shuffled, fields.get("sym") is True)


def find_weights(folder: Folder) -> Path:
    if folder.chosen:
        return folder.require(folder.chosen)
    found = folder.find(*WEIGHT_FILES) or folder.find(*filter(None, [named_weights(folder)]))
    return found or refuse_folder(folder, "weights")


def find_ggml(folder: Folder, given: Path | None) -> Path | None:
    """Return the ggml file that a source holds, if any. Such a file needs no config.json."""
    if folder.chosen:
        # Other names cannot be ggml files, so their config is checked before any download.
        if folder.chosen.endswith(".bin") and folder.chosen not in WEIGHT_FILES:
            given = folder.require(folder.chosen)
    elif given is None and not folder.find("config.json"):
        given = folder.find(*filter(None, [named_weights(folder)]))
    return given if given and is_ggml(given) else None


def named_weights(folder: Folder) -> str | None:
    """Return the weights file that a quantiser named after the model and its settings, if any."""
    names = [name for name in folder.names() if _NAMED_WEIGHTS.fullmatch(name)]
    stems = {name.rpartition(".")[0] for name in names}
    if len(stems) > 1:
        raise CheckpointError(
            f"{folder} has several weights files: {some(names)}. "
            f"Name one of them, as {folder}/{names[0]}"
        )
    return max(names, default=None)  # Prefers .safetensors to .pt, and .pt to .bin.


def shard_names(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names")
    shards = sorted(set(names.values()))
    for name in shards:
        if escapes(name):
            raise CheckpointError(f"{index} points outside its folder, to {name}, so it is refused")
    return shards


def _declared(fields: Fields, folder: Folder) -> Declaration:
    kind = fields.get("model_type")
    if kind == "gptj":
        return Declaration(GPTJ, _gptj(fields), fields)
    if kind == "codegen":
        return Declaration(CODEGEN, _codegen(fields), fields)
    if kind == "gpt_neox":
        return Declaration(PYTHIA, _pythia(fields), fields)
    if not (kind in ("gpt_neo", None) and fields.get("jax") and fields.get("rotary")):
        # The folder's name is what the user typed. A hub model's config is deep in the cache.
        Fields(fields.values, f"the config.json of {folder}").refuse(
            "model_type",
            "the only architectures supported are GPT-J, CodeGen and Pythia, "
            "and GPT-Neo as a draft_model",
        )
    return Declaration(FINETUNEANON, _finetuneanon(fields), fields)


def refuse_folder(folder: Folder, lacking: str) -> NoReturn:
    """Raise the error that best explains why a folder lacks a config or weights."""
    names = folder.names()
    if gguf := [name for name in names if name.lower().endswith(".gguf")]:
        raise CheckpointError(f"{gguf[0]} in {folder} {GGUF_ADVICE}")
    if "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} is a PEFT adapter, not a whole model. Name its base model, and give the "
            "adapter as lora, adapters or soft_prompts"
        )
    if lacking == "config.json" and "pytorch_model.bin" in names:
        raise CheckpointError(
            f"{folder} has no config.json. If a trainer such as trlX saved only the weights, "
            "copy the config.json of the model that it began with there"
        )
    raise CheckpointError(
        f"{folder} has no {lacking}. A model needs a config.json and one of "
        f"{', '.join(WEIGHT_FILES)}, or mesh-transformer-jax's shard_0 folder"
    )


def _gptj(fields: Fields) -> ModelConfig:
    """Read a GPT-J config. Missing fields have GPT-J-6B's values, as they do in transformers."""
    width = fields.count("n_embd", GPTJ_6B.width)
    heads = fields.count("n_head", GPTJ_6B.heads)
    whole_head = "rotary_dim" in fields.values
    config = ModelConfig(
        vocab_size=fields.count("vocab_size", GPTJ_6B.vocab_size),
        width=width,
        layers=fields.count("n_layer", GPTJ_6B.layers),
        heads=heads,
        inner=fields.count("n_inner", 4 * width),
        rotary_dim=fields.count("rotary_dim", width // heads if whole_head else GPTJ_6B.rotary_dim),
        context=fields.count("n_positions", GPTJ_6B.context),
        eos_token_id=fields.end_token(),
        activation=fields.activation("activation_function", "gelu_new"),
        norm_eps=fields.number("layer_norm_epsilon", GPTJ_6B.norm_eps),
    )
    return fields.checked(config)


def _codegen(fields: Fields) -> ModelConfig:
    """Read a CodeGen config, which has GPT-J's fields and defaults."""
    if fields.get("auto_map"):
        fields.refuse("auto_map", "a CodeGen with code of its own (CodeGen2) is not supported")
    config = _gptj(fields)
    if config.heads % CODEGEN_GROUPS:
        fields.refuse("n_head", f"CodeGen needs a multiple of {CODEGEN_GROUPS}")
    return config


def _pythia(fields: Fields) -> ModelConfig:
    rope = fields.section("rope_parameters")
    fields.require("use_parallel_residual", True)
    fields.require("attention_bias", True)
    fields.require("rope_scaling", None)
    fields.require("rotary_emb_base", ROTARY_BASE)
    fields.require("rope_theta", ROTARY_BASE)
    rope.require("rope_theta", ROTARY_BASE)
    rope.require("rope_type", "default")
    width = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    rotary_share = rope.number("partial_rotary_factor", fields.number("rotary_pct", 0.25))
    config = ModelConfig(
        vocab_size=fields.count("vocab_size"),
        width=width,
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        inner=fields.count("intermediate_size"),
        rotary_dim=int(width // heads * rotary_share),
        context=fields.count("max_position_embeddings", 2048),
        eos_token_id=fields.end_token(),
        activation=fields.activation("hidden_act", "gelu"),
        norm_eps=fields.number("layer_norm_eps", 1e-5),
    )
    return fields.checked(config)


def _finetuneanon(fields: Fields) -> ModelConfig:
    if "local" in str([fields.get("attention_layers"), fields.get("attention_types")]):
        raise CheckpointError(f"{fields.where} asks for local attention, which GPT-J does not have")
    width = fields.count("hidden_size")
    heads = fields.count("num_heads")
    config = ModelConfig(
        vocab_size=fields.count("vocab_size", GPTJ_6B.vocab_size),
        width=width,
        layers=fields.count("num_layers"),
        heads=heads,
        inner=fields.count("intermediate_size", 4 * width),
        rotary_dim=fields.count("rotary_dim", width // heads),
        context=fields.count("max_position_embeddings", GPTJ_6B.context),
        eos_token_id=fields.end_token(),
        activation=fields.activation("activation_function", "gelu_new"),
        norm_eps=fields.number("layer_norm_epsilon", GPTJ_6B.norm_eps),
    )
    return fields.checked(config)


def _gpt_neo(fields: Fields) -> ModelConfig:
    """Read a GPT-Neo config for a draft model.

    The context is cut to the local layers' window, within which they act like the global layers.
    """
    width = fields.count("hidden_size")
    positions = fields.count("max_position_embeddings", GPTJ_6B.context)
    config = ModelConfig(
        vocab_size=fields.count("vocab_size"),
        width=width,
        layers=fields.count("num_layers"),
        heads=fields.count("num_heads"),
        inner=fields.count("intermediate_size", 4 * width),
        rotary_dim=2,  # GPT-Neo has no rotary embedding: one pair is turned by an angle of zero.
        context=min(positions, fields.count("window_size", 256)),
        eos_token_id=fields.end_token(),
        activation=fields.activation("activation_function", "gelu_new"),
        norm_eps=fields.number("layer_norm_epsilon", GPTJ_6B.norm_eps),
    )
    return fields.checked(config)
