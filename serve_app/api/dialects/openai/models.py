"""OpenAI's GET /v1/models: the served model with its soft prompts, and its adapters."""

import time
from typing import Any, Literal, NotRequired, Self

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Body
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.errors import HttpError
from serve_app.api.replies import Json
from serve_app.api.service import Service
from serve_app.errors import RequestError
from serve_app.protocol.model_info import ModelInfo

router = fastapi.APIRouter(tags=["openai"], responses=DOCUMENTED_ERRORS)

_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
_STARTED = int(time.time())


class ModelBody(Body):
    model: str | None = Field(None, description="If given, a name that /v1/models lists.")

    @classmethod
    def read(cls, call: Call, given: dict[str, Any]) -> Self:
        body = call.checked(cls, given)
        if (adapter := call.service.names.adapter(body.model)) is None:
            return body
        if given.get("adapter") not in (None, adapter):
            raise RequestError("adapter", "must not differ from the adapter that model names")
        return body.but(adapter=adapter)


class SoftPrompt(TypedDict):
    name: str
    task: int
    tokens: int


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int
    soft_prompts: list[SoftPrompt]
    version: NotRequired[str | None]
    """An adapter's: the start of the hash of the weights that serve it, once there are any."""
    error: NotRequired[str | None]
    """An adapter's: why its folder, as it is now, is not served."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: fastapi.Request) -> fastapi.Response:
    service = Call.of(http).service
    info = (await service.processor()).info
    models = [_describe(info, name) for name in service.names.public]
    return Json({"object": "list", "data": models + await _adapters(service)})


@router.get("/v1/models/{name:path}", response_model=Model, openapi_extra={"parameters": [_NAME]})
async def retrieve_model(http: fastapi.Request) -> fastapi.Response:
    service = Call.of(http).service
    name = http.path_params["name"]
    info = (await service.processor()).info
    names = service.names
    await service.look_for_adapters([name])
    if names.adapter(name):
        for adapter in await _adapters(service):
            if adapter["id"] == name:
                return Json(adapter)
        raise HttpError(404, f"model: {name!r:.100} has been removed", "model_not_found", "model")
    return Json(_describe(info, name if name in names.public else names.public[0]))


async def _adapters(service: Service) -> list[Model]:
    models = []
    for name, status in (await service.adapter_statuses()).items():
        model = _describe(service.info, name, parent=service.names.public[0])
        model["version"] = status.version
        model["error"] = status.error
        models.append(model)
    return models


def _describe(info: ModelInfo, name: str, parent: str | None = None) -> Model:
    return Model(
        id=name,
        object="model",
        created=_STARTED,
        owned_by="gptj-serve",
        parent=parent,
        max_model_len=info.config.context,
        soft_prompts=[
            SoftPrompt(name=name, task=task, tokens=len(rows))
            for task, (name, rows) in enumerate(info.soft_prompts.items())
        ],
    )
