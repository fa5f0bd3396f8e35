"""Caches quantised ("rounded") weights on disk, so that the next start need not quantise them."""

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
"""The size below which a model is not cached, since quantising it is about as fast as reading
it."""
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
_WRITE_ERRORS = (OSError, RuntimeError, CheckpointError)
"""The errors that mean that the cache could not be written. torch reports a full disk as a
RuntimeError."""


class RoundedCache:
    """The cached quantised weights of one model.

    The key covers the model's files, the settings that affect quantisation, and our source code.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = EngineSettings(**settings.model_dump(include=_DECIDING))
        self._folder = self._locate()

    @classmethod
    def of(cls, settings: EngineSettings) -> "RoundedCache | None":
        """Return the entry for these settings, or None if nothing is to be cached.

        Call this before opening the checkpoint, so that any later change of its files is noticed.
        """
        if settings.quantize != "none" and settings.cache_rounded:
            with suppress(CheckpointError):  # Opening the checkpoint will report the error.
                return cls(settings)
        return None

    def parts(self, config: ModelConfig, rounding: Iterator[Part]) -> Iterator[Part]:
        """Yield the quantised embedding, layers and LM head, from the cache if it is intact.

        Otherwise they come from `rounding`, a lazy iterator that quantises them, and are saved on
        the way. A small model is never cached.
        """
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
        """Verify and memory-map every cached file. Return nothing if any is damaged."""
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
        """Yield each item of `rounding`, and save it. A failure to save is logged, not raised."""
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
        """Delete the least recently used entries, leaving room for one more."""
        entries = sorted(
            self._folder.parent.glob("[!.]*"), key=lambda entry: -entry.stat().st_mtime
        )
        for entry in entries[MODELS_KEPT - 1 :]:
            shutil.rmtree(entry, ignore_errors=True)


def _is_intact(file: Path) -> bool:
    """Verify the checksums in a file that torch saved, which torch.load does not do."""
    with suppress(CheckpointError), reading(file), zipfile.ZipFile(file) as archive:
        return archive.testzip() is None
    return False
