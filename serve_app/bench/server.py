"""Times streamed requests to any server that speaks OpenAI's API."""

import errno
import json
import math
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from serve_app.bench.prompts import Body
from serve_app.errors import GptjError, UnavailableError
from serve_app.protocol.event_stream import EventParser

CLIENT_OUT_OF_SOCKETS = "the client has no more sockets"
_GET_TIMEOUT_SECONDS = 30
_GOOD_ENDINGS = (
    "stop",
    "length",
    "tool_calls",
    "function_call",
    "eos",
    "eos_token",
    "stop_sequence",
)
"""The finish reasons that mean success, in the APIs of OpenAI, Together and TGI."""
_SOCKET_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


@dataclass
class Timing:
    """The times and token counts of one request.

    Times are from `time.monotonic`, and are infinite for events that never happened. `due` is when
    the request was scheduled to be sent.
    """

    due: float
    sent: float = math.inf
    first_token: float = math.inf
    last_token: float = math.inf
    ended: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    error: str | None = "no answer in time"


class Server:
    """The server being measured. `fields` are added to the body of every request."""

    def __init__(self, session: aiohttp.ClientSession, url: str, fields: Body) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1")
        self.place = self._url.rpartition("@")[2]
        self.fields = fields

    async def first_model(self) -> str | None:
        """Return the first name in /v1/models. Raise if the server is down or refuses our key."""
        match await self._ask("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return None

    async def replicas(self) -> int | None:
        """Return the number of replicas, or None if the server is not gptj-serve."""
        try:
            answer = await self._ask("/status")
        except GptjError:
            return None
        match answer:
            case {"replicas": [*replicas], "recent": _}:
                return len(replicas)
        return None

    async def _ask(self, path: str) -> Any:
        """Return the JSON answer to a GET, or None if the answer is not a 200 with JSON."""
        timeout = aiohttp.ClientTimeout(_GET_TIMEOUT_SECONDS)
        try:
            async with self._session.get(
                self._url + path, timeout=timeout, allow_redirects=False
            ) as reply:
                if reply.status in (401, 403):
                    raise GptjError(f"{await _refusal(reply)}. The key comes from GPTJ_API_KEY")
                return await reply.json(content_type=None) if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "os_error", None) or type(error).__name__
            raise UnavailableError(f"no usable answer from {self.place}: {cause}") from None
        except ValueError:
            return None

    async def send(self, body: Body, timing: Timing) -> None:
        """Stream one request, and record its times, token counts and any error in `timing`.

        `timing` is updated as events arrive, so a cancelled request keeps what was measured.
        """
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = self.fields | body | {"stream": True, "stream_options": {"include_usage": True}}
        timing.sent = time.monotonic()
        try:
            async with self._session.post(
                self._url + route, json=body, allow_redirects=False
            ) as reply:
                timing.error = await (
                    _read(reply, timing) if reply.status == 200 else _refusal(reply)
                )
        except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
            is_local = getattr(error, "errno", None) in _SOCKET_LIMITS
            timing.error = (
                CLIENT_OUT_OF_SOCKETS if is_local else f"no usable answer ({type(error).__name__})"
            )
        timing.ended = time.monotonic()


async def _read(reply: aiohttp.ClientResponse, timing: Timing) -> str | None:
    """Record a stream's tokens in `timing`. Return an error message, or None on success."""
    usage = None
    is_finished = False
    parser = EventParser()
    events = (event async for chunk in reply.content.iter_any() for event in parser.feed(chunk))
    async for event in events:
        if event.get("error"):
            return f"the stream failed: {_message(event)}"
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            # A delta's tokens may be content, reasoning under either of its names, or a tool call.
            delta = choice.get("delta") or {}
            has_text = bool(choice.get("text")) or any(
                delta[key] for key in delta.keys() - {"role"}
            )
            if (reason := choice.get("finish_reason")) and reason not in _GOOD_ENDINGS:
                return f"the stream ended with the finish_reason {reason!a:.60}"
            is_finished = is_finished or bool(reason)
            if has_text or reason:
                timing.last_token = time.monotonic()
                timing.first_token = min(timing.first_token, timing.last_token)
            timing.new_tokens += has_text  # An estimate, in case the server sends no usage.
    if usage:
        timing.prompt_tokens = usage["prompt_tokens"]
        timing.new_tokens = usage["completion_tokens"]
        timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return None if is_finished else "the stream ended before the reply did"


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    text = await reply.text(errors="replace")
    try:
        text = _message(json.loads(text))
    except ValueError:
        text = repr(text)
    return f"the server answered {reply.status}: {text:.200}"


def _message(body: Any) -> str:
    """Return the message in an error body, whichever of the common shapes that has."""
    match body:
        case (
            {"error": {"message": str(message)}}
            | {"error": str(message)}
            | {"message": str(message)}
        ):
            return " ".join(message.split())
    return ascii(body)
