"""`gptj stop`, which drains and removes an application that runs on a cluster."""

from typing import Annotated

import typer


def stop(
    name: Annotated[str, typer.Option(help="The application's name on the cluster.")] = "default",
) -> None:
    """Finish an application's requests, then remove it from the local cluster or RAY_ADDRESS."""
    from serve_app.serving.launcher.stop import stop_application

    stop_application(name)
