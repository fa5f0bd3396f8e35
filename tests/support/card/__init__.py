"""A simulated CUDA GPU, for machines that have none. The server's code does not know of it.

It enforces what a CPU hides: which device a tensor is on, when the host waits, asynchronous copies,
graph capture, and memory. It says nothing of speed, races, cuBLAS, NCCL or the compiled kernels.

`install` patches private parts of torch and Triton for good, so it needs a process of its own.
"""

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.card.graphs import Graph, capture
from tests.support.card.state import CardError, card
from tests.support.card.tensors import CUDA, CardMode, OnCard

__all__ = ["CardError", "card", "install", "installed"]

_to, _tensor, _start_thread = torch.Tensor.to, torch.tensor, threading.Thread._bootstrap_inner


class Stream:
    """A CUDA stream. All work runs in order, so the order between streams is not checked."""

    def __init__(self, device=None):
        pass


class Event:
    def record(self):
        self._copies = card.copies_begun

    def synchronize(self):
        card.wait("an event", until=self._copies)


class Generator(torch.Generator):
    """A CPU random generator that reports the device that it was asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def installed():
    return torch.cuda.CUDAGraph is Graph


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    import torch._dynamo  # The first dispatch would import it, and it must see the real torch.

    from tests.support.card import kernels

    kernels.install()
    vars(torch.cuda).update(_cuda_module())
    _lend_device_guard()
    torch.Generator, torch.tensor = Generator, _tensor_anywhere
    torch.Tensor.to, torch.Tensor.pin_memory = _to_named_device, _pin
    threading.Thread._bootstrap_inner = _start_thread_with_card
    CardMode().__enter__()


def _cuda_module():
    def nothing(*args, **kwargs):
        pass

    def properties(device=None):
        major, minor = card.spec.capability
        return SimpleNamespace(
            name=f"simulated {card.name}",
            major=major,
            minor=minor,
            multi_processor_count=card.processors,
            L2_cache_size=0,
            total_memory=card.total,
        )

    def start_profile(device=None):
        card.peak, card.profiling = card.used, True

    def end_profile(device=None):
        card.profiling = False
        return card.peak

    def limit_memory(fraction, device=None):
        card.limit = int(card.total * fraction)

    return {
        "_lazy_init": nothing,
        "set_device": nothing,
        "manual_seed_all": nothing,
        "empty_cache": lambda: setattr(card, "profiling", False),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: card.spec.capability,
        "mem_get_info": lambda device=None: (card.total - card.used, card.total),
        "memory_reserved": lambda device=None: card.used,
        "reset_peak_memory_stats": start_profile,
        "max_memory_reserved": end_profile,
        "set_per_process_memory_fraction": limit_memory,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
        "synchronize": lambda device=None: card.wait("synchronize"),
        "Event": Event,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": nothing,
        "is_current_stream_capturing": lambda: card.graph is not None,
        "graph": capture,
        "CUDAGraph": Graph,
    }


def _lend_device_guard():
    """Register the meta device's no-op C++ guard for CUDA, since indexing and `copy_` need one."""
    cuda, meta = 1, 14
    name = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    registry = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(c10, registry)
    guards[cuda] = guards[meta]


def _to_named_device(tensor, *args, **kwargs):
    """Replace `Tensor.to`, turning "cuda" into "cuda:0".

    torch asks the device guard for a missing index, and the borrowed guard would answer "meta".
    """

    def indexed(value):
        return CUDA if isinstance(value, str | torch.device) and str(value) == "cuda" else value

    return _to(tensor, *map(indexed, args), **{name: indexed(v) for name, v in kwargs.items()})


def _tensor_anywhere(data, *, device=None, **kwargs):
    """Replace `torch.tensor`, whose own copy to the GPU is hidden from dispatch modes."""
    # An empty tensor shows the default device, which `with torch.device(...)` may have set.
    device = torch.empty(0).device if device is None else torch.device(device)
    if device.type == "cuda":
        return _tensor(data, device="cpu", **kwargs).to(device)
    return _tensor(data, device=device, **kwargs)


def _pin(tensor):
    if isinstance(tensor, OnCard):
        raise CardError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if tensor.untyped_storage() not in card.pinned:
        tensor = tensor.clone()
        card.pinned.add(tensor.untyped_storage())
    return tensor


def _start_thread_with_card(thread):
    with CardMode():  # Dispatch modes belong to a thread.
        _start_thread(thread)
