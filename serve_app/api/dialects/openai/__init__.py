"""OpenAI's API, with the routes that share its errors, such as /score, /lens and /tokenize."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.openai import (
    chat,
    completions,
    internals,
    models,
    pooling,
    responses,
    score,
    tokens,
)
from serve_app.api.dialects.openai.errors import error_body

_MODULES = (completions, chat, responses, pooling, score, internals, models, tokens)
DIALECT = Dialect([module.router for module in _MODULES], error_body)
