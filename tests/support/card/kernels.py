"""Triton's launches, which run in its interpreter, with the number formats that it lacks."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.card.graphs import shapes_of
from tests.support.card.state import CardError, Launch, card, every
from tests.support.card.tensors import OnCard, unwrap

NARROW = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
"""The interpreter keeps these as bits, and rounds to them wrongly."""

_interpret, _cast, _dot, _binary = (
    InterpretedFunction.run,
    InterpreterBuilder.cast_impl,
    InterpreterBuilder.create_dot,
    InterpreterBuilder.binary_op,
)
compiled = set()
"""Every variant of a kernel that has been launched."""
_patched_modules = set()


def install():
    InterpretedFunction.run = _launch
    InterpretedFunction.__call__ = _call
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
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_type(
        tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )
    interpreter._validate_np_data_size = lambda data, dtype: (
        data.itemsize * 8 <= max(getattr(dtype, "primitive_bitwidth", 64), 8)
    )


def _launch(kernel, *args, grid, warmup, **kwargs):
    def run(args, kwargs):
        _patched_modules.clear()
        # A card computes on NaN and infinity without a word.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            _interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with card.simulating, _disable_current_modes():
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        _check_pointers(kernel, arguments)
        variant = _variant(kernel, arguments)
        if variant not in compiled:
            card.refuse_in_capture(f"compiling {kernel.__name__}")
            compiled.add(variant)
        if card.graph or card.launches is not None:
            card.note(Launch(kernel.__name__, shapes_of(unwrap(arguments))))
        if card.graph:
            card.graph.record(run, *unwrap((args, kwargs)))
        elif card.computes and not card.profiling:
            run(*unwrap((args, kwargs)))


def _check_pointers(kernel, arguments):
    for tensor in every(torch.Tensor, arguments):
        if not isinstance(tensor, OnCard):
            raise CardError(f"{kernel.__name__}: pointer argument cannot be accessed (cpu tensor?)")
        if not tensor.is_contiguous():
            raise CardError(f"{kernel.__name__}: a kernel gets no strides, only an address")


def _variant(kernel, arguments):
    """All that Triton would compile another kernel for."""

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        if name.isupper() or name.startswith("num_") or not isinstance(value, int):
            return value
        return value == 1, value % 16 == 0

    loose = kernel.kwargs.get("do_not_specialize") or ()
    return kernel, *((name, kind(name, v)) for name, v in arguments.items() if name not in loose)


def _call(function, *args, **kwargs):
    """The interpreter would patch the language anew for each inner call, at great cost."""
    if (module := function.fn.__module__) not in _patched_modules:
        _patched_modules.add(module)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


def _widened(handle):
    if handle.dtype.scalar not in NARROW:
        return handle
    values = torch.tensor(handle.data).view(NARROW[handle.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounding_cast(builder, source, target):
    if target.scalar not in NARROW:
        return _cast(builder, _widened(source), target)
    narrow, bits = NARROW[target.scalar]
    values = torch.tensor(_widened(source).data).to(narrow)
    return TensorHandle(values.view(getattr(torch, bits.__name__)).numpy(), target.scalar)


def _rounding_binary(builder, a, b, operation):
    """The interpreter would do bfloat16's arithmetic on its bits, as integers."""
    if a.dtype.scalar not in NARROW:
        return _binary(builder, a, b, operation)
    result = _binary(builder, _widened(a), _widened(b), operation)
    return result if result.data.dtype == bool else _rounding_cast(builder, result, a.dtype)


def _widening_dot(builder, a, b, *rest):
    a, b = (TensorHandle(_widened(x).data.astype(np.float32), tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)
