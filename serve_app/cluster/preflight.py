"""Checks a start on this machine before Ray is up or any weights are downloaded.

The launcher does not import torch. For checks that need torch, it runs this module as a child
process.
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
"""The memory reserved for Ray, a replica's libraries and the layer that is being converted."""
_READ_AHEAD_BYTES = 3 * 10**9
"""The most to read ahead. Pages beyond that may be evicted before use, and so be read twice."""
_SPARE_STORE_BYTES = 2 * 10**8
_DRAFT_BYTES = 4 * 10**8
"""Room in the store for GPT-Neo-125M. With a larger draft model, Ray spills weights to disk."""
_IMPORTED_INT4_RATIO = 1.35
"""The most that an imported int4 checkpoint takes, as a multiple of the size of our own int4.

Such a file may have zero points too, and keep its LM head and embedding in 16 bits.
"""


class StorePlan(NamedTuple):
    """How to size and fill Ray's object store."""

    size: int | None = None
    """The bytes needed to hold all the weights, or None to leave the size to Ray."""
    packed: bool = False
    """Whether weights are stored in the CPU kernels' packed layout, so that replicas copy none."""


class Outlook(NamedTuple):
    """The settings, model shape and quantisation that a start on this machine would use."""

    settings: EngineSettings
    """The engine's settings, resolved for this machine."""
    config: ModelConfig | None
    """The model's shape, or None if it cannot be read yet."""
    stored: Quantization = "none"
    """The checkpoint's own quantisation, if the settings ask for no other."""

    def weight_bytes(self) -> int:
        config = self.config or GPTJ_6B
        settings = self.settings
        value_bytes = 4 if choose_precision(settings, config.width) == "float32" else 2
        return config.weight_bytes(value_bytes, self.scheme)

    @property
    def scheme(self) -> Quantization:
        return self.settings.quantize if self.stored == "none" else self.stored


def check_start(settings: EngineSettings) -> Outlook:
    """Resolve the settings for this machine, and raise if the model cannot run here.

    This also starts to read the weights into the page cache, which goes on while Ray starts.
    """
    sought = settings.device == "cuda" or (settings.device == "auto" and nvidia.has_gpu())
    settings = resolve(settings, gpu=sought and nvidia.use_gpu(settings, partial(_ask, "gpu")))
    config = None
    with suppress(OutageError):  # The conversion task will retry the download.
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
    """Size the object store to hold all the weights, if memory allows.

    Weights that do not fit would spill to disk. A large store costs nothing in advance, since it
    takes pages only as it fills.
    """
    settings = outlook.settings
    weights = outlook.weight_bytes()
    size = (
        int(weights * (_IMPORTED_INT4_RATIO if outlook.stored == "int4" else 1.01))
        + _SPARE_STORE_BYTES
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
    # There is no room for the replicas' own copies, so first make sure that packing will work.
    precision = choose_precision(settings, (outlook.config or GPTJ_6B).width)
    if settings.ranks == 1 and _ask("packs", precision, outlook.scheme):
        return StorePlan(size, packed=True)
    return StorePlan()


def _ask(*question: str) -> Any:
    """Return the result of `_answer`, from a child process that imports torch for us."""
    asked = subprocess.run([sys.executable, "-m", __name__, *question], capture_output=True)
    if asked.returncode:
        cause = asked.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SettingsError(f"torch does not work on this machine: {cause or asked.returncode}")
    return json.loads(asked.stdout.splitlines()[-1])


def _answer(question: str, *details: Any) -> object:
    """Answer a question that needs torch.

    `gpu` gives the reason why torch cannot use the GPU, if there is one. `packs` gives whether the
    CPU kernels can pack weights of a precision and a quantisation.
    """
    if question == "gpu":
        return nvidia.gpu_fault()
    from serve_app.model.cpu.packing import packer
    from serve_app.model.precision import torch_dtype

    return packer(GPTJ_6B, torch_dtype(details[0]), details[1]) is not None


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:])))
