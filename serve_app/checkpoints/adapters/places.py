"""Maps the names of served adapters to their sources. This imports no torch."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from serve_app.checkpoints.sources.folders import TRAINERS_CHECKPOINT, on_disk
from serve_app.checkpoints.sources.runs import within_run
from serve_app.errors import CheckpointError, SettingsError
from serve_app.settings.engine import EngineSettings

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NAMED = re.compile(r"([^=/]+)=(.+)")


def listed_adapters(settings: EngineSettings) -> dict[str, str]:
    """Map each name in the `adapters` setting to its source."""
    sources: dict[str, str] = {}
    for entry in settings.adapters:
        # An existing folder with a name like lr=0.1 is a path, not NAME=SOURCE.
        if (named := _NAMED.fullmatch(entry)) and not on_disk(entry):
            name, source = named.groups()
        else:
            name = PurePath(os.path.normpath(on_disk(entry) or entry)).name
            source = entry
        if not (name and name.isprintable()) or name in sources:
            problem = (
                f"two are named {name}" if name in sources else f"{entry!r} has no usable name"
            )
            raise SettingsError(f"adapters: {problem}; give each as NAME=SOURCE")
        sources[name] = source
    return sources


class AdapterFolder:
    """The folder `adapters_dir`, in which each subfolder is an adapter.

    A name from a client is used in a path only if it equals a listed subfolder's name.
    """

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
        """Map name to path for each subfolder that holds an adapter, or a training run of one."""
        return {path.name: str(path) for path in self._folders() if _has_adapter(path)}

    def problems(self) -> dict[str, str]:
        """Map the name of each subfolder that does not hold exactly one adapter to the reason."""
        return {path.name: problem for path in self._folders() if (problem := _problem(path))}

    def source_of(self, name: str) -> str | None:
        """Return the path of the subfolder with this name, whatever it holds."""
        path = self.path / name
        return str(path) if name in self._names() and not _is_file(path) else None

    def _folders(self) -> list[Path]:
        """Return every entry that is not a file, including broken links."""
        return [self.path / name for name in self._names() if not _is_file(self.path / name)]

    def _names(self) -> list[str]:
        with suppress(OSError):
            names = sorted(path.name for path in self.path.iterdir())
            return [n for n in names if n.isprintable() and n[0] != "." and n != "lost+found"]
        return []


def _has_adapter(folder: Path) -> bool:
    with suppress(CheckpointError):
        return _is_file(within_run(folder) / CONFIG_FILE)
    return False


def _problem(folder: Path) -> str | None:
    name = folder.name
    try:
        folder = within_run(folder)
        inside = sorted(entry.name for entry in folder.iterdir())
    except CheckpointError as error:
        return str(error).replace(f"{folder.parent}/", "")
    except OSError as error:
        return f"{name} cannot be read as a folder: {error.strerror}"
    nested = [one for one in inside if _is_file(folder / one / CONFIG_FILE)]
    if CONFIG_FILE in inside:
        nested = [one for one in nested if not TRAINERS_CHECKPOINT.fullmatch(one)]
    if nested:
        inner = f"{name}/{nested[0]}"
        return f"the adapter in {inner!r} is nested, so it is not served. Put it in place of {name}"
    if CONFIG_FILE not in inside:
        return f"{name} has no {CONFIG_FILE}"
    if set(WEIGHT_FILES).isdisjoint(inside):
        return f"{name} has no {' or '.join(WEIGHT_FILES)}"
    return None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises without permission)
