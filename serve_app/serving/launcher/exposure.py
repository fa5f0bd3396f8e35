"""Checks the address that the server listens on, and the API keys that guard it.

If Serve is already running, its address applies, whatever our settings ask for.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.api.access import is_loopback
from serve_app.api.keys import Keys
from serve_app.errors import SettingsError, say
from serve_app.settings.api import WAYS_TO_OPEN, ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import PREFIX


class Address(NamedTuple):
    """The address that the server really listens on."""

    host: str
    port: int
    hides_callers: bool = False
    """Whether Serve's HAProxy is in front, which makes every client appear to be local."""

    def url(self, route_prefix: str) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}{route_prefix.rstrip('/')}"


def check_proxy(real: Address, settings: DeploymentSettings) -> None:
    """Raise if Serve's running proxy is open to more machines than the given `host` would be.

    Only warn if the given `host` or `port` differs in another way.
    """
    given = settings.model_fields_set
    if "host" in given and _is_wider(real.host, settings.host):
        raise SettingsError(
            f"host: Serve listens on {real.host}, which is more than {settings.host}. In a config "
            f"file, set http_options: {{host: {settings.host}}}. If Serve is already running, end "
            f"it with `serve shutdown`, or accept its address with host={real.host}"
        )
    if any(getattr(real, name) != getattr(settings, name) for name in given & {"host", "port"}):
        say(f"Warning: Serve is already at {real.url('')}, so host and port have no effect.")


def check_keyless(real: Address, api: ApiSettings, settings: DeploymentSettings) -> None:
    """Raise or warn if the server listens beyond loopback and has no API key.

    It is an error if our own `host` asks for that, or if HAProxy would make remote clients look
    local. Otherwise the ingress refuses other machines' requests, and this only says so.
    """
    if api.guarded or api.allow_anonymous or is_loopback(real.host):
        return
    if not is_loopback(settings.host):
        raise SettingsError(
            f"host: {settings.host} is open to other machines, but there is no API key. "
            f"{WAYS_TO_OPEN}"
        )
    if real.hides_callers:
        raise SettingsError(
            f"Serve's HAProxy listens on {real.host}, and there is no API key. {WAYS_TO_OPEN}. "
            "To serve only this machine, start Serve with http_options: {host: 127.0.0.1}"
        )
    say(f"There is no API key, so only this machine is answered. {WAYS_TO_OPEN}.")


def refuse_published_key(arguments: Mapping[str, Any], runtime_env: Mapping[str, Any]) -> None:
    """Raise if the API key was given in a command line, a config file or a runtime environment.

    Ray logs all three, and shows them in its dashboard.
    """
    if "api_key" in arguments or PREFIX + "API_KEY" in runtime_env.get("env_vars", {}):
        raise SettingsError(
            "api_key: cannot be an argument or part of a runtime_env, which Ray logs and shows in "
            "its dashboard. Name an api_key_file, or export GPTJ_API_KEY (for a config file, on "
            "the head before Ray starts). If a cluster was sent this key, choose another"
        )


def with_keys_of(head: dict[str, str], api: ApiSettings) -> ApiSettings:
    """Return `api` with any key setting that it lacks taken from the head's GPTJ_* variables.

    The head's keys thus guard its port, whoever deploys there.
    """
    unset = [name for name in ("api_key", "api_key_file") if getattr(api, name) is None]
    found = {name: head[PREFIX + name.upper()] for name in unset if PREFIX + name.upper() in head}
    return ApiSettings.of(dict(api) | found)


def checked_keys(api: ApiSettings) -> ApiSettings:
    """Check that the keys can be read, and return `api` with an absolute `api_key_file`."""
    Keys(api)
    path = api.api_key_file
    return api.but(api_key_file=path and str(Path(path).expanduser().absolute()))


def _is_wider(real: str, asked: str) -> bool:
    return real != asked and asked not in ("0.0.0.0", "::") and not is_loopback(real)
