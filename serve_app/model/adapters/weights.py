"""A LoRA adapter's weights, and each target's columns in a layer's two products. Needs no torch."""

from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Target = Literal["q", "k", "v", "fc_in", "out", "fc_out"]
EXPANDING: tuple[Target, ...] = ("q", "k", "v", "fc_in")
CONTRACTING: tuple[Target, ...] = ("out", "fc_out")
NO_ADAPTER = -1


class Factors(NamedTuple):
    """One target's LoRA update, `(x @ down.T + shift) @ up`. LoRA's scale is folded into `up`."""

    down: NDArray[Any]
    shift: NDArray[Any]
    up: NDArray[Any]


AdapterWeights = dict[tuple[int, Target], Factors]
"""Maps (layer, target) to the adapter's factors."""


def target_columns(width: int, attention: int, inner: int) -> dict[Target, tuple[slice, slice]]:
    """Map each target to its (input, output) columns in the fused product that computes it.

    With tensor parallelism, `attention` and `inner` are the widths of one shard.
    """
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
