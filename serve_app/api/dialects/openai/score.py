"""POST /score, which returns the log-probability and perplexity of texts."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import ListOf, documented_body, expected, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import check_count, within_limits
from serve_app.api.replies import Json, encode
from serve_app.api.served_model import ServedModel
from serve_app.errors import naming_item
from serve_app.protocol.messages import Request
from serve_app.protocol.options import READING_OPTIONS
from serve_app.protocol.scoring import Score, scoring_requests, total_score

router = fastapi.APIRouter(tags=["score"], responses=DOCUMENTED_ERRORS)


class ScoreBody(ModelBody):
    text: Annotated[str | ListOf[str], expected("a string or a list of strings")] = Field(
        examples=[[" Paris", " Rome"]]
    )
    context: str = Field(
        "",
        description="Text that precedes each text and is not scored.",
        examples=["The capital of France is"],
    )


class Scores(TypedDict):
    results: list[Score]


_BODY = with_options(ScoreBody, only=[*READING_OPTIONS, "priority"])


@router.post("/score", response_model=Scores, openapi_extra=documented_body(_BODY))
async def score(http: fastapi.Request) -> fastapi.Response:
    """Score each text.

    A text that is longer than the model's context is scored in windows that overlap by half.
    """
    call = Call.of(http)
    call.field_names |= {"prompt": "text", "logprobs": "text"}
    requests, windows_per_text = await call.read(_translate, lane="tokenize")
    outputs = {output.request_id: output for output in await call.finish(requests)}
    processor = (await call.service.model()).processor

    def render() -> bytes:
        windows = iter(requests)
        results = (
            total_score(processor, list(islice(windows, n)), outputs) for n in windows_per_text
        )
        return b'{"results":[%b]}' % b",".join(map(encode, results))

    return Json(await call.write(render, call.usage.prompt_tokens))


def _translate(
    call: Call, given: dict[str, Any], model: ServedModel
) -> tuple[list[Request], list[int]]:
    """Return a request for each window of each text, and each text's number of windows."""
    processor = model.processor
    body = _BODY.read(call, given, model)
    texts = [body.text] if isinstance(body.text, str) else body.text
    check_count("text", texts)
    options = body.options()
    # The context is tokenised once for all texts, and only as far back as a window can reach.
    context = processor.last_tokens(body.context, processor.room(options), "context")
    windows_per_text = []

    def requests() -> Iterator[Request]:
        for number, text in enumerate(texts):
            with naming_item(number, texts):
                windows = scoring_requests(processor, text, context, options)
            windows_per_text.append(len(windows))
            yield from windows

    return within_limits(requests()), windows_per_text
