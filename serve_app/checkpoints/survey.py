"""Every fault of a checkpoint that shows without torch, and with no weights read or downloaded."""

from contextlib import suppress
from pathlib import Path

from serve_app.checkpoints.adapters.places import CONFIG_FILE, AdapterFolder, listed_adapters
from serve_app.checkpoints.formats.files import read_magic
from serve_app.checkpoints.layouts import configs
from serve_app.checkpoints.sources.folders import ARCHIVE, URL, Folder, locate, open_folder
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.settings.engine import EngineSettings

_READ_BYTES = 1 << 20
_WITHOUT_CONFIG = ("shard_*", "step_*", "params", configs.SPLIT_INDEX)


def survey(settings: EngineSettings) -> ModelConfig | None:
    """The model's shape, unless only its weights or its archive can tell."""
    named = [("soft prompt", path) for path in settings.soft_prompts]
    for kind, path in [*named, ("training JSON", settings.training_config)]:
        if path and not Path(path).expanduser().exists():
            raise CheckpointError(f"The {kind} {path} does not exist")
    for source in filter(None, [settings.lora, *listed_adapters(settings).values()]):
        if not open_folder(source).find(CONFIG_FILE):
            raise CheckpointError(f"{source} has no {CONFIG_FILE}. Give a folder saved by PEFT")
    if settings.adapters_dir:
        AdapterFolder(settings.adapters_dir).check()
    if settings.chat_template:
        from serve_app.checkpoints.chat import chosen_format  # Slow to import, and seldom needed.

        chosen_format(settings.chat_template)
    if settings.tokenizer:
        open_folder(settings.tokenizer).find("tokenizer.json", "vocab.json")
    if URL.match(source := str(settings.model)):
        return None
    place = locate(source, settings.revision)
    return configs.read_config(place).config if isinstance(place, Folder) else _on_disk(place)


def read_ahead(settings: EngineSettings, most_bytes: int) -> None:
    """Bring weights that are on this machine into the page cache, so that converting finds them."""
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
    folder = Folder(path if path.is_dir() else path.parent)
    unconfigured = any(any(folder.path.glob(pattern)) for pattern in _WITHOUT_CONFIG)
    if unconfigured or (path.is_file() and ARCHIVE.search(path.name)):
        return None
    if path.is_file():
        read_magic(path)
    config = configs.read_config(folder).config
    if path.is_dir() and not folder.find(*configs.WEIGHT_FILES):
        configs.refuse_folder(folder, "weights")
    return config
