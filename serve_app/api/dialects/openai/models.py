"""OpenAI's GET /v1/models: the served model with its soft prompts and vectors, and its adapters."""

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
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.model_info import ModelInfo

router = fastapi.APIRouter(tags=["openai"], responses=DOCUMENTED_ERRORS)

_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
_STARTED = int(time.time())


class ModelBody(Body):
    model: str | None = Field(None, description="If given, a name that /v1/models lists.")

    @classmethod
    def read(cls, call: Call, given: dict[str, Any], model: ServedModel) -> Self:
        """Check the body, and set its `adapter` if its `model` field names an adapter."""
        body = call.checked(cls, given, model.adapters)
        if (adapter := model.names.adapter(body.model)) is None:
            return body
        if given.get("adapter") not in (None, adapter):
            raise RequestError("adapter", "must not differ from the adapter that model names")
        return body.but(adapter=adapter)


class SoftPrompt(TypedDict):
    name: str
    task: int
    tokens: int


class StoredVector(TypedDict):
    name: str
    layer: int


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int
    supported_tasks: list[str]
    """Which of `generate`, `classify` and `embed` the model can do."""
    soft_prompts: list[SoftPrompt]
    num_hidden_layers: int
    """The number of blocks. The residual stream's layers run from 0 to this number."""
    hidden_size: int
    vectors: list[StoredVector]
    internals: bool
    """Whether this caller may have hidden states, the lens, raw logits and vectors by value."""
    version: NotRequired[str | None]
    """For an adapter, the start of its weights' hash. It is null until they have been loaded."""
    error: NotRequired[str | None]
    """For an adapter, the reason why its folder's present contents cannot be served."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: fastapi.Request) -> fastapi.Response:
    call = Call.of(http)
    served = await call.service.model()
    models = [_describe(call, served.info, name) for name in served.names.public]
    return Json({"object": "list", "data": models + await _adapters(call, served)})


@router.get("/v1/models/{name:path}", response_model=Model, openapi_extra={"parameters": [_NAME]})
async def retrieve_model(http: fastapi.Request) -> fastapi.Response:
    call = Call.of(http)
    served = await call.service.model()
    name = http.path_params["name"]
    names = served.names
    await served.refresh_adapters([name])
    if names.adapter(name):
        for adapter in await _adapters(call, served):
            if adapter["id"] == name:
                return Json(adapter)
        raise HttpError(404, f"model: {name!r:.100} has been removed", "model_not_found", "model")
    return Json(_describe(call, served.info, name if name in names.public else names.public[0]))


async def _adapters(call: Call, served: ServedModel) -> list[Model]:
    models = []
    for name, status in (await served.adapter_statuses()).items():
        model = _describe(call, served.info, name, parent=served.names.public[0])
        model["version"] = status.version
        model["error"] = status.error
        models.append(model)
    return models


def _describe(call: Call, info: ModelInfo, name: str, parent: str | None = None) -> Model:
    return Model(
        id=name,
        object="model",
        created=_STARTED,
        owned_by="gptj-serve",
        parent=parent,
        max_model_len=info.config.context,
        supported_tasks=info.tasks,
        soft_prompts=[
            SoftPrompt(name=name, task=task, tokens=len(rows))
            for task, (name, rows) in enumerate(info.soft_prompts.items())
        ],
        num_hidden_layers=info.config.layers,
        hidden_size=info.config.width,
        vectors=[StoredVector(name=name, layer=one.layer) for name, one in info.vectors.items()],
        internals=call.has_internals,
    )
