"""Folders with a config.json: which layout they hold, and in which files."""

from pathlib import Path
from typing import NoReturn, Protocol

from serve_app.checkpoints.fields import Fields
from serve_app.checkpoints.files import GGML_ADVICE, TensorFiles, escapes, read_json, read_magic
from serve_app.checkpoints.folders import Folder
from serve_app.checkpoints.layouts import finetuneanon, gptj, pythia
from serve_app.checkpoints.stored import Tensors, Weights, some
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    finetuneanon.SPLIT_INDEX,
)


class Layout(Protocol):
    LAYOUT: str

    def read_config(self, fields: Fields) -> ModelConfig: ...

    def read_weights(self, fields: Fields, tensors: Tensors, where: object) -> Weights: ...


def read_pretrained(folder: Folder, file: Path | None) -> Weights:
    """`file` stands in for the folder's usual weights file."""
    if file:
        read_magic(file)
    if (index := folder.local(finetuneanon.SPLIT_INDEX)) and not folder.find("config.json"):
        return finetuneanon.read_unconfigured(folder, index)
    layout, fields = read_layout(folder)
    layout.read_config(fields)  # Refuse a bad config before a long download.
    file = file or folder.find(*WEIGHT_FILES) or _refuse_folder(folder, "weights")
    return layout.read_weights(fields, _list_tensors(folder, file), file)


def read_layout(folder: Folder) -> tuple[Layout, Fields]:
    path = folder.find("config.json") or _refuse_folder(folder, "config.json")
    fields = Fields.read(path)
    if fields.get("quantization_config"):
        method = fields.section("quantization_config").get("quant_method", "bitsandbytes")
        raise CheckpointError(
            f"{folder} is quantised with {method}, which is not supported. Use the model's "
            "16- or 32-bit weights; quantize=int8 then serves them in 8 bits"
        )
    kind = fields.get("model_type")
    if kind == "gptj":
        return gptj, fields
    if kind == "gpt_neox":
        return pythia, fields
    if not (kind in ("gpt_neo", None) and fields.get("jax") and fields.get("rotary")):
        fields.refuse("model_type", "the only architectures supported are GPT-J and Pythia")
    return finetuneanon, fields


def weights_at_hand(folder: Folder) -> bool:
    """Whether the weights can be listed without downloading any."""
    file = next(filter(None, map(folder.local, WEIGHT_FILES)), None)
    if file is None or not file.name.endswith(".index.json"):
        return file is not None
    return all(map(folder.local, _shard_names(file)))


def _list_tensors(folder: Folder, file: Path) -> Tensors:
    if file.name == finetuneanon.SPLIT_INDEX:
        return finetuneanon.list_split(folder, file)
    files = TensorFiles()
    if not file.name.endswith(".index.json"):
        return files.list(file)
    tensors: Tensors = {}
    for name in _shard_names(file):
        if (shard := folder.find(name)) is None:
            raise CheckpointError(f"{folder} lacks {name}, which {file.name} lists. Copy it there")
        found = files.list(shard)
        if repeated := [tensor for tensor in found if tensor in tensors]:
            raise CheckpointError(
                f"{shard} repeats {some(repeated)} from another shard. "
                "The folder may mix two checkpoints: download or copy it again"
            )
        tensors |= found
    return tensors


def _shard_names(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names")
    shards = sorted(set(names.values()))
    for name in shards:
        if escapes(name):
            raise CheckpointError(f"{index} points outside its folder, to {name}, so it is refused")
    return shards


def _refuse_folder(folder: Folder, lacking: str) -> NoReturn:
    names = folder.names()
    if ggml := [name for name in names if name.lower().endswith(".gguf") or "ggml" in name.lower()]:
        raise CheckpointError(f"{ggml[0]} in {folder} {GGML_ADVICE}")
    if "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} is a PEFT adapter, not a whole model. Name its base model, and give the "
            "adapter as lora or soft_prompts"
        )
    raise CheckpointError(
        f"{folder} has no {lacking}. A model needs a config.json and one of "
        f"{', '.join(WEIGHT_FILES)}, or mesh-transformer-jax's shard_0 folder"
    )
