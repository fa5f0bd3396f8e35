"""`gptj status`, which prints a running server's /status."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from serve_app.cli.tables import duration, printable, table
from serve_app.errors import GptjError, UnavailableError
from serve_app.settings.api import DEFAULT_URL

Url = Annotated[str, typer.Option(help="The server's URL. The API key is read from GPTJ_API_KEY.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]

_PATIENCE_SECONDS = 30
_REFRESH_SECONDS = 2
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every two seconds.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a running server is doing."""
    from serve_app.client import Client

    show = json.dumps if as_json else _screen
    with Client(url, timeout=_PATIENCE_SECONDS, retries=0) as client:
        shown = show(_checked(client.status()))
        while watch:
            print(_CLEAR_SCREEN if sys.stdout.isatty() and not as_json else "", end="")
            print(shown, flush=True)
            time.sleep(_REFRESH_SECONDS)
            try:
                shown = show(_checked(client.status()))
            except UnavailableError as error:  # The server may be restarting.
                shown = json.dumps({"error": str(error)}) if as_json else printable(error)
        print(shown)


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    if not {"replicas", "recent", "adapters"} <= answer.keys():
        raise GptjError("that server's /status is not gptj-serve's")
    return answer


def _screen(now: dict[str, Any]) -> str:
    """Format an answer of /status for a terminal."""
    recent = now["recent"]
    errors = ", ".join(f"{count} with {code}" for code, count in recent["errors"].items())
    cached = recent["cached_share"]
    facts = {
        "Model": now["description"] or "being downloaded or converted",
        "Version": now.get("version"),  # Servers before 0.2.0 do not report it.
        "State": "ready" if now["ready"] else "not ready",
        "Path": "; ".join(dict.fromkeys(replica["path"] for replica in now["replicas"])),
        "Requests": f"{now['running']} running, {now['waiting']} waiting",
        f"Last {recent['seconds']:.0f} s": f"{recent['requests_per_second']:.2f} requests/s, "
        f"{recent['prompt_tokens_per_second']:.0f} prompt tokens/s, "
        f"{recent['new_tokens_per_second']:.0f} new tokens/s",
        "Prefix cache": "" if cached is None else f"{cached:.0%} of prompt tokens",
        "First token": _spread(recent["first_token_seconds"]),
        "Whole request": _spread(recent["request_seconds"]),
        "Errors": errors or "none",
    }
    lines = "\n".join(f"{name:<15}{printable(fact)}" for name, fact in facts.items() if fact)
    replicas = [
        [
            one["id"],
            one["running"],
            one["waiting"],
            f"{one['kv_tokens_used'] / one['kv_tokens']:.0%} of {one['kv_tokens']:,} tokens",
            one["preemptions"],
        ]
        for one in now["replicas"]
    ]
    adapters = [_adapter(name, one, now["time"]) for name, one in now["adapters"].items()]
    parts = [
        lines,
        table([["Replica", "Running", "Waiting", "KV cache", "Preempted"], *replicas])
        or "No replica is ready.",
        table([["Adapter", "Version", "Loaded", "Last failure"], *adapters]),
    ]
    return "\n\n".join(filter(None, parts))


def _spread(seconds: dict[str, float] | None) -> str:
    return f"{duration(seconds['p50'])} median, {duration(seconds['p95'])} p95" if seconds else ""


def _adapter(name: str, one: dict[str, Any], now: float) -> list[str]:
    """Return an adapter's row of the table."""
    loaded = "at the start" if one["version"] else "not yet"
    if one["loaded_at"]:
        loaded = f"{_ago(now - one['loaded_at'])}, in {duration(one['load_seconds'])}"
    failure = "none"
    if one["error"]:
        failure = f"now: {one['error']}"
    elif one["last_failure"]:
        failure = f"{_ago(now - one['failed_at'])}: {one['last_failure']}"
    return [name, one["version"] or "-", loaded, failure]


def _ago(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"
