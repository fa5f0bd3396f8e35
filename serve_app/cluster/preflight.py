"""All that can be known of a start on this machine before Ray is up or weights are downloaded.

The launcher stays free of torch. Run as a module, this answers the questions that need it.
"""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from serve_app.checkpoints.survey import read_ahead, stored_quantization, survey
from serve_app.errors import OutageError, SettingsError
from serve_app.model.config import GPTJ_6B, ModelConfig, check_fit
from serve_app.model.machine import host_memory, nvidia
from serve_app.settings.engine import EngineSettings, Quantization
from serve_app.settings.resolve import choose_precision, resolve

_PROCESS_BYTES = 2 * 10**9
"""For Ray, a replica's libraries, and the layer that is being converted."""
_READ_AHEAD_BYTES = 3 * 10**9
"""Pages read much further ahead may be evicted before their turn, and so be read twice."""
_SPARE_STORE_BYTES = 2 * 10**8
_DRAFT_BYTES = 4 * 10**8
"""Room for GPT-Neo-125M. With a larger draft model, Ray keeps some weights on disk."""
_MOST_IMPORTED = 1.35
"""Times our own int4, for a file that has offsets too, and its head and embedding in 16 bits."""


class StorePlan(NamedTuple):
    size: int | None = None
    """Bytes of an object store that holds all the weights, or None for Ray's own choice."""
    packed: bool = False
    """Whether the store holds them as the CPU kernels read them, and replicas make no copy."""


class Outlook(NamedTuple):
    """What a start on this machine would choose and need."""

    settings: EngineSettings
    """Resolved for this machine."""
    config: ModelConfig | None
    """If the model's shape is known yet."""
    stored: Quantization = "none"
    """The checkpoint's own, if it is to be served as it is."""

    def weight_bytes(self) -> int:
        config = self.config or GPTJ_6B
        settings = self.settings
        value_bytes = 4 if choose_precision(settings, config.width) == "float32" else 2
        return config.weight_bytes(value_bytes, self.scheme)

    @property
    def scheme(self) -> Quantization:
        return self.settings.quantize if self.stored == "none" else self.stored


def check_start(settings: EngineSettings) -> Outlook:
    """Refuse what cannot work.

    The disk starts to read the weights, and goes on while Ray starts.
    """
    sought = settings.device == "cuda" or (settings.device == "auto" and nvidia.has_gpu())
    settings = resolve(settings, gpu=sought and nvidia.use_gpu(settings, partial(_ask, "gpu")))
    config = None
    with suppress(OutageError):  # The conversion tries again.
        config = survey(settings)
    if config is None:
        return Outlook(settings, None)
    check_fit(config, settings)
    stored = stored_quantization(settings) if settings.quantize == "none" else "none"
    outlook = Outlook(settings, config, stored)
    if settings.device == "cpu" and settings.pack_weights:
        host_memory.check_weights_fit(outlook.weight_bytes(), host_memory.free_host_memory())
    spare = min(host_memory.free_host_memory() - _PROCESS_BYTES, _READ_AHEAD_BYTES)
    threading.Thread(target=read_ahead, args=(settings, spare), daemon=True).start()
    return outlook


def plan_store(outlook: Outlook, replicas: int) -> StorePlan:
    """Keep the weights off the disk if memory allows. A store takes its pages only as it fills."""
    settings = outlook.settings
    weights = outlook.weight_bytes()
    size = (
        int(weights * (_MOST_IMPORTED if outlook.stored == "int4" else 1.01)) + _SPARE_STORE_BYTES
    )
    if settings.draft_model:
        size += _DRAFT_BYTES
    free = host_memory.free_host_memory() - _PROCESS_BYTES
    if sys.platform != "linux" or size > min(free, shutil.disk_usage("/dev/shm").free):
        return StorePlan()
    if settings.device != "cpu" or (settings.ranks == 1 and not settings.pack_weights):
        return StorePlan(size)
    if size + replicas * weights <= free:
        return StorePlan(size, packed=settings.ranks == 1)
    # With no room for copies, it has to be certain that the replicas will need none.
    precision = choose_precision(settings, (outlook.config or GPTJ_6B).width)
    if settings.ranks == 1 and _ask("packs", precision, outlook.scheme):
        return StorePlan(size, packed=True)
    return StorePlan()


def _ask(*question: str) -> Any:
    asked = subprocess.run([sys.executable, "-m", __name__, *question], capture_output=True)
    if asked.returncode:
        cause = asked.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SettingsError(f"torch does not work on this machine: {cause or asked.returncode}")
    return json.loads(asked.stdout.splitlines()[-1])


def _answer(question: str, *details: Any) -> object:
    if question == "gpu":
        return nvidia.gpu_fault()
    from serve_app.model.cpu.packing import packer
    from serve_app.model.precision import torch_dtype

    return packer(GPTJ_6B, torch_dtype(details[0]), details[1]) is not None


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:])))
