"""Reads the config and the tensors of a folder that PEFT saved."""

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.stored import Tensors
from serve_app.checkpoints.formats.tensor_files import TensorFiles
from serve_app.checkpoints.layouts.wrappers import without_wrappers
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_adapter(folder: Folder, peft_type: str) -> tuple[Fields, Tensors]:
    if (config := folder.find("adapter_config.json")) is None:
        raise CheckpointError(f"{folder} has no adapter_config.json. Give a folder saved by PEFT")
    fields = Fields.read(config)
    if fields.get("peft_type") != peft_type:
        fields.refuse(
            "peft_type", "lora and adapters take LORA adapters, and soft_prompts PROMPT_TUNING ones"
        )
    if (file := folder.find(*_WEIGHT_FILES)) is None:
        raise CheckpointError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}. Copy it there")
    return fields, without_wrappers(TensorFiles().list(file), file)
