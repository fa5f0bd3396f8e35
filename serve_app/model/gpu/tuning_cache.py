"""Stores the results of `gptj tune`, in a file for each GPU, set of libraries and model shape."""

import hashlib
import json
import logging
import tempfile
from pathlib import Path

import torch
from pydantic import TypeAdapter

from serve_app.errors import first_line
from serve_app.model.gpu.candidates import candidates
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.tuning import ROW_COUNTS, SLOTS, Tuning, has_tensor_cores, tuning_for
from serve_app.model.machine.cache_folder import cache_folder
from serve_app.model.plain.backend import Backend
from serve_app.settings.engine import Quantization

log = logging.getLogger(__name__)

_FORMAT = TypeAdapter(Tuning)


def tuning_path(gpu: Gpu, backend: Backend, scheme: Quantization) -> Path:
    """Return the tuning file's path, named by a digest of all that affects timings.

    Needs Triton.
    """
    import triton

    key = {
        "gpu": [gpu.name, gpu.capability, gpu.processors],
        "libraries": [torch.__version__, torch.version.cuda, triton.__version__],
        "shape": [backend.config.width, backend.heads, backend.config.head_size, backend.inner],
        "precision": [str(backend.dtype), str(backend.kv_dtype), scheme],
    }
    digest = hashlib.sha256(json.dumps(key).encode())
    here = Path(__file__).parent
    for source in sorted([*here.glob("*.py"), *here.glob("kernels/*.py")]):
        digest.update(source.read_bytes())
    return cache_folder() / "tuning" / f"{digest.hexdigest()[:24]}.json"


def save_tuning(path: Path, tuning: Tuning) -> None:
    """Write a tuning file atomically, since a replica may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = Path(folder, path.name)
        written.write_bytes(_FORMAT.dump_json(tuning, indent=2))
        written.replace(path)


def load_tuning(gpu: Gpu, backend: Backend, scheme: Quantization) -> Tuning | None:
    """Return the saved tuning for this GPU and model, or None. A damaged file gives a warning."""
    path = tuning_path(gpu, backend, scheme)
    try:
        tuning = _FORMAT.validate_json(path.read_bytes(), strict=True)
        _check_tiles(tuning, gpu, backend)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.warning(
            "The tuning in %s is damaged (%s); using the default tiles. Run `gptj tune` again",
            path,
            first_line(error),
        )
        return None
    return tuning


def _check_tiles(tuning: Tuning, gpu: Gpu, backend: Backend) -> None:
    """Raise `ValueError` for a tile that `gptj tune` never tries.

    Such a tile might be correct but slow, or might take hours to compile.
    """
    if len(tuning.products) != len(ROW_COUNTS):
        raise ValueError(f"it has {len(tuning.products)} products, not {len(ROW_COUNTS)}")
    defaults = tuning_for(gpu.capability, backend.dtype, backend.int8_cache)
    tensor_cores = has_tensor_cores(gpu.capability, backend.dtype)
    for slot in SLOTS:
        if tuning.tile(slot) not in candidates(slot, defaults, tensor_cores):
            raise ValueError(f"{tuning.tile(slot)} is not a tile that `gptj tune` tries")
