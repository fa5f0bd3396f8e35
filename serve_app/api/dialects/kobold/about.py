"""The routes that Kobold clients call before generating: versions, limits and token counts."""

from typing import Any

import fastapi

from serve_app.api.bodies import Body, documented_body
from serve_app.api.call import Call
from serve_app.api.dialects.kobold.body import DEFAULT_LENGTH
from serve_app.api.dialects.kobold.replies import DOCUMENTED_ERRORS
from serve_app.api.replies import Json
from serve_app.api.served_model import ServedModel

router = fastapi.APIRouter(prefix="/api", tags=["kobold"], responses=DOCUMENTED_ERRORS)

# Clients enable features by these version numbers. KoboldCpp 1.49 is the first release with
# `memory`, and also has mirostat, streams, token counts, grammars and min_p. Later releases added
# the DRY and XTC samplers, which we lack.
_UNITED_VERSION = "1.2.5"
_CPP_VERSION = "1.49"


class CountBody(Body):
    prompt: str


@router.get("/v1/model")
async def model(http: fastapi.Request) -> fastapi.Response:
    return Json({"result": (await Call.of(http).service.model()).names.public[0]})


@router.get("/v1/info/version")
async def united_version(http: fastapi.Request) -> fastapi.Response:
    return Json({"result": _UNITED_VERSION})


@router.get("/extra/version")
async def cpp_version(http: fastapi.Request) -> fastapi.Response:
    protected = Call.of(http).service.settings.guarded
    absent = dict.fromkeys(("txt2img", "vision", "transcribe"), False)
    return Json({"result": "KoboldCpp", "version": _CPP_VERSION, "protected": protected} | absent)


@router.get("/v1/config/max_length")
async def max_length(http: fastapi.Request) -> fastapi.Response:
    return Json({"value": DEFAULT_LENGTH})


@router.get("/v1/config/max_context_length")
@router.get("/extra/true_max_context_length")
async def max_context_length(http: fastapi.Request) -> fastapi.Response:
    return Json({"value": (await Call.of(http).service.model()).info.config.context})


@router.post("/extra/tokencount", openapi_extra=documented_body(CountBody))
async def token_count(http: fastapi.Request) -> fastapi.Response:
    return await Call.of(http).read(_count)


def _count(call: Call, given: dict[str, Any], model: ServedModel) -> Json:
    body = call.checked(CountBody, given, model.adapters, off_at_zero=True)
    ids = model.processor.tokens(body.prompt)
    return Json({"value": len(ids), "ids": ids})
