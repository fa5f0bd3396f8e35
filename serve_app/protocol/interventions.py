"""Checks the option `interventions` against a model and a prompt, and turns it into `Change`s."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from serve_app.errors import RequestError
from serve_app.model.config import ModelConfig
from serve_app.model.residual import EditKind
from serve_app.protocol.arrays import Floats, as_floats
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.options import whole_if_integral
from serve_app.protocol.residual import Change
from serve_app.settings.declared import misspelt

KINDS: tuple[EditKind, ...] = get_args(EditKind)
MAX_INTERVENTIONS = 256
MAX_LISTED_POSITIONS = 2**16
MAX_VECTOR_NUMBERS = 2**24
"""The most numbers in one prompt's vectors: two whole contexts of GPT-J-6B's states."""

_KEYS = ("layer", *KINDS, "scale", "positions")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MOST_LISTED = 20


class InterventionChecker:
    """Checks the interventions of one call. A vector that several of them use is checked once."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._checked: dict[tuple[int, bool], tuple[Any, Floats]] = {}
        """Maps a vector's id, and whether it is a direction, to the vector and its checked form."""

    def changes(self, given: Any) -> tuple[Change, ...]:
        """Return one prompt's changes, whose positions `placed` has yet to check."""
        if given is None:
            return ()
        if not isinstance(given, list):
            raise _refusal(f"must be a list, not {type(given).__name__}")
        if len(given) > MAX_INTERVENTIONS:
            raise _refusal(f"has {len(given)} items; the limit is {MAX_INTERVENTIONS}")
        changes = []
        numbers = positions = 0
        for number, item in enumerate(given):
            try:
                changes.append(change := self._change(item))
            except ValueError as error:
                raise _refusal(f"item {number}: {error}") from None
            numbers += change.vectors.size
            positions += len(change.positions or ())
            if numbers > MAX_VECTOR_NUMBERS:
                raise _refusal(
                    f"one prompt's vectors may have at most {MAX_VECTOR_NUMBERS} numbers"
                )
            if positions > MAX_LISTED_POSITIONS:
                raise _refusal(f"one prompt's may list at most {MAX_LISTED_POSITIONS} positions")
        return tuple(changes)

    def _change(self, item: Any) -> Change:
        kind = _kind_of(item)
        vector, layer = item[kind], whole_if_integral(item.get("layer"))
        name = vector if isinstance(vector, str) else None
        if name is not None:
            if name not in (stored := self._info.vectors):
                known = ", ".join(list(stored)[:_MOST_LISTED]) or "none (see the setting vectors)"
                raise ValueError(f"{kind}: {name!a:.60} is not a stored vector; there are: {known}")
            vector = stored[name].vector
            layer = stored[name].layer if layer is None else layer
        elif layer is None:
            raise ValueError("layer is required, unless the vector is a stored one")
        check_layer(layer, self._info.config)
        positions = item.get("positions")
        if positions is not None:
            positions = _listed_positions(positions)
        try:
            vectors = self._vectors(vector, is_direction=kind == "remove")
        except ValueError as error:
            raise ValueError(f"{kind} {error}") from None
        if len(vectors) not in (1, len(positions or ())):
            problem = f"has {len(vectors)} rows, so positions must list as many"
            raise ValueError(f"{kind} {problem}, not {len(positions or ())}")
        return Change(layer, kind, vectors, _scale(item.get("scale")), positions, name)

    def _vectors(self, given: Any, *, is_direction: bool) -> Floats:
        """Return a vector or a matrix as [rows, width]. Each row of a direction gets length 1."""
        if seen := self._checked.get((id(given), is_direction)):
            return seen[1]
        vectors = as_floats(given)
        width = self._info.config.width
        if vectors.ndim not in (1, 2) or not vectors.size:
            shapes = f"[{width}] or [positions, {width}]"
            raise ValueError(f"has shape {list(vectors.shape)}, but must have {shapes}")
        if vectors.shape[-1] != width:
            raise ValueError(f"has width {vectors.shape[-1]}, but the model's width is {width}")
        if not np.isfinite(vectors).all():
            raise ValueError("has a number that is not finite in float32")
        vectors = vectors.reshape(-1, width)
        if is_direction:
            # In float32, the squares of very large or very small numbers would be lost.
            lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
            if not lengths.all():
                raise ValueError("has a vector of zeros, which is no direction")
            vectors = (vectors / lengths).astype(np.float32)
        self._checked[id(given), is_direction] = given, vectors
        return vectors


def placed(changes: Sequence[Change], prompt: int, new_tokens: int = 0) -> tuple[Change, ...]:
    """Return the changes with their positions checked, and counted from the prompt's start.

    `prompt` is the prompt's length, and `new_tokens` the most tokens that may follow it.
    """
    result = []
    for number, change in enumerate(changes):
        if change.positions is not None:
            try:
                positions = from_the_start(change.positions, prompt, new_tokens)
            except ValueError as error:
                raise _refusal(f"item {number}: {error}") from None
            if len(set(positions)) < len(positions):
                raise _refusal(f"item {number}: two of the positions are the same token")
            change = change._replace(positions=positions)
        result.append(change)
    return tuple(result)


def check_layer(layer: Any, config: ModelConfig) -> None:
    """Raise ValueError unless `layer` is one of the model's layers of the residual stream."""
    if type(layer) is not int or not 0 <= layer <= config.layers:
        raise ValueError(f"a layer must be from 0 to {config.layers}, not {layer!a:.40}")


def from_the_start(positions: tuple[int, ...], prompt: int, new_tokens: int = 0) -> tuple[int, ...]:
    """Return positions with the negative ones counted back from the prompt's end.

    Raise ValueError if one is out of range.
    """
    lowest = min(positions)
    for position in (lowest, max(positions)):
        if not -prompt <= position < prompt + new_tokens:
            new = f" and at most {new_tokens} new ones" if new_tokens else ""
            raise ValueError(
                f"position {position!a:.40} is out of range: with {prompt} tokens{new}, "
                f"positions run from {-prompt} to {prompt + new_tokens - 1}"
            )
    if lowest < 0:
        positions = tuple(one + prompt if one < 0 else one for one in positions)
    return positions


def _kind_of(item: Any) -> EditKind:
    """Check an intervention's keys, and return the one that holds its vector."""
    if not isinstance(item, dict):
        raise ValueError(f"must be a mapping with a layer and a vector, not {item!a:.40}")
    for key in item:
        if key not in _KEYS:
            meant = misspelt(str(key)[:60], _KEYS)
            hint = f"did you mean {meant}?" if meant else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"{key!a:.60} is unknown; {hint}")
    kinds = [kind for kind in KINDS if item.get(kind) is not None]
    if len(kinds) != 1:
        raise ValueError("must have exactly one of add, set and remove")
    return kinds[0]


def _scale(given: Any) -> float:
    if given is None:
        return 1.0
    if type(given) not in (int, float):
        raise ValueError(f"scale must be a number, not {given!a:.40}")
    if not abs(given) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale must be finite in float32, not {given!a:.40}")
    return float(given)


def _listed_positions(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list) or set(map(type, given)) != {int}:
        raise ValueError(f"positions must be a list of whole numbers, not {given!a:.40}")
    return tuple(given)


def _refusal(problem: str) -> RequestError:
    return RequestError("interventions", problem)
