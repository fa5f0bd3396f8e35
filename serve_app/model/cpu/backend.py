"""The forward pass's operations on a CPU, each by the best path that passes its probe."""

import ctypes
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serve_app.errors import SettingsError
from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.cpu import probes
from serve_app.model.cpu.layers import CompiledLayers
from serve_app.model.cpu.native import FORMATS, Scratch, StepFields, dense
from serve_app.model.cpu.products import CompiledLinear, CompiledProducts, OneDnnProducts
from serve_app.model.plain.backend import Backend, Block, Layers, Linear
from serve_app.model.torch_compat import has_amx
from serve_app.model.weights import Matrix, Norm

logger = logging.getLogger(__name__)

Products = CompiledProducts | OneDnnProducts


@dataclass
class CpuBackend(Backend):
    """Fast products, with plain torch between them."""

    pack: bool = True
    library: ctypes.CDLL | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._chosen: dict[tuple[torch.dtype, bool], Products | None] = {}
        self._compiled = self.library and CompiledProducts(self.library, self.dtype, self.pack)

    def describe(self) -> str:
        paths = dict.fromkeys(
            products.describe(dtype) if products else "plain torch"
            for (dtype, _), products in self._chosen.items()
        )
        return f"products: {', '.join(paths) or 'none yet'}; attention: {self._attention()}"

    def _attention(self) -> str:
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        products = self.products(matrix.weight.dtype, exact_output)
        if matrix.packed_from and not isinstance(products, CompiledProducts):
            raise SettingsError("the weights are packed for kernels that this process cannot use")
        if products:
            return products.place(matrix, exact_output)
        return super().linear(matrix, exact_output=exact_output)

    def products(self, dtype: torch.dtype, exact_output: bool = False) -> Products | None:
        if (dtype, exact_output) not in self._chosen:
            self._chosen[dtype, exact_output] = self._choose(dtype, exact_output)
        return self._chosen[dtype, exact_output]

    def _choose(self, dtype: torch.dtype, exact_output: bool) -> Products | None:
        for products in self._candidates(dtype, exact_output):
            place = partial(products.place, exact_output=exact_output)
            if not (fault := probes.product_fault(place, dtype)):
                return products
            # oneDNN has no 16-bit products on many processors, which is nothing to warn of.
            level = logging.WARNING if products is self._compiled else logging.INFO
            logger.log(level, "Not using the %s: %s", products.describe(dtype), fault)
        return None

    def _candidates(self, dtype: torch.dtype, exact_output: bool) -> list[Products]:
        found: list[Products] = []
        if self._compiled and dtype in FORMATS and dtype != torch.float16:
            found.append(self._compiled)
        if self.pack and dtype.itemsize > 1 and (dtype == torch.float32 or not exact_output):
            # AMX multiplies bfloat16 several times faster than any vector instruction.
            first = dtype == torch.bfloat16 and has_amx()
            found.insert(0 if first else len(found), OneDnnProducts())
        return found


@dataclass
class CompiledBackend(CpuBackend):
    """Compiled kernels between the products as well."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.library is not None
        self._layer_norm, self._attend_and_activate = (
            self.library.layer_norm,
            self.library.attend_and_activate,
        )
        self._sample_tokens = self.library.sample_tokens
        self._normed, self._attended = Scratch(), Scratch()

    def _attention(self) -> str:
        return "compiled paged kernel"

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        rows, width = hidden.shape[0], self.config.width
        hidden, result = dense(hidden, width), self._normed.take(rows, width)
        self._layer_norm(
            *(hidden.data_ptr(), norm.weight.data_ptr(), norm.bias.data_ptr()),
            *(rows, width, self.config.norm_eps, result.data_ptr(), torch.get_num_threads()),
        )
        return result

    def plan(self, host: HostBatch, batch: DeviceBatch, origins: Tensor | None = None) -> Any:
        """Addresses within `batch`, which `attend_and_activate` is given too and so is still alive."""
        assert origins is None, "the kernel reads whole blocks, so beams must be copied"
        names = "positions slots starts lengths bidirectional windows block_tables"
        arrays: dict[str, Tensor] = {name: getattr(batch, name) for name in names.split()}
        if not all(a.dtype == torch.int64 and a.is_contiguous() for a in arrays.values()):
            raise ValueError("a batch's integers must be contiguous int64")
        return StepFields(
            **{name: array.data_ptr() for name, array in arrays.items()},
            rotary=self.rotary.data_ptr(),
            tokens=len(host.positions),
            sequences=len(host.lengths),
            table_width=host.block_tables.shape[1],
            heads=self.heads,
            head_size=self.config.head_size,
            inner=self.inner,
            rotary_dim=self.config.rotary_dim,
            context=self.config.context,
            sinks=self.sinks,
            format=FORMATS[self.kv_dtype],
            tanh_gelu=self.config.activation == "gelu_tanh",
        )

    def attend_and_activate(
        self, fused: Tensor, cache: Tensor, batch: DeviceBatch, plan: Any
    ) -> Tensor:
        expected = (self.kv_dtype, self.block_shape, True)
        if (cache.dtype, cache.shape[2:], cache.is_contiguous()) != expected:
            raise ValueError("the KV cache was not made for this back end")
        width = self.heads * plan.head_size
        fused = dense(fused, 3 * width + self.inner)
        result = self._attended.take(plan.tokens, width + self.inner)
        keys = cache.data_ptr()
        values = keys + cache.nbytes // 2
        self._attend_and_activate(
            plan, fused.data_ptr(), keys, values, result.data_ptr(), torch.get_num_threads()
        )
        return result

    def joined(self, blocks: Sequence[Block]) -> Layers | None:
        products = [product for block in blocks for product in (block.expand, block.contract)]
        if self.shards > 1 or set(map(type, products)) != {CompiledLinear}:
            return None
        assert self.library is not None
        return CompiledLayers(self.library, self.config, blocks)

    def sample_tokens(self, logits: Tensor, shaping: Tensor, keys: Tensor) -> Tensor:
        rows, width = logits.shape
        logits, shaping, keys = dense(logits, width), dense(shaping, 4), keys.contiguous()
        tokens = torch.empty((rows, 1), dtype=torch.int64)
        self._sample_tokens(
            *(logits.data_ptr(), shaping.data_ptr(), keys.data_ptr()),
            *(rows, width, tokens.data_ptr(), torch.get_num_threads()),
        )
        return tokens
