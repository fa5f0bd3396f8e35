"""Keeps the weights that a start has rounded, so that the next start need not round them again."""

import logging
import pickle
import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from serve_app.checkpoints.formats.files import reading
from serve_app.checkpoints.identity import identify, identify_code
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.cache import cache_path
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import public_name

logger = logging.getLogger(__name__)

FEWEST_PARAMETERS = 10**8
"""A smaller model is rounded about as fast as it is read."""
MODELS_KEPT = 3
_DECIDING = {
    "model",
    "revision",
    "tokenizer",
    "lora",
    "training_config",
    "device",
    "dtype",
    "quantize",
}
_SPARE_DISK_BYTES = 2 * 10**9
_WRITE_ERRORS = (OSError, RuntimeError, CheckpointError)  # torch reports a full disk as the second.


class RoundedCache:
    """The entry for one model's files, the settings that decide its rounding, and our own code."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = EngineSettings(**settings.model_dump(include=_DECIDING))
        self._folder = self._locate()

    @classmethod
    def of(cls, settings: EngineSettings) -> "RoundedCache | None":
        """Call it before the checkpoint is opened, so that any later change is noticed."""
        if settings.quantize != "none" and settings.cache_rounded:
            with suppress(CheckpointError):  # Opening it will say what is wrong.
                return cls(settings)
        return None

    def parts(self, config: ModelConfig, rounding: Iterator[Part]) -> Iterator[Part]:
        """The kept ones if there are any, or else those of `rounding`, which are then kept."""
        if config.parameters < FEWEST_PARAMETERS:
            yield from rounding
        elif kept := self._read(config):
            logger.info("Using the weights that an earlier start rounded, in %s", self._folder)
            while kept:
                yield kept.popleft()
        else:
            yield from self._written(config, rounding)

    def _locate(self) -> Path:
        given = self._settings
        facts = [public_name(str(given.model)), given.device, given.dtype, given.quantize]
        return cache_path("rounded", ascii([*facts, identify(given), identify_code()]))

    def _read(self, config: ModelConfig) -> deque[Part]:
        """All are verified and mapped, so that a damaged file is found before any part is used."""
        files = [self._folder / f"{index}.pt" for index in range(config.layers + 2)]
        with ThreadPoolExecutor() as threads:
            if not all(threads.map(_is_intact, files)):
                return deque()
        try:
            with torch.serialization.safe_globals([Embedding, Layer, Head, Matrix, Norm]):
                parts = deque(torch.load(file, mmap=True, weights_only=True) for file in files)
        except (OSError, RuntimeError, pickle.UnpicklingError):
            return deque()
        with suppress(OSError):
            self._folder.touch()
        return parts

    def _written(self, config: ModelConfig, rounding: Iterator[Part]) -> Iterator[Part]:
        """A start never fails for want of this cache."""
        unsent: list[Part] = []
        is_rounding = False
        try:
            self._make_room()
            with atomic_folder(self._folder, overwrite=True) as folder:
                size = config.weight_bytes(2, self._settings.quantize)
                check_space(folder, size + _SPARE_DISK_BYTES, "The cache")
                for index in range(config.layers + 2):
                    is_rounding = True
                    unsent.append(next(rounding))
                    is_rounding = False
                    torch.save(unsent[0], folder / f"{index}.pt")
                    yield unsent.pop()
                if self._locate() != self._folder:
                    raise CheckpointError("the model's files changed while they were read")
        except _WRITE_ERRORS as error:
            if is_rounding:
                raise
            logger.info("The rounded weights are not kept for the next start: %s", error)
        yield from unsent
        yield from rounding

    def _make_room(self) -> None:
        entries = sorted(
            self._folder.parent.glob("[!.]*"), key=lambda entry: -entry.stat().st_mtime
        )
        for entry in entries[MODELS_KEPT - 1 :]:
            shutil.rmtree(entry, ignore_errors=True)


def _is_intact(file: Path) -> bool:
    """torch saves a zip archive with a checksum for each tensor, and loads it without checking."""
    with suppress(CheckpointError), reading(file), zipfile.ZipFile(file) as archive:
        return archive.testzip() is None
    return False
