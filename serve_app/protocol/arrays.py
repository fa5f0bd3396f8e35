"""Float32 arrays as users give them, and as they travel inside JSON: their bytes, in base64."""

import base64
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def packed_array(array: NDArray[Any]) -> dict[str, Any]:
    """Return an array's shape, and its little-endian float32 bytes in base64."""
    data = np.ascontiguousarray(array, "<f4").tobytes()
    return {"shape": array.shape, "float32": base64.b64encode(data).decode()}


def unpacked_array(packed: dict[str, Any]) -> Floats:
    """Return a writable array from the result of `packed_array`."""
    data = base64.b64decode(packed["float32"], validate=True)
    return np.frombuffer(data, "<f4").reshape(packed["shape"]).copy()


def as_floats(given: Any) -> Floats:
    """Return a float32 copy of a list, a list of rows, an array, a tensor or a packed array.

    A number too large for float32 becomes infinite. Anything else raises ValueError, whose message
    follows the value's name.
    """
    if isinstance(given, dict) and given.keys() == {"shape", "float32"}:
        try:
            return unpacked_array(given)
        except (TypeError, ValueError):
            raise ValueError("must have base64 in `float32` that fills its `shape`") from None
    if isinstance(given, list | tuple) and given and not isinstance(given[0], Real):
        rows = list(map(_numbers, given))
        if len({row.shape for row in rows}) > 1:
            raise ValueError("has rows of different lengths")
        return np.stack(rows)
    return _numbers(given)


def _numbers(given: Any) -> Floats:
    if hasattr(given, "detach"):  # A tensor may be on a GPU, or in bfloat16, which NumPy lacks.
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    if isinstance(given, np.ndarray):
        kinds = {given.dtype.type}
    else:
        kinds = set(map(type, given)) if isinstance(given, list | tuple) else {object}
    if not all(issubclass(kind, Real) and kind is not bool for kind in kinds):
        raise ValueError("must be a list of numbers, a list of such rows, or a vector's name")
    try:
        with np.errstate(over="ignore"):
            return np.array(given, np.float32, order="C")
    except OverflowError:
        raise ValueError("has a number that is not finite in float32") from None
