"""Prepares a low-rank adapter from arrays in memory, such as the result of a ROME or MEMIT edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serve_app.checkpoints.adapters.lora import StoredFactors
from serve_app.checkpoints.adapters.unmerged import unmerged_weights
from serve_app.checkpoints.formats.stored import Stored, Tensors
from serve_app.errors import CheckpointError, first_line
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.protocol.model_info import AdapterInfo, ModelInfo

Edits = Mapping[str, tuple[Any, Any]]
"""Maps a linear module's name to (keys, values). Its weight gains `values @ keys.T`."""

_ROLES = ("keys", "values")


@dataclass(frozen=True, kw_only=True)
class HeldAdapter(AdapterInfo):
    """An adapter that carries its weights, so that they last as long as any request for it."""

    weights: AdapterWeights = field(compare=False, repr=False)


def from_arrays(model: ModelInfo, name: str, edits: Edits) -> HeldAdapter:
    """Check the edits against the model, and copy them into an adapter."""
    if not (isinstance(name, str) and name and name.isprintable()):
        raise CheckpointError(f"An adapter's name must be printable text, not {name!r:.60}")
    where = f"the adapter {name}"
    info, weights = unmerged_weights(model, name, _ArrayFactors(edits, where), where)
    return HeldAdapter(name=name, version=info.version, rank=info.rank, weights=weights)


class _ArrayFactors:
    """The `LowRank` factors of an adapter that is given as arrays."""

    def __init__(self, edits: Edits, where: str) -> None:
        if not (isinstance(edits, Mapping) and edits):
            raise CheckpointError(f"{where} needs a mapping from module names to (keys, values)")
        self.factors: dict[str, Tensors] = {}
        for written, pair in edits.items():
            module = str(written).removesuffix(".weight")
            origin = f"{module:.100} in {where}"
            if module in self.factors:
                raise CheckpointError(f"{origin} is given twice")
            if not (isinstance(pair, tuple | list) and len(pair) == len(_ROLES)):
                raise CheckpointError(f"{origin} must be a pair of arrays: (keys, values)")
            self.factors[module] = {
                role: _stored(array, origin) for role, array in zip(_ROLES, pair, strict=True)
            }

    def factors_of(self, module: str, outputs: int, inputs: int) -> StoredFactors:
        keys, values = self.factors[module].values()
        ranks = keys.shape[1:]
        shapes = ((inputs, *ranks), (outputs, *ranks))
        if (keys.shape, values.shape) != shapes or len(ranks) > 1 or 0 in ranks:
            raise CheckpointError(
                f"{keys.origin} has keys of shape {list(keys.shape)} and values of shape "
                f"{list(values.shape)}, but [{inputs}, rank] and [{outputs}, rank] are needed, "
                "or two vectors for rank 1"
            )
        down, up = _balanced(keys.read().reshape(inputs, -1), values.read().reshape(outputs, -1))
        return StoredFactors(
            1.0, _stored(down.T, keys.origin), _stored(up, keys.origin), None, None
        )

    def foreign(self, stored: Stored) -> CheckpointError:
        return CheckpointError(
            f"{stored.origin} is not a linear module in one of this model's layers, such as "
            "transformer.h.0.mlp.fc_out or gpt_neox.layers.0.mlp.dense_4h_to_h. To change other "
            "weights, edit a transformers model and open it with LLM(model, tokenizer=...)"
        )


def _stored(array: Any, origin: str) -> Stored:
    """Copy a numpy array, a tensor on any device or a list of numbers, as float32."""
    try:
        given = array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
        if given.is_complex():
            raise TypeError("they are complex")
        tensor = given.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{origin} must be a pair of arrays of real numbers ({first_line(error)})"
        ) from None
    if not tensor.isfinite().all():
        raise CheckpointError(f"{origin} holds NaN or infinity")
    return Stored(origin, tuple(tensor.shape), tensor.dtype, lambda: tensor)


def _balanced(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each key and its value by opposite powers of two, until they are of similar size.

    Their product does not change, but MEMIT's tiny keys would otherwise underflow in float16.
    """
    key_powers, value_powers = (one.abs().amax(0).frexp().exponent for one in (keys, values))
    shift = (value_powers - key_powers) // 2
    return keys.ldexp(shift), values.ldexp(-shift)
