"""Prefill through torch's fused attention, which uses tensor cores on GPUs where Triton does not.

torch's kernel cannot read a paged cache, so each prompt's keys and values are gathered first.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from serve_app.model.plain.attention import SequenceView
from serve_app.model.plain.cache import read

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The kernels that torch may choose. cuDNN's is left out: it builds a new plan for every length."""


def attend_prompt(queries: Tensor, cache: Tensor, view: SequenceView, head_size: int) -> Tensor:
    """Return one prompt's attention, as [tokens, heads * head_size].

    `queries` are in the layout that the `rotate_and_store` kernel writes.
    """
    pairs = queries[view.rows]
    if cache.dtype == torch.int8:
        pairs = pairs.unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
    pairs = pairs[..., :head_size]
    keys, values = (read(half, view.blocks, view.offsets).to(pairs.dtype) for half in cache)
    query = pairs[:, :, 0]
    if view.sinks:
        # Sinks are scored against the second query. The two queries are concatenated, and each key
        # is padded with zeros opposite the query that does not apply to it.
        query, keys = pairs.flatten(2), functional.pad(keys, (0, head_size))
        keys[: view.sinks] = keys[: view.sinks].roll(head_size, 2)
    query, keys, values = (tensor.transpose(0, 1)[None] for tensor in (query, keys, values))
    assert view.unseen is not None
    with sdpa_kernel(_BACKENDS):
        attended = functional.scaled_dot_product_attention(
            query,
            keys,
            values,
            attn_mask=None if view.causal else ~view.unseen,
            is_causal=view.causal,
            scale=head_size**-0.5,
        )
    return attended[0].transpose(0, 1).flatten(1)
