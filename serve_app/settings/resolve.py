"""The settings whose defaults depend on the hardware."""

from dataclasses import replace
from urllib.parse import urlsplit

from serve_app.settings.engine import EngineSettings

GPU_MODEL, GPU_REVISION = "EleutherAI/gpt-j-6b", "float16"
CPU_MODEL = "EleutherAI/pythia-410m"


def resolve(settings: EngineSettings, gpu: bool | None = None) -> EngineSettings:
    """Name the device and the model. Unless `gpu` says, this machine is asked for one."""
    if settings.device == "auto":
        if gpu is None:
            import torch

            gpu = torch.cuda.is_available()
        settings = replace(settings, device="cuda" if gpu else "cpu")
    if settings.model is not None:
        return settings
    if settings.device == "cuda":
        return replace(settings, model=GPU_MODEL, revision=settings.revision or GPU_REVISION)
    return replace(settings, model=CPU_MODEL)


def public_name(source: str) -> str:
    """A model's name in replies, logs and saved files: a URL loses its password and signature."""
    if not source.startswith(("http://", "https://")):
        return source
    url = urlsplit(source)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
