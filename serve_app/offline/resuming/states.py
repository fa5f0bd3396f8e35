"""The arrays of a job with --hidden-states, which are laid out first and then filled in place.

Every row's place is fixed before any row runs. So results may arrive in any order, a resumed job
writes only the rows that are left, and the finished array is never copied.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.checkpoints.formats.files import reading
from serve_app.errors import GptjError
from serve_app.offline.answering.results import Result, RowBundle

VERSION = 1
STATES_FILE = "states.npy"
OFFSETS_FILE = "offsets.npy"
ABOUT_FILE = "about.json"
_DTYPE = np.dtype("<f4")
_BUNDLE_BYTES = 4 * 2**20
_BYTES_PER_ENGINE = 256 * 2**20


def require_space(place: Path, needed: int) -> None:
    """Raise GptjError unless the disk of `place`, which need not exist, has `needed` bytes free."""
    folder = next(path for path in (place, *place.parents) if path.exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise GptjError(
            f"the hidden states need {needed / 1e6:,.0f} MB more, but the disk of {folder} has "
            f"{free / 1e6:,.0f} MB free. Make room, or ask for fewer --layers or --positions"
        )


def state_bytes(layers: int, positions: int, width: int) -> int:
    return layers * positions * width * _DTYPE.itemsize


def lay_out(folder: Path, counts: Iterable[int], width: int, about: dict[str, Any]) -> None:
    """Create the files for rows with these numbers of positions, at the layers in `about`.

    The states' file is sparse, so it takes disk space only as it is filled.
    """
    offsets = np.insert(np.fromiter(counts, "<i8").cumsum(), 0, 0)
    shape = (len(about["layers"]), int(offsets[-1]), width)
    require_space(folder, state_bytes(*shape))
    folder.mkdir(exist_ok=True)
    np.save(folder / OFFSETS_FILE, offsets)
    (folder / ABOUT_FILE).write_text(json.dumps({"version": VERSION} | about), encoding="utf-8")
    np.lib.format.open_memmap(folder / STATES_FILE, "w+", _DTYPE, shape)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


class StateFiles:
    """Writes rows' states into the files that `lay_out` made, and bounds those held in memory."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / STATES_FILE
        with reading(folder / OFFSETS_FILE):
            self._offsets = np.load(folder / OFFSETS_FILE, mmap_mode="r")
        with reading(self._path):
            mapped = np.load(self._path, mmap_mode="r")
        self._layers, self._positions, self._width = mapped.shape
        self._header_bytes = mapped.offset
        largest_row = self._row_bytes(int(np.diff(self._offsets).argmax()))
        self._bundle_bytes = max(_BUNDLE_BYTES, largest_row)
        self.bundles_per_engine = max(2, _BYTES_PER_ENGINE // self._bundle_bytes)
        """The most bundles from `split` that an engine may work on at once."""

    def require_space(self) -> None:
        """Raise GptjError unless the disk has room for the rows that are not yet written."""
        status = self._path.stat()
        require_space(self._path.parent, status.st_size - status.st_blocks * 512)

    def split(self, bundles: Iterable[RowBundle]) -> Iterator[RowBundle]:
        """Cut the bundles into pieces of at most 4 MiB of states, or the largest row's size."""
        for bundle in bundles:
            start = size = 0
            for end, (index, _) in enumerate(bundle):
                if size + self._row_bytes(index) > self._bundle_bytes:
                    yield bundle[start:end]
                    start, size = end, 0
                size += self._row_bytes(index)
            yield bundle[start:]

    def write(self, results: Iterable[Result]) -> None:
        """Write each row's states, or NaN for a failed row, and wait until they are on the disk."""
        # A write to a mapped file would keep its pages in memory, and crash on a full disk.
        with self._path.open("r+b") as file:
            for result in results:
                start = int(self._offsets[result.index])
                for layer, states in enumerate(self._states(result)):
                    before = state_bytes(1, layer * self._positions + start, self._width)
                    file.seek(self._header_bytes + before)
                    file.write(np.ascontiguousarray(states, _DTYPE).data)
            file.flush()
            os.fsync(file.fileno())

    def _states(self, result: Result) -> NDArray[np.float32]:
        shape = (self._layers, self._count(result.index), self._width)
        if result.states is None:
            return np.broadcast_to(np.float32(np.nan), shape)
        if result.states.shape != shape:
            raise GptjError(
                f"row {result.index} has states of shape {list(result.states.shape)}, but "
                f"{self._path} has room for {list(shape)}. Delete its folder to start over"
            )
        return result.states

    def _row_bytes(self, index: int) -> int:
        return state_bytes(self._layers, self._count(index), self._width)

    def _count(self, index: int) -> int:
        return int(self._offsets[index + 1] - self._offsets[index])
