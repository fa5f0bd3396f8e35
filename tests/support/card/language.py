"""Triton's language for the interpreter, with each operation type-checked once.

The interpreter spends most of its time on checking and promoting types, which depend only on the
types and constants that an operation is given. So the first call with such a signature goes through
Triton's own front end, which raises its usual errors, and the instructions that the front end emits
are recorded. Later calls run only those instructions.
"""

from functools import partial
from operator import itemgetter

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

READ_THE_GRID = {"create_get_program_id", "create_get_num_programs"}
Tensor = tl.tensor


def install():
    """Patch the language for good. The interpreter would patch it anew for every function call."""
    interpreter._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(
        owner, name, _recorded(builtin)
    )
    for function in (install, tl.zeros.fn):  # Their modules import `tl` and `tl.core`.
        interpreter._patch_lang(function)


def _recorded(builtin):
    replays = {}

    def call(*args, **kwargs):
        if "_semantic" in kwargs:  # Another builtin is calling, while it is being recorded.
            return builtin(*args, **kwargs)
        signature, handles = [*kwargs], []
        for value in (*args, *kwargs.values()):
            if type(value) is Tensor:
                signature.append(value.type.name)
                handles.append(value.handle)
            else:
                signature.append(_constant(value))
        signature = tuple(signature)
        if replay := replays.get(signature):
            return replay(handles)
        result, replays[signature] = Recorder().record(builtin, args, kwargs)
        return result

    return call


def _constant(value):
    """Return a key that tells constants apart, including 1, 1.0 and True, and 0.0 and -0.0."""
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is tl.constexpr:
        return kind, _constant(value.value)
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_constant, value)
    if kind is Tensor:
        raise NotImplementedError("a builtin was given a tensor inside a sequence")
    return kind, repr(value)


class Recorder:
    """Stands in for the interpreter's builder, and notes the instructions that it is given.

    An instruction whose arguments are all constants runs only once, and its result is a constant.
    """

    def __init__(self):
        self._values, self._variables = [], {}
        """Every argument and result, and the places there of the handles that are not constants."""
        self._instructions = []

    def __getattr__(self, name):
        member = getattr(interpreter_builder, name)
        return partial(self._emit, name, member) if callable(member) else member

    def _emit(self, name, instruction, *args):
        result = instruction(*args)
        if name in READ_THE_GRID or any(id(value) in self._variables for value in args):
            if not isinstance(result, TensorHandle | None):
                raise NotImplementedError(f"{name} has several results")
            places = [self._place(value) for value in args]
            read = itemgetter(*places) if args[1:] else itemgetter(slice(places[0], places[0] + 1))
            self._instructions.append((instruction, read, self._place(result, variable=True)))
        return result

    def _place(self, value, variable=False):
        if id(value) in self._variables:
            return self._variables[id(value)]
        if variable and value is not None:
            self._variables[id(value)] = len(self._values)
        self._values.append(value)
        return len(self._values) - 1

    def _input(self, value):
        """Give a tensor a handle of its own, since `x * x` has the same signature as `x * y`."""
        if type(value) is not Tensor:
            return value
        handle = TensorHandle(value.handle.data, value.handle.dtype)
        self._place(handle, variable=True)
        return Tensor(handle, value.type)

    def record(self, builtin, args, kwargs):
        """Call `builtin`. Return its result, and a function that repeats it on other handles."""
        args = [self._input(value) for value in args]
        kwargs = {name: self._input(value) for name, value in kwargs.items()}
        inputs = len(self._values)
        result = builtin(*args, **kwargs, _semantic=TritonSemantic(self))
        if not isinstance(result, Tensor | None):
            raise NotImplementedError(f"{builtin.__name__} returns a {type(result).__name__}")
        fields = None if result is None else vars(result) | {"handle": None}
        output, instructions = self._place(fields and result.handle), self._instructions
        constants = [None if id(one) in self._variables else one for one in self._values[inputs:]]

        def replay(values):
            values += constants
            for instruction, read, place in instructions:
                values[place] = instruction(*read(values))
            if fields is None:
                return None
            tensor = object.__new__(Tensor)
            tensor.__dict__ = {**fields, "handle": values[output]}
            return tensor

        return result, replay
