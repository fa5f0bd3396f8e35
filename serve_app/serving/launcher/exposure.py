"""The address that is really open, which on a running Serve is not ours to choose."""

import ipaddress
from pathlib import Path
from typing import Any, NamedTuple

from serve_app.api.keys import Keys
from serve_app.errors import SettingsError, say
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import PREFIX


class Address(NamedTuple):
    host: str
    port: int

    def url(self, route_prefix: str) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}{route_prefix.rstrip('/')}"


def proxy_address(serve: dict[str, Any], settings: DeploymentSettings) -> Address:
    """Refuses a proxy that is open where a `host` that was given is not."""
    options = serve["http_options"]
    if serve.get("proxy_location") == "Disabled" or not options.get("host"):
        raise SettingsError("Serve is running with no HTTP proxy: set its proxy_location")
    real, given = Address(options["host"], options["port"]), settings.model_fields_set
    if "host" in given and _is_wider(real.host, settings.host):
        raise SettingsError(
            f"host: Serve listens on {real.host}, which is more than {settings.host}. In a config "
            f"file, set http_options: {{host: {settings.host}}}. If Serve is already running, end "
            f"it with `serve shutdown`, or accept its address with host={real.host}"
        )
    if any(
        name in given and getattr(real, name) != getattr(settings, name) for name in real._fields
    ):
        say(f"Warning: Serve is already at {real.url('')}, so host and port have no effect.")
    return real


def with_keys_of(head: dict[str, str], api: ApiSettings) -> ApiSettings:
    """The head's variables guard its port, whoever deploys there."""
    unset = [name for name in ("api_key", "api_key_file") if getattr(api, name) is None]
    found = {name: head[PREFIX + name.upper()] for name in unset if PREFIX + name.upper() in head}
    return ApiSettings.of(dict(api) | found)


def checked_keys(api: ApiSettings) -> ApiSettings:
    """With a path that the ingress finds from any folder."""
    Keys(api)
    path = api.api_key_file
    return api.but(api_key_file=path and str(Path(path).expanduser().absolute()))


def warn_if_exposed(host: str, api: ApiSettings) -> None:
    if not api.guarded and not _is_loopback(host):
        say(
            f"Warning: listening on {host} with no API key, so anyone who can reach the port can "
            "use the model. Set GPTJ_API_KEY."
        )


def _is_wider(real: str, asked: str) -> bool:
    return real != asked and asked not in ("0.0.0.0", "::") and not _is_loopback(real)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
