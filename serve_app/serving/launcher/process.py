"""Reports whether the server started, and drains its requests on Ctrl-C or SIGTERM."""

import asyncio
import atexit
import signal
import threading
import time
from contextlib import suppress

from ray import serve
from ray.serve.handle import DeploymentBroadcastResponse

from serve_app.cluster import ray_compat
from serve_app.errors import say
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.launcher.tenancy import Tenancy
from serve_app.settings.deployment import DeploymentSettings

_POLL_SECONDS = 0.5
_SECONDS_TO_FLUSH = 0.5
_SECONDS_TO_NOTICE = 0.1
_SECONDS_FOR_INGRESS = 5
_OUT_OF_MEMORY = (
    "too little memory: the machine filled up while the model was loading; close other programs, "
    "or try quantize=int8 or int4, or a lower kv_cache_tokens"
)


class Launcher:
    """Watches one application from the process that started it."""

    def __init__(
        self, tenancy: Tenancy, notes: StartNotes, settings: DeploymentSettings, *, owns_ray: bool
    ) -> None:
        self._tenancy = tenancy
        self._notes = notes
        self._settings = settings
        self._owns_ray = owns_ray
        self._failure: str | None = None
        self._serving = self._stopping = self._draining = self._dropping = False

    def start(self) -> None:
        """Install the signal handlers and watch the start. Call this from the main thread."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._notes.say("launcher", "waiting")
        ray_compat.instead_of_shutdown(self._tenancy.leave)
        self._watch = threading.Thread(target=self._watch_start, name="start", daemon=True)
        self._watch.start()
        atexit.register(self._end_watch)

    def _end_watch(self) -> None:
        """At exit, give the watching thread time to print the banner, and then stop it.

        `serve run --non-blocking` can finish before the banner is out, and Ray disconnects next.
        """
        self._watch.join(4 * _POLL_SECONDS)
        self._stopping = True
        self._watch.join(4 * _POLL_SECONDS)

    def _watch_start(self) -> None:
        """Poll until the server is up. If the start fails, signal the main thread to exit."""
        while not (self._failure or self._serving or self._stopping):
            time.sleep(_POLL_SECONDS)
            self._failure = self._notes.heard("failure")
            # Ray's memory monitor kills Serve's controller too, so Serve would retry for ever.
            if not self._failure and ray_compat.memory_kills(anyones=self._owns_ray):
                self._failure = _OUT_OF_MEMORY
            if not self._failure:
                self._check_status()
        if self._failure:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _check_status(self) -> None:
        """Check Serve's status once, and record a failure or print the banner."""
        model = self._notes.heard("model")
        application = (model or not self._owns_ray) and self._tenancy.status()
        if application and application["status"] == "DEPLOY_FAILED":
            causes = filter(None, (part["message"] for part in application["deployments"].values()))
            self._failure = f"the start failed: {' '.join(causes) or application['message']}"
        elif application and model and application["status"] == "RUNNING":
            self._serving = True
            self._tenancy.take_over()
            self._notes.say("launcher", "done")
            say(self._notes.banner(model))

    def _on_signal(self, *_: object) -> None:
        """Exit, after draining the requests if the server is up. A second signal ends the drain."""
        if self._draining:
            self._dropping = True  # An exception would land in the drain's event loop.
            return
        again = self._stopping
        self._stopping = True
        if self._failure:
            # Print it here, since a SystemExit loses its text if it interrupts a call to Ray.
            say(f"error: {self._failure}")
            if not self._owns_ray:
                self._tenancy.leave(wait=False)
            raise SystemExit(1)
        if self._serving and not again and (self._owns_ray or self._tenancy.status()):
            self._drain()
        # On KeyboardInterrupt the command removes the application from Serve. That is needless
        # if Ray is about to end with this process.
        raise SystemExit(0) if self._owns_ray else KeyboardInterrupt

    def _drain(self) -> None:
        """Let the ingresses finish their running requests.

        Serve's own shutdown would end the proxy first, and so cut off every reply in progress.
        """
        say("Finishing the running requests. Press Ctrl-C again to drop them.")
        with suppress(Exception):  # Whatever went wrong, stopping must go on.
            asked = serve.get_app_handle(self._tenancy.name).broadcast("drain")
            self._draining = True
            asyncio.run(self._wait_for_ingresses(asked))
        self._draining = False

    async def _wait_for_ingresses(self, asked: DeploymentBroadcastResponse) -> None:
        """Wait until every ingress has drained or died, the time is up, or another signal comes."""
        deadline = time.monotonic() + self._settings.drain_timeout + _SECONDS_FOR_INGRESS
        # The threads of `results` would hold up the exit, and with `timeout_s` asyncio logs a
        # traceback on cancelling, so neither is used.
        drained = asyncio.create_task(asked.results_async(return_exceptions=True))
        while not self._dropping and time.monotonic() < deadline:
            if drained.done():
                await drained
                await asyncio.sleep(_SECONDS_TO_FLUSH)
                return
            await asyncio.wait([drained], timeout=_SECONDS_TO_NOTICE)
