"""Runs Triton's launches in its interpreter, with right rounding for bfloat16 and FP8."""

import itertools
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.card import language
from tests.support.card.graphs import shapes_of
from tests.support.card.state import CardError, Launch, card, every
from tests.support.card.tensors import OnCard, unwrap
from tests.support.card.tracing import untraced

NARROW = {"bf16": (torch.bfloat16, np.uint16), "fp8e4nv": (torch.float8_e4m3fn, np.uint8)}
"""The float types that the interpreter stores as integers and rounds wrongly, by Triton's name."""

_dot, _numpy_type = InterpreterBuilder.create_dot, interpreter._get_np_dtype
compiled = set()
"""Every variant of a kernel that has been launched."""
TRACED_RUNS = 20
"""How many of each kernel's first runs coverage sees, whichever tests make them."""
_runs = Counter()


def install():
    InterpretedFunction.run = _launch
    InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    InterpreterBuilder.cast_impl = _rounding_cast
    InterpreterBuilder.create_fp_to_fp = lambda self, x, to, _: _rounding_cast(self, x, to)
    InterpreterBuilder.create_dot = _widening_dot
    InterpreterBuilder.binary_op = _rounding_binary
    InterpreterBuilder.get_bf16 = lambda self, x: _rounding_cast(
        self, self.get_fp32(x), tl.bfloat16
    )
    # The rest only saves time. A release build of a kernel does not check for overflow either.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _cached_numpy_type
    InterpreterBuilder.create_broadcast = _broadcast
    InterpreterBuilder.create_splat = lambda self, block, x: _broadcast(self, x, block.shape)
    TensorHandle.__init__ = _init_handle
    language.install()


def _launch(kernel, *args, grid, warmup, **kwargs):
    if card.traces_kernels or _runs[kernel] < TRACED_RUNS:
        _check_and_run(kernel, grid, args, kwargs)
    else:
        untraced(_check_and_run, kernel, grid, args, kwargs)


def _check_and_run(kernel, grid, args, kwargs):
    with card.simulating, _disable_current_modes():
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        _check_pointers(kernel, arguments)
        variant = _variant(kernel, arguments)
        if variant not in compiled:
            card.refuse_in_capture(f"compiling {kernel.__name__}")
            compiled.add(variant)
        arguments = unwrap(arguments)
        if card.graph or card.launches is not None:
            card.note(Launch(kernel.__name__, shapes_of(arguments)))
        if card.graph:
            card.graph.record(_interpret, kernel, grid, arguments)
        elif card.computes and not card.profiling:
            _interpret(kernel, grid, arguments)


def _interpret(kernel, grid, arguments):
    """Run each program of the grid in turn, on the CPU tensors that hold the GPU's values."""
    _runs[kernel] += 1
    function, constants = kernel.rewrite(), _constants(kernel)
    arguments = {
        name: value if name in constants else interpreter._implicit_cvt(value)
        for name, value in arguments.items()
        if name in kernel.arg_names
    }
    builder, grid = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    # A GPU computes on NaN and infinity without a warning.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for builder.grid_idx in itertools.product(*map(range, grid)):
            function(**arguments)


@cache
def _constants(kernel):
    return interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, None).constexprs


def _check_pointers(kernel, arguments):
    for tensor in every(torch.Tensor, arguments):
        if not isinstance(tensor, OnCard):
            raise CardError(f"{kernel.__name__}: pointer argument cannot be accessed (cpu tensor?)")
        if not tensor.is_contiguous():
            raise CardError(f"{kernel.__name__}: a kernel gets no strides, only an address")


def _variant(kernel, arguments):
    """Return a key for a launch's compiled variant: all that Triton specialises a kernel on."""

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        if name.isupper() or name.startswith("num_") or not isinstance(value, int):
            return value
        return value == 1, value % 16 == 0

    loose = kernel.kwargs.get("do_not_specialize") or ()
    return kernel, *((name, kind(name, v)) for name, v in arguments.items() if name not in loose)


def _init_handle(handle, data, dtype):
    handle.data, handle.dtype, handle.attr = data, dtype, {}


def _cached_numpy_type(dtype, known={}):  # noqa: B006  It is a cache.
    if dtype.name not in known:
        known[dtype.name] = _numpy_type(dtype)
    return known[dtype.name]


def _broadcast(builder, source, shape):
    data = np.empty(shape, source.data.dtype)
    data[...] = source.data
    return TensorHandle(data, source.dtype)


def _widened(handle):
    if handle.dtype.name not in NARROW:
        return handle
    values = torch.tensor(handle.data).view(NARROW[handle.dtype.name][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounding_cast(builder, source, target):
    data, target = _widened(source).data, target.scalar
    if target.name not in NARROW:
        return TensorHandle(data.astype(_cached_numpy_type(target)), target)
    narrow, bits = NARROW[target.name]
    values = torch.tensor(data).to(narrow)
    return TensorHandle(values.view(getattr(torch, bits.__name__)).numpy(), target)


def _rounding_binary(builder, a, b, operation):
    """Apply a binary operation. The interpreter's own treats bfloat16's bits as integers."""
    dtype = a.dtype
    if dtype.name in NARROW:
        result = _rounding_binary(builder, _widened(a), _widened(b), operation)
        return result if result.data.dtype == bool else _rounding_cast(builder, result, dtype)
    data = operation(a.data, b.data)
    if data.itemsize > a.data.itemsize:
        data = data.astype(_cached_numpy_type(dtype))
    return TensorHandle(data, dtype)


def _widening_dot(builder, a, b, *rest):
    a, b = (TensorHandle(_widened(x).data.astype(np.float32), tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)
