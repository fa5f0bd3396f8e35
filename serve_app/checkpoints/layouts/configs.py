"""What a folder's config.json declares. It needs no torch, so a start can ask before Ray is up."""

from typing import NamedTuple, NoReturn

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.files import GGML_ADVICE
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B, ROTARY_BASE, ModelConfig

GPTJ, PYTHIA, FINETUNEANON = "Hugging Face GPT-J", "Pythia", "finetuneanon"
SPLIT_INDEX = "m.pt"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    SPLIT_INDEX,
)


class Declaration(NamedTuple):
    layout: str
    config: ModelConfig
    fields: Fields


def read_config(folder: Folder) -> Declaration:
    fields = Fields.read(folder.find("config.json") or refuse_folder(folder, "config.json"))
    if fields.get("quantization_config"):
        method = fields.section("quantization_config").get("quant_method", "bitsandbytes")
        raise CheckpointError(
            f"{folder} is quantised with {method}, which is not supported. Use the model's "
            "16- or 32-bit weights; quantize=int8 then serves them in 8 bits"
        )
    kind = fields.get("model_type")
    if kind == "gptj":
        return Declaration(GPTJ, _gptj(fields), fields)
    if kind == "gpt_neox":
        return Declaration(PYTHIA, _pythia(fields), fields)
    if not (kind in ("gpt_neo", None) and fields.get("jax") and fields.get("rotary")):
        fields.refuse("model_type", "the only architectures supported are GPT-J and Pythia")
    return Declaration(FINETUNEANON, _finetuneanon(fields), fields)


def refuse_folder(folder: Folder, lacking: str) -> NoReturn:
    names = folder.names()
    if ggml := [name for name in names if name.lower().endswith(".gguf") or "ggml" in name.lower()]:
        raise CheckpointError(f"{ggml[0]} in {folder} {GGML_ADVICE}")
    if "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} is a PEFT adapter, not a whole model. Name its base model, and give the "
            "adapter as lora, adapters or soft_prompts"
        )
    raise CheckpointError(
        f"{folder} has no {lacking}. A model needs a config.json and one of "
        f"{', '.join(WEIGHT_FILES)}, or mesh-transformer-jax's shard_0 folder"
    )


def _gptj(fields: Fields) -> ModelConfig:
    """Absent fields have GPT-J-6B's values, as they do in transformers."""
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


def _pythia(fields: Fields) -> ModelConfig:
    rope = fields.section("rope_parameters")
    fields.require("use_parallel_residual", True)
    fields.require("attention_bias", True)
    fields.require("rope_scaling", None)
    fields.require("rotary_emb_base", ROTARY_BASE)
    fields.require("rope_theta", ROTARY_BASE)
    rope.require("rope_theta", ROTARY_BASE)
    rope.require("rope_type", "default")
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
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
    width, heads = fields.count("hidden_size"), fields.count("num_heads")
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
