"""OpenAI's GET /v1/models: the one served model, with its soft prompts."""

import time
from typing import Literal

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.bodies import Body
from serve_app.api.call import Call
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.errors import HttpError
from serve_app.api.replies import Json
from serve_app.protocol.card import ModelCard

router = fastapi.APIRouter(tags=["openai"], responses=DOCUMENTED_ERRORS)

_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
_STARTED = int(time.time())


class ModelBody(Body):
    model: str | None = Field(None, description="If given, the name that /v1/models lists.")

    def check_model(self, card: ModelCard) -> None:
        if self.model not in (None, card.name):
            message = f"model: {self.model!r:.100} is not served here; {card.name!r} is"
            raise HttpError(404, message, "model_not_found", "model")


class SoftPrompt(TypedDict):
    name: str
    task: int
    tokens: int


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    soft_prompts: list[SoftPrompt]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: fastapi.Request) -> fastapi.Response:
    card = (await Call.of(http).service.intake()).card
    return Json({"object": "list", "data": [_describe(card)]})


@router.get("/v1/models/{name:path}", response_model=Model, openapi_extra={"parameters": [_NAME]})
async def retrieve_model(http: fastapi.Request) -> fastapi.Response:
    card = (await Call.of(http).service.intake()).card
    ModelBody(model=http.path_params["name"]).check_model(card)
    return Json(_describe(card))


def _describe(card: ModelCard) -> Model:
    return Model(
        id=card.name,
        object="model",
        created=_STARTED,
        owned_by="gptj-serve",
        max_model_len=card.config.context,
        soft_prompts=[
            SoftPrompt(name=name, task=task, tokens=len(rows))
            for task, (name, rows) in enumerate(card.soft_prompts.items())
        ],
    )
