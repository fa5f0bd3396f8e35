"""What is kept of a finished call: one log line, and a record for the metrics and /status."""

import logging
import time
from urllib.parse import quote

from starlette.types import Scope

from serve_app.api.activity import CallRecord
from serve_app.api.call import HUNG_UP, Call

logger = logging.getLogger("serve_app.api")


def log_call(call: Call, scope: Scope) -> None:
    """Write the call's log line. Client text is percent-encoded, so it cannot forge a line."""
    usage = call.usage
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    path = quote("/" + path.strip("/")[:100], errors="replace")
    words = [f"field={quote(call.refused_field[:100])}"] if call.refused_field else []
    if call.model:
        words += [
            f"prompt_tokens={usage.prompt_tokens}",
            f"cached_tokens={usage.cached_tokens}",
            f"new_tokens={usage.new_tokens}",
        ]
    if usage.first_token_seconds is not None:
        words.append(f"first_token_ms={usage.first_token_seconds * 1000:.0f}")
    words.append(f"total_ms={usage.seconds * 1000:.0f}")
    if call.key.name:
        words.append(f"key={call.key.name}")
    if call.model:
        words.append(f"model={quote(call.model, errors='replace')}")
    level = logging.INFO if call.dialect.logged else logging.DEBUG
    details = " ".join(words)
    logger.log(level, "%s %s %s id=%s %s", scope["method"], path, call.status, call.id, details)


def call_record(call: Call) -> CallRecord:
    usage = call.usage
    return CallRecord(
        ended=time.time(),
        route=call.route,
        status=call.status or HUNG_UP,
        model=call.model,
        key=call.key.name,
        prompt_tokens=usage.prompt_tokens if usage.accepted else 0,
        cached_tokens=usage.cached_tokens,
        new_tokens=usage.new_tokens,
        first_token_seconds=usage.first_token_seconds,
        seconds=usage.seconds,
    )
