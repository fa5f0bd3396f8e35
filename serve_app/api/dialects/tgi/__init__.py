"""The API of Hugging Face's Text Generation Inference."""

from serve_app.api.dialect import Dialect
from serve_app.api.dialects.tgi.routes import answer, error_body, router

__all__ = ["DIALECT", "answer"]

DIALECT = Dialect([router], error_body, statuses={400: 422, 500: 424})
