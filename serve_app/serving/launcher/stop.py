"""Drains and removes an application that has no launcher, such as one from a config file.

Ray's only command for that is `serve shutdown`, which ends every application and cuts off their
replies.
"""

from ray import serve

from serve_app.cluster import connection, ray_compat
from serve_app.errors import SettingsError, say
from serve_app.serving.fleet import INGRESS, REPLICA
from serve_app.serving.launcher import start
from serve_app.serving.launcher.tenancy import is_held


def stop_application(name: str) -> None:
    start.refuse_ray_client(None)
    start.take_over_output()
    if connection.starts_local_ray("auto"):
        raise SettingsError("no Ray cluster is running here, and RAY_ADDRESS names none")
    connection.connect("auto", log_to_driver=False)
    applications = serve.status().applications
    if name not in applications:
        names = ", ".join(applications) or "none"
        raise SettingsError(f"name: there is no application {name!r:.80}; the cluster has {names}")
    deployments = applications[name].deployments
    if deployments and deployments.keys() != {INGRESS, REPLICA}:
        raise SettingsError(f"name: {name} is another kind of application, not gptj-serve")
    if is_held(name):
        raise SettingsError(f"a command is serving {name}: end that with Ctrl-C or SIGTERM")

    if deployments and "RUNNING" in deployments[INGRESS].replica_states:
        say("Finishing the running requests.")
        serve.get_app_handle(name).broadcast("drain").results(return_exceptions=True)
    ray_compat.delete_application(name, wait=True)
    say(f"Stopped {name}.")
