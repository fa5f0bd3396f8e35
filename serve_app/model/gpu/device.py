"""The CUDA device: its properties, its memory, and CUDA graph capture."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from serve_app.errors import SettingsError
from serve_app.model.machine.nvidia import gpu_fault

Action = Callable[[], object]


class Gpu:
    """The current CUDA device."""

    def __init__(self) -> None:
        if fault := gpu_fault():
            raise SettingsError(f"device: {fault}")
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.processors: int = properties.multi_processor_count
        self.cache_bytes: int = properties.L2_cache_size

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def is_broken(self) -> bool:
        """Return whether a kernel's fault has broken this process's CUDA context for good."""
        try:
            torch.ones(1, device=self.device).item()
        except RuntimeError:
            return True
        return False

    def peak_bytes(self, action: Action) -> int:
        """Run `action`, and return the peak memory that it reserved, fragmentation included."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        action()
        torch.cuda.synchronize(self.device)
        return torch.cuda.max_memory_reserved(self.device) - before

    def capture(self, action: Action) -> Action:
        """Capture `action` as a CUDA graph, and return the function that replays it.

        Graphs share one memory pool, so `action` must leave its results in tensors made earlier.
        """
        stream, pool = self._recording
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        # This outer context also restores the stream after a failed capture; `graph` does not.
        with torch.cuda.stream(stream):
            action()  # Compilation and cuBLAS's set-up cannot be recorded.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                action()
        return graph.replay

    @cached_property
    def _recording(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
