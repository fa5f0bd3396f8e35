"""`gptj serve`, which runs the server in the foreground."""

import re
from contextlib import suppress
from typing import Annotated, Any

import typer

from serve_app.cli.flags import with_flags
from serve_app.errors import SettingsError
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings


@with_flags(DeploymentSettings, EngineSettings, ApiSettings)
def serve(
    name: Annotated[str, typer.Option(help="The application's name on a cluster.")] = "default",
    route_prefix: Annotated[
        str, typer.Option(help="The URL path that all routes start with.")
    ] = "/",
    **given: Any,
) -> None:
    """Serve a model over HTTP until Ctrl-C or SIGTERM, on this machine or at RAY_ADDRESS."""
    if not name:
        raise SettingsError("name: must not be empty")
    if not re.fullmatch(r"/|(/[\w.~-]+)+", route_prefix):
        raise SettingsError(f"route_prefix: must be like / or /gptj, not {route_prefix!r:.80}")
    import ray.serve

    from serve_app.serving.application import build
    from serve_app.serving.launcher.start import Command

    application = build(given, Command(name, route_prefix))
    with suppress(KeyboardInterrupt):
        ray.serve.run(application, blocking=True, name=name, route_prefix=route_prefix)
    ray.serve.shutdown()  # The launcher has patched this to remove only our application.
