"""The settings whose defaults depend on the hardware."""

from urllib.parse import urlsplit

from serve_app.settings.engine import EngineSettings, Precision

GPU_MODEL = "EleutherAI/gpt-j-6b"
CPU_MODEL = "EleutherAI/pythia-410m"
WIDEST_SENSITIVE_MODEL = 1024
"""Models up to pythia-410m's width lose accuracy in 16 bits, and are small enough without."""


def resolve(settings: EngineSettings, gpu: bool) -> EngineSettings:
    """Name the device and the model, given whether there is a GPU to use."""
    if settings.device == "auto":
        settings = settings.but(device="cuda" if gpu else "cpu")
    if settings.model is not None:
        return settings
    return settings.but(model=GPU_MODEL if settings.device == "cuda" else CPU_MODEL)


def choose_precision(settings: EngineSettings, width: int) -> Precision:
    """For resolved settings, and a model of this width."""
    if settings.dtype != "auto":
        return settings.dtype
    if width <= WIDEST_SENSITIVE_MODEL:
        return "float32"
    # Weights are prepared before any card is seen, and a T4 has no bfloat16.
    return "float16" if settings.device == "cuda" else "bfloat16"


def public_name(source: str) -> str:
    """A model's name in replies, logs and saved files: a URL loses its password and signature."""
    if not source.lower().startswith(("http://", "https://")):
        return source
    url = urlsplit(source)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
