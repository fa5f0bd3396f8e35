"""`gptj serve`."""

from contextlib import suppress
from typing import Any

from serve_app.cli.flags import with_flags
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings


@with_flags(DeploymentSettings, EngineSettings, ApiSettings)
def serve(**given: Any) -> None:
    """Serve a model over HTTP until Ctrl-C or SIGTERM, on this machine or at RAY_ADDRESS."""
    import ray.serve

    from serve_app.serving.application import build
    from serve_app.serving.launcher.start import Command

    application = build(given, Command())
    with suppress(KeyboardInterrupt):
        ray.serve.run(application, blocking=True)
    ray.serve.shutdown()
