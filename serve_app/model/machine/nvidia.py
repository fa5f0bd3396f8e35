"""Finds out whether this machine's NVIDIA GPU is usable, and if not, why.

Imports torch only on use.
"""

import logging
import os
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from serve_app.errors import SettingsError
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import CPU_MODEL

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_OLDEST_DRIVERS = {"12": 525, "13": 580}
_OTHER_BUILD = "install PyTorch's CUDA 12 build (docs/guides/install.md)"


class Driver(NamedTuple):
    gpu_name: str
    version: str


def working_driver() -> Driver | None:
    """Return the first GPU's name and driver version from nvidia-smi, or None if that fails."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    gpu_name, _, version = listed.stdout.partition("\n")[0].rpartition(", ")
    return Driver(gpu_name, version) if gpu_name else None


def has_gpu() -> bool:
    """Return whether the machine has an NVIDIA GPU, whether or not its driver works.

    Returns False if CUDA_VISIBLE_DEVICES hides every GPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return working_driver() is not None or any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )


def gpu_fault() -> str | None:
    """Try a computation on the current GPU. Return why it failed, or None if it worked."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:
        return _explain(str(error).strip().partition("\n")[0])
    return None


def use_gpu(settings: EngineSettings, find_fault: Callable[[], str | None] = gpu_fault) -> bool:
    """Return whether to run on the GPU.

    If the GPU is unusable, raise `SettingsError` when `device` is "cuda", or when the driver works
    and no model is named, since the CPU's default is another model. Otherwise fall back to the CPU,
    with a warning if the machine has a GPU.
    """
    if settings.device == "cpu":
        return False
    if (fault := find_fault()) is None:
        return True
    if settings.device == "cuda":
        raise SettingsError(f"device: {fault}. Or use device=cpu")
    if has_gpu():
        if settings.model is None and working_driver():
            raise SettingsError(
                f"the GPU cannot be used: {fault}. Or use device=cpu, which serves {CPU_MODEL}"
            )
        logger.warning("Running on the CPU, because the GPU cannot be used: %s", fault)
    return False


def _explain(error: str) -> str:
    """Turn torch's error about the GPU into its likely cause and the remedy."""
    import torch

    build = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return f"{build} is a CPU build; install a CUDA one (docs/guides/install.md)"
    if (driver := working_driver()) is None:
        return (
            "no NVIDIA driver answers (nvidia-smi fails); install the driver, reboot after "
            "updating it, or start the container with --gpus all"
        )
    cuda = str(torch.version.cuda).partition(".")[0]
    if int(driver.version.partition(".")[0]) < (oldest := _OLDEST_DRIVERS.get(cuda, 0)):
        return (
            f"the NVIDIA driver is {driver.version}, and {build} (CUDA {cuda}) needs {oldest} or "
            "later; update the driver" + (f", or {_OTHER_BUILD}" if int(cuda) > 12 else "")
        )
    if "no kernel image" in error:
        major, minor = torch.cuda.get_device_capability()
        remedy = _OTHER_BUILD if (major, minor) < (7, 5) else "install a later CUDA build"
        return (
            f"{build} has no code for the {torch.cuda.get_device_name()} (sm_{major}{minor}), only "
            f"for {', '.join(torch.cuda.get_arch_list())}; {remedy}"
        )
    return f"{build} fails on the {driver.gpu_name}: {error}"
