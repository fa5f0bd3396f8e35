"""Settings of the HTTP layer."""

import re
from typing import Any, Self

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared, Source, Texts, described

DEFAULT_URL = "http://127.0.0.1:8000"
KEY = re.compile(r"[!-~]+")
WAYS_TO_OPEN = (
    "To serve others, set GPTJ_API_KEY or api_key_file, or set allow_anonymous=true "
    "to answer anyone who can reach the port"
)
INTERNALS_REFUSED = (
    "this server does not offer the model's internals (hidden states, the lens, raw logits and "
    "vectors given by value), since they reveal its weights. Start it with internals=true"
)


class ApiSettings(Declared):
    api_key: str | None = described(
        None, "The bearer token that every route but GET / and /health needs.", repr=False
    )
    api_key_file: Source | None = described(
        None, "A file of further keys, one a line, which may be changed while serving."
    )
    allow_anonymous: bool = described(
        False, "With no key, answer anyone who can reach the port, and not only this machine."
    )
    allowed_hosts: Texts = described(
        (), "Further host names that a server with no key accepts, such as a proxy's, or *."
    )
    cors_origins: Texts = described((), "Origins whose pages may call the server, or * for all.")
    internals: bool | None = described(
        None,
        "Offer hidden states, the lens, raw logits and vectors by value. "
        "Default: only with no key, and to this machine alone.",
    )
    served_names: Texts = described((), "The model's public names. Default: its source.")
    lenient: bool = described(
        False, "Accept any model name, and shorten max_tokens or an input to embed so that it fits."
    )
    ignore_fields: Texts = described(
        (), "Unknown request fields to drop instead of refusing. A route's own are never dropped."
    )
    max_body_bytes: int = described(4 * 2**20, "Largest request body.", ge=1024)
    request_deadline: float = described(
        3600.0, "Seconds a request may take, waiting included.", gt=0
    )
    bare_output: bool = described(
        False, 'Answer /generate\'s `prompt` dialect with a JSON string, not {"output": ...}.'
    )

    @property
    def guarded(self) -> bool:
        """Whether requests need an API key."""
        return self.api_key is not None or self.api_key_file is not None

    def listening(self, *, on_loopback_alone: bool) -> Self:
        """Return a copy in which an unset `internals` has been decided.

        `on_loopback_alone` is true only if the server is known to listen nowhere else. A key, or a
        setting that admits a proxy or another site's pages, also means that others can reach it.
        """
        if self.internals is not None:
            return self
        others = self.guarded or self.allow_anonymous or self.allowed_hosts or self.cors_origins
        return self.but(internals=on_loopback_alone and not others)

    def model_post_init(self, _: Any) -> None:
        if self.api_key is not None and not KEY.fullmatch(self.api_key):
            raise SettingsError("api_key: must be printable ASCII with no spaces, and not empty")
        if self.allow_anonymous and self.guarded:
            raise SettingsError(
                "allow_anonymous: cannot be true beside GPTJ_API_KEY or api_key_file; remove one"
            )
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|[a-z0-9_.-]+|[0-9a-f]*(:[0-9a-f]*){2,}", host):
                raise SettingsError(
                    f"allowed_hosts: {host!r} must be * or like gptj.example.com, "
                    "in lower case and with no scheme or port"
                )
        if not all(name and name.isprintable() for name in self.served_names):
            raise SettingsError("served_names: each must be printable, and not empty")
        for origin in self.cors_origins:
            # Browsers send exactly this form, so any other would silently match nothing.
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\sA-Z*]+", origin):
                raise SettingsError(
                    f"cors_origins: {origin!r} must be * or like https://example.com:8443, "
                    "in lower case and with no path or final slash"
                )


def check_url(url: str) -> None:
    if not url.lower().startswith(("http://", "https://")):
        raise SettingsError(f"url: must start with http:// or https://, like {DEFAULT_URL}")
