"""Resolves the settings whose defaults depend on the hardware."""

from urllib.parse import urlsplit

from serve_app.settings.engine import EngineSettings, Precision

GPU_MODEL = "EleutherAI/gpt-j-6b"
CPU_MODEL = "EleutherAI/pythia-410m"
WIDEST_SENSITIVE_MODEL = 1024
"""The greatest width that defaults to float32. Models up to pythia-410m's width lose accuracy in 16
bits, and are small enough without them.
"""


def resolve(settings: EngineSettings, gpu: bool) -> EngineSettings:
    """Fill in the device and the default model, given whether there is a GPU to use."""
    if settings.device == "auto":
        settings = settings.but(device="cuda" if gpu else "cpu")
    if settings.model is not None:
        return settings
    return settings.but(model=GPU_MODEL if settings.device == "cuda" else CPU_MODEL)


def choose_precision(settings: EngineSettings, width: int) -> Precision:
    """Return the dtype for a model of this width. The settings must be resolved."""
    if settings.dtype != "auto":
        return settings.dtype
    if width <= WIDEST_SENSITIVE_MODEL:
        return "float32"
    # Weights are prepared before the GPU's type is known, and a T4 has no bfloat16.
    return "float16" if settings.device == "cuda" else "bfloat16"


def public_name(source: str) -> str:
    """Return a source as shown in replies, logs and files: a URL loses its password and query."""
    if not source.lower().startswith(("http://", "https://")):
        return source
    url = urlsplit(source)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
