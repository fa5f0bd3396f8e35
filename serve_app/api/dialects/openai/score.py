"""POST /score, which returns the log-probability and perplexity of texts."""

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Prompts, documented_body, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.methods import OPTIONS, run_method
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.replies import Json, encode_results
from serve_app.protocol.scoring import Score

router = fastapi.APIRouter(tags=["score"], responses=DOCUMENTED_ERRORS)


class ScoreBody(ModelBody):
    text: Prompts = Field(examples=[[" Paris", " Rome"]])
    context: Prompts = Field(
        "",
        description="What precedes the texts and is not scored: one for all, or one for each.",
        examples=["The capital of France is"],
    )


class Scores(TypedDict):
    results: list[Score]


_BODY = with_options(ScoreBody, only=OPTIONS)


@router.post("/score", response_model=Scores, openapi_extra=documented_body(_BODY))
async def score(http: fastapi.Request) -> fastapi.Response:
    """Score each text.

    A text that is longer than the model's context is scored in windows that overlap by half.
    """
    call = Call.of(http)
    call.field_names |= {"prompt": "text", "logprobs": "text"}
    return Json(await run_method(call, "score", _BODY, "text", encode_results))
