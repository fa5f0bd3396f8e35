"""The ctypes interface of the compiled kernels, which mirrors the C headers in this folder."""

import ctypes
from ctypes import c_char_p, c_double, c_int64, c_void_p
from functools import cache

import numpy as np
import torch
from torch import Tensor

from serve_app.model.cpu.compiler import load_library

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.int16)
FORMATS = {dtype: number for number, dtype in enumerate(_DTYPES)}
WHOLE_LAYER, ONLY_KV, ALL_BUT_KV = range(3)
WIDEST_VECTOR = 16
MOST_HEAD_SIZE = 256
WITHOUT_AMX = "-DWITHOUT_AMX"
_CACHE_LINE = 64


def _fields(pointers: str, integers: str) -> list[tuple[str, type]]:
    typed = [(pointers, c_void_p), (integers, c_int64)]
    return [(name, kind) for names, kind in typed for name in names.split()]


class MatrixFields(ctypes.Structure):
    _fields_ = _fields(
        "weight bias scale group_scales group_offsets",
        "outputs inputs format packed rotation has_offsets terms",
    )


class StepFields(ctypes.Structure):
    _fields_ = _fields(
        "rotary positions slots starts lengths bidirectional windows block_tables",
        "tokens sequences table_width "
        "heads head_size inner rotary_dim context sinks format tanh_gelu",
    )


_MATRIX = ctypes.POINTER(MatrixFields)
_STEP = ctypes.POINTER(StepFields)


class BlockFields(ctypes.Structure):
    _fields_ = _fields("norm_weight norm_bias expand contract", "")


class FactorFields(ctypes.Structure):
    _fields_ = _fields("down shift up", "rank first_input inputs first_output outputs")


_ARGUMENTS: dict[str, list[type]] = {
    "panel_width": [],
    "may_use_tiles": [],
    "instruction_name": [c_int64],
    "pair_format": [],
    "thread_bytes": [],
    "operand_bytes": [_MATRIX, c_int64],
    "layer_scratch_bytes": [_STEP, c_void_p],
    "packed_bytes": [_MATRIX, c_void_p, c_int64],
    "pack": [_MATRIX, c_void_p, c_void_p, c_int64],
    "multiply": [_MATRIX, c_void_p, c_int64, c_void_p, c_void_p, c_int64],
    "layer_norm": [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_double, c_void_p, c_int64],
    "sample_tokens": [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64],
    "run_layers": [
        _STEP,
        c_void_p,
        c_int64,
        c_int64,
        c_void_p,
        c_double,
        c_void_p,
        c_int64,
        c_void_p,
        c_int64,
    ],
    "adapt": [
        c_void_p,
        c_void_p,
        c_int64,
        c_int64,
        c_int64,
        c_void_p,
        c_int64,
        c_void_p,
        c_int64,
        c_int64,
    ],
    "run_taps": [c_char_p, c_int64, c_void_p, c_int64, c_int64, c_double, c_void_p],
    "attend_and_activate": [_STEP, c_void_p, c_void_p, c_void_p, c_void_p, c_int64],
}


@cache
def kernels(*options: str) -> ctypes.CDLL:
    """Load the kernels, built with these compiler options, and declare their signatures."""
    library = load_library(*options)
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = c_int64
    library.instruction_name.restype = c_char_p
    # A process must ask Linux for permission to use AMX, and a sandbox may refuse.
    return library if library.may_use_tiles() else kernels(*options, WITHOUT_AMX)


def instruction_name(library: ctypes.CDLL, dtype: torch.dtype) -> str:
    """Return the name of the instruction set that multiplies weights of this dtype."""
    name: bytes = library.instruction_name(FORMATS[dtype])
    return name.decode()


def prefers_int16(library: ctypes.CDLL) -> bool:
    """Return whether the kernels were built with int16 attention.

    If so, a bfloat16 model keeps its KV cache in int16, unless int8 was asked for.
    """
    return bool(library.pair_format() == FORMATS[torch.int16])


def allocate(size: int) -> Tensor:
    """Allocate bytes aligned to a cache line.

    numpy asks Linux for huge pages, which read faster.
    """
    memory = torch.from_numpy(np.empty(size + _CACHE_LINE, np.uint8))
    start = -memory.data_ptr() % _CACHE_LINE
    return memory[start : start + size]


class Scratch:
    """A float32 buffer that is reused and only grows, since each fresh page costs a page fault."""

    def __init__(self) -> None:
        self._memory = self._latest = torch.empty(0)
        self._shape = (0, 0)

    def take(self, rows: int, columns: int) -> Tensor:
        """Return a [rows, columns] view of the buffer, valid until the buffer's next use."""
        if self._shape != (rows, columns):
            self.address(4 * rows * columns)
            self._latest = self._memory[: rows * columns].view(rows, columns)
            self._shape = (rows, columns)
        return self._latest

    def address(self, size: int) -> int:
        """Grow the buffer to at least `size` bytes, and return its address."""
        if self._memory.nbytes < size:
            self._memory = allocate(size).view(torch.float32)
        return self._memory.data_ptr()


def dense(x: Tensor, columns: int) -> Tensor:
    """Return `x` as contiguous float32 rows, converting it if need be.

    Raises `ValueError` unless the rows are `columns` wide, since a kernel could read past their
    end.
    """
    if x.shape[1:] != (columns,):
        raise ValueError(f"expected rows of {columns} values, not the shape {tuple(x.shape)}")
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()
