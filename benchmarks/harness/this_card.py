"""Prints the GPU and the library versions, for a bug report. It fails if there is no GPU."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version

import torch

from serve_app import __version__
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.tuning import FIRST_WITH_FP8
from serve_app.model.machine.nvidia import gpu_fault, working_driver


def main():
    print(
        f"gptj-serve {__version__}, Python {platform.python_version()}, CUDA {torch.version.cuda}"
    )
    for library in ("torch", "triton", "transformers"):
        try:
            print(library, version(library))
        except PackageNotFoundError:
            print(library, "is not installed")
    if fault := gpu_fault():
        sys.exit(fault)
    gpu, driver = Gpu(), working_driver()
    print(f"{gpu.name}: sm_{gpu.capability[0]}{gpu.capability[1]}, {gpu.processors} processors")
    print(f"{gpu.free_bytes() / 2**30:.1f} GiB free, driver {driver and driver.version}")
    print("FP8:", "yes" if gpu.capability >= FIRST_WITH_FP8 else "no")


if __name__ == "__main__":
    main()
