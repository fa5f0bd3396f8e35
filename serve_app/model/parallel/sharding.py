"""One rank's share of a layer: some of the heads and some of the MLP."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.weights import EXPANDING, AdapterWeights, Factors
from serve_app.model.config import ModelConfig
from serve_app.model.parallel.layout import Seat
from serve_app.model.weights import Layer, Part


def shard_part(part: Part, config: ModelConfig, shard: int, shards: int) -> Part:
    """The shards' outputs sum to the whole layer's. Parts other than layers stay whole.

    Cuts fall between heads, where `quantize` also ends its rotation groups.
    """
    if shards == 1 or not isinstance(part, Layer):
        return part

    def share(tensor: Tensor, sections: list[int], dim: int = 0) -> Tensor:
        pieces = [section.chunk(shards, dim)[shard] for section in tensor.split(sections, dim)]
        return torch.cat(pieces, dim)

    expand, contract = part.expand, part.contract
    outputs, inputs = [config.width] * 3 + [config.inner], [config.width, config.inner]
    return Layer(
        part.norm,
        replace(
            expand,
            weight=share(expand.weight, outputs),
            bias=share(expand.bias, outputs),
            scale=None if expand.scale is None else share(expand.scale, outputs),
        ),
        replace(
            contract,
            weight=share(contract.weight, inputs, dim=1),
            bias=contract.bias if shard == 0 else torch.zeros_like(contract.bias),
        ),
    )


def shard_adapter(weights: AdapterWeights, config: ModelConfig, seat: Seat) -> AdapterWeights:
    """As `shard_part`, for the seat's own layers, which it counts from 0."""
    layers, own = seat.layers(config), AdapterWeights()
    for (layer, target), (down, shift, up) in weights.items():
        if target in EXPANDING:
            up = np.hsplit(up, seat.shards)[seat.shard]
        else:
            down, shift = np.hsplit(down, seat.shards)[seat.shard], shift * (seat.shard == 0)
        if layer in layers:
            own[layer - layers.start, target] = Factors(down, shift, up)
    return own
