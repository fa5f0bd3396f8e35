"""POST /generate, a path that three dialects share. The name of the prompt's field picks one."""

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
"""The dialect that reports errors until the body has been read and shows the real one. The message
is in both `error` and `detail`, so that every client finds it."""


@router.post("/generate/", include_in_schema=False)
@router.post(
    "/generate",
    name="generate",
    response_model=TextReply | PromptReply | str,
    responses=DOCUMENTED_STREAM | documented_errors(GenerateError),
    openapi_extra=documented_body(TEXT.body, PROMPT.body),
)
async def generate_in_any_dialect(http: fastapi.Request) -> fastapi.Response:
    """Continue `text` or `prompt`, and return the prompt followed by the new text.

    A body with `inputs` is answered as by Text Generation Inference (TGI).
    """
    call = Call.of(http)
    given = await call.given()
    if given.get("inputs") is not None:
        call.dialect = tgi.DIALECT
        return await tgi.answer(call, stream=False)
    variant = TEXT if "text" in given and given.get("prompt") is None else PROMPT
    call.dialect = variant.dialect
    return await generate.answer(call, variant)
