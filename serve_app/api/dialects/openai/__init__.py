"""OpenAI's API, with the scoring, classifying and tokenizer routes that share its errors."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.openai import (
    chat,
    completions,
    models,
    pooling,
    responses,
    score,
    tokens,
)
from serve_app.api.dialects.openai.errors import error_body

_MODULES = (completions, chat, responses, pooling, score, models, tokens)
DIALECT = Dialect([module.router for module in _MODULES], error_body)
