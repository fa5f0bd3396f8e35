"""A prepared adapter, and where each of its targets lies in a layer's two products. No torch."""

from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Target = Literal["q", "k", "v", "fc_in", "out", "fc_out"]
EXPANDING: tuple[Target, ...] = ("q", "k", "v", "fc_in")
CONTRACTING: tuple[Target, ...] = ("out", "fc_out")
NO_ADAPTER = -1


class Factors(NamedTuple):
    """Adds `(x @ down.T + shift) @ up`, with LoRA's scale already in `up`."""

    down: NDArray[Any]
    shift: NDArray[Any]
    up: NDArray[Any]


AdapterWeights = dict[tuple[int, Target], Factors]
"""By layer and target."""


def target_columns(width: int, attention: int, inner: int) -> dict[Target, tuple[slice, slice]]:
    """Each target's columns of its product's input and output. A shard has part of `attention`."""
    whole = slice(0, width)
    mlp = 3 * attention
    return {
        "q": (whole, slice(0, attention)),
        "k": (whole, slice(attention, 2 * attention)),
        "v": (whole, slice(2 * attention, mlp)),
        "fc_in": (whole, slice(mlp, mlp + inner)),
        "out": (slice(0, attention), whole),
        "fc_out": (slice(attention, attention + inner), whole),
    }
