"""`gptj stop`."""

from typing import Annotated

import typer


def stop(
    name: Annotated[str, typer.Option(help="The application's name on the cluster.")] = "default",
) -> None:
    """Finish an application's requests, and remove it from the cluster here or at RAY_ADDRESS."""
    from serve_app.serving.launcher.stop import stop_application

    stop_application(name)
