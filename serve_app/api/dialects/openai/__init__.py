"""OpenAI's API, with the scoring and tokenizer routes that share its errors."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.openai import chat, completions, models, score, tokens
from serve_app.api.dialects.openai.errors import error_body

DIALECT = Dialect(
    [completions.router, chat.router, score.router, models.router, tokens.router], error_body
)
