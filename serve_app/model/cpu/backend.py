"""The CPU back ends: one that calls our compiled kernels, and a fallback in torch."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from serve_app.errors import SettingsError
from serve_app.model.batch import DeviceBatch, HostBatch
from serve_app.model.config import BLOCK_SIZE, KV_SCALE_BYTES, ModelConfig
from serve_app.model.cpu import native, probes
from serve_app.model.cpu.compiler import BuildError
from serve_app.model.cpu.layers import CompiledLayers
from serve_app.model.cpu.native import FORMATS, Scratch, StepFields, dense
from serve_app.model.cpu.products import CompiledLinear, CompiledProducts, onednn_product
from serve_app.model.cpu.taps import CompiledTap
from serve_app.model.plain.backend import Backend, Block, Layers, Linear
from serve_app.model.taps import Tap
from serve_app.model.weights import Matrix, Norm

logger = logging.getLogger(__name__)

COMPILED_WEIGHTS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8)
"""The weight dtypes that the compiled kernels multiply. uint8 holds two int4 weights to a byte."""


def cpu_backend(
    config: ModelConfig,
    dtype: torch.dtype,
    *,
    sinks: int,
    shards: int = 1,
    pack: bool = True,
    int8_cache: bool = False,
) -> "CpuBackend":
    """Return the fastest CPU back end that builds and passes its checks on this machine.

    Without `pack`, the back end reads the weights in place and makes no reordered copy.
    """
    common = (config, torch.device("cpu"), dtype, sinks, shards, pack)

    def built_with(*options: str) -> CompiledBackend:
        library = native.kernels(*options)
        int16_cache = dtype == torch.bfloat16 and not int8_cache and native.prefers_int16(library)
        return CompiledBackend(
            *common, library=library, int8_cache=int8_cache, int16_cache=int16_cache
        )

    try:
        compiled = built_with()
        fault = compiled.fault()
        if fault and native.instruction_name(compiled.library, torch.int8) == "AMX":
            logger.warning("Not using AMX: %s", fault)
            compiled = built_with(native.WITHOUT_AMX)
            fault = compiled.fault()
    except BuildError as error:
        logger.warning("Running on slower CPU paths. The fast ones need GCC or Clang: %s", error)
    else:
        if not fault:
            return compiled
        logger.warning("Running on slower CPU paths, and not the compiled kernels: %s", fault)
    return CpuBackend(*common, int8_cache=int8_cache)


@dataclass
class CpuBackend(Backend):
    """The plain torch back end, with float weights reordered for oneDNN, which is faster."""

    pack: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._products_in_use: dict[str, None] = {}

    def describe(self) -> str:
        return f"products: {', '.join(self._products_in_use)}; attention: {self._attention()}"

    def _attention(self) -> str:
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        if matrix.packed_from:
            raise SettingsError(
                "the weights are packed for the compiled CPU kernels, which this process cannot "
                "use; install a C compiler on this machine, or set pack_weights=false"
            )
        if self._takes_onednn(matrix.weight.dtype, exact_output=exact_output):
            self._products_in_use["oneDNN on packed weights"] = None
            return onednn_product(matrix)
        self._products_in_use["plain torch"] = None
        return super().linear(matrix, exact_output=exact_output)

    def _takes_onednn(self, dtype: torch.dtype, *, exact_output: bool) -> bool:
        if not self.pack or dtype.itemsize == 1:
            return False
        if exact_output and dtype != torch.float32:  # oneDNN's results have the weights' dtype.
            return False
        return _multiplies(onednn_product, dtype)


@cache
def _multiplies(place: Callable[[Matrix], Linear], dtype: torch.dtype) -> bool:
    """Return whether a matmul implementation gives correct results for `dtype` on this CPU.

    `place` builds the implementation's linear layer from a matrix. Many processors lack oneDNN's
    16-bit matmuls.
    """
    return probes.product_fault(place, dtype) is None


@dataclass
class CompiledBackend(CpuBackend):
    """The back end that calls our C kernels.

    FP8 matmuls fall back to plain torch, since a CPU can only simulate them.
    """

    library: ctypes.CDLL = field(kw_only=True)
    int16_cache: bool = field(default=False, kw_only=True)
    """Whether the KV cache is int16.

    This needs kernels for which `native.prefers_int16` is true.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int16_cache:
            self.kv_dtype = torch.int16
            slot = self.config.head_size + KV_SCALE_BYTES // torch.int16.itemsize
            self.block_shape = (self.heads, BLOCK_SIZE, slot)
        self.products = CompiledProducts(self.library, self.dtype, self.pack)
        self._layer_norm = self.library.layer_norm
        self._attend_and_activate = self.library.attend_and_activate
        self._sample_tokens = self.library.sample_tokens
        self._normed = Scratch()
        self._attended = Scratch()

    def fault(self) -> str | None:
        """Return why the kernels cannot run this model on this processor, or None if they can."""
        head_size = self.config.head_size
        vector = native.WIDEST_VECTOR
        if head_size % vector or self.inner % vector or head_size > native.MOST_HEAD_SIZE:
            return (
                f"the kernels need a head size of at most {native.MOST_HEAD_SIZE}, and head and "
                f"MLP sizes that are multiples of {vector}"
            )
        # Also probe on one thread: with many, the probe's matrix is too small to reach some
        # kernels.
        on_one_thread = CompiledProducts(self.library, self.dtype, self.pack, threads=1)
        for products in (self.products, on_one_thread):
            for dtype in COMPILED_WEIGHTS:
                if fault := probes.product_fault(products.place, dtype):
                    return fault
        return probes.between_products_fault(self)

    def _attention(self) -> str:
        return "compiled paged kernel" + (" in int16" if self.int16_cache else "")

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        dtype = matrix.weight.dtype
        if dtype not in COMPILED_WEIGHTS:
            return super().linear(matrix, exact_output=exact_output)
        self._products_in_use[self.products.describe(dtype)] = None
        return self.products.place(matrix, exact_output=exact_output)

    def norm(self, hidden: Tensor, norm: Norm) -> Tensor:
        rows = hidden.shape[0]
        width = self.config.width
        hidden = dense(hidden, width)
        result = self._normed.take(rows, width)
        self._layer_norm(
            hidden.data_ptr(),
            norm.weight.data_ptr(),
            norm.bias.data_ptr(),
            rows,
            width,
            self.config.norm_eps,
            result.data_ptr(),
            torch.get_num_threads(),
        )
        return result

    def plan(self, host: HostBatch, batch: DeviceBatch, origins: Tensor | None = None) -> Any:
        """Return the step's attention metadata as the C struct that the kernels read.

        The struct holds pointers into `batch`, which must stay alive while the struct is in use.
        """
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
        kinds = {cast(CompiledLinear, product).matrix.weight.dtype for product in products}
        if len(kinds) > 1:
            return None
        return CompiledLayers(self.library, self.config, blocks)

    def tap(self, host: HostBatch) -> Tap:
        return CompiledTap(self.library, host, self.config.width)

    def sample_tokens(self, logits: Tensor, shaping: Tensor, keys: Tensor) -> Tensor:
        rows, width = logits.shape
        logits = dense(logits, width)
        shaping = dense(shaping, 4)
        keys = keys.contiguous()
        tokens = torch.empty((rows, 1), dtype=torch.int64)
        self._sample_tokens(
            logits.data_ptr(),
            shaping.data_ptr(),
            keys.data_ptr(),
            rows,
            width,
            tokens.data_ptr(),
            torch.get_num_threads(),
        )
        return tokens
