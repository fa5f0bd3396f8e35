"""Kobold's routes to generate text, and to check on or abort a running generation."""

import hashlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import fastapi
from typing_extensions import TypedDict

from serve_app.api.bodies import Body, documented_body
from serve_app.api.call import Call
from serve_app.api.dialects.kobold.body import BODY, KoboldBody, translate
from serve_app.api.dialects.kobold.replies import DOCUMENTED_ERRORS, frame
from serve_app.api.replies import EventStream, Json
from serve_app.errors import RequestError
from serve_app.protocol.messages import Request

router = fastapi.APIRouter(prefix="/api", tags=["kobold"], responses=DOCUMENTED_ERRORS)


class KeyBody(Body):
    genkey: str = ""


class Continuation(TypedDict):
    text: str
    finish_reason: str | None


class Results(TypedDict):
    results: list[Continuation]


class _Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


@router.post("/v1/generate/", include_in_schema=False)
@router.post("/v1/generate", response_model=Results, openapi_extra=documented_body(BODY))
async def generate(http: fastapi.Request) -> fastapi.Response:
    """Continue the prompt. If the generation is aborted, the reply has the text so far."""
    body, request = await Call.of(http).read(translate)
    results = [Continuation(text="", finish_reason="stop") for _ in range(request.options.n)]
    async for piece in await _start(http, body, request):
        results[piece.choice]["text"] += piece.text
        results[piece.choice]["finish_reason"] = piece.finish_reason or "stop"
    return Json(Results(results=results))


@router.post("/extra/generate/stream", openapi_extra=documented_body(BODY))
async def stream(http: fastapi.Request) -> fastapi.Response:
    """Continue the prompt, and send the new text as events with `token` and `finish_reason`."""
    body, request = await Call.of(http).read(translate)
    if request.options.n > 1:
        raise RequestError("n", "must be 1, as this route streams one text")
    pieces = await _start(http, body, request)
    return EventStream(
        frame({"token": piece.text, "finish_reason": piece.finish_reason}) async for piece in pieces
    )


@router.post("/extra/generate/check", openapi_extra=documented_body(KeyBody))
async def check(http: fastapi.Request) -> fastapi.Response:
    """Return the text so far of the caller's generation with this `genkey`."""
    return Json({"results": [{"text": await _look(http, abort=False) or ""}]})


@router.post("/extra/abort", openapi_extra=documented_body(KeyBody))
async def abort(http: fastapi.Request) -> fastapi.Response:
    """Abort the caller's generation with this `genkey`.

    To end a generation that has no `genkey`, close its connection.
    """
    found = "false" if await _look(http, abort=True) is None else "true"
    return Json({"success": found, "done": found})


async def _start(
    http: fastapi.Request, body: KoboldBody, request: Request
) -> AsyncIterator[_Piece]:
    """Submit the request, and return an iterator over its new text.

    The check and abort routes can find the request by its `genkey`. An abort raises nothing: the
    iterator ends with the finish reason "stop".
    """
    call = Call.of(http)
    watching = call.service.engine_client.watchlist.watching(_handle(http, body.genkey))
    watched = call.cleanup.enter_context(watching)
    batches = await watched.unless_aborted(call.start([request]))

    async def pieces() -> AsyncIterator[_Piece]:
        finished = False
        while batches and (outputs := await watched.unless_aborted(anext(batches, None))):
            for output in outputs:
                text = output.text.partition("\n")[0] if body.singleline else output.text
                if output.index == 0:
                    watched.text = watched.text + text
                    finished = bool(output.finish_reason)
                yield _Piece(output.index, text, output.finish_reason)
        if not finished:
            yield _Piece(0, "", "stop")

    return pieces()


async def _look(http: fastapi.Request, abort: bool) -> str | None:
    call = Call.of(http)
    given = await call.given() if call.body else {}
    body = call.checked(KeyBody, given, adapters=(), off_at_zero=True)
    handle = _handle(http, body.genkey)
    return await call.service.engine_client.look(handle, abort) if handle else None


def _handle(http: fastapi.Request, genkey: str) -> str | None:
    """Return the key under which the `Watchlist` holds this caller's generation.

    It is a hash of `genkey`, the API key and the caller's address, because Kobold Lite's genkeys
    have only four digits, and two users may well draw the same one. It is None if `genkey` is
    empty.
    """
    peer = http.client.host if http.client else ""
    address = http.headers.get("x-forwarded-for", peer).partition(",")[0]
    caller = (Call.of(http).key.id, address, genkey)
    return hashlib.sha256(ascii(caller).encode()).hexdigest() if genkey else None
