"""POST /generate, a path that three dialects share. The key that holds the prompt picks one."""

import fastapi

from serve_app.api.bodies import documented_body
from serve_app.api.call import Call
from serve_app.api.dialect import Dialect
from serve_app.api.dialects import generate, tgi
from serve_app.api.dialects.generate import PROMPT, TEXT, GenerateError, PromptReply, TextReply
from serve_app.api.errors import documented_errors
from serve_app.api.replies import DOCUMENTED_STREAM

router = fastapi.APIRouter(tags=["generate"])
DIALECT = Dialect([router], lambda error: {"error": error.message, "detail": error.message})
"""Shapes the errors that come before the body is read, so that any of the clients can read them."""


@router.post("/generate/", include_in_schema=False)
@router.post(
    "/generate",
    name="generate",
    response_model=TextReply | PromptReply | str,
    responses=DOCUMENTED_STREAM | documented_errors(GenerateError),
    openapi_extra=documented_body(TEXT.body, PROMPT.body),
)
async def generate_in_any_dialect(http: fastapi.Request) -> fastapi.Response:
    """Continue `text` or `prompt`, and reply with it and the new text. `inputs` picks TGI's API."""
    call = Call.of(http)
    given = await call.given()
    if given.get("inputs") is not None:
        call.dialect = tgi.DIALECT
        return await tgi.answer(call, stream=False)
    variant = TEXT if "text" in given and given.get("prompt") is None else PROMPT
    call.dialect = variant.dialect
    return await generate.answer(call, variant)
