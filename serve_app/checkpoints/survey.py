"""Checks a checkpoint before a start, without importing torch or reading or downloading weights."""

import re
from contextlib import suppress
from pathlib import Path

from serve_app.checkpoints.adapters.places import CONFIG_FILE, AdapterFolder, listed_adapters
from serve_app.checkpoints.formats.ggml_header import is_ggml, read_ggml_header
from serve_app.checkpoints.layouts import configs
from serve_app.checkpoints.sources.folders import ARCHIVE, BUCKET, URL, Folder, on_disk
from serve_app.checkpoints.sources.locating import locate, open_folder, peek
from serve_app.checkpoints.vector_files import vector_files
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.settings.engine import EngineSettings, Quantization

_READ_BYTES = 1 << 20
_FOUR_BITS = re.compile(r"4[-_]?bit|q4_[01]", re.IGNORECASE)
_WITHOUT_CONFIG = ("shard_*", "step_*", "params", configs.SPLIT_INDEX)


def survey(settings: EngineSettings) -> ModelConfig | None:
    """Check the sources that the settings name, and return the model's shape.

    Return None if the shape cannot be known without the weights or the archive.
    """
    named = [("soft prompt", path) for path in settings.soft_prompts]
    for kind, path in [*named, ("training JSON", settings.training_config)]:
        if path and not Path(path).expanduser().exists():
            raise CheckpointError(f"The {kind} {path} does not exist")
    for source in filter(None, [settings.lora, *listed_adapters(settings).values()]):
        if not open_folder(source).find(CONFIG_FILE):
            raise CheckpointError(f"{source} has no {CONFIG_FILE}. Give a folder saved by PEFT")
    vector_files(settings.vectors)
    if settings.adapters_dir:
        AdapterFolder(settings.adapters_dir).check()
    if settings.chat_template:
        from serve_app.checkpoints.chat import chosen_format  # Slow to import, and seldom needed.

        chosen_format(settings.chat_template)
    if settings.tokenizer:
        open_folder(settings.tokenizer).find("tokenizer.json", "vocab.json")
    if URL.match(source := str(settings.model)) or BUCKET.match(source):
        return None
    if ARCHIVE.search(source) and not on_disk(source):
        peek(source, settings.revision)
        return None
    place = locate(source, settings.revision)
    if not isinstance(place, Folder):
        return _on_disk(place)
    if place.chosen:  # The named file may be ggml, to which no config.json applies.
        return None
    only_ggml = not place.find("config.json") and configs.named_weights(place)
    return None if only_ggml else configs.read_config(place).config


def stored_quantization(settings: EngineSettings) -> Quantization:
    """Predict the quantisation in which a model is served when `quantize` is not set."""
    place = locate(str(settings.model), settings.revision)
    folder, file = (place, None) if isinstance(place, Folder) else _folder_and_file(place)
    if settings.lora:
        return "none"
    if not (file or any(map(folder.local, configs.WEIGHT_FILES))):
        with suppress(CheckpointError):
            file = Path(str(folder), *filter(None, [configs.named_weights(folder)]))
    if file and file.is_file() and is_ggml(file):
        return "int4" if read_ggml_header(file).four_bits else "none"
    declared = configs.read_config(folder)
    if declared.gptq:
        return "int4" if declared.gptq.four_bits_in_order else "none"
    return "int4" if file and _FOUR_BITS.search(file.name) else declared.quantized


def read_ahead(settings: EngineSettings, most_bytes: int) -> None:
    """Read local weight files into the page cache, so that loading them later is faster."""
    with suppress(OSError, CheckpointError):
        place = locate(str(settings.model), settings.revision)
        if isinstance(place, Folder):
            if (config := place.local("config.json")) is None:
                return
            place = config.parent
        kinds = (sorted(place.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))
        buffer = bytearray(_READ_BYTES)
        for path in next(filter(None, kinds), [place]):
            with path.open("rb", buffering=0) as file:
                while most_bytes > 0 and (count := file.readinto(buffer)):
                    most_bytes -= count


def _on_disk(path: Path) -> ModelConfig | None:
    folder, file = _folder_and_file(path)
    unconfigured = any(any(folder.path.glob(pattern)) for pattern in _WITHOUT_CONFIG)
    if unconfigured or (path.is_file() and ARCHIVE.search(path.name)):
        return None
    if not (ggml := configs.find_ggml(folder, file)):
        config = configs.read_config(folder).config
        if not is_ggml(ggml := file or configs.find_weights(folder)):
            return config
    return read_ggml_header(ggml).config


def _folder_and_file(path: Path) -> tuple[Folder, Path | None]:
    if path.is_dir():
        return Folder(path), None
    return Folder(path.parent), None if path.name == "config.json" else path
