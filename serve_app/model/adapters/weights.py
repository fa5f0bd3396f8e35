"""A LoRA adapter's weights, and where each target module lies in the fused weight matrices.

Importing this module needs no torch.
"""

from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Target = Literal["q", "k", "v", "fc_in", "out", "fc_out"]
EXPANDING: tuple[Target, ...] = ("q", "k", "v", "fc_in")
CONTRACTING: tuple[Target, ...] = ("out", "fc_out")
NO_ADAPTER = -1


class Factors(NamedTuple):
    """The LoRA update of one target module: `(x @ down.T + shift) @ up`.

    `down` is LoRA's A, `up` is B transposed and multiplied by LoRA's scale, and `shift` is a bias.
    """

    down: NDArray[Any]
    shift: NDArray[Any]
    up: NDArray[Any]


AdapterWeights = dict[tuple[int, Target], Factors]
"""Maps (layer, target) to the adapter's factors."""


def target_columns(width: int, attention: int, inner: int) -> dict[Target, tuple[slice, slice]]:
    """Map each LoRA target module to its (input, output) columns in the fused matmul that has it.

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
