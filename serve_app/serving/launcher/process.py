"""The launching process's duties: report how the start went, and drain on a signal."""

import ipaddress
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn

from ray import serve

from serve_app.cluster import ray_compat
from serve_app.errors import say
from serve_app.serving.launcher.notes import StartNotes
from serve_app.settings.deployment import DeploymentSettings

_POLL_SECONDS = 0.5
_SECONDS_TO_FLUSH = 0.5
_SECONDS_FOR_INGRESS = 5
_OUT_OF_MEMORY = (
    "too little memory: the machine filled up while the model was loading; close other programs, "
    "or try quantize=int8, pack_weights=false or a lower kv_cache_tokens"
)


class Launcher:
    def __init__(
        self, app_name: str, notes: StartNotes, settings: DeploymentSettings, *, owns_ray: bool
    ) -> None:
        self._app_name, self._notes, self._settings = app_name, notes, settings
        self._owns_ray = owns_ray
        self._failure: str | None = None
        self._serving = self._stopping = False

    def start(self) -> None:
        """Call from the main thread."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._notes.say("launcher", "waiting")
        threading.Thread(target=self._watch_start, name="start", daemon=True).start()

    def _watch_start(self) -> None:
        """Print the banner, or have the main thread end the process."""
        while not (self._failure or self._serving or self._stopping):
            time.sleep(_POLL_SECONDS)
            self._failure = self._notes.heard("failure")
            # Serve would start over for ever, since its controller is among the victims.
            if not self._failure and ray_compat.memory_kills(anyones=self._owns_ray):
                self._failure = _OUT_OF_MEMORY
            if not self._failure and (model := self._notes.heard("model")):
                self._look(model)
        if self._failure:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _look(self, model: str) -> None:
        application = serve.status().applications.get(self._app_name)
        if application and application.status == "DEPLOY_FAILED":
            causes = [part.message for part in application.deployments.values() if part.message]
            self._failure = f"the start failed: {' '.join(causes) or application.message}"
        elif application and application.status == "RUNNING":
            self._serving = True
            self._notes.say("launcher", "done")
            host, port = self._settings.host, self._settings.port
            say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{port}")

    def _on_signal(self, *_: object) -> NoReturn:
        again, self._stopping = self._stopping, True
        if self._failure:
            # Said here, since a SystemExit loses its text if it interrupts one of Ray's calls.
            say(f"error: {self._failure}")
            if not self._owns_ray:
                ray_compat.start_deleting(self._app_name)
            raise SystemExit(1)
        if self._serving and not again:
            self._drain()
        # The launcher meets KeyboardInterrupt by shutting Serve down, which a Ray that is about
        # to end has no need of.
        raise SystemExit(0) if self._owns_ray else KeyboardInterrupt

    def _drain(self) -> None:
        """Serve's own shutdown ends the proxy first, and with it every reply on its way."""
        say("Finishing the running requests. Press Ctrl-C again to drop them.")
        with suppress(Exception):  # Whatever went wrong, stopping must go on.
            drained = serve.get_app_handle(self._app_name).broadcast("drain")
            drained.results(timeout_s=self._settings.drain_timeout + _SECONDS_FOR_INGRESS)
            time.sleep(_SECONDS_TO_FLUSH)


def warn_if_exposed(host: str, api_key: str | None) -> None:
    if api_key is None and not _is_loopback(host):
        say(
            f"Warning: listening on {host} with no API key, so anyone who can reach the port can "
            "use the model. Set GPTJ_API_KEY."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
