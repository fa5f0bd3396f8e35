"""Where the served adapters are, by name. It needs no torch."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from serve_app.checkpoints.sources.folders import on_disk
from serve_app.errors import SettingsError
from serve_app.settings.engine import EngineSettings

CONFIG_FILE = "adapter_config.json"
Stamp = tuple[tuple[str, int, int, int], ...]
_NAMED = re.compile(r"([^=/]+)=(.+)")


def listed_adapters(settings: EngineSettings) -> dict[str, str]:
    sources: dict[str, str] = {}
    for entry in settings.adapters:
        # Folders that trainers name after their settings, like lr=0.1, are no NAME=SOURCE.
        if (named := _NAMED.fullmatch(entry)) and not on_disk(entry):
            name, source = named.groups()
        else:
            name, source = PurePath(os.path.normpath(on_disk(entry) or entry)).name, entry
        if not (name and name.isprintable()) or name in sources:
            problem = (
                f"two are named {name}" if name in sources else f"{entry!r} has no usable name"
            )
            raise SettingsError(f"adapters: {problem}; give each as NAME=SOURCE")
        sources[name] = source
    return sources


class AdapterFolder:
    """Each folder within it is an adapter. A client's name is only ever compared with theirs."""

    def __init__(self, name: str, working_folder: str = ".") -> None:
        self.path = Path(working_folder, Path(name).expanduser())

    def check(self) -> None:
        if not self.path.is_dir():
            raise SettingsError(f"adapters_dir: {self.path} is not a folder")
        if (self.path / CONFIG_FILE).exists():
            raise SettingsError(
                f"adapters_dir: {self.path} is itself an adapter; list it in adapters"
            )

    def sources(self) -> dict[str, str]:
        with suppress(OSError):
            found = sorted(path.parent for path in self.path.glob(f"*/{CONFIG_FILE}"))
            shown = (path for path in found if path.name.isprintable() and path.name[0] != ".")
            return {path.name: str(path) for path in shown}
        return {}


def stamp_of(source: str) -> Stamp:
    """Changes whenever one of its files does."""
    with suppress(OSError):
        files = ((path.name, path.stat()) for path in sorted(Path(source).iterdir()))
        return tuple((name, file.st_ino, file.st_size, file.st_ctime_ns) for name, file in files)
    return ()
