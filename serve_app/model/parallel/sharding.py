"""Cuts a layer or a LoRA adapter into tensor-parallel shards, by attention heads and MLP units."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.weights import EXPANDING, AdapterWeights, Factors
from serve_app.model.config import ModelConfig
from serve_app.model.parallel.layout import RankLayout
from serve_app.model.weights import Layer, Part


def shard_part(part: Part, config: ModelConfig, shard: int, shards: int) -> Part:
    """Return one tensor-parallel shard of a decoder layer. An embedding or LM head is unchanged.

    The shards' outputs sum to the whole layer's output. Cuts fall between attention heads, so they
    never divide one of int8's Hadamard rotation groups.
    """
    if shards == 1 or not isinstance(part, Layer):
        return part

    def share(tensor: Tensor, sections: list[int], dim: int = 0) -> Tensor:
        """Cut `tensor` into `sections`, such as q, k, v and fc_in, and keep this shard of each.

        The sizes count weights, and are scaled for a tensor of packed weights or group scales.
        """
        stored = [size * tensor.shape[dim] // sum(sections) for size in sections]
        return torch.cat(
            [piece.chunk(shards, dim)[shard] for piece in tensor.split(stored, dim)], dim
        )

    outputs = [config.width] * 3 + [config.inner]
    inputs = [config.width, config.inner]
    contract = part.contract.map(lambda own: share(own, inputs, 1) if own.ndim == 2 else own)
    return Layer(
        part.norm,
        part.expand.map(lambda own: share(own, outputs)),
        contract if shard == 0 else replace(contract, bias=torch.zeros_like(contract.bias)),
    )


def shard_adapter(
    weights: AdapterWeights, config: ModelConfig, layout: RankLayout
) -> AdapterWeights:
    """Return one rank's shard of a LoRA adapter, with its layers renumbered from 0."""
    layers = layout.layers(config)
    own = AdapterWeights()
    for (layer, target), (down, shift, up) in weights.items():
        if target in EXPANDING:
            up = np.hsplit(up, layout.shards)[layout.shard]
        else:
            down = np.hsplit(down, layout.shards)[layout.shard]
            if layout.shard > 0:  # The shards' results are summed, so only one adds the shift.
                shift = np.zeros_like(shift)
        if layer in layers:
            own[layer - layers.start, target] = Factors(down, shift, up)
    return own
