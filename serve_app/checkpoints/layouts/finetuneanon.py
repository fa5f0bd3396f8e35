"""GPT-J stored as a variant of GPT-Neo, whole or with a file for each tensor."""

import re
from pathlib import Path, PureWindowsPath

from serve_app.checkpoints.fields import Fields
from serve_app.checkpoints.files import TensorFiles
from serve_app.checkpoints.folders import Folder
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.stored import Tensors, Weights
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig

LAYOUT = "finetuneanon"
SPLIT_INDEX = "m.pt"
_RENAMED = {
    ".attn.attention.": ".attn.",
    ".mlp.c_fc.": ".mlp.fc_in.",
    ".mlp.c_proj.": ".mlp.fc_out.",
}
_BUFFER = re.compile(r"\.attn\.attention\.(sin|cos)$")


def read_config(fields: Fields) -> ModelConfig:
    if "local" in str([fields.get("attention_layers"), fields.get("attention_types")]):
        raise CheckpointError(f"{fields.where} asks for local attention, which GPT-J does not have")
    width, heads = fields.count("hidden_size"), fields.count("num_heads")
    config = ModelConfig(
        vocab_size=fields.count("vocab_size", gptj.GPTJ_6B.vocab_size),
        width=width,
        layers=fields.count("num_layers"),
        heads=heads,
        inner=fields.count("intermediate_size", 4 * width),
        rotary_dim=fields.count("rotary_dim", width // heads),
        context=fields.count("max_position_embeddings", gptj.GPTJ_6B.context),
        eos_token_id=fields.end_token(),
        activation=fields.activation("activation_function", "gelu_new"),
        norm_eps=fields.number("layer_norm_epsilon", gptj.GPTJ_6B.norm_eps),
    )
    return fields.checked(config)


def rename(name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


def read_weights(fields: Fields, tensors: Tensors, where: object) -> Weights:
    return gptj.as_weights(LAYOUT, read_config(fields), _renamed(tensors), where)


def read_unconfigured(folder: Folder, index: Path) -> Weights:
    """The usual scripts keep GPT-J-6B's config in their code, and write only the tensors."""
    tensors = _renamed(list_split(folder, index))
    embedding = tensors.get(gptj.EMBEDDING)
    if embedding is None or embedding.shape != gptj.shapes(gptj.GPTJ_6B)[gptj.EMBEDDING]:
        raise CheckpointError(
            f"{folder} has no config.json, and is not of GPT-J-6B's shape. Save its config there"
        )
    return gptj.as_weights(LAYOUT, gptj.GPTJ_6B, tensors, index)


def _renamed(tensors: Tensors) -> Tensors:
    return {rename(name): stored for name, stored in tensors.items() if not _BUFFER.search(name)}


def list_split(folder: Folder, index: Path) -> Tensors:
    files = TensorFiles()
    paths = files.unpickle(index)
    if not isinstance(paths, dict) or not all(isinstance(path, str) for path in paths.values()):
        raise CheckpointError(f"{index} must map each tensor's name to a file name")
    tensors = {}
    for name, written in paths.items():
        # The paths are those of the machine that wrote them, which may have run Windows.
        base_name = PureWindowsPath(written).name
        if (path := folder.find(base_name)) is None:
            raise CheckpointError(
                f"{folder} lacks {base_name}, which holds {name}. Copy it next to {SPLIT_INDEX}"
            )
        tensors[str(name)] = files.entry(path, name)
    return tensors
