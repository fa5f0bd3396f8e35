"""The tokenizer routes. They have vLLM's paths, which lm-evaluation-harness calls."""

from typing import Annotated, Any

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import ListOf, documented_body, expected
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import MAX_CALL_TOKENS
from serve_app.api.replies import Json
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError

router = fastapi.APIRouter(tags=["tokenizer"], responses=DOCUMENTED_ERRORS)

# One token can decode to hundreds of characters, so a small body could ask for a vast reply.
MAX_DETOKENIZED_BYTES = 16 * MAX_CALL_TOKENS


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = Field(False, description="No effect: GPT-J's tokenizer adds none.")


class DetokenizeBody(ModelBody):
    tokens: Annotated[ListOf[int], expected("a list of token ids")]


class TokenizerInfo(TypedDict):
    eos_token: str
    bos_token: str


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Text(TypedDict):
    prompt: str


@router.get("/tokenizer_info", response_model=TokenizerInfo)
async def tokenizer_info(http: fastapi.Request) -> fastapi.Response:
    processor = (await Call.of(http).service.model()).processor
    end = processor.tokenizer.decode([processor.info.config.eos_token_id])
    return Json(TokenizerInfo(eos_token=end, bos_token=end))


@router.post("/tokenize", response_model=Tokens, openapi_extra=documented_body(TokenizeBody))
async def tokenize(http: fastapi.Request) -> fastapi.Response:
    return await Call.of(http).read(_tokenize, lane="tokenize")


@router.post("/detokenize", response_model=Text, openapi_extra=documented_body(DetokenizeBody))
async def detokenize(http: fastapi.Request) -> fastapi.Response:
    return await Call.of(http).read(_detokenize, lane="tokenize")


def _tokenize(call: Call, given: dict[str, Any], model: ServedModel) -> Json:
    processor = model.processor
    body = TokenizeBody.read(call, given, model)
    tokens = processor.tokens(body.prompt)
    return Json(
        Tokens(tokens=tokens, count=len(tokens), max_model_len=processor.info.config.context)
    )


def _detokenize(call: Call, given: dict[str, Any], model: ServedModel) -> Json:
    processor = model.processor
    body = DetokenizeBody.read(call, given, model)
    tokens = processor.tokens(body.tokens, "tokens")
    size = sum(len(processor.tokenizer.token_bytes(token)) for token in tokens)
    if size > MAX_DETOKENIZED_BYTES:
        problem = f"decode to {size} bytes; the limit is {MAX_DETOKENIZED_BYTES}"
        raise RequestError("tokens", problem)
    return Json(Text(prompt=processor.tokenizer.decode(tokens)))
